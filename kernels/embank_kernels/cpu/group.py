"""Entries gathered by id, with a hash table and a counting pass: no sort."""

import secrets

import numpy as np

from embank_kernels.dtypes import INT32, INT64, UINT64, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import GOLDEN, smaller
from embank_kernels.jit.values import Value, intrinsic, select
from embank_kernels.types import Groups

CACHED_BITS = 17  # A table this large stays in the second-level cache.
# No result depends on it, and without knowing it nobody can choose ids that collide. Kernels take
# it as an argument, so that it stays out of the kernel cache.
SALT = secrets.randbits(64)
_AHEAD = 16


def distinct(ids: Array) -> tuple[Array, Array]:
    """The distinct ids in order of first appearance, and each entry's place among them."""
    count = len(ids)
    # Each collision is a mispredicted branch, so the table is sparse while that fits the cache.
    bits = max((2 * count + 1).bit_length(), min((4 * count + 1).bit_length(), CACHED_BITS))
    unique = np.empty(count + 1, INT64)
    places = np.empty(count, INT64)
    find = distinct_kernel(bits > CACHED_BITS)
    found = find(ids, count, np.zeros(1 << bits, INT32), bits, SALT, unique, places)
    return unique[1 : found + 1], places


def _home(key: Value, bits: Value, salt: Value) -> Value:
    hashed = (key ^ salt).to(UINT64) * GOLDEN
    hashed = intrinsic("fshl", hashed, hashed, 32) * GOLDEN  # A rotation, in one instruction.
    return (hashed >> (64 - bits).to(UINT64)).to(INT64)


@kernel
def distinct_kernel(k: Builder, prefetch: bool) -> None:
    ids = k.array(INT64)
    count = k.integer()
    slots = k.array(INT32)
    bits = k.integer()
    salt = k.integer()
    unique = k.array(INT64)
    places = k.array(INT64)
    # Slots hold a place in `unique`, from 1. Place 0 stands for an empty slot, and is made to match
    # whichever id is sought, so that finding and inserting take the same path without a branch.
    found = k.variable(0)
    mask = (k.constant(1, INT64) << bits) - 1
    for entry in k.range(count):
        key = ids[entry]
        unique[0] = unique[found.value + 1] = key
        if prefetch:
            slots.prefetch(_home(ids[smaller(entry + _AHEAD, count - 1)], bits, salt))
        slot = k.variable(_home(key, bits, salt))
        for _ in k.repeat_while(lambda: ~unique[slots[slot.value]].equals(key)):  # noqa: B023
            slot.value = (slot.value + 1) & mask
        known = slots[slot.value]
        found.value += known.equals(0).to(INT64)
        place = select(known.equals(0), found.value, known)
        slots[slot.value], places[entry] = place, place - 1
    k.finish(found.value)


def group(ids: Array, offsets: Array) -> Groups:
    unique, places = distinct(ids)
    starts = np.zeros(len(unique) + 2, INT64)
    entries = np.empty(len(places), INT64)
    bags = np.empty(len(places), INT64)
    _gather()(places, len(unique), offsets, len(offsets) - 1, starts, entries, bags)
    return Groups(unique, starts[:-1], entries, bags)


@kernel
def _gather(k: Builder) -> None:
    places = k.array(INT64)
    groups = k.integer()
    offsets = k.array(INT64)
    bag_count = k.integer()
    starts = k.array(INT64)
    entries = k.array(INT64)
    bags = k.array(INT64)
    # Counted two places on, so that placing the entries leaves each start where it belongs.
    for entry in k.range(offsets[bag_count]):
        starts[places[entry] + 2] += 1
    for number in k.range(groups):
        starts[number + 2] += starts[number + 1]
    for bag in k.range(bag_count):
        for entry in k.range(offsets[bag], offsets[bag + 1]):
            cursor = starts + (places[entry] + 1)
            at = cursor[0]
            entries[at], bags[at], cursor[0] = entry, bag, at + 1
