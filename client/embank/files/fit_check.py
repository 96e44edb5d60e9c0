"""Whether rows from files will fit on the shards, asked before anything is changed."""

from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.hashmap import BYTES_A_POSITION
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import ResourceExhausted
from embank_protos import placement
from embank_protos.limits import size_text
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb

_TIME_BYTES_A_ROW = 10  # At most, in a table that evicts.


def rows_by_shard(ids: Array, shards: int) -> Array:
    owners = placement.shards_of(np.require(ids, INT64, ["C", "A"]), shards)
    return np.bincount(owners, minlength=shards)


def bytes_by_shard(spec: TableSpec, rows: Array) -> list[int]:
    """The memory of a table with so many rows on each shard."""
    row = spec.row_bytes
    if spec.rows is None:
        row += BYTES_A_POSITION
        if spec.max_rows or spec.expire_after:
            row += _TIME_BYTES_A_ROW
    return [int(count) * row for count in rows]


def shares_of_max_rows(spec: TableSpec, shards: int) -> Array:
    """The most rows that each shard keeps."""
    unlimited = np.iinfo(INT64).max
    return np.array([spec.share_of_max_rows(n, shards) or unlimited for n in range(shards)])


def check_max_rows(spec: TableSpec, rows: Array, advice: str) -> None:
    shares = shares_of_max_rows(spec, len(rows))
    if (rows > shares).any():
        shard = int((rows - shares).argmax())
        raise ResourceExhausted(
            f"{spec.label} would have {rows[shard]} rows on shard {shard} of {len(rows)}, "
            f"whose share of max_rows={spec.max_rows} is {shares[shard]}; {advice}"
        )


def check_memory(shards: Sequence[pb.DescribeResponse], more: Sequence[int], what: str) -> None:
    for shard, size in zip(shards, more, strict=True):
        used, limit = shard.memory_used_bytes, shard.memory_limit_bytes
        if size > 0 and used + size > limit:
            raise ResourceExhausted(
                f"{what} needs {size_text(size)} more memory on shard {shard.shard} of "
                f"{shard.shards}, but {size_text(used)} of its limit of {size_text(limit)} "
                "(--memory-limit) is in use; nothing was changed"
            )
