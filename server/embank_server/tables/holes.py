"""The positions that deleted rows leave in a table that does not evict.

Rows never move, so a scan meets each one once. New rows fill the lowest holes first, which makes
the choice a function of the set alone: a snapshot has no order to keep.
"""

import weakref

import numpy as np

from embank_kernels.cpu.bits import Bits
from embank_kernels.dtypes import BOOL, INT64, Array
from embank_kernels.records import Field


class Holes:
    """It takes no memory until the first delete, and then a bit for each position."""

    def __init__(self, record: Array) -> None:
        self._record = record  # Kernels leave new rows to Python while there are holes.
        self._bits: Bits | None = None
        self._start = 0  # No hole is below this, so filling many takes one pass in all.
        self._refills: weakref.WeakSet[Bits] = weakref.WeakSet()

    @property
    def count(self) -> int:
        return int(self._record[Field.HOLES])

    def at(self, positions: Array) -> Array:
        """Whether each position is a hole."""
        return self._bits.has(positions) if self._bits else np.zeros(len(positions), BOOL)

    def lowest(self, most: int) -> Array:
        most = min(most, self.count)
        return self._bits.lowest(most, self._start) if self._bits and most else np.empty(0, INT64)

    def add(self, positions: Array) -> None:
        self._bits = self._bits or Bits()
        self._bits.add(positions)
        self._start = int(positions.min(initial=self._start))
        self._record[Field.HOLES] += len(positions)

    def fill(self, positions: Array) -> None:
        """Remove the holes that `lowest` has just returned."""
        if self._bits and len(positions):
            self._bits.discard_lowest(positions)
            self._start = int(positions[-1])
            self._record[Field.HOLES] -= len(positions)
            for refills in self._refills:
                refills.add(positions)

    def report_refills(self, refills: Bits) -> None:
        """Add each hole that is filled to this set, for as long as the caller keeps it."""
        self._refills.add(refills)
