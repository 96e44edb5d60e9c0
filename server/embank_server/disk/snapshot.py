"""Writing the state as it was at one moment, while changes go on: copy-on-write by row.

The moment is fixed under the exclusive lock, where everything but the rows is captured and each
table gets a watcher. A thread then copies the rows in order, a piece at a time under the shared
lock, and writes each piece without the lock. A change that is about to touch rows which the thread
has not reached calls the watcher, which copies them first. Those copies are queued for the thread.
If the queue or the shard's memory is full, the change writes them itself.

A watcher costs Python for each table of each push. So where it can, a table also gets a `Stash`,
which one kernel fills for all the tables of a push, and which the thread empties when half full.

Invariant: each wanted position that existed at the moment is claimed exactly once, by the thread
or by a change, and is copied before anything alters it. Claims cannot race, since the thread makes
them under the shared lock and changes under the exclusive one. Positions that a table gains later
are left to the log.

A failure to copy fails the snapshot and never the change, which is in the log already.
"""

import collections
import functools
import threading
from collections.abc import Callable, Mapping

import numpy as np

from embank_kernels.cpu.batched import counting
from embank_kernels.cpu.bits import Bits
from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.errors import ResourceExhausted
from embank_kernels.records import Field
from embank_server.disk.frames import FrameWriter
from embank_server.disk.sections import (
    END,
    Section,
    capture,
    capture_rows,
    rows_section,
    version_for,
    write_section,
)
from embank_server.disk.stash import Stash, may_have_stash, rows_within, stashed_row_bytes
from embank_server.state.state import State
from embank_server.tables.table import Table

_PIECE_BYTES = 2 << 20  # Copied under one hold of the lock.
_SEARCHED_AT_ONCE = 1 << 18  # Positions, where few are wanted.
_BOOKKEEPING_BYTES = 32  # About what the index adds to each row: its id, time and position.
_MOST_WAITING_BYTES = 64 << 20  # Past this, a change writes its copies itself.
_FREE_TO_STASHES = 16  # Stashes take at most this part of the memory that is to spare.
_MOST_STASHES_AT_ONCE = 32  # That are emptied under one hold of the lock.
# Sync this often, or a backlog of the snapshot's dirty pages would stall writes to the log.
_SYNC_BYTES = 32 << 20
_BITS = np.array([1 << bit for bit in range(8)], UINT8)


class Abandoned(Exception):
    """The snapshot is no longer wanted, through no fault of the disk."""


