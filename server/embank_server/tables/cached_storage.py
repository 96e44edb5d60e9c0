"""A write-back cache of a table's hot rows on the device, over a `Backing` that has the rest.

Each row of the device's arrays is a *line*, and kernels are given lines in the place of positions.
A row is in its line if it has one, and otherwise in the backing. A row that is in neither has never
been written, and has its first value. A line is *dirty* while the backing's copy is out of date,
and is *spilled* to the backing before it is given to another row.

Rows enter the cache in two ways:
- Before a lookup or a push, `fetch` reads them under no lock, and `admit` installs those that have
  not changed meanwhile. This is only an optimisation: `read` takes a miss straight from the
  backing, so it works with a cache of any size.
- Before a change is logged, `hold` brings in all its rows. If they are more than `limit`, the cache
  grows for that change alone, and `trim` shrinks it again.

Invariants: no result depends on what is in the cache, and a change's `apply` reads no file. Lines
change hands only in a turn, so what `hold` has brought in stays until `apply`.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from embank_kernels.backends import HOST
from embank_kernels.cpu import memory
from embank_kernels.cpu.hashmap import MOST_POSITIONS
from embank_kernels.device import Device
from embank_kernels.dtypes import INT32, INT64, Array
from embank_kernels.errors import ResourceExhausted
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec
from embank_server.tables.backing import Backing, Room
from embank_server.tables.cache_lines import BYTES_A_LINE, MOST_LINES, CacheLines
from embank_server.tables.index import Index
from embank_server.tables.storage import Storage
from embank_server.tables.stored_rows import RowLost

PIECE_BYTES = 4 << 20  # Of the rows that are read or spilled at once.
_COPIES = 4  # That are made of a piece between the backing and the result.
_BYTES_TO_FIND = 48  # For each row, to tell hits from misses.
Lock = AbstractContextManager[object]
_NO_LINES = np.empty(0, INT64)


class Fetched(NamedTuple):
    """Whole rows that were read under no lock, and the addresses that they had."""

    rows: Chunk  # Its `ids` are positions.
    addresses: Array


class CachedStorage(Storage):
    """Addressed by position, as any `Storage`. Its arrays on the device are addressed by line."""

    def __init__(
        self, device: Device, spec: TableSpec, backing: Backing, index: Index, record: Array
    ) -> None:
        self.line_bytes = spec.row_bytes + BYTES_A_LINE
        most_positions = spec.most_rows or MOST_POSITIONS
        most_lines = min(memory.total_memory() // self.line_bytes, most_positions, MOST_LINES)
        super().__init__(device, spec, 0, most_lines)
        self.backing = backing
        self.limit = 0  # The lines that it may keep between changes.
        self.piece_rows = max(1, PIECE_BYTES // self.line_bytes)
        # Serialises writes to the backing, since a snapshot spills outside any turn. It is taken
        # after the shard's locks.
        self.writing = threading.Lock()
        most_positions = min(most_positions, memory.total_memory() // INT32.itemsize)
        self._lines = CacheLines(most_positions, most_lines)
        self._record = record
        self._index: Index = weakref.proxy(index)  # No cycle: the index holds `forget`.

    @property
    def lines(self) -> int:
        return self._lines.count

    @property
    def cached_rows(self) -> int:
        return self._lines.count - self._lines.free

    def grow(self, capacity: int) -> None:
        self._lines.cover(capacity)
        self.backing.grow(capacity)

    def publish(self, record: Array) -> None:
        super().publish(record)
        self._lines.publish(record)

    def bytes_to_read(self, rows: int) -> int:
        """The working memory that `read` needs for so many rows, beside its result."""
        return min(rows * self.line_bytes, PIECE_BYTES) * _COPIES + rows * _BYTES_TO_FIND

    def read(self, ids: Array, positions: Array, exact: bool, slots: bool) -> Chunk:
        """Take hits from their lines and misses from the backing. The cache is not changed."""
        lines = self._lines.of(positions)
        misses = np.flatnonzero(lines < 0)
        if not len(misses):
            return super().read(ids, lines, exact, slots)
        like = [self.exact if exact else self.served, *(self.slots.values() if slots else ())]
        arrays = [np.empty((len(positions), *each.shape[1:]), each.dtype) for each in like]

        def put(entries: Array, chunk: Chunk) -> None:
            assert chunk.values is not None
            parts = (HOST.cast(chunk.values, arrays[0].dtype), *chunk.slots.values())
            for array, part in zip(arrays, parts, strict=False):
                HOST.scatter(array, entries, part)

        for hits in self._pieces(np.flatnonzero(lines >= 0)):
            put(hits, super().read(hits, lines[hits], exact, slots))
        for entries in self._pieces(misses):
            put(entries, self.fetch(positions[entries]).rows)
        return Chunk(ids, arrays[0], dict(zip(self.slots, arrays[1:], strict=False)))

    def write(self, positions: Array, chunk: Chunk) -> None:
        """Set rows after `hold`. Those that it did not bring in must be given whole."""
        lines = self._lines.of(positions)
        if len(misses := np.flatnonzero(lines < 0)):
            assert chunk.values is not None
            assert len(chunk.slots) == len(self.slots)
            lines[misses] = self._lines.assign(positions[misses])
        super().write(lines, chunk)
        self._lines.dirty[lines] = 1

    def places(self, positions: Array) -> Array:
        places = positions.copy()
        places[positions >= 0] = self._lines.of(positions[positions >= 0])
        return places

    def served_range(self, start: int, stop: int) -> tuple[Array, int]:
        positions = np.arange(start, stop, dtype=INT64)
        rows = self.read(positions, positions, exact=False, slots=False).values
        (on_device,) = self._device.upload([rows])
        return on_device, start

    def read_ahead(self, positions: Array) -> None:
        """Prefetch the misses under no lock, so that a `read` holds the lock only briefly."""
        for piece in self._pieces(positions):
            addresses = self.backing.addresses[piece[self._lines.of(piece) < 0]]
            self.backing.read_ahead(addresses[addresses != 0])

    def read_ahead_range(self, start: int, stop: int) -> None:
        """As `read_ahead`, for a range of positions that may pass the table's end."""
        stop = min(stop, self._index.capacity)
        self.read_ahead(np.arange(min(start, stop), stop, dtype=INT64))

    def forget(self, positions: Array) -> None:
        """Put distinct positions back to their first values, which takes no room and no read."""
        lines = self._lines.of(positions)
        with self.writing:
            self._lines.release(lines[lines >= 0])
            self.backing.forget(positions)

    def put(self, chunk: Chunk) -> None:
        """Write whole rows straight to the backing, in recovery. The `ids` are positions."""
        with self.writing:
            self.backing.write(chunk, Room.FOR_DIRTY_LINES)

    def addresses(self, positions: Array) -> Array:
        """Spill these rows and return their addresses, for a snapshot. Needs the lock."""
        lines = self._lines.of(positions)
        self._spill(lines[lines >= 0], Room.FOR_DIRTY_LINES)
        addresses: Array = self.backing.addresses[positions]
        return addresses

    def fetch(self, positions: Array) -> Fetched:
        """Read rows from the backing, with first values for those that were never written.

        Without the shard's lock the rows may be out of date, which `admit` detects.
        """
        addresses = self.backing.addresses[positions]
        if addresses.all():
            return Fetched(self._read_backing(positions, addresses), addresses)
        _, first, slots = self.first_rows(self._index.ids_at(positions))
        assert first is not None
        values = HOST.cast(first, self.exact.dtype)
        if len(written := np.flatnonzero(addresses)):
            stored = self._read_backing(positions[written], addresses[written])
            values[written] = stored.values
            for name, slot in slots.items():
                slot[written] = stored.slots[name]
        return Fetched(Chunk(positions, values, slots), addresses)

    def admit(self, fetched: Fetched, exclusive: Lock) -> None:
        """In a turn: cache up to `limit` of the fetched rows, leaving out any that have changed."""
        rows = fetched.rows
        positions = fetched.rows.ids
        is_due = self._lines.of(positions) < 0
        is_due &= self.backing.addresses[positions] == fetched.addresses
        due = np.flatnonzero(is_due)[: self.limit]
        self._free_lines(len(due), _NO_LINES, exclusive)
        self._install(rows if len(due) == len(positions) else rows.take(due), exclusive)

    def excess_bytes(self, rows: int) -> int:
        """The memory beyond `limit` that holding so many rows at once would take."""
        return max(0, rows - self.limit) * self.line_bytes

    def hold(self, positions: Array, exclusive: Lock, are_replaced: bool) -> None:
        """In a turn: make sure that a change will find a line for each of these distinct positions.

        A position of -1 stands for a row that the change will add. That gets a free line. So does a
        miss if the rows `are_replaced` whole, since it need not be read.
        """
        stored = positions[positions >= 0]
        lines = self._lines.of(stored)
        misses = stored[lines < 0]
        new_rows = len(positions) - len(stored)
        self._free_lines(new_rows + len(misses), lines[lines >= 0], exclusive)
        if not are_replaced:
            for piece in self._pieces(np.sort(misses)):
                self._install(self.fetch(piece).rows, exclusive)

    def trim(self, exclusive: Lock) -> None:
        """In a turn: evict and free the lines beyond `limit`."""
        for start in range(self.limit, self.lines, self.piece_rows):
            lines = self._lines.in_use(start, start + self.piece_rows)
            self._evict(lines, Room.FOR_DIRTY_LINES, exclusive)
        if self.lines > self.limit:
            self._set_lines(self.limit, exclusive)

    def _read_backing(self, positions: Array, addresses: Array) -> Chunk:
        try:
            return self.backing.read(positions, addresses)
        except RowLost as lost:
            raise lost.with_id(self._index) from None

    def _free_lines(self, wanted: int, pinned: Array, exclusive: Lock) -> None:
        """Have `wanted` lines free: grow up to `limit`, then evict, and then grow beyond it."""
        lines = self._lines
        if wanted > lines.free and lines.count < self.limit:
            # A GPU's arrays grow by copying, so they grow seldom.
            doubled = max(2 * lines.count, lines.count + wanted - lines.free)
            self._set_lines(min(doubled, self.limit), exclusive)
        if wanted > lines.free:
            for victims in self._pieces(lines.victims(wanted - lines.free, pinned)):
                self._evict(victims, Room.SPARE, exclusive)
        if wanted > lines.free:
            self._set_lines(lines.count + wanted - lines.free, exclusive)

    def _set_lines(self, count: int, exclusive: Lock) -> None:
        if count > MOST_LINES:
            raise ResourceExhausted(f"{count} rows would be in the row cache; send fewer at a time")
        with exclusive, self._device.call():
            try:
                if count < self.lines:
                    self._lines.resize(count)
                    super().shrink(count)
                else:
                    super().grow(count)
                    self._lines.resize(count)
            finally:  # Some arrays may have moved before another was refused.
                self.publish(self._record)

    def _evict(self, lines: Array, room: Room, exclusive: Lock) -> None:
        self._spill(lines, room)
        with exclusive:
            self._lines.release(lines)

    def _install(self, rows: Chunk, exclusive: Lock) -> None:
        """Give clean lines to rows that were read from the backing.

        The device's call ends before the lock does, so lookups on other GPU streams see the rows.
        """
        if not len(rows.ids):
            return
        with exclusive:
            lines = self._lines.assign(rows.ids)
            try:
                with self._device.call():
                    super().write(lines, rows)
            except BaseException:
                self._lines.release(lines)
                raise

    def _spill(self, lines: Array, room: Room) -> None:
        """Write the dirty ones among these lines to the backing. They stay cached."""
        with self.writing:
            dirty = lines[self._lines.dirty[lines] > 0]
            # In order of position, so that a scan finds neighbours side by side.
            for positions in self._pieces(np.sort(self._lines.positions_in(dirty))):
                own = self._lines.of(positions)
                self.backing.write(super().read(positions, own, True, True), room)
                self._lines.dirty[own] = 0

    def _pieces(self, items: Array) -> Iterator[Array]:
        for start in range(0, len(items), self.piece_rows):
            yield items[start : start + self.piece_rows]
