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
    _shards_of(shards)(ids, len(ids), owners)
    return owners


@kernel
def _shards_of(k: Builder, shards: int) -> None:
    ids, count, owners = k.array(INT64), k.integer(), k.array(INT64)
    for entry in k.range(count):
        owners[entry] = shard_of(ids[entry], shards)


@kernel
def place_entries(k: Builder) -> None:
    owners, offsets, bags = k.array(INT64), k.array(INT64), k.integer()
    next_entry, last_bag, entries, bag_numbers, ends = (k.array(INT64) for _ in range(5))
    for bag in k.range(bags):
        for entry in k.range(offsets[bag], offsets[bag + 1]):
            shard = owners[entry]
            at, slot = next_entry[shard], last_bag[shard]
            slot += (~bag_numbers[slot].equals(bag)).to(INT64)
            entries[at], bag_numbers[slot], ends[slot] = entry, bag, at + 1
            next_entry[shard], last_bag[shard] = at + 1, slot