class _Copy:
    """Which rows of one table the snapshot has, or does not want."""

    def __init__(self, table: Table, wanted: Bits | None) -> None:
        """`wanted` has the positions to write, or is `None` for all."""
        self.table = table
        self.id = table.id
        self.capacity = table.index.capacity
        self.piece_rows = max(1, _PIECE_BYTES // (table.spec.row_bytes + _BOOKKEEPING_BYTES))
        self.cursor = 0  # All positions before this are claimed.
        self.claimed = np.zeros(-(-self.capacity // 8), UINT8)  # Also set if it is not wanted.
        self.stash: Stash | None = None
        self._searched = self.piece_rows
        if wanted:
            np.invert(wanted.words.view(UINT8)[: len(self.claimed)], out=self.claimed)
            self._searched = max(self.piece_rows, _SEARCHED_AT_ONCE)

    def claim(self, positions: Array) -> Array:
        """Claim those of these distinct positions that are yet to be copied, and return them."""
        positions = self._unmarked(positions[positions >= self.cursor])
        np.bitwise_or.at(self.claimed, positions >> 3, _BITS[positions & 7])
        return np.sort(positions)

    def claim_piece(self) -> Array:
        """As `claim`, for the piece at the cursor."""
        start = self.cursor
        stop = min(start + self._searched, self.capacity)
        bits = np.unpackbits(self.claimed[start >> 3 : -(-stop // 8)], bitorder="little")
        positions = start + np.flatnonzero(bits[start & 7 :][: stop - start] == 0)
        is_full = len(positions) > self.piece_rows
        self.cursor = int(positions[self.piece_rows]) if is_full else stop
        whole, rest = divmod(self.cursor, 8)
        self.claimed[start >> 3 : whole] = 0xFF
        self.claimed[whole : whole + 1] |= (1 << rest) - 1
        return positions[: self.piece_rows]

    def take_stashed(self) -> list[Section]:
        """Empty the stash, if it has any rows."""
        if self.stash is None or not self.stash.count:
            return []
        return [rows_section(self.id, *self.stash.take())]

    def _unmarked(self, positions: Array) -> Array:
        positions = positions[positions < self.capacity]
        unmarked: Array = positions[self.claimed[positions >> 3] & _BITS[positions & 7] == 0]
        return unmarked


class Snapshot:
    """Make one under the shard's exclusive lock, which fixes its moment. Then `write` it."""

    def __init__(self, state: State, file: FrameWriter, wanted: Mapping[Table, Bits]) -> None:
        """Of the tables in `wanted` it has only those positions."""
        self._state = state
        self._file = file
        self._synced = 0
        self._copies = collections.deque(
            _Copy(table, wanted.get(table)) for table in state.all_tables()
        )
        self._records = np.array([copy.table.record_address for copy in self._copies], INT64)
        self._version = version_for(state)
        self._opening = capture(state)  # These go before any rows.
        self._waiting = collections.deque[Section]()  # Rows that changes have copied.
        self._writing = threading.Lock()
        self._failure: Exception | None = None
        self._seen_mark = state.history.mark
        for copy in self._copies:
            copy.table.watcher = functools.partial(self._before_change, copy)

    def write(self, check_wanted: Callable[[], None], let_changes_in: Callable[[], None]) -> None:
        """Write the snapshot. Call in a turn, without the exclusive lock.

        `let_changes_in` ends the turn, and may be called twice. `check_wanted` raises `Abandoned`.
        """
        memory = self._state.memory
        try:
            self._add_stashes()
            # Held gradients stay in memory until they are written, beside those of later steps.
            if sum(section.bytes for section in self._opening) <= _MOST_WAITING_BYTES:
                let_changes_in()
            self._file.raise_version(self._version)
            self._append()
            let_changes_in()
            while self._copies:
                self._write_table(self._copies[0], check_wanted)
                self._finish_table()
            self._catch_up()
            self._raise_failure()
            self._append(END)
        finally:
            with self._state.lock.shared:
                for copy in self._copies:
                    copy.table.watcher = None
            memory.give_back_from_snapshot(memory.in_snapshot)

    def _add_stashes(self) -> None:
        """They take up to half of the queue's room, and none that the tables may soon need."""
        memory = self._state.memory
        spare = memory.limit - memory.used - 2 * _MOST_WAITING_BYTES
        if self._state.device.name != "cpu" or spare <= 0:
            return
        most = min(_MOST_WAITING_BYTES // 2, spare // _FREE_TO_STASHES)
        copies = [copy for copy in self._copies if may_have_stash(copy.table)]
        share = min(most // max(len(copies), 1), _PIECE_BYTES)
        rooms = {copy: room for copy in copies if (room := rows_within(copy.table, share))}
        size = sum(room * stashed_row_bytes(copy.table) for copy, room in rooms.items())
        try:
            memory.take_for_snapshot(size)
        except ResourceExhausted:
            return
        for copy, room in rooms.items():
            copy.stash = Stash(copy.table, copy.claimed, room)

    def _write_table(self, copy: _Copy, check_wanted: Callable[[], None]) -> None:
        while copy.cursor < copy.capacity:
            with self._state.lock.shared, self._state.device.call():
                check_wanted()
                self._raise_failure()
                self._check_no_large_drop()
                positions = copy.claim_piece()
                sections = self._take_half_full_stashes()
                if len(positions):
                    sections.append(capture_rows(copy.table, copy.id, positions))
                if copy.cursor == copy.capacity:  # All is claimed, so no row will follow these.
                    sections += copy.take_stashed()
            self._catch_up()
            self._append(*sections)
            if self._file.size > self._synced + _SYNC_BYTES:
                self._synced = self._file.size
                self._file.sync()

    def _finish_table(self) -> None:
        with self._state.lock.shared:
            copy = self._copies.popleft()
            copy.table.watcher = None
        if copy.stash:
            self._state.memory.give_back_from_snapshot(copy.stash.bytes)

    def _take_half_full_stashes(self) -> list[Section]:
        """About a piece's worth at most, so that the lock is held briefly."""
        records = self._records[-len(self._copies) :]
        rooms, counts = counting.read_fields(records, Field.STASH_ROOM, 2).T
        sections: list[Section] = []
        size = 0
        for number in np.flatnonzero(2 * counts > rooms)[:_MOST_STASHES_AT_ONCE].tolist():
            sections += self._copies[number].take_stashed()
            size += sections[-1].bytes
            if size >= _PIECE_BYTES:
                break
        return sections

    def _before_change(self, copy: _Copy, positions: Array) -> None:
        """Copy rows before a change. It is logged already, so an error fails only the snapshot."""
        if self._failure:
            return
        try:
            positions = copy.claim(distinct(np.ascontiguousarray(positions, INT64))[0])
            for start in range(0, len(positions), copy.piece_rows):
                piece = positions[start : start + copy.piece_rows]
                section = capture_rows(copy.table, copy.id, piece)
                if not self._set_aside(section):
                    self._append(section)
        except Exception as failure:
            self._failure = failure

    def _set_aside(self, section: Section) -> bool:
        """Queue copied rows for the snapshot's thread. False if there is no room for them."""
        memory = self._state.memory
        if memory.in_snapshot + section.bytes > _MOST_WAITING_BYTES:
            return False
        try:
            memory.take_for_snapshot(section.bytes)
        except ResourceExhausted:
            return False
        self._waiting.append(section)
        return True

    def _catch_up(self) -> None:
        """Write the rows that are queued now. Changes may queue more meanwhile."""
        for _ in range(len(self._waiting)):
            section = self._waiting.popleft()
            self._append(section)
            self._state.memory.give_back_from_snapshot(section.bytes)

    def _append(self, *more: Section) -> None:
        with self._writing:
            sections = [*self._opening, *more]
            self._opening = []
            for each in sections:
                write_section(self._file, each)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _check_no_large_drop(self) -> None:
        """Give up rather than pin a large dropped table, whose memory the shard counts as free."""
        if self._seen_mark != self._state.history.mark:
            self._seen_mark = self._state.history.mark
            tables = self._state.tables
            kept = sum(
                copy.table.snapshot_bytes for copy in self._copies if copy.table.id not in tables
            )
            if kept > _MOST_WAITING_BYTES:
                raise Abandoned
