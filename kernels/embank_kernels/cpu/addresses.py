"""Arrays and kernels as plain addresses, so that one kernel can work through many of them."""

from collections.abc import Iterable

import numpy as np

from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.entry import Kernel, entry_point


def address_of(array: Array) -> int:
    """Where a C-contiguous host array starts. Several times faster than `array.ctypes.data`."""
    return _address(array.dtype)(array)


@kernel
def _address(k: Builder, dtype: DType) -> None:
    k.finish(k.array(dtype).address)


class KernelTable:
    """Kernels for another kernel to call. It keeps them alive, so `addresses` stay good."""

    def __init__(self, kernels: Iterable[Kernel | None]) -> None:
        self._kernels = list(kernels)
        self.addresses = np.array([entry_point(k) if k else 0 for k in self._kernels], INT64)
