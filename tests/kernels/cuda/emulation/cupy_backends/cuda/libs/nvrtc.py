"""NVRTC's interface over the C++ compiler. Its machine code is a shared library."""

import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

_HEADER = Path(__file__).with_name("warp.h")
_COMMAND = [
    os.environ.get("CXX", "c++"),
    *["-std=c++17", "-O0", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-w"],
    *["-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE"],
    # A GPU faults on a misaligned vector, which most processors forgive.
    *["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"],
]
_ASM = re.compile(r'asm\("([\w.]+) %0, %1;" : "=\w"\((.+?)\) : "\w"\((.+?)\)\);')


class NVRTCError(RuntimeError):
    pass


@functools.cache
def getVersion():
    """It is part of the key under which embank caches machine code."""
    identity = repr((_COMMAND, platform.machine(), _HEADER.read_text(), Path(__file__).read_text()))
    return "emulated", hashlib.sha256(identity.encode()).hexdigest()


def getSupportedArchs():
    return 80, 90


def createProgram(source, name, headers, include_names):
    return SimpleNamespace(source=source, log="", code=None)


def compileProgram(program, options):
    source = _ASM.sub(lambda m: f"{m[2]} = {m[1].replace('.', '_')}({m[3]});", program.source)
    source += "".join(f"\nEXPORT({name})" for name in re.findall(r"__global__ void (\w+)", source))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "module.so"
        command = [*_COMMAND, "-include", _HEADER, "-x", "c++", "-", "-o", library]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        program.log = result.stderr
        if result.returncode:
            raise NVRTCError("NVRTC_ERROR_COMPILATION")
        program.code = library.read_bytes()


def getCUBIN(program):
    return program.code


def getProgramLog(program):
    return program.log


def destroyProgram(program):
    program.code = None
