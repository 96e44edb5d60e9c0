"""Arrays and kernels as plain addresses, so that one kernel can work through many of them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import linear_kernel
from embank_kernels.jit.entry import Kernel, entry_point


def address_of(array: Array) -> int:
    """Where a C-contiguous host array starts. Several times faster than `array.ctypes.data`."""
    return _address(array.dtype)(array)


@linear_kernel
def _address(k: Builder, dtype: DType) -> None:
    k.finish(k.array(dtype).address)


class _KernelTable(np.ndarray[Any, Any]):
    kernels: list[Kernel | None]


def kernel_table(kernels: Iterable[Kernel | None]) -> Array:
    """The addresses of kernels for another kernel to call, with 0 for `None`.

    The array itself keeps them alive, so machine code cannot be freed during a call that takes it.
    """
    own = list(kernels)
    table = np.array([entry_point(each) if each else 0 for each in own], INT64).view(_KernelTable)
    table.kernels = own
    return table
