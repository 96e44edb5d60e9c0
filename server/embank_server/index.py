"""From an id to the position of its row in a shard's storage."""

from typing import Protocol

import numpy as np

from embank_kernels.dtypes import INT64, Array
from embank_protos import routing


class Index(Protocol):
    """Lives on the host. Ids given to it are contiguous int64, and belong to this shard."""

    count: int  # rows stored
    capacity: int  # every position is below this

    def bytes_at(self, capacity: int) -> int:
        """The index's own memory at that capacity."""

    def find(self, ids: Array) -> Array:
        """Each id's position, or -1. Changes nothing."""

    def capacity_for(self, ids: Array, admit_all: bool) -> int:
        """The capacity that `place` needs for these distinct ids. Raises if none would do."""

    def grow(self, capacity: int) -> None: ...

    def place(self, ids: Array, now: float, admit_all: bool) -> tuple[Array, Array | None]:
        """Positions for distinct ids that are about to change, -1 for those not yet admitted.

        Also returns which of them are new and need first values, as indices into `ids`, if any.
        """

    def stored(self, start: int, stop: int) -> tuple[Array, Array]:
        """The ids and positions of the rows whose positions are in this range."""

    def is_due(self, now: float) -> bool:
        """Whether `expire` would evict a row."""

    def expire(self, now: float) -> None: ...


class DenseIndex:
    """For a table with `rows`: every row exists from the start, at the number of its block."""

    def __init__(self, rows: int, shard: int, shards: int) -> None:
        self._shard, self._shards = shard, shards
        self.count = self.capacity = routing.rows_on(rows, shard, shards)

    def bytes_at(self, capacity: int) -> int:
        return 0

    def find(self, ids: Array) -> Array:
        return ids if self._shards == 1 else ids // self._shards

    def capacity_for(self, ids: Array, admit_all: bool) -> int:
        return self.capacity

    def grow(self, capacity: int) -> None:
        assert capacity == self.capacity

    def place(self, ids: Array, now: float, admit_all: bool) -> tuple[Array, Array | None]:
        return self.find(ids), None

    def stored(self, start: int, stop: int) -> tuple[Array, Array]:
        positions = np.arange(min(start, self.count), min(stop, self.count), dtype=INT64)
        return routing.ids_of(positions, self._shard, self._shards), positions

    def is_due(self, now: float) -> bool:
        return False

    def expire(self, now: float) -> None:
        pass
