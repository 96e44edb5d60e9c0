"""The rows of one table that updates have copied for a running snapshot, without any Python.

`embank_kernels.cpu.batched.stashing` fills the stash under the exclusive lock, and the snapshot's
thread empties it under the shared one. Every other change tells the table's watcher, as does an
update that finds the stash full.

Invariant: only a table that has no free position at the snapshot's moment gets a stash. So a
position that is still unclaimed holds the id and the row that it had then, and a new row that a
kernel adds lies beyond the snapshot.
"""

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.records import Field
from embank_protos.codecs.chunks import Chunk
from embank_server.disk.table_arrays import named_arrays
from embank_server.tables.table import Table

_MOST_SHARE = 8  # A stash has room for at most an eighth of its table.


def may_have_stash(table: Table) -> bool:
    """Whether kernels alone update this table of a CPU shard, and it has no free position."""
    index = table.index
    is_updated_by_kernels = table.spec.rule is not None and index.is_plain and not table.cache
    return is_updated_by_kernels and 0 < index.count == index.capacity


def rows_within(table: Table, size: int) -> int:
    """The rows that a stash of at most `size` bytes has room for."""
    return min(size // stashed_row_bytes(table), -(-table.index.capacity // _MOST_SHARE))


def stashed_row_bytes(table: Table) -> int:
    return table.spec.row_bytes + 2 * INT64.itemsize


class Stash:
    """Make one while no change runs, for a table that has a watcher. It ends with that watcher.

    `claimed` has a bit for each of the table's positions. The stash must outlive the watcher.
    """

    def __init__(self, table: Table, claimed: Array, room: int) -> None:
        self.bytes = room * stashed_row_bytes(table)
        self._record = record = table.record
        self._positions = np.empty(room, INT64)
        self._ids = np.empty(room, INT64)
        stored = named_arrays(Chunk(self._ids, table.storage.exact, table.storage.slots))
        self._arrays = {
            name: np.empty((room, *array.shape[1:]), array.dtype) for name, array in stored.items()
        }
        addresses = [address_of(array.view(UINT8)) for array in self._arrays.values()]
        if table.spec.rows is None:
            self._arrays["ids"] = self._ids
        record[Field.CLAIMED] = address_of(claimed)
        record[Field.CLAIMABLE] = table.index.capacity
        record[Field.STASH_POSITIONS] = address_of(self._positions)
        record[Field.STASH_IDS] = address_of(self._ids)
        record[Field.STASH_OPERANDS] = len(addresses)
        record[Field.STASH_ROWS : Field.STASH_ROWS + len(addresses)] = addresses
        record[Field.STASH_ROOM] = room
        record[Field.BY_HAND] = False

    @property
    def count(self) -> int:
        return int(self._record[Field.STASHED])

    def take(self) -> tuple[Array, dict[str, Array]]:
        """Empty it. Returns its positions, rising, and what `export_rows` gave for them then."""
        order = self._positions[: self.count].argsort()
        rows = {name: array.take(order, axis=0) for name, array in self._arrays.items()}
        positions = self._positions[order]
        self._record[Field.STASHED] = 0
        return positions, rows
