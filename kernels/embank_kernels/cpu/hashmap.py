"""A map from int64 ids to positions that grows in place, by linear hashing (Litwin, 1980).

Each bucket is a chain through the positions. A new bucket takes its share of one old chain, so
growing costs in proportion to what is added, and nothing is ever copied or rehashed whole.
"""

import secrets
from collections.abc import Iterator

import numpy as np

from embank_kernels.cpu import memory
from embank_kernels.cpu.addresses import address_of
from embank_kernels.dtypes import INT32, INT64, UINT64, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import mix, smaller
from embank_kernels.jit.values import Value, select

MOST_POSITIONS = 2**31 - 1  # A link is an int32: a position plus one, or 0 at a chain's end.
_BUCKETS_A_POSITION = 2
_AHEAD = 16
_BLOCK = 4096  # Keys that are searched for together.
BYTES_A_POSITION = INT64.itemsize + INT32.itemsize * (1 + _BUCKETS_A_POSITION)


class HashMap:
    """The caller chooses the positions, and passes contiguous int64 arrays.

    Many threads may `find` at once, but not during a change.
    """

    def __init__(self, most_positions: int) -> None:
        """`most_positions` is a hint of how far `grow` may take it."""
        self.ids = memory.allocate((0,), INT64, most_positions)  # By position; stale where free.
        self._links = memory.allocate((0,), INT32, most_positions)
        self._heads = memory.allocate((1,), INT32, _BUCKETS_A_POSITION * most_positions)
        # No result depends on it, and no choice of ids can make long chains without knowing it.
        self._salt = secrets.randbits(63)
        self._find = find_kernel()
        self._add = add_kernel()
        self._remove = _remove()
        self._split = _split()

    def grow(self, capacity: int) -> None:
        """Add buckets for so many positions. They grow last, so a refusal leaves the map whole."""
        old, new = len(self._heads), _BUCKETS_A_POSITION * capacity
        if new <= old:
            return
        if capacity > len(self.ids):
            self.ids = memory.grow(self.ids, capacity)
        if capacity > len(self._links):
            self._links = memory.grow(self._links, capacity)
        self._heads = memory.grow(self._heads, new)
        while old < new:
            bit = 1 << (old.bit_length() - 1)
            stop = min(new, 2 * bit)
            self._split(*self._chains(), old - bit, stop - bit, bit)
            old = stop

    def find(self, ids: Array) -> Array:
        """Each id's position, or -1."""
        positions = np.empty(len(ids), INT64)
        self._find(*self._chains(), ids, len(ids), positions)
        return positions

    def add(self, ids: Array, positions: Array) -> None:
        """Put distinct ids that the map lacks at distinct free positions."""
        self._add(*self._chains(), ids, len(ids), np.empty(len(ids), INT64), positions)

    def remove(self, positions: Array) -> None:
        """Free distinct positions that are in use."""
        ids = self.ids[positions]
        self._remove(*self._chains(), ids, len(ids), np.empty(len(ids), INT64), positions)

    def words(self) -> list[int]:
        """The first arguments of `find_kernel` and `add_kernel`, for a kernel that calls them.

        They are valid until the map grows.
        """
        ids, links, heads, *numbers = self._chains()
        return [address_of(ids), address_of(links), address_of(heads), *numbers]

    def _chains(self) -> tuple[Array, Array, Array, int, int, int]:
        buckets = len(self._heads)
        mask = (1 << (buckets - 1).bit_length()) - 1
        return self.ids, self._links, self._heads, buckets, mask, self._salt


