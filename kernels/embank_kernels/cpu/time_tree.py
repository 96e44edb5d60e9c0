"""When each row was last updated: which rows are the oldest, and which positions are free.

`times` has one float for each position, and infinity where the position is free. Above it stands a
tournament tree with 16 children to a node, so that a node's children are compared as one vector.
Each node holds the lowest and the highest time below it. Following the lowest from the root leads
to the oldest row, and following the highest leads to a free position. A tie goes to the lowest
position. Setting a time recomputes its ancestors, and stops at the first that does not change.

This stands in for an LRU list and a free list. It takes about 9 bytes a row, and has no order of
its own that a snapshot would have to keep.

Invariant: between calls, each node holds the minimum and the maximum of its children, so every
answer is a function of `times` alone. A search changes times while it runs and then restores them,
so it needs the same exclusive access as `set`.
"""

import itertools
import math
import sys

import numpy as np

from embank_kernels.cpu import memory
from embank_kernels.dtypes import FLOAT64, INT64, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import Number, Value, select

FREE = math.inf  # The time of a position that holds no row.
_FAN = 16  # Children of a node.
_AHEAD = 16  # How many entries ahead to prefetch.


class UpdateTimes:
    """A time for each position, under a tree of the lowest and highest times."""

    def __init__(self, most_positions: int) -> None:
        self.times = memory.allocate((0,), FLOAT64, most_positions + _FAN)
        self._starts = np.array(_level_starts(0), INT64)
        most_nodes = _nodes_at(most_positions)
        self._lowest, self._highest = (memory.allocate((0,), FLOAT64, most_nodes) for _ in range(2))
        self._grow_tree(0)
        self._set = _set()
        self._oldest = _first(free=False)
        self._free = _first(free=True)

    @staticmethod
    def bytes_at(capacity: int) -> int:
        return FLOAT64.itemsize * (capacity + 2 * _nodes_at(capacity))

    @property
    def earliest(self) -> float:
        return float(self._lowest[0])

    def grow(self, capacity: int) -> None:
        if capacity <= (old := len(self.times)):
            return
        self.times = memory.grow(self.times, _whole_nodes(capacity))
        self.times[old:] = FREE
        self._grow_tree(capacity)

    def set(self, positions: Array, times: Array | float) -> None:
        self._set(*self._tree(), positions, len(positions), np.full(len(positions), times, FLOAT64))

    def oldest(self, most: int, until: float = sys.float_info.max) -> Array:
        """The positions of the rows updated by `until`, oldest first, and then lowest first."""
        positions = np.empty(most, INT64)
        return positions[: self._oldest(*self._tree(), positions, most, np.empty(most), until)]

    def free(self, count: int) -> Array:
        """The `count` lowest free positions. At least that many must be free."""
        positions = np.empty(count, INT64)
        self._free(*self._tree(), positions, count, np.empty(count), FREE)
        return positions

    def _grow_tree(self, capacity: int) -> None:
        starts = _level_starts(capacity)
        old = len(self._lowest)
        new = _nodes_at(capacity)
        if new == old:
            return
        self._lowest, self._highest = (memory.grow(a, new) for a in (self._lowest, self._highest))
        for nodes, combine in ((self._lowest, np.minimum), (self._highest, np.maximum)):
            nodes[old:] = FREE
            # If the upper levels need more room, move the bottom level and rebuild them.
            if shift := starts[0] - self._starts[0]:
                nodes[starts[0] : old + shift] = nodes[self._starts[0] : old]
                _build_upper_levels(nodes, starts, combine)
        self._starts = np.array(starts, INT64)

    def _tree(self) -> tuple[Array, Array, Array, Array, int]:
        return self.times, self._lowest, self._highest, self._starts, len(self._starts)


def _whole_nodes(count: int) -> int:
    return count + -count % _FAN


