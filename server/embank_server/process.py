"""The allocator, resident memory and open files of the process, for `embank-server` alone."""

import contextlib
import ctypes
import resource
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.


def keep_freed_buffers() -> None:
    """Have glibc reuse the megabyte buffers of calls, which it would map and fault in anew."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
        mallopt(_ARENA_MAX, 1)


def trim_freed_buffers() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def resident_bytes() -> int:
    """0 where the system does not tell."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as sizes:
            return int(sizes.read(256).split()[1]) * resource.getpagesize()
    except OSError:
        return 0


def allow_many_connections() -> None:
    """Raise the soft limit on open files, usually 1,024: each trainer has several connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
