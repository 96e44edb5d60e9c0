"""From an id to the shard that owns it. table.proto gives the function, with test vectors."""

import numpy as np

from embank_kernels.dtypes import INT64, UINT64, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import mix
from embank_kernels.jit.values import Value


def shard_of(key: Value, shards: int) -> Value:
    """Inside a kernel, which is compiled for one number of shards so that nothing divides."""
    key = key.to(UINT64)
    return ((key % shards + mix(key // shards) % shards) % shards).to(INT64)


def shards_of(ids: Array, shards: int) -> Array:
    """The shard of each of these contiguous int64 ids."""
    owners = np.empty(len(ids), INT64)
    shards_kernel(shards)(ids, len(ids), owners)
    return owners


@kernel
def shards_kernel(k: Builder, shards: int) -> None:
    ids = k.array(INT64)
    count = k.integer()
    owners = k.array(INT64)
    for entry in k.range(count):
        owners[entry] = shard_of(ids[entry], shards)


@kernel
def any_foreign(k: Builder, shards: int) -> None:
    """Whether any id belongs to another shard than the given one."""
    ids = k.array(INT64)
    count = k.integer()
    shard = k.integer()
    differences = k.variable(0)
    for entry in k.range(count):
        differences.value |= shard_of(ids[entry], shards) ^ shard
    k.finish(~differences.value.equals(0))


@kernel
def blocks_kernel(k: Builder, shards: int) -> None:
    """The block of each id, which is its row's position in a table with `rows`."""
    ids = k.array(INT64)
    count = k.integer()
    blocks = k.array(INT64)
    for entry, lanes in k.blocks(count, 4):
        blocks[entry] = ids.load(entry, lanes).to(UINT64) // shards
