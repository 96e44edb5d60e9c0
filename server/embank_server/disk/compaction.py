"""Compacting row files: copying the live rows of the emptiest file, so that it can be removed.

A background thread does so whenever a table's files take too much more than its live rows. It reads
the file under no lock, and appends each piece in a turn, leaving out the rows that have died
meanwhile.

Invariant: a row that has moved is marked as unsaved. So the next snapshot has its new address, and
only that snapshot removes the old file, which the listed one may still name.
"""

import logging
import threading
from collections.abc import Callable

from embank_kernels.errors import DataLoss, Error, about
from embank_server.disk.free_space import FreeSpace
from embank_server.state.row_cache import DiskTable
from embank_server.state.state import State
from embank_server.tables.row_files import RowFile, RowFiles
from embank_server.tables.stored_rows import RowLost

# These are multiples of the live rows' bytes.
_MOST_SHARE = 1.75  # What a table's files may take before one is compacted.
_MOST_SHARE_IF_SHORT = 1.125  # The same on a disk that is filling up.
_MOST_DEAD_SHARE = 0.25  # What dead files may take before a snapshot is taken to remove them.
_SLACK_BYTES = 4 << 20
_PIECE_BYTES = 4 << 20
_POLL_SECONDS, _RETRY_SECONDS = 0.05, 0.25
_logger = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


def rewrite(
    state: State, owner: DiskTable, file: RowFile, check_wanted: Callable[[], None]
) -> None:
    """Move all live rows out of a closed file, unless its table is dropped. Call under no lock.

    Raises `DataLoss` if a live row is damaged, and `ResourceExhausted` if the disk has no room.
    """
    table, cache, rows = owner
    try:
        for addresses, stored in rows.live_rows(file, _PIECE_BYTES):
            check_wanted()
            with state.changing, cache.writing:
                if state.tables.get(table.id) is not table:
                    return
                table.unsaved.note(rows.rewrite(addresses, stored))
        if file.live_bytes and (position := rows.left_in(file)) is not None:
            raise RowLost(file.damaged("a row in it has a wrong position"), position)
    except RowLost as lost:
        raise about(table.spec.label, lost.with_id(table.index)) from None


class Compaction:
    def __init__(self, state: State, files: RowFiles, room: FreeSpace) -> None:
        self._state = state
        self._files = files
        self._room = room
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def look(self) -> None:
        """Start the thread if there is a row file by now. One thread calls this and `close`."""
        if self._files.by_number and not self._thread:
            self._thread = threading.Thread(target=self._run, name="embank-compact", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()

    def close_dead_files(self) -> list[RowFile]:
        """Close and return the files without a live row, at a snapshot's moment.

        They may be removed once that snapshot is listed.
        """
        dead = self._dead_files()
        for file in dead:  # An empty one, which a failed write has left, is still open.
            file.is_open = False
        return dead

    def wants_snapshot(self, spare_bytes: int) -> bool:
        """Whether dead files take so much of the disk that a snapshot should remove them."""
        dead = sum(file.bytes for file in self._dead_files())
        live = sum(file.live_bytes for file in self._live_files())
        return dead > min(_MOST_DEAD_SHARE * live + _SLACK_BYTES, max(spare_bytes, 0))

    def compact_one(self) -> bool:
        """Compact the emptiest file of each table with too many dead rows. True if any had."""
        spare = self._room.spare_bytes()
        has_worked = False
        for owner in self._state.row_cache.disk_tables:
            files = [file for file in owner.rows.files if not file.is_damaged]
            live = sum(file.live_bytes for file in files)
            most = _MOST_SHARE * live + _SLACK_BYTES
            if spare < live // 4 + _SLACK_BYTES:
                most = _MOST_SHARE_IF_SHORT * live
            closed = [file for file in files if not file.is_open and file.live_bytes < file.bytes]
            if closed and sum(file.bytes for file in files) > most:
                emptiest = min(closed, key=lambda file: file.live_bytes / file.bytes)
                rewrite(self._state, owner, emptiest, self._check_open)
                has_worked = True
        return has_worked

    def _live_files(self) -> set[RowFile]:
        return {file for owner in self._state.row_cache.disk_tables for file in owner.rows.files}

    def _dead_files(self) -> list[RowFile]:
        files = self._files.by_number.values()
        live = self._live_files()
        return [file for file in files if file not in live]

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise _Stopped

    def _run(self) -> None:
        pause = 0.0
        last_failure = ""
        while not self._closing.wait(pause):
            try:
                pause = 0.0 if self.compact_one() else _POLL_SECONDS
            except _Stopped:
                return
            except DataLoss:  # It has been logged, and that file is left alone from now on.
                pause = _POLL_SECONDS
            except (Error, OSError) as error:
                if type(error).__name__ != last_failure:
                    _logger.warning("row files cannot be compacted for now: %s", error)
                pause = _RETRY_SECONDS
                last_failure = type(error).__name__
