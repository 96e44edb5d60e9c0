"""From CUDA source to machine code, with NVRTC. Compiling needs no GPU."""

import functools
import hashlib
from importlib import resources

from cupy_backends.cuda.libs import nvrtc

from embank_kernels.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT16,
    DType,
)
from embank_kernels.errors import Internal, Unavailable
from embank_kernels.jit import cache

TYPE_NAMES = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "float",
    FLOAT64: "double",
    INT8: "code8",
    UINT16: "unsigned short",
    INT32: "int",
    INT64: "i64",
}

# The CPU's arithmetic: denormals kept, and each operation rounded by itself. CuPy's RawKernel
# always flushes denormals, which is why it is not used.
_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--prec-div=true", "--prec-sqrt=true")


@functools.cache
def text_of(file: str) -> str:
    return (resources.files("embank_kernels.cuda") / file).read_text()


def assemble(*parts: str, vector: int = 1, **settings: DType | int) -> str:
    """A module's source: the headers, the settings as types and constants, and the parts."""
    declarations = [
        f"constexpr int {name} = {value:d};"
        if isinstance(value, int)
        else f"using {name} = {TYPE_NAMES[value]};"
        for name, value in {"VECTOR": vector, **settings}.items()
    ]
    return "\n".join([text_of("numbers.cuh"), *declarations, text_of("teams.cuh"), *parts])


def check_compiler(architecture: int) -> None:
    try:
        version = nvrtc.getVersion()
        supported = nvrtc.getSupportedArchs()
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            f"NVRTC, the CUDA compiler library, cannot be loaded ({error}); "
            "pip install 'embank[cuda]' for CUDA 13 or 'embank[cuda12]' for CUDA 12"
        ) from None
    if architecture not in supported:
        raise Unavailable(
            f"the GPU is sm_{architecture}, but NVRTC {version[0]}.{version[1]} compiles only for "
            f"sm_{', sm_'.join(map(str, supported))}; install a CUDA version that supports it"
        )


def machine_code(source: str, architecture: int) -> bytes:
    """A cubin for a GPU such as 90, from the disk cache if it is there."""
    options = (*_OPTIONS, f"--gpu-architecture=sm_{architecture}")
    key = hashlib.sha256(repr((nvrtc.getVersion(), options, source)).encode()).hexdigest()
    code = cache.load(key)
    if code is None:
        code = _compile(source, options)
        cache.store(key, code)
    return code


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    program = nvrtc.createProgram(source, "embank.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise Internal(f"NVRTC failed ({error}): {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
