"""The rows of a table with `storage="disk"`: a log-structured store over row files.

Every write appends to the table's newest file, and `addresses` says where each position's latest
copy is. That copy is *live*. Writing the row again, or deleting it, leaves it *dead*. Each file
counts its live bytes, so that compaction can pick the emptiest, and a snapshot can tell which files
it no longer needs.

Invariant: once a file has lost its last live row it never gets another, since a snapshot may remove
it.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from embank_kernels.cpu import memory
from embank_kernels.cpu.hashmap import MOST_POSITIONS
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import DataLoss
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec
from embank_server.tables.backing import Room
from embank_server.tables.row_files import NUMBER_SHIFT, RowFile, RowFiles
from embank_server.tables.stored_rows import ROW_MASK, StoredRows
from embank_server.tables.write_errors import write_error

# A file is closed when it reaches this share of the table's live bytes, within these bounds.
_FILES_A_TABLE = 16
_LEAST_FILE_BYTES, _MOST_FILE_BYTES = 1 << 20, 1 << 30
_SEARCHED_AT_ONCE = 1 << 20


@dataclass
class Traffic:
    """For metrics, since the process started. Readers add without a lock, and may lose a count."""

    read_bytes: int = 0
    written_bytes: int = 0
    compacted_bytes: int = 0  # Of those written.


class DiskRows:
    """A `Backing`, with the further methods that recovery and compaction need."""

    def __init__(self, spec: TableSpec, folder: RowFiles) -> None:
        self._folder = folder
        self._stored = StoredRows(spec, folder.key)
        self._files: dict[int, RowFile] = {}  # Those with live rows. Replaced, never changed.
        self._newest: RowFile | None = None
        self.traffic = Traffic()
        most_rows = min(spec.most_rows or MOST_POSITIONS, memory.total_memory() // INT64.itemsize)
        self.addresses = memory.allocate((0,), INT64, most_rows)

    @property
    def files(self) -> list[RowFile]:
        """The table's files that have live rows."""
        return list(self._files.values())

    def grow(self, capacity: int) -> None:
        if capacity > len(self.addresses):
            self.addresses = memory.grow(self.addresses, capacity)

    def read(self, positions: Array, addresses: Array) -> Chunk:
        rows = self._stored.read(self._readable(), positions, addresses)
        self.traffic.read_bytes += rows.nbytes
        return self._stored.unpack(rows)

    def read_ahead(self, addresses: Array) -> None:
        with contextlib.suppress(DataLoss):  # The real read reports any damage.
            self._stored.read_unchecked(self._readable(), addresses)

    def write(self, chunk: Chunk, room: Room) -> None:
        self._append(chunk.ids, self._stored.pack(chunk), room)

    def forget(self, positions: Array) -> None:
        self._count_live(self.addresses[positions], -1)
        self.addresses[positions] = 0

    def adopt(self, positions: Array, addresses: Array) -> None:
        """Take a snapshot's addresses, which are not negative, for positions that have none."""
        for number, _ in _rows_by_file(addresses):
            file = self._files.get(number) or self._folder.open(number)
            self._files = {**self._files, number: file}
            last = int(addresses[addresses >> NUMBER_SHIFT == number].max()) & ROW_MASK
            if (last + 1) * self._stored.bytes > file.bytes:
                raise file.damaged(f"it ends before the row at byte {last * self._stored.bytes}")
        self._count_live(addresses, 1)
        self.addresses[positions] = addresses

    def close_newest(self) -> None:
        """Close the file that is being appended to, so that it can be compacted."""
        if self._newest:
            self._newest.is_open = False
        self._newest = None

    def live_rows(self, file: RowFile, piece_bytes: int) -> Iterator[tuple[Array, Array]]:
        """Yield the addresses and stored rows that are live in a closed file, a piece at a time.

        It needs no lock, and yields every row that stays live meanwhile. The exception is a row
        whose stored position is damaged, which looks dead. `left_in` finds that one.
        """
        files = {file.number: file}
        count = file.bytes // self._stored.bytes
        step = max(1, piece_bytes // self._stored.bytes)
        for start in range(0, count, step):
            if not file.live_bytes:
                return
            addresses = _addresses(file, start, min(start + step, count))
            rows = self._stored.read_unchecked(files, addresses)
            self.traffic.read_bytes += rows.nbytes
            live = self._still_live(addresses, rows)
            addresses = addresses[live]
            rows = rows[live]
            self._stored.check(files, rows, rows[:, 0].view(INT64), addresses)
            yield addresses, rows

    def left_in(self, file: RowFile) -> int | None:
        """The position of some row that is still live in the file, by a search of all addresses."""
        for start in range(0, len(self.addresses), _SEARCHED_AT_ONCE):
            numbers = self.addresses[start : start + _SEARCHED_AT_ONCE] >> NUMBER_SHIFT
            if len(found := np.flatnonzero(numbers == file.number)):
                return start + int(found[0])
        return None

    def rewrite(self, addresses: Array, rows: Array) -> Array:
        """Append the rows from `live_rows` that are still live, and return their positions."""
        if len(live := self._still_live(addresses, rows)) < len(rows):
            rows = rows[live]
        positions = rows[:, 0].astype(INT64)
        self._append(positions, rows, Room.FOR_COMPACTION)
        self.traffic.compacted_bytes += rows.nbytes
        return positions

    def _readable(self) -> Mapping[int, RowFile]:
        """The files that a reader may need.

        Compaction can empty a file during a read, which leaves it only in the folder's list. The
        files of a dropped table can leave that list while a lookup still reads them.
        """
        return collections.ChainMap(self._files, self._folder.by_number)

    def _still_live(self, addresses: Array, rows: Array) -> Array:
        """The numbers of the rows whose positions still have these addresses."""
        return np.flatnonzero(self.addresses.take(rows[:, 0].view(INT64), mode="clip") == addresses)

    def _append(self, positions: Array, rows: Array, room: Room) -> None:
        if not len(rows):
            return
        self._folder.require_room(rows.nbytes, room)
        try:
            file = self._open_file()
            first = file.bytes // self._stored.bytes
            addresses = _addresses(file, first, first + len(rows))
            self._stored.seal(rows, addresses)
            file.append(rows)
        except OSError as error:
            problem = f"the shard cannot write rows to its --data-dir: {error.strerror}"
            raise write_error(problem, error) from None
        if file.number not in self._files:
            self._files = {**self._files, file.number: file}
        file.live_bytes += rows.nbytes
        self._count_live(self.addresses[positions], -1)
        self.addresses[positions] = addresses
        self.traffic.written_bytes += rows.nbytes

    def _open_file(self) -> RowFile:
        """The file to append to: the newest, or a new one if that is full or closed."""
        if (file := self._newest) and file.is_open:
            share = sum(each.live_bytes for each in self._files.values()) // _FILES_A_TABLE
            if file.bytes < min(max(share, _LEAST_FILE_BYTES), _MOST_FILE_BYTES):
                return file
        self.close_newest()
        self._newest = self._folder.create()
        return self._newest

    def _count_live(self, addresses: Array, sign: int) -> None:
        """Add these rows to their files' live bytes, or with a `sign` of -1 subtract them."""
        for number, count in _rows_by_file(addresses):
            file = self._files[number]
            file.live_bytes += sign * count * self._stored.bytes
            if not file.live_bytes:  # It is dead for good, since a snapshot may now remove it.
                file.is_open = False
                self._files = {n: kept for n, kept in self._files.items() if kept is not file}


def _addresses(file: RowFile, start: int, stop: int) -> Array:
    first = file.number << NUMBER_SHIFT
    return np.arange(first + start, first + stop, dtype=INT64)


def _rows_by_file(addresses: Array) -> Iterator[tuple[int, int]]:
    """The number of each file that the addresses point into, and how many do."""
    numbers, counts = np.unique(addresses[addresses != 0] >> NUMBER_SHIFT, return_counts=True)
    return zip(numbers.tolist(), counts.tolist(), strict=True)
