"""Storage for rows, and how much memory this process may use."""

import contextlib
import itertools
import math
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from embank_kernels.cpu.arena import HUGE_PAGE, Arena
from embank_kernels.dtypes import UINT8, Array, DType
from embank_kernels.errors import ResourceExhausted
from embank_kernels.jit.builder import CACHE_LINE

_LEAST_IN_ARENA = 64 << 10  # The arena rounds up to whole pages.
_arena = Arena()
# Arrays that grow together start at different offsets in a huge page. Otherwise they would cross
# page boundaries together, and one push would take all their page faults. A step near the golden
# section of a page spreads the offsets evenly.
_staggers = itertools.count(step=49 << 14)
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE; in mmap from Python 3.13
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def allocate(shape: tuple[int, ...], dtype: DType, most_rows: int = 0) -> Array:
    """Zeroed rows, aligned, and on huge pages: random reads otherwise wait on address translation.

    Addresses for `most_rows` are set aside, which costs no memory until they are written.
    """
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    size = max(shape[0], most_rows) * row_bytes
    if _LEAST_IN_ARENA <= size < HUGE_PAGE and most_rows <= shape[0]:
        with contextlib.suppress(OSError):
            return _view(_arena.take(size), 0, shape, dtype)
    if size < HUGE_PAGE:
        raw = np.zeros(size + CACHE_LINE, UINT8)
        return _view(raw, -raw.ctypes.data % CACHE_LINE, shape, dtype)
    stagger = next(_staggers) % HUGE_PAGE if most_rows > shape[0] else 0
    size += stagger
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        pages = mmap.mmap(-1, size + HUGE_PAGE, flags=flags)
    except (OSError, OverflowError) as error:
        if most_rows > shape[0]:
            return allocate(shape, dtype)
        raise ResourceExhausted(f"the system refused {size} bytes of memory: {error}") from None
    raw = np.frombuffer(pages, UINT8)
    start = -raw.ctypes.data % HUGE_PAGE
    # A table that may grow starts on small pages, so that a few rows do not take a huge one.
    small = HUGE_PAGE if shape[0] * row_bytes < HUGE_PAGE else 0
    if hasattr(mmap, "MADV_HUGEPAGE") and size > small:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start + small, size - small)
    return _view(raw, start + stagger, shape, dtype)


def grow(array: Array, rows: int) -> Array:
    """A longer view if `allocate` set enough addresses aside, and a copy otherwise."""
    shape = (rows, *array.shape[1:])
    raw = array.base
    assert isinstance(raw, np.ndarray)
    start = array.ctypes.data - raw.ctypes.data
    if start + math.prod(shape) * array.itemsize <= len(raw):
        return _view(raw, start, shape, array.dtype)
    larger = allocate(shape, array.dtype, 2 * rows)
    larger[: len(array)] = array
    return larger


def _view(raw: Array, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.ndarray(shape, dtype, raw, start)
