"""The allocator, resident memory, threads and open files of the `embank-server` process."""

import contextlib
import ctypes
import resource
import sys

# From glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
_FUTEX_HASH, _SET_SLOTS = 78, 1  # From Linux's prctl.h.
_FUTEX_SLOTS = 8192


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
    """The process's resident memory, or 0 where the system does not tell."""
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


def allow_many_threads() -> None:
    """Enlarge the kernel's futex table, since each stream has a thread that waits.

    Since 6.17, Linux sizes that hash table by the number of cores, so each wake-up would search
    through hundreds of threads. Older kernels refuse the call.
    """
    if sys.platform == "linux":
        arguments = map(ctypes.c_ulong, (_SET_SLOTS, _FUTEX_SLOTS, 0, 0))
        ctypes.CDLL(None).prctl(_FUTEX_HASH, *arguments)
