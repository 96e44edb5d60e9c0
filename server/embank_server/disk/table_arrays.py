"""A table's rows and index as the arrays of a snapshot, and back. Their names never change."""

import numpy as np

from embank_kernels.dtypes import Array
from embank_protos.codecs.chunks import Chunk
from embank_server.tables.disk_rows import DiskRows
from embank_server.tables.table import Table

ADDRESSES = "addresses"  # What a snapshot has in the place of a disk table's rows.
_SLOT_PREFIX = "slot."


def export_rows(table: Table, positions: Array) -> dict[str, Array]:
    """A copy, on the host, of all that these positions hold.

    A free one gives zeros. Its memory still has its last row, which may have been deleted.
    A disk table gives addresses, and its files must be synced before those are relied on.
    """
    in_index = table.index.export_rows(positions)
    if table.cache and isinstance(table.backing, DiskRows):
        return {ADDRESSES: table.cache.addresses(positions), **in_index}
    arrays = named_arrays(table.storage.read(positions, positions, exact=True, slots=True))
    free = np.flatnonzero(~table.index.in_use(positions))
    for array in arrays.values():
        array[free] = 0
    return arrays | in_index


def named_arrays(chunk: Chunk) -> dict[str, Array]:
    """Whole rows as a snapshot's arrays."""
    assert chunk.values is not None
    slots = {_SLOT_PREFIX + name: slot for name, slot in chunk.slots.items()}
    return {"values": chunk.values, **slots}


def import_state(table: Table, state: dict[str, Array]) -> None:
    """Size a new table. Then call `import_rows` for every position, and `Index.finish_import`."""
    table.index.import_state(state)
    if table.spec.rows is None:
        table.grow(table.index.room)


def import_rows(table: Table, positions: Array, arrays: dict[str, Array]) -> None:
    table.index.import_rows(positions, arrays)
    if ADDRESSES in arrays and isinstance(table.backing, DiskRows):
        table.backing.adopt(positions, arrays[ADDRESSES])
        return
    slots = {name: arrays[_SLOT_PREFIX + name] for name in table.spec.slots}
    chunk = Chunk(positions, arrays["values"], slots)
    if table.cache:
        table.cache.put(chunk)
    else:
        table.storage.write(positions, chunk)
