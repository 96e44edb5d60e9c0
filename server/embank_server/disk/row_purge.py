"""A purge's work on row files: rewriting each that has a dead row, which may be of a deleted id.

Only a snapshot removes the files that this empties, so it goes in *rounds* that fit on the disk,
one before each snapshot. Those snapshots are as any other, but say that a purge is unfinished. So a
purge that cannot be carried out keeps no snapshot from being taken, and outlasts a restart.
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
    """One snapshot at a time uses it."""

    def __init__(self, state: State, room: FreeSpace) -> None:
        self._state = state
        self._room = room
        self.forget()

    def forget(self) -> None:
        self.obstacle = ""  # Why the last round came no further.
        self._due = 0  # The purge that `_tainted` was listed for.
        self._tainted: set[int] = set()  # The files' numbers.
        self._retry_at = 0.0

    @property
    def is_worth_a_round(self) -> bool:
        return self._due != self._state.purges.due or time.monotonic() >= self._retry_at

    @property
    def is_done(self) -> bool:
        """With changes kept out: whether a whole snapshot would now carry out every purge."""
        if self._due != self._state.purges.due:
            return not self._live_files()
        return not any(file.number in self._tainted for file in self._live_files())

    def run_round(self, frees_files: bool, check_wanted: Callable[[], None]) -> None:
        """Under no lock. `frees_files` says whether the snapshot will make room in any case."""
        self._list_tainted()
        budget, has_rewritten, self.obstacle = self._room.spare_bytes() // 2, False, ""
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
        if has_rewritten:  # The next round meets it again, if it is still there.
            self.obstacle = ""
        self._retry_at = time.monotonic() + _RETRY_SECONDS if self.obstacle else 0.0

    def _list_tainted(self) -> None:
        """Rows that die later may stay, or a table that is in training would never be done."""
        if self._due == (due := self._state.purges.due):
            return
        self._due, self._tainted = due, set()
        for _, cache, rows in self._state.row_cache.disk_tables:
            with cache.writing:
                rows.close_newest()
                self._tainted |= {
                    file.number for file in rows.files if file.live_bytes < file.bytes
                }

    def _live_files(self) -> list[RowFile]:
        return [file for owner in self._state.row_cache.disk_tables for file in owner.rows.files]
