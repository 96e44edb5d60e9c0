"""The functions that an object file calls but does not define.

LLVM turns an operation that the processor lacks into a call to a library. Its loader reports no
error if the process has no such function, and the code then jumps to address 0.
"""

import struct
from typing import Any

_SYMBOL = struct.Struct("=IBBHQQ")  # Elf64_Sym: name, info, other, section, value and size.
_UNDEFINED = 0  # SHN_UNDEF
_MADE_BY_THE_LOADER = b"_GLOBAL_OFFSET_TABLE_"


def imported(object_file: Any) -> list[str]:
    """The names of the undefined symbols in an ELF file, given as llvmlite's `ObjectFileRef`."""
    tables = {
        section.name(): section.data()
        for section in object_file.sections()
        if section.name() in (b".symtab", b".strtab")
    }
    strings = tables.get(b".strtab", b"")
    names = [
        strings[start : strings.index(0, start)]
        for start, _, _, section, _, _ in _SYMBOL.iter_unpack(tables.get(b".symtab", b""))
        if start and section == _UNDEFINED
    ]
    return [name.decode() for name in names if name != _MADE_BY_THE_LOADER]
