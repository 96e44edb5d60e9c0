"""Devices, streams and modules."""

import ctypes
import tempfile
import threading
from types import SimpleNamespace

from cupy.cuda import driver, memory, runtime
from cupy.cuda.memory import Memory, MemoryPointer, alloc, alloc_pinned_memory

__all__ = ["Memory", "MemoryPointer", "alloc", "alloc_pinned_memory", "driver", "memory", "runtime"]


class Device:
    compute_capability = "90"

    def __init__(self, number=None):
        self.id = runtime.getDevice() if number is None else number

    def __enter__(self):
        self._previous = runtime.getDevice()
        runtime.setDevice(self.id)

    def __exit__(self, *_):
        runtime.setDevice(self._previous)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        _thread.streams.append(self)
        return self

    def __exit__(self, *_):
        _thread.streams.pop()

    def synchronize(self):
        runtime.streamSynchronize(self.ptr)


class _Thread(threading.local):
    def __init__(self):
        self.streams = [Stream(null=True)]


_thread = _Thread()


def get_current_stream(device_id=-1):
    return _thread.streams[-1]


class Module:
    def load(self, code):
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        return SimpleNamespace(
            ptr=ctypes.cast(self._library[f"launch_{name}"], ctypes.c_void_p).value
        )
