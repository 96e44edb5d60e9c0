"""The rows of a table with `storage="host"` on a GPU shard: plain arrays in the host's memory."""

import dataclasses

from embank_kernels.backends import HOST
from embank_kernels.cpu import memory
from embank_kernels.dtypes import INT64, Array
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec
from embank_server.tables.backing import Room
from embank_server.tables.storage import Storage


class HostRows:
    """A `Backing`. Rows are written in place, so an address is only a version number."""

    def __init__(self, spec: TableSpec) -> None:
        most_rows = memory.total_memory() // spec.row_bytes
        most_rows = min(spec.most_rows or most_rows, most_rows)
        exact = dataclasses.replace(spec, dtype=spec.exact_type)  # It needs no served copy.
        self._rows = Storage(HOST, exact, 0, most_rows)
        self._writes = 0
        self.addresses = memory.allocate((0,), INT64, most_rows)

    def grow(self, capacity: int) -> None:
        self._rows.grow(capacity)
        if capacity > len(self.addresses):
            self.addresses = memory.grow(self.addresses, capacity)

    def read(self, positions: Array, addresses: Array) -> Chunk:
        return self._rows.read(positions, positions, exact=True, slots=True)

    def read_ahead(self, addresses: Array) -> None:
        pass

    def write(self, chunk: Chunk, room: Room) -> None:
        self._rows.write(chunk.ids, chunk)
        self._writes += 1
        self.addresses[chunk.ids] = self._writes

    def forget(self, positions: Array) -> None:
        self.addresses[positions] = 0
