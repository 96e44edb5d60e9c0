"""`--row-cache`: the memory that a shard's disk and host tables share for their hot rows.

All of it counts against `--memory-limit` while the shard holds such a table. It is divided by
max-min fairness: tables that fit in an equal share get all that they need, and the larger ones
divide the rest evenly.

A lookup or a push first calls `warm`, which reads its missing rows under no lock, and then takes a
turn to give them lines. That is best effort. A lookup reads whatever is still missing from the
backing, and a change calls `hold` in its own turn, which cannot be undone before it is applied.

Invariant: a table has more lines than its share only while `is_over` is set. `trim` takes them back
at the end of a turn.
"""

import contextlib
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched import caching
from embank_kernels.cpu.group import distinct
from embank_kernels.cpu.memory import total_memory
from embank_kernels.device import Device
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, InvalidArgument, ResourceExhausted, about
from embank_protos.limits import size_text
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_server.state.call_memory import CallMemory
from embank_server.state.rwlock import ReadWriteLock
from embank_server.tables.backing import Backing
from embank_server.tables.cache_lines import MOST_LINES
from embank_server.tables.cached_storage import CachedStorage
from embank_server.tables.disk_rows import DiskRows
from embank_server.tables.host_rows import HostRows
from embank_server.tables.row_files import RowFiles
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList

_HOST_SHARE = 0.8  # Of the host's memory, for the rows of host tables on a GPU shard.
_TURN_SECONDS = 0.05  # A lookup waits no longer for a change, and leaves its rows out of the cache.


class DiskTable(NamedTuple):
    table: Table
    cache: CachedStorage
    rows: DiskRows


