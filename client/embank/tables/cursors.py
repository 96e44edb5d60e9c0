"""A cursor as users keep it: one line of text that is safe in a shell and in a file's header."""

import base64
import contextlib
import reprlib
import struct
import zlib
from typing import NamedTuple

from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.cursors import Cursor

_PREFIX = "c1."
_TABLE = struct.Struct("<Q")
_PART = struct.Struct("<QQQ")
_CHECKSUM = struct.Struct("<I")


class TableCursor(NamedTuple):
    table: int
    parts: tuple[Cursor, ...]  # For each shard that holds the table.

    def text(self) -> str:
        data = _TABLE.pack(self.table) + b"".join(_PART.pack(*part) for part in self.parts)
        data += _CHECKSUM.pack(zlib.crc32(data))
        return _PREFIX + base64.urlsafe_b64encode(data).decode()


def parse_cursor(name: str, text: object) -> TableCursor:
    """It may have white space around it, as a line of a file does."""
    if isinstance(text, str):
        with contextlib.suppress(ValueError, struct.error):
            data = base64.urlsafe_b64decode(text.strip().removeprefix(_PREFIX))
            parts = _PART.iter_unpack(data[_TABLE.size : -_CHECKSUM.size])
            cursor = TableCursor(_TABLE.unpack_from(data)[0], tuple(map(Cursor._make, parts)))
            if cursor.text() == text.strip():
                return cursor
    raise InvalidArgument(
        f"{name} is {reprlib.repr(text)}, but must be the whole `cursor` string of an earlier "
        "table.changes(), or None for every row"
    )
