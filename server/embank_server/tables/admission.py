"""Admission: counting the pushes that hold an id, until `admit_after` of them earn it a row.

An id without a row waits in a hash map, with a one-byte count of its pushes. The push that brings
the count to `admit_after` admits the id and removes it from the map. The counts are exact, not a
sketch, and never decay. To bound their memory, a new id that finds the map full is admitted at
once: the table then stores a rare id too early, but never starves a frequent one.

Invariant: the waiting ids fill positions 0 to `waiting - 1`, and none of them has a row. A removal
moves the last ids into the holes.

`foresee` and `count` share one decision, so the memory that a push needs is known before it is
logged.
"""

import numpy as np

from embank_kernels.cpu import hashmap, memory
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_protos.codecs.usage import MOST_WAITING, Waiting


class Admission:
    """Exact counts for at most `most` waiting ids. An id that finds no place is admitted at once.

    An admitted id is forgotten, so it is counted anew if its row is evicted.
    """

    def __init__(self, admit_after: int, most: int = MOST_WAITING) -> None:
        self.waiting = 0
        self.most = most
        self._admit_after = admit_after
        self._map = hashmap.HashMap(most)  # Its first `waiting` positions are in use.
        self._pushes = memory.allocate((0,), UINT8, most)

    @property
    def capacity(self) -> int:
        return len(self._pushes)

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._map.grow(capacity)
            self._pushes = memory.grow(self._pushes, capacity)

    def foresee(self, ids: Array) -> tuple[int, int]:
        """How many of the ids `count` would admit, and how many ids would be waiting after it."""
        places, admitted = self._decide(ids)
        leaving = admitted & (places >= 0)
        coming = ~admitted & (places < 0)
        return int(admitted.sum()), self.waiting + int(coming.sum() - leaving.sum())

    def count(self, ids: Array) -> Array:
        """Count one push of distinct ids that have no row. Returns whether each is admitted."""
        places, admitted = self._decide(ids)
        known = places >= 0
        self._pushes[places[known & ~admitted]] += 1
        self._remove(places[known & admitted])
        self._append(ids[~known & ~admitted], 1)
        return admitted

    def forget(self, ids: Array) -> None:
        places = self._map.find(ids)
        self._remove(places[places >= 0])

    def at(self, start: int, stop: int) -> Waiting:
        """A copy of these positions, which are in use."""
        return Waiting(self._map.ids[start:stop].copy(), self._pushes[start:stop].copy())

    def restore(self, waiting: Waiting) -> None:
        """Set the counts of distinct ids that have no row. Those beyond `most` are left out."""
        places = self._map.find(waiting.ids)
        known = places >= 0
        self._pushes[places[known]] = waiting.pushes[known]
        self._append(*waiting.take(np.flatnonzero(~known)[: self.most - self.waiting]))

    def export_state(self) -> dict[str, Array]:
        return {
            "waiting_ids": self._map.ids[: self.waiting].copy(),
            "waiting_pushes": self._pushes[: self.waiting].copy(),
        }

    def import_state(self, state: dict[str, Array]) -> None:
        self.grow(len(state["waiting_ids"]))
        self._append(state["waiting_ids"], state["waiting_pushes"])

    def _decide(self, ids: Array) -> tuple[Array, Array]:
        """Each id's place in the map, or -1, and whether a push admits it. Changes nothing."""
        places = self._map.find(ids)
        known = places >= 0
        admitted = np.zeros(len(ids), bool)
        admitted[known] = self._pushes[places[known]] >= self._admit_after - 1
        room = self.most - self.waiting + int(admitted.sum())
        admitted[np.flatnonzero(~known)[room:]] = True  # No room to count these.
        return places, admitted

    def _append(self, ids: Array, pushes: Array | int) -> None:
        start, stop = self.waiting, self.waiting + len(ids)
        assert stop <= self.capacity
        self._map.add(ids, np.arange(start, stop, dtype=INT64))
        self._pushes[start:stop] = pushes
        self.waiting = stop

    def _remove(self, places: Array) -> None:
        """Remove the ids at these places, and move the last ids into the holes."""
        self.waiting -= len(places)
        stays = np.ones(len(places), bool)
        stays[places[places >= self.waiting] - self.waiting] = False
        last = self.waiting + np.flatnonzero(stays)
        holes = places[places < self.waiting]
        self._map.remove(np.concatenate([places, last]))
        self._map.add(self._map.ids[last], holes)
        self._pushes[holes] = self._pushes[last]
