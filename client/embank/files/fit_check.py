"""Whether rows from files will fit on the shards, asked before anything is changed.

Rows are counted by part: one for each shard that holds the table, in the order of their numbers.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.placer import check_storage_is_offered
from embank_kernels.cpu.hashmap import BYTES_A_POSITION
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import ResourceExhausted
from embank_protos import placement
from embank_protos.codecs.chunks import Chunk
from embank_protos.limits import size_text
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb

_TIME_BYTES_A_ROW = 10  # At most, in a table that evicts.


def rows_by_part(ids: Array, parts: int) -> Array:
    owners = placement.shards_of(np.require(ids, INT64, ["C", "A"]), parts)
    return np.bincount(owners, minlength=parts)


class WrittenRows(NamedTuple):
    """Counts for each part."""

    total: Array
    new: Array  # Those that are not stored yet.


def count_rows(session: Session, table: TableRef | None, chunks: Iterable[Chunk]) -> WrittenRows:
    """Count the rows that these chunks would write. `None` is a new table on all shards."""
    parts = len(table.shards) if table else session.shards
    total = np.zeros(parts, INT64)
    new = np.zeros(parts, INT64)
    for ids, _, _ in chunks:
        total += rows_by_part(ids, parts)
        if table and table.spec.rows is None:
            new += rows_by_part(ids[~bulk.contains(session, table, ids)], parts)
    return WrittenRows(total, new if table else total)


def stored_rows(shards: Sequence[pb.DescribeResponse], holders: Sequence[int]) -> Array:
    """The rows in each part of a table. `shards` were asked for its name."""
    return np.array([sum(info.rows for info in shards[shard].tables) for shard in holders])


def bytes_by_shard(spec: TableSpec, rows: Array, holders: Sequence[int], shards: int) -> list[int]:
    """As `bytes_by_part`, with 0 for each shard that holds no part."""
    return by_shard(bytes_by_part(spec, rows), holders, shards)


def bytes_by_part(spec: TableSpec, rows: Array) -> list[int]:
    """The memory of a table with so many rows in each part."""
    return [int(count) * _memory_a_row(spec) for count in rows]


def bytes_outside(shard: pb.DescribeResponse, spec: TableSpec, memory_bytes: int) -> int:
    """What a part that takes so much memory needs on the shard's disk, or on its GPU's host."""
    rows = memory_bytes // _memory_a_row(spec)
    if spec.storage == "disk":  # With the room that the shard keeps for a snapshot.
        return rows * (spec.disk_row_bytes + INT64.itemsize) + memory_bytes
    return rows * spec.row_bytes if spec.storage == "host" and shard.device != "cpu" else 0


def _memory_a_row(spec: TableSpec) -> int:
    row = spec.memory_row_bytes
    if spec.rows is None:
        row += BYTES_A_POSITION
        if spec.max_rows or spec.expire_after:
            row += _TIME_BYTES_A_ROW
    return row


def by_shard(sizes: Sequence[int], holders: Sequence[int], shards: int) -> list[int]:
    """The parts' sizes, with 0 for each shard that holds none."""
    held = dict(zip(holders, sizes, strict=True))
    return [held.get(shard, 0) for shard in range(shards)]


def shares_of_max_rows(spec: TableSpec, parts: int) -> Array:
    """The most rows that each part keeps."""
    unlimited = np.iinfo(INT64).max
    return np.array([spec.share_of_max_rows(n, parts) or unlimited for n in range(parts)])


def most_rows_in_a_write(table: TableRef) -> int:
    """A shard refuses a write of more rows than its share of `max_rows`."""
    return int(shares_of_max_rows(table.spec, len(table.shards)).min())


def check_max_rows(
    spec: TableSpec, rows: Array, holders: Sequence[int], shards: int, advice: str
) -> None:
    shares = shares_of_max_rows(spec, len(holders))
    if (rows > shares).any():
        part = int((rows - shares).argmax())
        raise ResourceExhausted(
            f"{spec.label} would have {rows[part]} rows on shard {holders[part]} of {shards}, "
            f"whose share of max_rows={spec.max_rows} is {shares[part]}; {advice}"
        )


def check_memory(
    shards: Sequence[pb.DescribeResponse],
    more: Sequence[int],
    what: str,
    new_tables: Sequence[TableSpec] = (),
) -> None:
    """Refuse `more` bytes on each shard, if that would pass its memory limit.

    If any of the `new_tables` needs a row cache that a shard has yet to allocate, that counts too.
    """
    storages = {spec.storage for spec in new_tables}
    for shard, rows_size in zip(shards, more, strict=True):
        used, limit = shard.memory_used_bytes, shard.memory_limit_bytes
        uses_cache = "disk" in storages or ("host" in storages and shard.device != "cpu")
        size = rows_size + (shard.storage.cache_bytes_to_come if uses_cache else 0)
        if size > 0 and used + size > limit:
            raise ResourceExhausted(
                f"{what} needs {size_text(size)} more memory on shard {shard.shard} of "
                f"{shard.shards}, but {size_text(used)} of its limit of {size_text(limit)} "
                "(--memory-limit) is in use; nothing was changed"
            )


def on_devices(
    shards: Sequence[pb.DescribeResponse], spec: TableSpec, sizes: Sequence[int]
) -> list[int]:
    """The memory that `bytes_by_part` gave, as each shard counts it. A CPU holds host rows."""
    if spec.storage != "host":
        return list(sizes)
    more_a_row = spec.row_bytes - spec.memory_row_bytes
    return [
        size + (size // _memory_a_row(spec) * more_a_row if shard.device == "cpu" else 0)
        for shard, size in zip(shards, sizes, strict=True)
    ]


def check_storage(
    shards: Sequence[pb.DescribeResponse],
    tables: Sequence[tuple[TableSpec, Sequence[int]]],
    what: str,
    replaces: bool = False,
) -> None:
    """Refuse rows that have no room on a disk, or on a GPU's host. `shards` were asked no name.

    Each table comes with the memory of its rows on each shard: those that are written if it is on
    disk, and else those that are added. If it `replaces` the one of its name, that gives back its
    part of a host's memory at once, and of a disk only later.
    """
    outside = [(spec, sizes) for spec, sizes in tables if spec.storage != "memory"]
    if not outside:
        return
    names = {spec.name for spec, _ in tables} if replaces else set()
    for number, shard in enumerate(shards):
        needed = {"disk": 0, "host": 0}
        for spec, sizes in outside:
            check_storage_is_offered(shard, spec)
            needed[spec.storage] += bytes_outside(shard, spec, sizes[number])
        needed["host"] -= sum(info.host_bytes for info in shard.tables if info.spec.name in names)
        free = {"disk": shard.storage.free_disk_bytes, "host": shard.storage.free_host_bytes}
        for storage, place in (("disk", "in the --data-dir"), ("host", "of the host's memory")):
            if needed[storage] > free[storage]:
                raise ResourceExhausted(
                    f"{what} needs {size_text(needed[storage])} {place} of shard {shard.shard} of "
                    f"{shard.shards}, which has {size_text(free[storage])} free; "
                    "nothing was changed"
                )
