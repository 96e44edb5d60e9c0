"""Huge pages for arrays that are too small to fill one.

A model with hundreds of small tables reads rows all over their memory. On ordinary pages nearly
every such read waits for its address to be translated. So these arrays are cut, one after another,
from large mappings on huge pages. A freed array gives its pages back to the system at once, and its
addresses are not used again: a mapping goes when its last array has.
"""

import contextlib
import mmap
import threading
import weakref

import numpy as np

from embank_kernels.dtypes import UINT8, Array

HUGE_PAGE = 2 << 20
_MAPPING_BYTES = 32 * HUGE_PAGE


class Arena:
    """A bump allocator over large mappings. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pages: mmap.mmap | None = None
        self._next = 0

    def take(self, size: int) -> Array:
        """Zeroed bytes that start at a page, up to 64 MiB. Raises `OSError` if refused."""
        size += -size % mmap.PAGESIZE
        with self._lock:
            if self._pages is None or self._next + size > _MAPPING_BYTES:
                self._pages = _map()
                self._next = 0
            pages = self._pages
            start = self._next
            self._next += size
        raw = np.frombuffer(pages, UINT8, size, start)
        weakref.finalize(raw, _give_back, pages, start, size).atexit = False
        return raw


def _map() -> mmap.mmap:
    pages = mmap.mmap(-1, _MAPPING_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _give_back(pages: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Or the system would fill the gap again.
        pages.madvise(mmap.MADV_NOHUGEPAGE, start, size)
    pages.madvise(mmap.MADV_DONTNEED, start, size)
