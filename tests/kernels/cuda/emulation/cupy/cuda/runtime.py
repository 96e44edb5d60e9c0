"""The runtime's API, for two GPUs. It has no way to synchronise a whole device, on purpose."""

import ctypes
import os
import threading

MEMORY = 8 << 30
memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3

thread = threading.local()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__({2: "cudaErrorMemoryAllocation", 100: "cudaErrorNoDevice"}[status])
        self.status = status


def getDeviceCount():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise CUDARuntimeError(100)
    return 2


def getDevice():
    return getattr(thread, "device", 0)


def setDevice(number):
    thread.device = number


def memGetInfo():
    return MEMORY, MEMORY


def memcpyAsync(target, source, size, direction, stream):
    ctypes.memmove(target, source, size)


def memsetAsync(target, value, size, stream):
    ctypes.memset(target, value, size)


def streamSynchronize(stream):
    """All work is done by the time it is queued."""
