"""A table's rows as they lie in row files, and reading them by their addresses.

A stored row has its position, its exact values, each slot in the rule's order, and a checksum. Each
part starts at a multiple of 8 bytes, and the gaps are zeros.
"""

import os
from collections.abc import Mapping

import numpy as np

from embank_kernels.cpu import row_files
from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, UINT64, Array
from embank_kernels.errors import DataLoss
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import Column, TableSpec
from embank_server.tables.index import Index
from embank_server.tables.row_files import NUMBER_SHIFT, RowFile

_WORD = UINT64.itemsize
ROW_MASK = (1 << NUMBER_SHIFT) - 1


class RowLost(DataLoss):
    """A damaged row, by its position. `with_id` names its id, by which a user can delete it."""

    def __init__(self, damage: DataLoss, position: int) -> None:
        super().__init__(str(damage))
        self.position = position

    def with_id(self, index: Index) -> DataLoss:
        (id,) = index.ids_at(np.array([self.position], INT64))
        return DataLoss(f"the row of id {id} is lost, since {self}")


class StoredRows:
    """The layout of one table's stored rows. An array of them is uint64, `(rows, words)`."""

    def __init__(self, spec: TableSpec, key: int) -> None:
        self._key = key
        self._slots = list(spec.slots)
        values = Column(spec.exact_type, (spec.stored_width,))
        columns = [Column(INT64, ()), values, *spec.slots.values()]
        starts = np.cumsum([0, *(-(-column.row_bytes // _WORD) * _WORD for column in columns)])
        self.bytes = spec.disk_row_bytes
        self._parts = np.dtype(
            {
                "names": [f"part{number}" for number in range(len(columns))],
                "formats": [(column.dtype, column.shape) for column in columns],
                "offsets": starts[:-1].tolist(),
                "itemsize": self.bytes,
            }
        )

    def empty(self, count: int) -> Array:
        return np.empty((count, self.bytes // _WORD), UINT64)

    def pack(self, chunk: Chunk) -> Array:
        """Whole rows, whose `ids` are positions, as stored rows that still lack their checksums."""
        rows = np.zeros((len(chunk.ids), self.bytes // _WORD), UINT64)
        arrays = (chunk.ids, chunk.values, *(chunk.slots[name] for name in self._slots))
        for part, array in zip(self._split(rows), arrays, strict=True):
            part[...] = array
        return rows

    def unpack(self, rows: Array) -> Chunk:
        positions, values, *slots = map(np.ascontiguousarray, self._split(rows))
        return Chunk(positions, values, dict(zip(self._slots, slots, strict=True)))

    def seal(self, rows: Array, addresses: Array) -> None:
        """Write the checksums, which depend on the addresses that the rows will have."""
        row_files.seal(rows, addresses, self._key)

    def read(self, files: Mapping[int, RowFile], positions: Array, addresses: Array) -> Array:
        """Read stored rows. Raises `DataLoss` unless each is intact and has its position."""
        rows = self.read_unchecked(files, addresses, positions)
        self.check(files, rows, positions, addresses)
        return rows

    def read_unchecked(
        self, files: Mapping[int, RowFile], addresses: Array, positions: Array | None = None
    ) -> Array:
        """Read without verifying checksums. With `positions`, a failed read raises `RowLost`."""
        numbers = addresses >> NUMBER_SHIFT
        known, places = distinct(numbers)
        if not all(number in files for number in known.tolist()):
            raise DataLoss("a row's address is in a row file that has been removed")
        descriptors = np.array([files[number].descriptor for number in known.tolist()], INT64)
        offsets = (addresses & ROW_MASK) * self.bytes
        rows = self.empty(len(addresses))
        if (failed := row_files.read_rows(descriptors[places], offsets, rows)) >= 0:
            file = files[int(numbers[failed])]
            offset = int(offsets[failed])
            damage = file.damaged(f"the row at byte {offset} {self._why_unread(file, offset)}")
            raise damage if positions is None else RowLost(damage, int(positions[failed]))
        return rows

    def check(
        self, files: Mapping[int, RowFile], rows: Array, positions: Array, addresses: Array
    ) -> None:
        """Raise `RowLost` for a row with the wrong position or checksum."""
        wrong = np.flatnonzero(rows[:, 0].view(INT64) != positions)
        first = wrong[0] if len(wrong) else row_files.first_damaged(rows, addresses, self._key)
        if first >= 0:
            number, row = divmod(int(addresses[first]), 1 << NUMBER_SHIFT)
            damage = files[number].damaged(f"the row at byte {row * self.bytes} fails its checksum")
            raise RowLost(damage, int(positions[first]))

    def _split(self, rows: Array) -> list[Array]:
        parts = rows.view(self._parts).reshape(-1)
        return [parts[name] for name in self._parts.names or ()]

    def _why_unread(self, file: RowFile, offset: int) -> str:
        try:
            is_whole = len(os.pread(file.descriptor, self.bytes, offset)) == self.bytes
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        return "could not be read" if is_whole else "is beyond its end"
