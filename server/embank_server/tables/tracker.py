"""Which rows of a table have changed, and which ids have been removed, since any earlier round.

Changes do as little as they can. They set a bit for each position, which kernels find through the
table's record, and append removed ids to a list. Starting a *round* seals the set: it swaps in an
empty one, and gives a `Cursor`. The reader then folds the sealed bits into an array that has, for
each position, the last round in which it changed. Changes never touch that array, so it is written
and searched without the shard's lock.

A cursor is three numbers, and the tracker keeps nothing for it. Any number of readers can so follow
at their own paces, use a cursor again, or forget one, at no cost.

Invariant: a row that was stored or altered after a cursor was given lies at a position with a later
round, once the next round has been folded. An id that was removed after it is in the list from the
cursor's place on, unless `knows` says no.

The tracker is no part of the shard's state: it is not stored, and no change depends on it.
"""

import collections
import secrets
import time

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.bits import Bits
from embank_kernels.dtypes import INT32, INT64, Array
from embank_kernels.records import Field
from embank_protos.codecs.cursors import Cursor

LAST_ROUND = 2**31 - 1
BYTES_A_POSITION = INT32.itemsize + 1  # Its round, its two bits, and room to grow.
# It keeps so many removed ids, or half as many as the table has positions. A reader that is further
# behind does about as well with every row.
LEAST_REMOVED = 1 << 16
SEARCHED_AT_ONCE = 1 << 18
_BLOCK_IDS = 1 << 10


class _RemovedIds:
    """The latest of all the ids that were appended. Their places count from the first ever."""

    def __init__(self) -> None:
        self.start = 0
        self.stop = 0
        self._blocks: collections.deque[Array] = collections.deque()

    def append(self, ids: Array, kept: int) -> None:
        while len(ids):
            used = self.stop % _BLOCK_IDS
            if not used:
                self._blocks.append(np.empty(_BLOCK_IDS, INT64))
            count = min(len(ids), _BLOCK_IDS - used)
            self._blocks[-1][used : used + count] = ids[:count]
            self.stop += count
            ids = ids[count:]
            while self.stop - self.start >= kept + _BLOCK_IDS:
                self._blocks.popleft()
                self.start += _BLOCK_IDS

    def between(self, start: int, stop: int) -> Array:
        first, skipped = divmod(start - self.start, _BLOCK_IDS)
        last = -(-(stop - self.start) // _BLOCK_IDS)
        blocks = [self._blocks[number] for number in range(first, last)]
        return np.concatenate([np.empty(0, INT64), *blocks])[skipped : skipped + stop - start]


class Tracker:
    """It takes no lock. Each method says which one its caller holds."""

    def __init__(self, record: Array) -> None:
        self.round = 0
        self.sealed_at = time.monotonic()
        self._id = secrets.randbits(64) or 1
        self._record = record
        self._end = 0  # Every position is below this.
        self._open = Bits()
        self._sealed = Bits()  # Empty, but between `seal` and `fold`.
        self._rounds = np.zeros(0, INT32)
        self._grown: Array | None = None  # What `fold` is to move them into.
        self._removed = _RemovedIds()

    @property
    def bytes(self) -> int:
        removed = self._removed.stop - self._removed.start
        return self._end * BYTES_A_POSITION + removed * INT64.itemsize

    def cover(self, end: int) -> None:
        """Let changes mark the positions below `end`. Needs the shard's lock."""
        self._end = max(self._end, end)
        self._open.cover(self._end)
        self._record[Field.CHANGED] = address_of(self._open.words)
        self._record[Field.CHANGED_WORDS] = len(self._open.words)

    def note_changed(self, positions: Array) -> None:
        """Mark positions, within a change. Negative ones are left out."""
        self._open.add(positions)

    def note_removed(self, ids: Array) -> None:
        """Record removed ids, within a change."""
        self._removed.append(ids, max(LEAST_REMOVED, self._end // 2))

    def seal(self) -> Cursor:
        """Under the shared lock, start a round. One reader at a time calls this and then `fold`."""
        self._sealed.cover(self._end)
        if len(self._rounds) < self._end:  # Before the swap, so that a refusal loses nothing.
            self._grown = np.zeros(self._end + self._end // 8, INT32)
        self._open, self._sealed = self._sealed, self._open
        self.cover(self._end)
        self.round += 1
        self.sealed_at = time.monotonic()
        return Cursor(self._id, self.round, self._removed.stop)

    def fold(self) -> None:
        """Give the sealed positions their round. Slow for a large table, so under no lock."""
        if self._grown is not None:
            self._grown[: len(self._rounds)] = self._rounds
            self._rounds = self._grown
            self._grown = None
        self._sealed.drain(self._rounds, self.round)

    def knows(self, since: Cursor) -> bool:
        """Under the shared lock: whether it can tell all that has happened since a cursor."""
        removed = self._removed
        return self.gave(since) and removed.start <= since.removed <= removed.stop

    def gave(self, cursor: Cursor) -> bool:
        """Whether the cursor comes from this tracker."""
        return cursor.tracker == self._id and cursor.round <= self.round

    def removed(self, since: Cursor, most: int) -> Array:
        """Under the shared lock: the first ids removed since a cursor that it `knows`."""
        return self._removed.between(since.removed, min(since.removed + most, self._removed.stop))

    def changed(self, since: Cursor, start: int, stop: int, most: int) -> tuple[Array, int]:
        """Under no lock: up to `most` positions of a range that changed since a cursor it `gave`.

        Some may be free by now. Also returns where to go on, or 0 if no later position changed.
        """
        rounds = self._rounds
        found = [np.empty(0, INT64)]
        while most and start < min(stop, len(rounds)):
            window = rounds[start : min(start + SEARCHED_AT_ONCE, stop)]
            positions = start + np.flatnonzero(window > since.round)[:most]
            found.append(positions)
            most -= len(positions)
            start = start + len(window) if most else int(positions[-1]) + 1
        return np.concatenate(found), start if start < len(rounds) else 0
