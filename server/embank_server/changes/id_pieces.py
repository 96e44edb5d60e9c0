"""The ids that many ranks have pushed, worked through in pieces of a bounded size."""

from collections.abc import Callable, Sequence

import numpy as np

from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, UINT8, UINT64, Array
from embank_server.state.call_memory import CallMemory
from embank_server.state.working_bytes import CHANGE_ENTRY

IDS_AT_ONCE = 1 << 17
MOST_PIECES = 255  # A piece's number is a byte. Each piece reads all those bytes.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(40)
_HASHING_BYTES = 24  # For each id of one part.


class IdPieces:
    """Gives the ids of each part a piece by their hash, so that equal ids fall in one piece."""

    def __init__(self, parts: Sequence[Array], wanted: int, calls: CallMemory) -> None:
        self.count = max(1, min(wanted, MOST_PIECES))
        self.bytes = sum(map(len, parts))
        calls.take(self.bytes)
        calls.take_briefly(max(map(len, parts)) * _HASHING_BYTES)
        count = np.uint64(self.count)
        self._pieces = [
            ((ids.view(UINT64) * _SPREAD >> _HASH_SHIFT) % count).astype(UINT8) for ids in parts
        ]
        sizes = sum(np.bincount(pieces, minlength=self.count) for pieces in self._pieces)
        self.largest = int(np.max(sizes))

    def entries(self, piece: int) -> list[Array]:
        """For each part, its entries that fall in the piece."""
        return [np.flatnonzero(pieces == piece) for pieces in self._pieces]


def count_unknown(parts: Sequence[Array], find: Callable[[Array], Array], calls: CallMemory) -> int:
    """How many distinct ids of the parts `find` gives no position."""
    pieces = IdPieces(parts, sum(map(len, parts)) // IDS_AT_ONCE, calls)
    calls.take_briefly(pieces.largest * CHANGE_ENTRY)
    count = 0
    for piece in range(pieces.count):
        chosen = zip(parts, pieces.entries(piece), strict=True)
        ids = np.concatenate([part[entries] for part, entries in chosen])
        count += len(distinct(ids[find(ids) < 0])[0])
    calls.reuse(pieces.bytes)
    return count


def distinct_ids(parts: Sequence[Array], calls: CallMemory) -> Array:
    """The parts' distinct ids, in order of first appearance.

    The memory that it counts is also enough to place them all at once.
    """
    known = np.empty(0, INT64)
    waiting: list[Array] = []
    waiting_ids = 0
    for number, part in enumerate(parts, 1):
        waiting.append(part)
        waiting_ids += len(part)
        if number == len(parts) or waiting_ids >= max(len(known), IDS_AT_ONCE):
            calls.take_briefly((len(known) + waiting_ids) * CHANGE_ENTRY)
            known = distinct(np.concatenate([known, *waiting]))[0].copy()
            waiting = []
            waiting_ids = 0
    calls.take(known.nbytes)
    return known