def _level_starts(capacity: int) -> list[int]:
    """Where each level starts, from the leaves' parents to the root, which is first in memory.

    The largest level lies last, so that it grows in place. The others have room until it doubles.
    """
    sizes = []
    nodes = max(_FAN, 1 << (capacity - 1).bit_length()) // _FAN
    while nodes > 1:
        nodes = -(-nodes // _FAN)
        sizes.append(_whole_nodes(nodes))
    return [*itertools.accumulate(reversed(sizes), initial=0)][::-1]


def _nodes_at(capacity: int) -> int:
    return _level_starts(capacity)[0] + _whole_nodes(max(1, -(-capacity // _FAN)))


def _build_upper_levels(nodes: Array, starts: list[int], combine: np.ufunc) -> None:
    nodes[: starts[0]] = FREE
    stop = len(nodes)
    for start, above in itertools.pairwise(starts):
        parents = combine.reduce(nodes[start:stop].reshape(-1, _FAN), axis=1)
        nodes[above : above + len(parents)] = parents
        stop = start


class _Tree:
    """The tree inside a kernel. It declares the kernel's first arguments."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self.times, self.lowest, self.highest = (k.array(FLOAT64) for _ in range(3))
        self._starts = k.array(INT64)
        self._levels = k.integer()

    def set(self, position: Value, time: Number) -> None:
        k = self._k
        self.times[position] = time
        node = k.variable(position // _FAN)
        level = k.variable(0)
        times = self.times.load(node.value * _FAN, _FAN)
        low, high = k.variable(times.reduce(smaller)), k.variable(times.reduce(larger))
        for _ in k.repeat_while(lambda: level.value < self._levels):
            start = self._starts[level.value]
            at = start + node.value
            same = self.lowest[at].equals(low.value) & self.highest[at].equals(high.value)
            level.value = select(same, self._levels, level.value + 1)
            with k.when(~same):
                self.lowest[at], self.highest[at] = low.value, high.value
                node.value //= _FAN
                low.value = self.lowest.load(start + node.value * _FAN, _FAN).reduce(smaller)
                high.value = self.highest.load(start + node.value * _FAN, _FAN).reduce(larger)

    def prefetch(self, node: Value) -> None:
        self.times.prefetch(node * _FAN, _FAN)
        self.lowest.prefetch(self._starts[0] + node)
        self.highest.prefetch(self._starts[0] + node)

    def descend(self, nodes: Pointer) -> Value:
        """The lowest position that has the root's time."""
        k = self._k
        time = nodes[0]
        node = k.variable(0)
        lanes = k.vector(range(_FAN), INT64)

        def step(level: Pointer) -> None:
            matches = level.load(node.value * _FAN, _FAN).equals(time)
            node.value = node.value * _FAN + select(matches, lanes, _FAN).reduce(smaller)

        for depth in k.range(2, self._levels + 1):
            step(nodes + self._starts[self._levels - depth])
        step(self.times)
        return node.value


@kernel
def _set(k: Builder) -> None:
    tree = _Tree(k)
    positions = k.array(INT64)
    count = k.integer()
    times = k.array(FLOAT64)
    for entry in k.range(count):
        node = positions[smaller(entry + _AHEAD, count - 1)] // _FAN
        tree.prefetch(node)
        tree.set(positions[entry], times[entry])


@kernel
def _first(k: Builder, free: bool) -> None:
    tree = _Tree(k)
    positions = k.array(INT64)
    most = k.integer()
    times = k.array(FLOAT64)
    until = k.real()
    count = k.variable(0)
    nodes = tree.highest if free else tree.lowest
    # Each position found is hidden from the next search, and all are put back at the end.
    for _ in k.repeat_while(lambda: (count.value < most) & (nodes[0] <= until)):
        position = tree.descend(nodes)
        positions[count.value], times[count.value] = position, tree.times[position]
        tree.set(position, 0.0 if free else FREE)
        count.value += 1
    for entry in k.range(count.value):
        tree.set(positions[entry], times[entry])
    k.finish(count.value)
