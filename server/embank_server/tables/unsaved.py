"""Which positions of a table have changed since a snapshot's moment.

Updates set the bits in a kernel, which finds them through the table's record. All else that alters
a position tells the table's watcher first, and sets its bit on the way.

Unlike a `Tracker` it has one reader, so it takes a bit for each position and no more.
"""

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.bits import Bits
from embank_kernels.dtypes import INT64, Array
from embank_kernels.records import Field


class Unsaved:
    """Used only while no other change can run. It notes nothing before the first `restart`."""

    def __init__(self, record: Array) -> None:
        self.bits: Bits | None = None
        self._record = record

    def restart(self, bits: Bits) -> Bits | None:
        """Note changes in these empty bits from now on, and return the bits used so far."""
        last = self.bits
        self.bits = bits
        self.cover(int(self._record[Field.ALLOCATED]))
        return last

    def cover(self, end: int) -> None:
        """Let updates mark the positions below `end`."""
        if bits := self.bits:
            bits.cover(end)
            self._record[Field.UNSAVED] = address_of(bits.words)
            self._record[Field.UNSAVED_WORDS] = len(bits.words)

    def note(self, positions: Array) -> None:
        """Mark positions as changed. They are below the capacity, so the bits do not move."""
        if self.bits:
            self.bits.add(np.ascontiguousarray(positions, INT64))
