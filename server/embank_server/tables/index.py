"""From an id to the position of its row in a shard's storage."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from embank_kernels.dtypes import BOOL, INT64, Array
from embank_protos import placement

# Called with positions before their rows or their bookkeeping change, so a snapshot can copy them.
Watcher = Callable[[Array], None]


class Capacity(NamedTuple):
    """What a table holds memory for."""

    rows: int
    waiting: int = 0  # ids that are counted for admission


class Placed(NamedTuple):
    positions: Array  # -1 for an id that is not yet admitted
    new: Array | None = None  # the entries that need first values, if any do
    evicted: int = 0


class Index(Protocol):
    """Lives on the host. Ids given to it are contiguous int64, and belong to this shard.

    What it decides depends only on the changes made to it and their times, never on its room.
    """

    is_plain: bool  # Whether placing ids takes no bookkeeping for admission or eviction.

    @property
    def count(self) -> int:
        """The rows stored."""

    @property
    def capacity(self) -> int:
        """Every position is below this."""

    @property
    def room(self) -> Capacity: ...

    def bytes_at(self, room: Capacity) -> int:
        """The index's own memory with that room."""

    def find(self, ids: Array) -> Array:
        """Each id's position, or -1. Changes nothing."""

    def room_for(self, ids: Array, admit_all: bool, updates: int = 1) -> Capacity:
        """The room, no less than now, that placing these distinct ids needs. Raises if none does.

        They may come spread over several `updates`.
        """

    def room_at_most(self, ids: int) -> Capacity | None:
        """An upper bound on `room_for` for this many ids, or `None` if that might raise."""

    def grow(self, room: Capacity, spare_rows: int = 0) -> None:
        """Allocate `room`, and `spare_rows` more that a kernel may fill without Python."""

    def place(self, ids: Array, now: float, admit_all: bool, watcher: Watcher) -> Placed:
        """Positions for distinct ids that are about to change. `grow` has made room for them."""

    def stored(self, start: int, stop: int) -> tuple[Array, Array]:
        """The ids and positions of the rows whose positions are in this range."""

    def in_use(self, positions: Array) -> Array:
        """Whether each of these positions, which are below the capacity, holds a row."""

    def ids_at(self, positions: Array) -> Array:
        """For positions that are in use."""

    def is_due(self, now: float) -> bool:
        """Whether `expire` would evict a row."""

    def expire(self, now: float, watcher: Watcher) -> int:
        """Evict a batch of the rows that are due, and say how many."""

    def export_state(self) -> dict[str, Array]:
        """A copy of what belongs to no one position. `capacity` says how many positions exist."""

    def export_rows(self, positions: Array) -> dict[str, Array]: ...

    def import_state(self, state: dict[str, Array]) -> None: ...

    def import_rows(self, positions: Array, arrays: dict[str, Array]) -> None: ...

    def finish_import(self) -> None: ...


class DenseIndex:
    """For a table with `rows`: every row exists from the start, at the number of its block."""

    is_plain = True

    def __init__(self, rows: int, shard: int, shards: int) -> None:
        self._shard, self._shards = shard, shards
        self.count = self.capacity = placement.rows_on(rows, shard, shards) if shard >= 0 else 0
        self.room = Capacity(self.capacity)

    def bytes_at(self, room: Capacity) -> int:
        return 0

    def find(self, ids: Array) -> Array:
        return ids if self._shards == 1 else ids // self._shards

    def room_for(self, ids: Array, admit_all: bool, updates: int = 1) -> Capacity:
        return self.room

    def room_at_most(self, ids: int) -> Capacity | None:
        return self.room

    def grow(self, room: Capacity, spare_rows: int = 0) -> None:
        assert room == self.room

    def place(self, ids: Array, now: float, admit_all: bool, watcher: Watcher) -> Placed:
        positions = self.find(ids)
        watcher(positions)
        return Placed(positions)

    def stored(self, start: int, stop: int) -> tuple[Array, Array]:
        positions = np.arange(min(start, self.count), min(stop, self.count), dtype=INT64)
        return self.ids_at(positions), positions

    def in_use(self, positions: Array) -> Array:
        return np.ones(len(positions), BOOL)

    def ids_at(self, positions: Array) -> Array:
        return placement.ids_of(positions, self._shard, self._shards)

    def is_due(self, now: float) -> bool:
        return False

    def expire(self, now: float, watcher: Watcher) -> int:
        return 0

    def export_state(self) -> dict[str, Array]:
        return {"capacity": np.array([self.capacity], INT64)}

    def export_rows(self, positions: Array) -> dict[str, Array]:
        return {}

    def import_state(self, state: dict[str, Array]) -> None:
        assert state["capacity"].item() == self.capacity

    def import_rows(self, positions: Array, arrays: dict[str, Array]) -> None:
        pass

    def finish_import(self) -> None:
        pass
