"""What keeps all the rows of a table whose device holds only the hot ones."""

import enum
from typing import Protocol

from embank_kernels.dtypes import Array
from embank_protos.codecs.chunks import Chunk


class Room(enum.Enum):
    """Which of the disk's free space a write may take."""

    SPARE = enum.auto()
    FOR_COMPACTION = enum.auto()  # That too which lets one file be compacted.
    FOR_DIRTY_LINES = enum.auto()  # That which is kept for the cache's lines. It is never refused.


class Backing(Protocol):
    """Whole rows by position, on the host. The `ids` of its chunks are positions.

    Each position has an *address*, which is 0 until a row is written there, and changes with each
    write. A reader that holds no lock notes the addresses first. What it has read is right for
    each position that still has its address when changes are kept out.

    One thread at a time may write, forget or grow.
    """

    addresses: Array  # int64, for each position

    def grow(self, capacity: int) -> None: ...

    def read(self, positions: Array, addresses: Array) -> Chunk:
        """The exact rows and the slots. No address is 0."""

    def read_ahead(self, addresses: Array) -> None:
        """Under no lock: make a `read` of these quick, if it comes soon."""

    def write(self, chunk: Chunk, room: Room) -> None:
        """At distinct positions. If it raises, all keep their rows."""

    def forget(self, positions: Array) -> None:
        """Give these distinct positions the address 0."""