class _Chains:
    """The map inside a kernel. It declares the kernel's first arguments."""

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.ids = k.array(INT64)
        self.links = k.array(INT32)
        self.heads = k.array(INT32)
        self._buckets = k.integer()
        self._mask = k.integer()
        self._salt = k.integer()

    def hash(self, key: Value) -> Value:
        return mix((key ^ self._salt).to(UINT64)).to(INT64)

    def bucket(self, key: Value) -> Value:
        bucket = self.hash(key) & self._mask
        return select(bucket < self._buckets, bucket, bucket & (self._mask >> 1))

    def prefetch_chain(self, bucket: Value) -> None:
        first = self.heads[bucket] - 1
        self.ids.prefetch(first)
        self.links.prefetch(first)

    def entries(self, keys: Pointer, count: Value, work: Pointer) -> Iterator[tuple[Value, Value]]:
        """Loop over the keys, with the chains fetched ahead: yields each entry and its bucket."""
        for entry in self.k.range(count):
            work[entry] = self.bucket(keys[entry])
        for entry in self.k.range(count):
            self.heads.prefetch(work[smaller(entry + 2 * _AHEAD, count - 1)])
            self.prefetch_chain(work[smaller(entry + _AHEAD, count - 1)])
            yield entry, work[entry]

    def drain(self, bucket: Value) -> Iterator[Value]:
        """Empty a bucket, and loop over the positions that it had."""
        link = self.k.variable(self.heads[bucket])
        self.heads[bucket] = 0
        for _ in self.k.repeat_while(lambda: link.value > 0):
            position = link.value - 1
            link.value = self.links[position]
            yield position

    def link(self, bucket: Value, position: Value) -> None:
        self.links[position] = self.heads[bucket]
        self.heads[bucket] = position + 1


class _Search:
    """Inside a kernel: a block of keys that go down their chains together, a link at a time.

    One key at a time would wait for memory at each link, behind a branch that cannot be predicted.
    Here each pass asks for what the next one reads, and keeps its open entries without a branch.
    """

    def __init__(self, chains: _Chains, keys: Pointer, positions: Pointer) -> None:
        self._k = chains.k
        self._chains = chains
        self._keys = keys
        self._positions = positions  # Of an open entry: where its search stands.
        self._open = self._k.scratch(INT64, _BLOCK)
        self._count = self._k.variable(0)

    def run(self, start: Value, stop: Value) -> None:
        k = self._k
        chains = self._chains
        for entry in k.range(start, stop):
            bucket = self._positions[entry] = chains.bucket(self._keys[entry])
            chains.heads.prefetch(bucket)
            self._open[entry - start] = entry
        self._count.value = stop - start
        self._follow(chains.heads)
        for _ in k.repeat_while(lambda: self._count.value > 0):
            self._compare()
            self._follow(chains.links)

    def _follow(self, links: Pointer) -> None:
        """Move each open entry along. At the end of its chain it closes, with -1."""
        for entry in self._take_open():
            position = self._positions[entry] = links[self._positions[entry]] - 1
            self._chains.ids.prefetch(position)
            self._keep(entry, position >= 0)

    def _compare(self) -> None:
        """Close the entries that stand at their keys."""
        chains = self._chains
        for entry in self._take_open():
            position = self._positions[entry]
            differs = ~chains.ids[position].equals(self._keys[entry])
            chains.links.prefetch(select(differs, position, 0))
            self._keep(entry, differs)

    def _take_open(self) -> Iterator[Value]:
        count = self._count.value
        self._count.value = 0
        for number in self._k.range(count):
            yield self._open[number]

    def _keep(self, entry: Value, stays_open: Value) -> None:
        self._open[self._count.value] = entry
        self._count.value += stays_open.to(INT64)


@kernel
def find_kernel(k: Builder) -> None:
    chains = _Chains(k)
    keys = k.array(INT64)
    count = k.integer()
    search = _Search(chains, keys, k.array(INT64))
    for start in k.range(0, count, _BLOCK):
        search.run(start, smaller(start + _BLOCK, count))


@kernel
def add_kernel(k: Builder) -> None:
    chains = _Chains(k)
    keys = k.array(INT64)
    count = k.integer()
    work = k.array(INT64)
    positions = k.array(INT64)
    for entry, bucket in chains.entries(keys, count, work):
        chains.ids[positions[entry]] = keys[entry]
        chains.link(bucket, positions[entry])


@kernel
def _remove(k: Builder) -> None:
    chains = _Chains(k)
    keys = k.array(INT64)
    count = k.integer()
    work = k.array(INT64)
    positions = k.array(INT64)
    for entry, bucket in chains.entries(keys, count, work):
        for position in chains.drain(bucket):
            with k.when(~position.equals(positions[entry])):
                chains.link(bucket, position)


@kernel
def _split(k: Builder) -> None:
    chains = _Chains(k)
    start = k.integer()
    stop = k.integer()
    bit = k.integer()
    for bucket in k.range(start, stop):
        chains.prefetch_chain(smaller(bucket + 2 * _AHEAD, stop - 1))
        for position in chains.drain(bucket):
            chains.link(bucket | (chains.hash(chains.ids[position]) & bit), position)
