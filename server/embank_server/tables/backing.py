"""The store behind a row cache, which has every row that the cache does not."""

import enum
from typing import Protocol

from embank_kernels.dtypes import Array
from embank_protos.codecs.chunks import Chunk


class Room(enum.Enum):
    """How much of the disk's reserved space a write may use. `disk/free_space.py` keeps it."""

    SPARE = enum.auto()  # None of it.
    FOR_COMPACTION = enum.auto()  # Also what is reserved for compacting one file.
    FOR_DIRTY_LINES = enum.auto()  # What is reserved for the cache's lines. Never refused.


class Backing(Protocol):
    """Whole rows by position, on the host. The `ids` of its chunks are positions.

    Each position has an *address*, which is 0 until a row is written there and changes with each
    write. It serves as a version for optimistic reads: note the addresses, read under no lock, and
    then, in a turn, keep only the rows whose addresses have not changed.

    One thread at a time may write, forget or grow.
    """

    addresses: Array  # int64, for each position

    def grow(self, capacity: int) -> None: ...

    def read(self, positions: Array, addresses: Array) -> Chunk:
        """The exact rows and their slots. No address may be 0."""

    def read_ahead(self, addresses: Array) -> None:
        """Prefetch these rows, so that a `read` soon afterwards is quick. Needs no lock."""

    def write(self, chunk: Chunk, room: Room) -> None:
        """Store whole rows at distinct positions. If it raises, all keep their old rows."""

    def forget(self, positions: Array) -> None:
        """Discard the rows at these distinct positions, whose addresses become 0."""
