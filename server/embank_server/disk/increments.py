"""Deciding which rows a snapshot has to write, and which earlier snapshots keep the others.

A snapshot always has all of the shard's state but the rows. Of a large table it may have only the
positions that have changed since the last one. The manifest then lists earlier snapshots as
*segments*, and says for each such table which of them last had all its rows. Once segments take
too much of the disk, or a purge is due, a snapshot is whole again and replaces them all.

Invariant: each position of a table is either noted as unsaved, in the table or in its `_Saved`, or
beyond the saved capacity, or stands in the listed files as it does in memory. A snapshot that fails
changes none of that.
"""

import weakref
from dataclasses import dataclass

from embank_kernels.cpu.bits import Bits
from embank_server.disk.folder import Folder
from embank_server.state.state import State
from embank_server.tables.table import Table

_LEAST_TABLE_BYTES = 1 << 20  # A smaller one is always written whole, and pays for no bits.
_MOST_CHANGED_SHARE = 0.5
_MOST_BYTES_TO_TABLES = 1.5  # Of the listed snapshots, beside which a whole one must fit.
_MOST_SEGMENTS = 64


@dataclass
class _Saved:
    """A table as the listed files have it."""

    id: int
    since: int  # The last snapshot that had all its rows.
    capacity: int
    unsaved: Bits | None = None  # Changes taken from the table by a snapshot that is not listed.


_SavedTables = weakref.WeakKeyDictionary[Table, _Saved]


class Increment:
    """One snapshot. Make it under no lock, and call `begin` at the snapshot's moment."""

    def __init__(self, state: State, saved: _SavedTables, partial: set[int], number: int) -> None:
        self._state = state
        self._saved = saved
        self._partial = partial
        self._number = number
        self.after = _SavedTables()  # Once it is listed.
        self.since: dict[int, int] = {}  # For the manifest.
        self._fresh = weakref.WeakKeyDictionary(
            {table: _bits_for(table) for table in state.all_tables() if _is_large(state, table)}
        )

    def begin(self, must_be_whole: bool) -> dict[Table, Bits]:
        """Start noting changes afresh, and return the positions to write of each partial table.

        Call under the exclusive lock. A table that is not in the result is written whole.
        """
        wanted = {}
        for table in self._state.all_tables():
            if table not in self._fresh:  # It is small, or has only just come.
                continue
            capacity = table.index.capacity
            since = self._number
            fresh = self._fresh.pop(table)
            fresh.cover(capacity)
            changed = table.unsaved.restart(fresh)
            if changed and (saved := self._saved.get(table)):
                if saved.unsaved:
                    changed.update(saved.unsaved)
                changed.add_range(saved.capacity, capacity)
                saved.unsaved = changed
                if saved.id == table.id and table.id in self._partial and not must_be_whole:
                    wanted[table] = changed
                    since = self.since[table.id] = saved.since
            self.after[table] = _Saved(table.id, since, capacity)
        return wanted


class Increments:
    """What the listed snapshots hold of each large table. One snapshot at a time uses it."""

    def __init__(self, state: State, folder: Folder) -> None:
        self._state = state
        self._folder = folder
        self._saved = _SavedTables()

    def resume(self) -> None:
        """Start noting changes. Call in recovery, between the snapshot and the log."""
        manifest = self._folder.manifest
        self._saved = _SavedTables()
        for table in self._state.all_tables():
            if _is_large(self._state, table):
                table.unsaved.restart(_bits_for(table))
                since = manifest.since.get(table.id, manifest.snapshot)
                self._saved[table] = _Saved(table.id, since, table.index.capacity)

    def plan(self, number: int, must_be_whole: bool) -> Increment:
        """Choose the tables that the next snapshot writes in part. Its sizes are estimates."""
        partial = set() if must_be_whole else self._worth_writing_in_part()
        return Increment(self._state, self._saved, partial, number)

    def adopt(self, increment: Increment) -> None:
        """Build on this snapshot from now on. Call once the manifest lists it."""
        self._saved = increment.after

    def _worth_writing_in_part(self) -> set[int]:
        partial: dict[int, int] = {}  # By id, each one's `since`.
        whole_bytes = written_bytes = 0
        for table in self._state.all_tables():
            share = 1.0
            if (saved := self._saved.get(table)) and saved.id == table.id:
                share = _changed_share(table, saved)
                if share <= _MOST_CHANGED_SHARE:
                    partial[table.id] = saved.since
            whole_bytes += table.snapshot_bytes
            written_bytes += int(table.snapshot_bytes * (share if table.id in partial else 1))
        folder = self._folder
        segments = folder.manifest.segments_for(partial)
        kept_bytes = folder.bytes_of_snapshots(segments)
        fits = kept_bytes + written_bytes <= _MOST_BYTES_TO_TABLES * whole_bytes
        return set(partial) if fits and len(segments) <= _MOST_SEGMENTS else set()


def _is_large(state: State, table: Table) -> bool:
    """A table's capacity never falls, so one that is large stays so."""
    size = table.index.capacity * table.spec.row_bytes
    return not state.config.whole_snapshots and size >= _LEAST_TABLE_BYTES


def _bits_for(table: Table) -> Bits:
    bits = Bits()
    bits.cover(table.index.capacity)
    return bits


def _changed_share(table: Table, saved: _Saved) -> float:
    capacity = table.index.capacity
    marked = sum(bits.count() for bits in (table.unsaved.bits, saved.unsaved) if bits)
    return max(marked, capacity - saved.capacity) / max(capacity, 1)
