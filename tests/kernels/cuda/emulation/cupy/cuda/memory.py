"""Memory that starts full of NaNs and of -1, so that reading what nothing wrote shows."""

import ctypes

import numpy as np

from cupy.cuda import runtime

_ALIGNMENT = 256


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    def __init__(self, size):
        if size > runtime.MEMORY:
            raise runtime.CUDARuntimeError(2)
        raw = np.full(size + 2 * _ALIGNMENT, 0xFF, np.uint8)
        self.bytes = raw[-raw.ctypes.data % _ALIGNMENT :]
        self.ptr, self.size, self.device_id = self.bytes.ctypes.data, size, runtime.getDevice()


class MemoryPointer:
    def __init__(self, memory, offset):
        self.mem, self.ptr, self.device_id = memory, memory.ptr + offset, memory.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class Pool:
    def free_all_blocks(self):
        """Nothing is cached."""


def alloc(size):
    if size > runtime.MEMORY:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    return MemoryPointer(Memory(size), 0)


class _Pinned(bytearray):
    @property
    def ptr(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self))


def alloc_pinned_memory(size):
    return _Pinned(b"\xff" * size)
