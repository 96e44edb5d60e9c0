"""The index of a table without `rows`: any int64 id, with admission and eviction.

A hash map gives each stored id a position, which is its line in the table's arrays. A row keeps its
position until it is evicted or deleted. Two parts are optional:

- With `admit_after`, `Admission` counts an id's pushes until it earns a row.
- With `max_rows` or `expire_after`, `UpdateTimes` keeps each row's last update. It finds the least
  recently updated rows to evict, and the free positions that they leave. Without it, `Holes` has
  the positions that deleted rows leave.

A change comes in two phases. Before it is logged, `room_for` says what capacity it needs, or
refuses it, and `grow` allocates that. Afterwards `place` assigns positions, and cannot fail. It
stamps the change's own rows before it evicts, so that a change never evicts them.

Invariant: which ids are admitted and evicted, and which positions they get, depends only on the
changes and their logged times. It does not depend on the capacity, the hash's salt or a clock. The
log names no evicted rows, so recovery relies on making the same choices again.

An index with neither part `is_plain`. A new id then simply takes the next position, and a kernel
does that for many tables at once, in place of `place`: see `embank_kernels.cpu.batched.locating`.
Only while it has holes are its new ids left to `place`.

The `watcher` hears of every position before it changes, which lets a snapshot copy it first.
"""

import math
from collections.abc import Callable

import numpy as np

from embank_kernels.cpu import hashmap, memory
from embank_kernels.cpu.time_tree import FREE, UpdateTimes
from embank_kernels.dtypes import FLOAT64, INT64, UINT8, Array
from embank_kernels.errors import ResourceExhausted
from embank_kernels.records import Field
from embank_protos.codecs.usage import BYTES_A_WAITING_ID, Waiting
from embank_protos.spec import TableSpec
from embank_server.tables import admission
from embank_server.tables.holes import Holes
from embank_server.tables.index import Capacity, Placed, Watcher

# The rows that one expiry evicts, which bounds how long it holds the lock. It is part of the stored
# format: the log names no rows, so with another bound a replay would evict other rows.
MOST_EXPIRED = 1 << 16
_IMPORT_ROWS = 1 << 18


