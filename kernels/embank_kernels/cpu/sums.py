"""Each row's gradient, summed from its bags in the order of the entries."""

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.rows import Weights
from embank_kernels.cpu.threads import Threads
from embank_kernels.cpu.tiles import Pass, passes
from embank_kernels.dtypes import INT32, INT64, Array, DType
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import smaller
from embank_kernels.jit.values import Value, select
from embank_kernels.types import EVERY_ENTRY, Groups, Term


class Shares:
    """The arguments that describe a term's floats, and the code for what one entry adds.

    They are the values, the `Weights`, and the address of the winners or 0.
    """

    def __init__(self, k: Builder, real: DType, dim: int) -> None:
        self._k = k
        self._real = real
        self._dim = dim
        self.values = k.array(real)
        self._weights = Weights(k)
        winners = k.integer()
        self._winners = k.pointer(winners, INT32)
        self._weighted = self._weights.size > 0
        self._contested = ~winners.equals(0)
        self.plain = ~(self._weighted | self._contested)

    @staticmethod
    def arguments(term: Term) -> tuple[object, ...]:
        winners = 0 if term.winners is None else address_of(term.winners)
        return term.values, *Weights.arguments(term.weights), winners

    def of_bag(self, bag: Value, part: Pass) -> list[Value]:
        """What each of a bag's entries adds, if the term is `plain`."""
        return [(self.values + bag * self._dim).load(*tile) for tile in part.tiles]

    def of_entry(self, entry: Value, bag: Value, part: Pass) -> list[Value]:
        k = self._k
        shares = [k.variable(values) for values in self.of_bag(bag, part)]
        with k.when(self._weighted):
            weight = self._weights.of(entry, self._real)
            for share in shares:
                share.value *= weight
        with k.when(self._contested):
            for share, tile in zip(shares, part.tiles, strict=True):
                winners = (self._winners + bag * self._dim).load(*tile)
                won = winners.equals(entry.to(INT32)) | winners.equals(EVERY_ENTRY)
                share.value = select(won, share.value, 0)
        return [share.value for share in shares]


class GroupSum:
    """The arguments that describe a grouped gradient, and the code that sums one group."""

    def __init__(self, k: Builder, real: DType, dim: int) -> None:
        self._k = k
        self._real = real
        self._dim = dim
        self._starts, self._entries, self._bags = (k.array(INT64) for _ in range(3))
        self._count = k.integer()
        self._shares = Shares(k, real, dim)

    @staticmethod
    def arguments(groups: Groups, term: Term) -> tuple[object, ...]:
        _, starts, entries, bags = groups
        return starts, entries, bags, len(bags), *Shares.arguments(term)

    def write(self, group: Value, out: Pointer) -> None:
        k = self._k
        bags = self._bags
        shares = self._shares
        start, stop = self._starts[group], self._starts[group + 1]
        for part in passes(k, self._dim, self._real):
            totals = [k.variable(0, self._real, lanes) for _, lanes in part.tiles]
            with k.when(shares.plain):
                for at in k.range(start, stop):
                    ahead = bags[smaller(at + part.rows_ahead(self._real), self._count - 1)]
                    part.prefetch(shares.values + ahead * self._dim)
                    for total, share in zip(totals, shares.of_bag(bags[at], part), strict=True):
                        total.value += share
            with k.when(~shares.plain):
                for at in k.range(start, stop):
                    added = shares.of_entry(self._entries[at], bags[at], part)
                    for total, share in zip(totals, added, strict=True):
                        total.value += share
            for total, (column, _) in zip(totals, part.tiles, strict=True):
                out[column] = total.value


def sum_groups(threads: Threads, groups: Groups, term: Term) -> Array:
    count = len(groups.starts) - 1
    dim = term.values.shape[1]
    out = np.empty((count, dim), term.values.dtype)
    work = len(groups.bags) * dim
    run = sum_groups_kernel(out.dtype, dim)
    threads.split(run, count, work, out, *GroupSum.arguments(groups, term))
    return out


@kernel
def sum_groups_kernel(k: Builder, real: DType, dim: int) -> None:
    first = k.integer()
    last = k.integer()
    out = k.array(real)
    gradient = GroupSum(k, real, dim)
    for group in k.range(first, last):
        gradient.write(group, out + group * dim)


@kernel
def sum_places_kernel(k: Builder, real: DType, dim: int) -> None:
    """The bits of `sum_groups` without grouping: entry `e` is added to row `places[e]` of `out`.

    Entries are numbered from the start of the first bag.
    """
    out = k.array(real)
    places = k.array(INT64)
    offsets = k.array(INT64)
    bags = k.integer()
    shares = Shares(k, real, dim)
    origin = offsets[0]

    def add(entry: Value, part: Pass, added: list[Value]) -> None:
        row = out + places[entry] * dim
        sums = [row.load(*tile) + share for tile, share in zip(part.tiles, added, strict=True)]
        for (column, _), total in zip(part.tiles, sums, strict=True):
            row[column] = total

    for bag in k.range(bags):
        for entry in k.range(offsets[bag] - origin, offsets[bag + 1] - origin):
            for part in passes(k, dim, real):
                add(entry, part, shares.of_entry(entry, bag, part))
