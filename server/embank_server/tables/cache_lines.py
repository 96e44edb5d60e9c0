"""Which row is in which line of a table's cache, and which lines to give up. All on the host."""

import numpy as np

from embank_kernels.cpu import memory
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched.caching import choose_victims
from embank_kernels.dtypes import BOOL, INT32, INT64, UINT8, Array
from embank_kernels.records import Field

BYTES_A_LINE = 19
MOST_LINES = 2**31 - 2


class CacheLines:
    """Lookups only read it, and count uses. All else is done under the exclusive lock."""

    def __init__(self, most_positions: int, most_lines: int) -> None:
        self._lines = memory.allocate((0,), INT32, most_positions)  # Each plus one, or 0.
        self._positions = memory.allocate((0,), INT64, most_lines)  # -1 for a free line.
        self._uses = memory.allocate((0,), UINT8, most_lines)
        self._is_kept = memory.allocate((0,), BOOL, most_lines)  # Free, or pinned for a moment.
        self._free = memory.allocate((0,), INT64, most_lines)  # A stack.
        self.dirty = memory.allocate((0,), UINT8, most_lines)  # Whether the backing is behind.
        self.count = self.free = 0
        self._hand = 0

    def publish(self, record: Array) -> None:
        record[Field.LINES] = address_of(self._lines)
        record[Field.LINE_USES] = address_of(self._uses)
        record[Field.DIRTY_LINES] = address_of(self.dirty)

    def cover(self, capacity: int) -> None:
        """Take positions up to this."""
        if capacity > len(self._lines):
            self._lines = memory.grow(self._lines, capacity)

    def of(self, positions: Array) -> Array:
        """Each one's line, or -1."""
        lines: Array = self._lines[positions].astype(INT64) - 1
        return lines

    def positions_in(self, lines: Array) -> Array:
        positions: Array = self._positions[lines]
        return positions

    def in_use(self, start: int, stop: int) -> Array:
        return start + np.flatnonzero(self._positions[start:stop] >= 0)

    def resize(self, count: int) -> None:
        """The lines that go must be free."""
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
        """Up to so many lines in use, none of them pinned. Lookups may go on meanwhile."""
        self._is_kept[pinned] = True
        victims, self._hand = choose_victims(self._uses, self._is_kept, self._hand, wanted)
        self._is_kept[pinned] = self._is_kept[victims] = False
        return victims

    def assign(self, positions: Array) -> Array:
        """Free lines, for distinct positions that have none."""
        assert len(positions) <= self.free
        self.free -= len(positions)
        lines = self._free[self.free : self.free + len(positions)][::-1].copy()
        self._lines[positions] = lines + 1
        self._positions[lines] = positions
        self._is_kept[lines] = False
        return lines

    def release(self, lines: Array) -> None:
        """Free distinct lines that are in use, whatever they hold."""
        self._lines[self._positions[lines]] = 0
        self._mark_free(lines[::-1])

    def _mark_free(self, lines: Array) -> None:
        self._positions[lines] = -1
        self._is_kept[lines] = True
        self._uses[lines] = self.dirty[lines] = 0
        self._free[self.free : self.free + len(lines)] = lines
        self.free += len(lines)