class HashIndex:
    """A new row takes the lowest free position. Among equally old rows, the lowest is evicted."""

    def __init__(self, spec: TableSpec, shard: int, shards: int, record: Array) -> None:
        """`shard` counts among the `shards` that hold the table, and is -1 for an empty entry."""
        self._record = record  # It holds the counts, since kernels add rows too.
        self._spec = spec
        self._share = spec.share_of_max_rows(shard, shards)
        fitting = memory.total_memory() // hashmap.BYTES_A_POSITION
        is_held = shard >= 0
        most = min(self._share or fitting, fitting, hashmap.MOST_POSITIONS) if is_held else 0
        self._map = hashmap.HashMap(most)
        self._times = UpdateTimes(most) if is_held and spec.evicts else None
        self.holes = Holes(record)  # Empty if the table evicts: `_times` knows what is free.
        self.on_removal: Callable[[Array], None] | None = None  # Hears of the ids of removed rows.
        self.on_free: Callable[[Array], None] | None = None  # Hears of their positions.
        self._last_update = 0.0
        pushes = spec.admit_after or 1
        self._admission = admission.Admission(pushes) if is_held and pushes > 1 else None
        self.is_plain = not (self._times or self._admission)
        self._publish_map()

    @property
    def count(self) -> int:
        return int(self._record[Field.COUNT])

    @count.setter
    def count(self, rows: int) -> None:
        self._record[Field.COUNT] = rows

    @property
    def capacity(self) -> int:
        return int(self._record[Field.CAPACITY])

    @property
    def end(self) -> int:
        """Every stored row lies below this. Free positions may too."""
        return self.capacity if self._times else self.count + self.holes.count

    @property
    def was_overfilled(self) -> bool:
        """Whether a move has given it more positions than its share of `max_rows`."""
        return self.capacity > (self._share or self.capacity)

    @property
    def last_update(self) -> float:
        """With eviction, every row that changes from now on gets a later time."""
        return self._last_update

    @property
    def room(self) -> Capacity:
        return Capacity(self.capacity, self._admission.capacity if self._admission else 0)

    def bytes_at(self, room: Capacity) -> int:
        times = self._times.bytes_at(room.rows) if self._times else 0
        return room.rows * hashmap.BYTES_A_POSITION + times + room.waiting * BYTES_A_WAITING_ID

    def find(self, ids: Array) -> Array:
        return self._map.find(ids)

    def room_for(self, ids: Array, admit_all: bool, updates: int = 1) -> Capacity:
        unknown = ids[self.find(ids) < 0]
        new = len(unknown)
        waiting = 0
        if self._admission and not admit_all:
            if updates == 1:
                new, waiting = self._admission.foresee(unknown)
            else:  # Any of them may be admitted, and any may be left waiting.
                waiting = min(self._admission.waiting + len(ids), self._admission.most)
        rows = self.count + new
        changing = len(ids) - len(unknown) + new
        if self._share and changing > self._share:
            raise ResourceExhausted(
                f"{changing} rows on this shard would change at once, but its share of "
                f"max_rows={self._spec.max_rows} is {self._share}; "
                "send fewer ids at a time, or make the table with a larger max_rows"
            )
        return self._room_at(min(rows, self._share or rows), waiting)

    def room_for_new(self, count: int) -> Capacity:
        """The room for so many more rows, if all are admitted and none is evicted."""
        return self._room_at(self.count + count, 0)

    def _room_at(self, rows: int, waiting: int) -> Capacity:
        if rows > hashmap.MOST_POSITIONS:
            raise ResourceExhausted(
                f"it would have {rows} rows on this shard, but may have "
                f"{hashmap.MOST_POSITIONS}; use more shards"
            )
        return Capacity(max(rows, self.capacity), max(waiting, self.room.waiting))

    def room_at_most(self, ids: int) -> Capacity | None:
        rows = min(self.capacity + ids, self._share or self.capacity + ids)
        if ids > rows or rows > hashmap.MOST_POSITIONS:
            return None
        waiting = self.room.waiting + ids if self._admission else 0
        return Capacity(max(rows, self.capacity), waiting)

    def grow(self, room: Capacity, spare_rows: int = 0) -> None:
        try:
            self._map.grow(room.rows + spare_rows)
        finally:  # Some arrays may have moved before another was refused.
            self._publish_map()
        if self._times:
            self._times.grow(room.rows)
        if self._admission:
            self._admission.grow(room.waiting)
        self._record[Field.CAPACITY] = room.rows

    def place(self, ids: Array, now: float, admit_all: bool, watcher: Watcher) -> Placed:
        positions = self.find(ids)
        new = np.flatnonzero(positions < 0)
        known = positions[positions >= 0] if len(new) else positions
        watcher(known)
        if self._times:
            # Strictly later than every other row's time, even on a coarse clock, so that the
            # eviction below cannot take this change's own rows.
            self._last_update = max(now, math.nextafter(self._last_update, math.inf))
            self._times.set(known, self._last_update)
        if self._admission and len(new):
            if admit_all:
                self._admission.forget(ids[new])
            else:
                new = new[self._admission.count(ids[new])]
        if not len(new):
            return Placed(positions)
        evicted = self._excess(len(new))
        if self._times and evicted:
            self._remove(self._times.oldest(evicted), watcher)
        positions[new] = self._add(ids[new], self._last_update, watcher)
        return Placed(positions, new, evicted)

    def delete(self, ids: Array, watcher: Watcher) -> int:
        """Remove the rows and admission counts of distinct ids. Returns how many had a row."""
        positions = self.find(ids)
        if self._admission:
            self._admission.forget(ids[positions < 0])
        positions = positions[positions >= 0]
        self._remove(positions, watcher)
        return len(positions)

    def stored(self, start: int, stop: int) -> tuple[Array, Array]:
        if self._times:
            positions = start + np.flatnonzero(self._times.times[start:stop] != FREE)
        else:
            positions = np.arange(min(start, self.end), min(stop, self.end), dtype=INT64)
            if self.holes.count:
                positions = positions[~self.holes.at(positions)]
        return self.ids_at(positions), positions

    def in_use(self, positions: Array) -> Array:
        used: Array
        if self._times:
            used = self._times.times[positions] != FREE
        else:
            used = (positions < self.end) & ~self.holes.at(positions)
        return used

    def ids_at(self, positions: Array) -> Array:
        ids: Array = self._map.ids[positions]
        return ids

    def is_due(self, now: float) -> bool:
        after = self._spec.expire_after
        return bool(after and self._times and self._times.earliest <= now - after)

    def expire(self, now: float, watcher: Watcher) -> int:
        if not (self._times and self._spec.expire_after):
            return 0
        positions = self._times.oldest(MOST_EXPIRED, until=now - self._spec.expire_after)
        self._remove(positions, watcher)
        return len(positions)

    def update_times(self, positions: Array) -> Array:
        assert self._times
        times: Array = self._times.times[positions]
        return times

    def waiting_below(self, stop: int, most: int) -> tuple[Waiting, int]:
        """The last waiting ids before a position, and where they start. 0 stands for the end.

        A waiting id only ever moves to a lower position, so reading from the end misses none.
        """
        if not self._admission:
            return Waiting(np.empty(0, INT64), np.empty(0, UINT8)), 0
        stop = min(stop or self._admission.waiting, self._admission.waiting)
        start = max(0, stop - most)
        return self._admission.at(start, stop), start

    def restore_rows(
        self, ids: Array, times: Array, watcher: Watcher, may_overfill: bool = False
    ) -> Placed:
        """As `place` with `admit_all`, for distinct ids that were last updated at these times.

        Over the share of `max_rows`, the oldest of the stored and the given rows go. A given one
        then has the position -1. The caller writes whole rows at all the other positions. If it
        `may_overfill`, none goes, and nothing may be placed before `trim`.
        """
        assert self._times
        known = self.find(ids)
        self._remove(known[known >= 0], watcher)
        if self._admission:
            self._admission.forget(ids)
        kept = np.ones(len(ids), bool)
        evicted = 0 if may_overfill else self._excess(len(ids))
        if evicted:
            stored = self._times.oldest(evicted)
            both = np.concatenate([self.update_times(stored), times])
            oldest = np.argsort(both, kind="stable")[:evicted]
            self._remove(stored[oldest[oldest < len(stored)]], watcher)
            kept[oldest[oldest >= len(stored)] - len(stored)] = False
        positions = np.full(len(ids), -1, INT64)
        positions[kept] = self._add(ids[kept], times[kept], watcher)
        self._last_update = float(times.max(initial=self._last_update))
        return Placed(positions, evicted=evicted)

    def trim(self, watcher: Watcher) -> int:
        """Evict the oldest rows beyond the share of `max_rows`, and say how many."""
        if (excess := self._excess(0)) and self._times:
            self._remove(self._times.oldest(excess), watcher)
        return excess

    def room_for_waiting(self, ids: Array) -> Capacity:
        """The room, no less than now, that `restore_waiting` needs for these ids."""
        assert self._admission
        waiting = min(self._admission.waiting + len(ids), self._admission.most)
        return Capacity(self.capacity, max(waiting, self._admission.capacity))

    def restore_waiting(self, waiting: Waiting) -> None:
        assert self._admission
        self._admission.restore(waiting.take(self.find(waiting.ids) < 0))

    def export_state(self) -> dict[str, Array]:
        state = {
            "capacity": np.array([self.capacity], INT64),
            "count": np.array([self.count], INT64),
        }
        if self._times:
            state["last_update"] = np.array([self._last_update], FLOAT64)
        return state | (self._admission.export_state() if self._admission else {})

    def export_rows(self, positions: Array) -> dict[str, Array]:
        times = {"update_times": self._times.times[positions]} if self._times else {}
        is_hole = self.holes.at(positions)
        holes = {"holes": is_hole.view(UINT8)} if is_hole.any() else {}
        return {
            "ids": np.where(self.in_use(positions), self.ids_at(positions), 0),
            **times,
            **holes,
        }

    def import_state(self, state: dict[str, Array]) -> None:
        self.grow(Capacity(state["capacity"].item()))
        self.count = state["count"].item()
        if self._times:
            self._last_update = state["last_update"].item()
        if self._admission:
            self._admission.import_state(state)

    def import_rows(self, positions: Array, arrays: dict[str, Array]) -> None:
        self._map.ids[positions] = arrays["ids"]
        if self._times:
            self._times.set(positions, arrays["update_times"])
        elif "holes" in arrays:
            self.holes.add(positions[arrays["holes"] > 0])

    def finish_import(self) -> None:
        for start in range(0, self.capacity, _IMPORT_ROWS):
            self._map.add(*self.stored(start, start + _IMPORT_ROWS))

    def _excess(self, new: int) -> int:
        return max(0, self.count + new - self._share) if self._share else 0

    def _publish_map(self) -> None:
        self._record[Field.MAP : Field.COUNT] = self._map.words()

    def _add(self, ids: Array, times: Array | float, watcher: Watcher) -> Array:
        count = self.count + len(ids)
        assert count <= self.capacity
        if self._times:
            positions = self._times.free(len(ids))
            watcher(positions)
            self._times.set(positions, times)
        else:
            # Once all holes are filled, the positions in use are again the first `count`.
            refilled = self.holes.lowest(len(ids))
            positions = np.concatenate([refilled, np.arange(self.end, count, dtype=INT64)])
            watcher(positions)
            self.holes.fill(refilled)
        self._map.add(ids, positions)
        self.count = count
        return positions

    def _remove(self, positions: Array, watcher: Watcher) -> None:
        watcher(positions)
        if self.on_removal:
            self.on_removal(self.ids_at(positions))
        if self.on_free:
            self.on_free(positions)
        self._map.remove(positions)
        if self._times:
            self._times.set(positions, FREE)
        else:
            self.holes.add(positions)
        self.count -= len(positions)
