"""From an id to its shard and its block. table.proto gives the function, with test vectors."""

import numpy as np

from embank_kernels.cpu.builder import Builder
from embank_kernels.cpu.compile import kernel
from embank_kernels.cpu.functions import mix
from embank_kernels.cpu.values import Value
from embank_kernels.dtypes import INT64, UINT64, Array


def shard_of(key: Value, shards: int) -> Value:
    """Inside a kernel, which is compiled for one number of shards so that nothing divides."""
    key = key.to(UINT64)
    return ((key % shards + mix(key // shards) % shards) % shards).to(INT64)


def shards_of(ids: Array, shards: int) -> Array:
    """The shard of each of these contiguous int64 ids."""
    owners = np.empty(len(ids), INT64)
    _shards_of(shards)(ids, len(ids), owners)
    return owners


@kernel
def _shards_of(k: Builder, shards: int) -> None:
    ids, count, owners = k.array(INT64), k.integer(), k.array(INT64)
    for entry in k.range(count):
        owners[entry] = shard_of(ids[entry], shards)


def ids_of(blocks: Array, shard: int, shards: int) -> Array:
    """The one id that a shard has in each of these blocks."""
    first = blocks * shards
    return first + (shard - shards_of(first, shards)) % shards  # type: ignore[no-any-return]


def rows_on(rows: int, shard: int, shards: int) -> int:
    """How many of the ids from 0 to `rows - 1` a shard has."""
    whole = rows // shards
    partial = rows % shards and 0 <= ids_of(np.array([whole], INT64), shard, shards)[0] < rows
    return whole + bool(partial)
