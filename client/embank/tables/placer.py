"""Choosing the shards for a table that asks for only some of them.

Each shard reports its load: the memory that its parts of such tables take or may grow to, and a
fixed amount for each part. A table goes to the least loaded of the shards that have room for it.
Tables on all shards add to no load, so the small differences between their parts cannot draw every
small table to one shard.

The choice is only a proposal. Shard 0 keeps that of the first creator, and the others adopt it.
"""

import math
from collections.abc import Sequence

from embank_kernels.errors import InvalidArgument
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb

Placement = tuple[int, ...]  # The shards that hold a table, rising. Empty if all do.

# Under "auto", a part takes at most so many bytes, and at most this share of a shard's memory.
_MOST_PART_BYTES = 64 << 20
_MOST_PART_SHARE = 1 / 8


def most_bytes(spec: TableSpec) -> int | None:
    """What its rows and slots can come to, or `None` if nothing bounds that."""
    return None if spec.most_rows is None else spec.most_rows * spec.row_bytes


def check_storage_is_offered(shard: pb.DescribeResponse, spec: TableSpec) -> None:
    """Refuse a table whose `storage` a shard would ignore, or cannot give."""
    asked = f'{spec.label} has storage="{spec.storage}", but shard {shard.shard} of {shard.shards}'
    if not shard.HasField("storage"):
        raise InvalidArgument(f"{asked} is too old for that; upgrade it")
    if spec.storage == "disk" and not shard.storage.HasField("free_disk_bytes"):
        raise InvalidArgument(f"{asked} has no --data-dir to keep the rows in")


class Placer:
    """The shards' loads and free memory, as they will be after the tables that it is told of."""

    def __init__(self, shards: Sequence[pb.DescribeResponse]) -> None:
        """`shards` answered a request without a name."""
        self._shards = len(shards)
        self._loads = [shard.load for shard in shards]
        self._free = [shard.memory_limit_bytes - shard.memory_used_bytes for shard in shards]
        least_limit = min(shard.memory_limit_bytes for shard in shards)
        self._most_part_bytes = min(_MOST_PART_BYTES, max(1, least_limit * _MOST_PART_SHARE))

    def place(self, spec: TableSpec) -> Placement:
        """The placement of a new table."""
        parts = self.count_parts(spec)
        return self.choose(parts, math.ceil((spec.rows or 0) / parts) * spec.memory_row_bytes)

    def count_parts(self, spec: TableSpec) -> int:
        """How many shards the table is to be on."""
        if spec.shards != "auto":
            return min(spec.shards or self._shards, self._shards)
        if (rows := spec.most_rows) is None:
            return self._shards
        most = min(self._shards, rows)
        fewest = math.ceil(rows * spec.row_bytes / self._most_part_bytes)
        free = sorted(self._free, reverse=True)
        for parts in range(fewest, most):
            if math.ceil(rows / parts) * spec.memory_row_bytes <= free[parts - 1]:
                return parts
        return most

    def choose(self, parts: int, part_bytes: int) -> Placement:
        """So many of the least loaded shards, taking first those with room for a part."""
        if parts == self._shards:
            return ()
        ranked = sorted(
            range(self._shards),
            key=lambda shard: (self._free[shard] < part_bytes, self._loads[shard]),
        )
        return tuple(sorted(ranked[:parts]))

    def add(self, spec: TableSpec, placement: Placement, sizes: Sequence[int]) -> None:
        """Count a table that will take so many bytes on each shard."""
        self._count(spec, placement, sizes, 1)

    def remove(self, spec: TableSpec, placement: Placement, sizes: Sequence[int]) -> None:
        """Stop counting a table that will be dropped."""
        self._count(spec, placement, sizes, -1)

    def _count(
        self, spec: TableSpec, placement: Placement, sizes: Sequence[int], sign: int
    ) -> None:
        for shard, size in enumerate(sizes):
            self._free[shard] -= sign * size
        for shard in placement:
            self._loads[shard] += sign * spec.load_of_part(len(placement), sizes[shard])
