"""The directory of a table's row cache: which row is in which line, and which lines to evict.

It maps positions to lines and back, and has a stack of free lines. Eviction is CLOCK with a small
use count for each line. The arrays are on the host, and kernels find them through the table's
record: lookups count uses, and updates mark lines dirty.

Invariant: a line is either on the free stack, or holds one position, which maps back to it.
"""

import numpy as np

from embank_kernels.cpu import memory
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched.caching import choose_victims
from embank_kernels.dtypes import BOOL, INT32, INT64, UINT8, Array
from embank_kernels.records import Field

BYTES_A_LINE = 19  # Its position, its place on the free stack, and three bytes of flags and uses.
MOST_LINES = 2**31 - 2


class CacheLines:
    """Lookups only read it, and count uses. Lines change hands under the exclusive lock."""

    def __init__(self, most_positions: int, most_lines: int) -> None:
        self._lines = memory.allocate((0,), INT32, most_positions)  # Line plus one, or 0.
        self._positions = memory.allocate((0,), INT64, most_lines)  # -1 for a free line.
        self._uses = memory.allocate((0,), UINT8, most_lines)
        self._is_kept = memory.allocate((0,), BOOL, most_lines)  # Free, or pinned for a moment.
        self._free = memory.allocate((0,), INT64, most_lines)  # A stack.
        self.dirty = memory.allocate((0,), UINT8, most_lines)  # Whether the backing is behind.
        self.count = self.free = 0
        self._hand = 0

    def publish(self, record: Array) -> None:
        """Tell kernels where the arrays are now."""
        record[Field.LINES] = address_of(self._lines)
        record[Field.LINE_USES] = address_of(self._uses)
        record[Field.DIRTY_LINES] = address_of(self.dirty)

    def cover(self, capacity: int) -> None:
        """Make room for the positions below `capacity`. Call `publish` afterwards."""
        if capacity > len(self._lines):
            self._lines = memory.grow(self._lines, capacity)

    def of(self, positions: Array) -> Array:
        """The line of each position, or -1 if its row is not cached."""
        lines: Array = self._lines[positions].astype(INT64) - 1
        return lines

    def positions_in(self, lines: Array) -> Array:
        positions: Array = self._positions[lines]
        return positions

    def in_use(self, start: int, stop: int) -> Array:
        """The lines of this range that hold a row."""
        return start + np.flatnonzero(self._positions[start:stop] >= 0)

    def resize(self, count: int) -> None:
        """Change the number of lines. New ones are free, and those that go must be."""
        if count < self.count:
            free = self._free[: self.free]
            free = free[free < count]
            self.free = len(free)
            self._free[: self.free] = free
        self._positions = memory.grow(self._positions, count)
        self._uses = memory.grow(self._uses, count)
        self._is_kept = memory.grow(self._is_kept, count)
        self._free = memory.grow(self._free, count)
        self.dirty = memory.grow(self.dirty, count)
        added = np.arange(count - 1, self.count - 1, -1, dtype=INT64)
        self.count = count
        self._mark_free(added)

    def victims(self, wanted: int, pinned: Array) -> Array:
        """Choose up to `wanted` lines to evict, none of them `pinned`. Lookups may go on."""
        self._is_kept[pinned] = True
        victims, self._hand = choose_victims(self._uses, self._is_kept, self._hand, wanted)
        self._is_kept[pinned] = self._is_kept[victims] = False
        return victims

    def assign(self, positions: Array) -> Array:
        """Give a free line to each of these distinct positions, which have none."""
        assert len(positions) <= self.free
        self.free -= len(positions)
        lines = self._free[self.free : self.free + len(positions)][::-1].copy()
        self._lines[positions] = lines + 1
        self._positions[lines] = positions
        self._is_kept[lines] = False
        return lines

    def release(self, lines: Array) -> None:
        """Free distinct lines that are in use. A dirty line's row is discarded."""
        self._lines[self._positions[lines]] = 0
        self._mark_free(lines[::-1])

    def _mark_free(self, lines: Array) -> None:
        self._positions[lines] = -1
        self._is_kept[lines] = True
        self._uses[lines] = self.dirty[lines] = 0
        self._free[self.free : self.free + len(lines)] = lines
        self.free += len(lines)
