"""Storage for rows, and copies between the host and the GPU."""

import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from embank_kernels.cuda.gpu import Gpu, Pinned
from embank_kernels.dtypes import UINT8, Array, DType

_ALIGNMENT = 256
# Pinned memory is kept for reuse and cannot be swapped out, so larger copies go without it.
_MOST_STAGED = 64 << 20
_TO_GPU, _TO_HOST = runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost
_WITHIN_GPU = runtime.memcpyDeviceToDevice


def allocate(gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> Any:
    """Outside CuPy's pool, so that a dropped table's memory goes back to every process."""
    size = math.prod(shape) * dtype.itemsize
    try:
        memory = cupy.cuda.Memory(max(size, 1))
    except runtime.CUDARuntimeError:
        cupy.get_default_memory_pool().free_all_blocks()
        memory = cupy.cuda.Memory(max(size, 1))
    runtime.memsetAsync(memory.ptr, 0, size, gpu.stream())
    gpu.wait()  # Calls on other streams may use it next.
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def grow(gpu: Gpu, array: Any, rows: int) -> Any:
    """A copy with exactly so many rows, which may also be fewer."""
    resized = allocate(gpu, (rows, *array.shape[1:]), array.dtype)
    _copy(gpu, resized.data.ptr, array.data.ptr, min(array.nbytes, resized.nbytes), _WITHIN_GPU)
    gpu.wait()
    return resized


def zeros(gpu: Gpu, size: int) -> Any:
    """So many bytes from CuPy's pool, cleared in the order of the current stream."""
    array = cupy.empty(size, UINT8)
    if size:
        runtime.memsetAsync(array.data.ptr, 0, size, gpu.stream())
    return array


class Upload:
    """Room on the GPU for some host arrays, which lasts as long as this object or a view of it.

    The arrays are read only by `send`, so until then they may be given each other's `addresses`.
    """

    def __init__(self, arrays: Sequence[Array | None]) -> None:
        self._arrays = arrays
        self._starts, self._size = _places(arrays)
        self._block = cupy.cuda.alloc(max(self._size, 1))
        self.addresses: list[int] = [self._block.ptr + start for start in self._starts]

    def send(self, gpu: Gpu) -> None:
        block = self._block
        size = self._size
        placed = [
            (array, start)
            for array, start in zip(self._arrays, self._starts, strict=True)
            if array is not None
        ]
        if size > _MOST_STAGED:
            for array, start in placed:
                source = np.ascontiguousarray(array)
                _copy(gpu, block.ptr + start, source.ctypes.data, source.nbytes, _TO_GPU)
                gpu.wait()
        elif size:
            if queue := gpu.queue:
                if queue.staged_bytes + size > _MOST_STAGED:
                    queue.finish()
                queue.staged_bytes += size
            staged = Pinned(size)
            for array, start in placed:
                np.ndarray(array.shape, array.dtype, staged.bytes, start)[...] = array
            _copy(gpu, block.ptr, staged.address, size, _TO_GPU)
            gpu.hold(staged)

    def on_device(self, number: int) -> Any:
        array = self._arrays[number]
        if array is None:
            return None
        return cupy.ndarray(array.shape, array.dtype, self._block + self._starts[number])


def upload(gpu: Gpu, arrays: Sequence[Array | None]) -> list[Any]:
    room = Upload(arrays)
    room.send(gpu)
    return [room.on_device(number) for number in range(len(arrays))]


def download(gpu: Gpu, arrays: Sequence[Any]) -> list[Any]:
    """The results are views of one host buffer, which lives as long as any of them."""
    starts, size = _places(arrays)
    placed = [
        (array if array.flags.c_contiguous else array.copy(), start)
        for array, start in zip(arrays, starts, strict=True)
        if array is not None and array.size
    ]
    host = Pinned(size).bytes if 0 < size <= _MOST_STAGED else np.empty(size, np.uint8)
    if len(placed) == 1 or size > _MOST_STAGED:
        for array, start in placed:
            _copy(gpu, host.ctypes.data + start, array.data.ptr, array.nbytes, _TO_HOST)
    elif placed:
        block = cupy.cuda.alloc(size)
        for array, start in placed:
            _copy(gpu, block.ptr + start, array.data.ptr, array.nbytes, _WITHIN_GPU)
        _copy(gpu, host.ctypes.data, block.ptr, size, _TO_HOST)
    gpu.wait()
    return [
        None if array is None else np.ndarray(array.shape, array.dtype, host, start)
        for array, start in zip(arrays, starts, strict=True)
    ]


def _places(arrays: Sequence[Array | None]) -> tuple[list[int], int]:
    """Where each array starts in one buffer, and the buffer's size."""
    starts = []
    size = 0
    for array in arrays:
        starts.append(size)
        if array is not None:
            size += array.nbytes + -array.nbytes % _ALIGNMENT
    return starts, size


def _copy(gpu: Gpu, target: int, source: int, size: int, direction: int) -> None:
    if size:
        runtime.memcpyAsync(target, source, size, direction, gpu.stream())
