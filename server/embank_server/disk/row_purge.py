"""A purge's work on row files: rewriting each file that has a dead row, which may be a deleted one.

Those files are *tainted*. Rewriting one takes room, and only a snapshot removes the emptied file.
So the work goes in *rounds* that fit on the disk, one before each snapshot. Until the last round,
each snapshot records that a purge is unfinished. A purge that is stuck, on a full disk or a damaged
row, therefore keeps no snapshot from being taken, and goes on after a restart.

Invariant: a purge counts as done only with a whole snapshot at whose moment no tainted file had a
live row.
"""

import time
from collections.abc import Callable

from embank_kernels.errors import DataLoss, Error
from embank_server.disk.compaction import rewrite
from embank_server.disk.free_space import FreeSpace
from embank_server.state.state import State
from embank_server.tables.row_files import RowFile

_RETRY_SECONDS = 30.0


class RowPurge:
    """The progress of the latest purge. Only the thread that is taking a snapshot changes it."""

    def __init__(self, state: State, room: FreeSpace) -> None:
        self._state = state
        self._room = room
        self.forget()

    def forget(self) -> None:
        """Start afresh, as when the shard's data has been replaced."""
        self.obstacle = ""  # Why the last round made no progress, if it made none.
        self._due = 0  # The purge that `_tainted` was listed for.
        self._tainted: set[int] = set()  # The files' numbers.
        self._retry_at = 0.0

    @property
    def is_worth_a_round(self) -> bool:
        """Whether there is a new purge, or the pause after a round that was stuck is over."""
        return self._due != self._state.purges.due or time.monotonic() >= self._retry_at

    @property
    def is_done(self) -> bool:
        """Whether a whole snapshot would now carry out every purge. Call in a turn."""
        if self._due != self._state.purges.due:
            return not self._live_files()
        return not any(file.number in self._tainted for file in self._live_files())

    def run_round(self, frees_files: bool, check_wanted: Callable[[], None]) -> None:
        """Rewrite the tainted files that fit in half of the spare room, or at least one.

        Call under no lock. `frees_files` says that the coming snapshot will remove dead files, so a
        lack of room is not yet an `obstacle`.
        """
        self._list_tainted()
        budget = self._room.spare_bytes() // 2
        has_rewritten = False
        self.obstacle = ""
        for owner in self._state.row_cache.disk_tables:
            for file in owner.rows.files:
                if file.number not in self._tainted or (has_rewritten and budget < file.live_bytes):
                    continue
                budget -= file.live_bytes
                try:
                    rewrite(self._state, owner, file, check_wanted)
                    has_rewritten = True
                except DataLoss as error:
                    self.obstacle = str(error)
                except Error as error:
                    if not frees_files:  # Otherwise the next round will have more room.
                        self.obstacle = str(error)
        if has_rewritten:  # There was progress. A lasting obstacle will stop a later round.
            self.obstacle = ""
        self._retry_at = time.monotonic() + _RETRY_SECONDS if self.obstacle else 0.0

    def _list_tainted(self) -> None:
        """List the files once for each purge.

        Rows that die later do not taint a file, or a table in training would never be done.
        """
        if self._due == (due := self._state.purges.due):
            return
        self._due = due
        self._tainted = set()
        for _, cache, rows in self._state.row_cache.disk_tables:
            with cache.writing:
                rows.close_newest()
                self._tainted |= {
                    file.number for file in rows.files if file.live_bytes < file.bytes
                }

    def _live_files(self) -> list[RowFile]:
        return [file for owner in self._state.row_cache.disk_tables for file in owner.rows.files]
