"""Each row's gradient, summed from its bags in the order of the entries."""

import numpy as np

from embank_kernels.cpu.rows import block_lanes
from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import INT32, INT64, Array, DType
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import smaller
from embank_kernels.jit.values import Number, Value, select
from embank_kernels.types import EVERY_ENTRY, Groups, Term

_AHEAD = 16  # entries
_NO_WINNERS = np.empty(0, INT32)


class _Shares:
    """The arguments that describe a term's floats, and the code for what one entry adds."""

    def __init__(self, k: Builder, real: DType, dim: int) -> None:
        self._k, self._dim = k, dim
        self.values, self._weights, self._winners = k.array(real), k.array(real), k.array(INT32)
        self._weighted, self._contested = k.integer() > 0, k.integer() > 0
        self.plain = ~(self._weighted | self._contested)

    @staticmethod
    def arguments(term: Term) -> tuple[object, ...]:
        _, _, values, weights, winners = term
        return (
            values,
            values if weights is None else weights,
            _NO_WINNERS if winners is None else winners,
            weights is not None,
            winners is not None,
        )

    def share(self, entry: Value, bag: Value, column: Number, lanes: int) -> Value:
        k, index = self._k, bag * self._dim + column
        share = k.variable(self.values.load(index, lanes))
        with k.when(self._weighted):
            share.value *= self._weights[entry]
        with k.when(self._contested):
            winners = self._winners.load(index, lanes)
            won = winners.equals(entry.to(INT32)) | winners.equals(EVERY_ENTRY)
            share.value = select(won, share.value, 0)
        return share.value


class GroupSum:
    """The arguments that describe a grouped gradient, and the code that sums one group."""

    def __init__(self, k: Builder, real: DType, dim: int) -> None:
        self._k, self._real, self._dim = k, real, dim
        self._starts, self._entries, self._bags = (k.array(INT64) for _ in range(3))
        self._count, self._shares = k.integer(), _Shares(k, real, dim)

    @staticmethod
    def arguments(groups: Groups, term: Term) -> tuple[object, ...]:
        _, starts, entries, bags = groups
        return starts, entries, bags, len(bags), *_Shares.arguments(term)

    def write(self, group: Value, out: Pointer) -> None:
        k, dim, bags, shares = self._k, self._dim, self._bags, self._shares
        start, stop = self._starts[group], self._starts[group + 1]
        for column, lanes in k.blocks(dim, block_lanes(self._real)):
            total = k.variable(0, self._real, lanes)
            with k.when(shares.plain):
                for at in k.range(start, stop):
                    ahead = bags[smaller(at + _AHEAD, self._count - 1)]
                    shares.values.prefetch(ahead * dim + column, lanes)
                    total.value += shares.values.load(bags[at] * dim + column, lanes)
            with k.when(~shares.plain):
                for at in k.range(start, stop):
                    total.value += shares.share(self._entries[at], bags[at], column, lanes)
            out[column] = total.value


def sum_groups(threads: Threads, groups: Groups, term: Term) -> Array:
    count, dim = len(groups.starts) - 1, term.values.shape[1]
    out = np.empty((count, dim), term.values.dtype)
    work = len(groups.bags) * dim
    threads.split(_sum_groups(out.dtype, dim), count, work, out, *GroupSum.arguments(groups, term))
    return out


@kernel
def _sum_groups(k: Builder, real: DType, dim: int) -> None:
    first, last, out, gradient = k.integer(), k.integer(), k.array(real), GroupSum(k, real, dim)
    for group in k.range(first, last):
        gradient.write(group, out + group * dim)


def sum_places(places: Array, count: int, term: Term) -> Array:
    """The bits of `sum_groups` without grouping, from each entry's place among `count` rows."""
    out = np.zeros((count, term.values.shape[1]), term.values.dtype)
    add = _sum_places(out.dtype, out.shape[1])
    add(out, places, term.offsets, len(term.offsets) - 1, *_Shares.arguments(term))
    return out


@kernel
def _sum_places(k: Builder, real: DType, dim: int) -> None:
    out, places, offsets, bags = k.array(real), k.array(INT64), k.array(INT64), k.integer()
    shares = _Shares(k, real, dim)
    for bag in k.range(bags):
        for entry in k.range(offsets[bag], offsets[bag + 1]):
            row = out + places[entry] * dim
            for column, lanes in k.blocks(dim, block_lanes(real)):
                row[column] = row.load(column, lanes) + shares.share(entry, bag, column, lanes)
