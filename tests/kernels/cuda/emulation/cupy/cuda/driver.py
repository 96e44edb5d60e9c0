"""The driver's API: launching a kernel that `nvrtc` built for the CPU."""

import ctypes
import threading

from cupy.cuda import runtime

_Launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
_FAULTS = {
    1: "the parameters are not the size that the kernel takes",
    2: "threads wait for one that never comes",
    3: "a thread is not in the mask",
}
_lock = threading.Lock()  # A module has one set of fibres.


class CUDADriverError(RuntimeError):
    pass


def ctxGetCurrent():
    return getattr(runtime.thread, "device", -1) + 1


def launchKernel(function, *configuration):
    *shape, shared_bytes, _, parameters, extra = configuration
    assert ctxGetCurrent(), "the thread has no context"
    assert min(shape) > 0
    assert shape[0] < 2**31
    assert shape[1] < 2**16
    assert shape[3] * shape[4] <= 1024
    assert (shape[2], shape[5], shared_bytes, parameters) == (1, 1, 0, 0)
    buffer_tag, buffer, size_tag, size, end = (ctypes.c_int64 * 5).from_address(extra)
    assert (buffer_tag, size_tag, end) == (1, 2, 0)
    with _lock:
        dimensions = (ctypes.c_uint * 6)(*shape)
        fault = _Launch(function)(dimensions, buffer, ctypes.c_long.from_address(size))
    if fault:
        raise CUDADriverError(_FAULTS[fault])