class RowCache:
    def __init__(
        self,
        size: int,
        device: Device,
        lock: ReadWriteLock,
        changing: threading.Lock,
        calls: CallMemory,
    ) -> None:
        self.size = size
        self.host_limit = int(total_memory() * _HOST_SHARE)
        self.files: RowFiles | None = None  # Set if the shard has a data folder.
        self.tables: list[tuple[Table, CachedStorage]] = []  # It is replaced, never changed.
        self.is_over = False  # Whether a table may have outgrown its share.
        self._device = device
        self._lock = lock
        self._changing = changing
        self._calls = calls
        self._rows_wanted: dict[Table, int] = {}  # What `_divide` last assumed of each table.

    @property
    def counted_bytes(self) -> int:
        """What the cache counts against `--memory-limit` now."""
        return self.size if self.tables else 0

    @property
    def disk_tables(self) -> list[DiskTable]:
        return [
            DiskTable(table, storage, storage.backing)
            for table, storage in self.tables
            if isinstance(storage.backing, DiskRows)
        ]

    @property
    def host_bytes(self) -> int:
        """The host's memory that the host tables of a GPU shard take."""
        return sum(table.host_bytes_at(table.index.capacity) for table, _ in self.tables)

    def room(self) -> pb.StorageRoom:
        """What `Describe` tells a client that is about to load or move disk and host tables."""
        spare = None
        if self.files:
            spare = 0
            with contextlib.suppress(OSError):  # Whoever writes will report it.
                spare = max(self.files.spare_bytes(), 0)
        return pb.StorageRoom(
            cache_bytes_to_come=self.size - self.counted_bytes,
            free_disk_bytes=spare,
            free_host_bytes=max(self.host_limit - self.host_bytes, 0),
        )

    def backing_for(self, spec: TableSpec) -> Backing | None:
        """`None` for a table that is to lie in the device's memory."""
        if spec.storage == "disk":
            if self.files is None:
                raise InvalidArgument(
                    f'{spec.label} has storage="disk", but this shard has no --data-dir'
                )
            return DiskRows(spec, self.files)
        return HostRows(spec) if spec.storage == "host" and self._device.name != "cpu" else None

    def needs_of_new(self, table: Table, rows: int) -> tuple[int, str]:
        """The memory that a new table needs beside its own, and how a refusal names the total.

        The first table to use the cache pays for all of it. This raises `ResourceExhausted` if the
        host has no room for the table's `rows`.
        """
        self.require_on_host(table.host_bytes_at(rows), table.spec.label)
        if table.backing and not self.tables:
            return self.size, f"{table.spec.label}, with the row cache (--row-cache),"
        return 0, table.spec.label

    def require_on_host(self, size: int, what: str) -> None:
        if size > 0 and (used := self.host_bytes) + size > self.host_limit:
            raise ResourceExhausted(
                f"{what} needs {size_text(size)} of the host's memory, but {size_text(used)} of "
                f'the {size_text(self.host_limit)} for tables with storage="host" is in use'
            )

    def set_tables(self, tables: Iterable[Table]) -> None:
        """Divide the cache anew. Call with all the shard's tables whenever one comes or goes."""
        self.tables = [(table, table.cache) for table in tables if table.cache]
        self._divide()

    def warm(self, tables: TableList, ids: Array, bounds: Array) -> None:
        """Try to cache the rows of these spans. Call under no lock."""
        with self._lock.shared:
            misses = caching.find_misses(tables.records, ids, bounds)
        self.bring_in(tables, misses)

    def bring_in(self, tables: TableList, misses: caching.Misses) -> None:
        """As `warm`, for a caller that has found the misses."""
        positions, first_misses = misses
        if not len(positions):
            return
        for span in np.flatnonzero(np.diff(first_misses)).tolist():
            table = tables.tables[span]
            storage = table.cache
            assert storage
            missing = distinct(positions[first_misses[span] : first_misses[span + 1]])[0]
            self._calls.take_briefly(storage.bytes_to_read(len(missing)))
            # A damaged row fails again when it is really read, and a full disk must not stop
            # lookups.
            with contextlib.suppress(Error):
                self._admit(table, storage, np.sort(missing[: storage.limit]))

    def hold(self, needs: Sequence[tuple[Table, Array]], are_replaced: bool = False) -> None:
        """Bring in the rows of a change, given as distinct ids for each table, or refuse.

        Call in `check`, once the tables have grown. No other table loses a line, since the change
        may already have found all its rows of that one cached.
        """
        for table, ids in needs:
            storage = table.cache
            assert storage
            self.is_over |= table.index.capacity > self._rows_wanted[table]
            self._calls.take_briefly(storage.bytes_to_read(len(ids)))
            if excess := storage.excess_bytes(len(ids)):
                self._calls.take(excess)
                self.is_over = True
            try:
                storage.hold(table.index.find(ids), self._lock.exclusive, are_replaced)
            except Error as error:
                raise about(table.spec.label, error) from None

    def trim(self) -> None:
        """Take back the lines beyond each table's share. Call in a turn, when no rows are held."""
        if self.is_over:
            if any(table.index.capacity > rows for table, rows in self._rows_wanted.items()):
                self._divide()
            with self._device.call():
                for _, storage in self.tables:
                    storage.trim(self._lock.exclusive)
            self.is_over = False

    def _admit(self, table: Table, storage: CachedStorage, positions: Array) -> None:
        """Read each piece under no lock, and cache it in a turn, unless that takes long to get."""
        for start in range(0, len(positions), storage.piece_rows):
            fetched = storage.fetch(positions[start : start + storage.piece_rows])
            if not self._changing.acquire(timeout=_TURN_SECONDS):
                return
            try:
                if table not in self._rows_wanted:  # It was dropped.
                    return
                self.trim()
                with self._device.call():
                    storage.admit(fetched, self._lock.exclusive)
            finally:
                self._changing.release()

    def _divide(self) -> None:
        """Set each table's `limit`, from the smallest table to the largest."""
        wanted = {table: _rows_wanted(table) for table, _ in self.tables}
        left = self.size
        by_size = sorted(self.tables, key=lambda pair: wanted[pair[0]] * pair[1].line_bytes)
        for number, (table, storage) in enumerate(by_size):
            share = left // (len(by_size) - number)
            storage.limit = min(wanted[table], share // storage.line_bytes, MOST_LINES)
            left -= storage.limit * storage.line_bytes
            self.is_over |= storage.lines > storage.limit
        self._rows_wanted = wanted


def _rows_wanted(table: Table) -> int:
    """A table that grows asks for up to twice its rows, so that the shares seldom change."""
    capacity = table.index.capacity
    return capacity if table.spec.rows else 1 << capacity.bit_length()
