"""Storage for rows, and how much memory this process may use.

A table must grow without copying, and random reads of it need huge pages. So `allocate` reserves
addresses for the most rows that an array may get, which costs no memory until they are written, and
`grow` only returns a longer view. Arrays of a fixed, middling size share the huge pages of an
`Arena`, and small ones come from NumPy.

Invariant: an array's `base` is its whole reservation, by which `grow` knows how far it may go.
"""

import contextlib
import itertools
import math
import mmap
import os
import sys
import threading
import weakref

import numpy as np

from embank_kernels.cpu.arena import HUGE_PAGE, Arena
from embank_kernels.cpu.control_groups import memory_limits
from embank_kernels.dtypes import UINT8, Array, DType
from embank_kernels.errors import ResourceExhausted
from embank_kernels.jit.builder import CACHE_LINE

_LEAST_IN_ARENA = 64 << 10  # The arena rounds up to whole pages.
_arena = Arena()
# Arrays that grow together start at different offsets in a huge page. Otherwise they would cross
# page boundaries together, and one push would take all their page faults. A step near the golden
# section of a page spreads the offsets evenly.
_staggers = itertools.count(step=49 << 14)
# Arrays that are made together also start at different cache lines of 4 KiB. An update reads the
# same row of each, and AMD's first cache cannot hold two lines that agree in that place and in a
# hash of the higher bits. At some sizes of table all of them would, for four times the time.
_shifts = itertools.count(step=25 * CACHE_LINE)
_SHIFTS_WITHIN = 4096
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE; in mmap from Python 3.13


class _Growable:
    """A mapping whose array may grow. The huge page that has the array's end is resident whole."""

    def __init__(self, pages: mmap.mmap, end: int) -> None:
        self.pages = weakref.ref(pages)
        self.end = end  # Of the array, within the mapping.
        self.has_huge_pages = True


_growable: dict[int, _Growable] = {}  # By the mapping's address.
_growing = threading.Lock()


def total_memory() -> int:
    """The machine's memory, or the limit of the process's control group if that is lower."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *memory_limits()])


def allocate(shape: tuple[int, ...], dtype: DType, most_rows: int = 0) -> Array:
    """Zeroed rows, aligned, and on huge pages: random reads otherwise wait on address translation.

    Addresses for `most_rows` are set aside, which costs no memory until they are written.
    """
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    size = max(shape[0], most_rows) * row_bytes
    shift = next(_shifts) % _SHIFTS_WITHIN
    if _LEAST_IN_ARENA <= size < HUGE_PAGE and most_rows <= shape[0]:
        with contextlib.suppress(OSError):
            return _view(_arena.take(shift + size), shift, shape, dtype)
    if size < HUGE_PAGE:
        raw = np.zeros(size + CACHE_LINE, UINT8)
        return _view(raw, -raw.ctypes.data % CACHE_LINE, shape, dtype)
    stagger = shift + (next(_staggers) % HUGE_PAGE if most_rows > shape[0] else 0)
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
            if most_rows > shape[0]:
                _growable[raw.ctypes.data] = _Growable(
                    pages, start + stagger + shape[0] * row_bytes
                )
                weakref.finalize(raw, _growable.pop, raw.ctypes.data, None).atexit = False
    return _view(raw, start + stagger, shape, dtype)


def grow(array: Array, rows: int) -> Array:
    """A longer view if `allocate` set enough addresses aside, and a copy otherwise.

    With fewer rows it frees the rest, which need not come back as zeros.
    """
    shape = (rows, *array.shape[1:])
    raw = array.base
    assert isinstance(raw, np.ndarray)
    start = array.ctypes.data - raw.ctypes.data
    if (end := start + math.prod(shape) * array.itemsize) <= len(raw):
        if growable := _growable.get(raw.ctypes.data):
            with _growing:
                if rows < len(array):
                    _free_beyond(growable, end)
                growable.end = max(growable.end, end)
        return _view(raw, start, shape, array.dtype)
    larger = allocate(shape, array.dtype, 2 * rows)
    larger[: len(array)] = array
    return larger


def _free_beyond(growable: _Growable, end: int) -> None:
    start = end + -end % mmap.PAGESIZE
    if (pages := growable.pages()) and start < len(pages):
        pages.madvise(mmap.MADV_DONTNEED, start, growable.end - end + HUGE_PAGE)
    growable.end = end


def trim_ends() -> None:
    """Free what lies past the end of each growing array, which grows on small pages from now on."""
    for growable in _growable.copy().values():
        pages = growable.pages()
        if pages is None or not growable.has_huge_pages or growable.end < HUGE_PAGE:
            continue
        with _growing, contextlib.suppress(OSError):
            growable.has_huge_pages = False
            end = growable.end + -growable.end % mmap.PAGESIZE
            if end < len(pages):
                pages.madvise(mmap.MADV_NOHUGEPAGE, end)
                pages.madvise(mmap.MADV_DONTNEED, end, HUGE_PAGE)


def _view(raw: Array, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
    return np.ndarray(shape, dtype, raw, start)
