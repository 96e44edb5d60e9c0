"""Room that growing tables hold on a GPU beyond their rows.

A table on a GPU grows by copying, so it takes an eighth more than it needs. That room counts
against the limit, but never causes a refusal: it is granted only from what is free, and given up
again when rows or held gradients need it. So the whole limit is usable, and a log that was accepted
can be replayed, whatever room was taken the first time.

Invariant: between changes, the tables with their spare room are within the limit.
"""

import contextlib
from collections.abc import Callable, Sequence

from embank_kernels.errors import ResourceExhausted
from embank_server.tables.table import Table


class SpareRoom:
    """Used by one change at a time."""

    def __init__(self) -> None:
        self.most_bytes = 0  # An upper bound, since kernels fill spare rows without telling.

    def grant(self, wanted: int, free: int) -> int:
        """The spare bytes that a table gets, of the `free` ones. Half stays for other tables."""
        granted = max(0, min(wanted, (free - self.most_bytes) // 2))
        self.most_bytes += granted
        return granted

    def fit(self, tables: Sequence[Table], free: int, shrink: Callable[[Table], None]) -> None:
        """Have the tables with most spare room give it up, until the rest is at most `free`."""
        self.most_bytes = sum(table.spare_bytes for table in tables)
        # Only these may shrink: a row cache, for one, can have more lines than its table has rows.
        with_room = [table for table in tables if table.spare_bytes > 0]
        for table in sorted(with_room, key=lambda table: -table.spare_bytes):
            if self.most_bytes <= max(free, 0):
                return
            before = table.spare_bytes
            # Shrinking copies the arrays, which may be refused. The next change tries again.
            with contextlib.suppress(ResourceExhausted):
                shrink(table)
                self.most_bytes -= before
