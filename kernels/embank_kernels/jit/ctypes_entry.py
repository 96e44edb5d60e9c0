"""A kernel called through ctypes: slower than `entry`, but it reads none of NumPy's structs."""

import ctypes
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from embank_kernels.dtypes import FLOAT64, DType
from embank_kernels.jit.entry import Kernel

_KEEPING_THE_GIL = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_RELEASING_THE_GIL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


def function(
    kernel: Any, arguments: Sequence[tuple[DType, str | None]], brief_below: int
) -> Kernel:
    """As `entry.function`, with the same checks."""
    address = kernel.get_function_address("kernel")
    brief, long = _KEEPING_THE_GIL(address), _RELEASING_THE_GIL(address)

    def call(*given: Any) -> int:
        if len(given) != len(arguments):
            raise TypeError(f"a kernel takes {len(arguments)} arguments, not {len(given)}")
        words = b"".join(_word(n, value, *arguments[n]) for n, value in enumerate(given))
        lengths = sum(len(value) for value in given if np.ndim(value))
        return int((brief if lengths < brief_below else long)(words))

    call.__self__ = (struct.pack("=Q", address), kernel)  # type: ignore[attr-defined]
    return call


def _word(number: int, value: Any, dtype: DType, layout: str | None) -> bytes:
    if layout is None and dtype == FLOAT64:
        return bytes(ctypes.c_double(value))
    if layout is None:
        return bytes(ctypes.c_uint64(operator.index(value)))
    is_typed = isinstance(value, np.ndarray) and value.dtype == dtype
    if not is_typed or not (layout == "any" or value.flags.c_contiguous):
        raise TypeError(f"argument {number} of a kernel must be a C array of {dtype}")
    return bytes(ctypes.c_uint64(value.ctypes.data))
