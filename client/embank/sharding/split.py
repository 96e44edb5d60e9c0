"""Bags split by the shard that owns each id."""

from typing import NamedTuple

import numpy as np

from embank_kernels.backends import HOST
from embank_kernels.cpu.group import distinct
from embank_kernels.cpu.routing import place_entries
from embank_kernels.dtypes import INT32, INT64, Array
from embank_kernels.offsets import even_offsets
from embank_kernels.types import Term
from embank_protos.codecs.gradients import WireBags, shorten
from embank_protos.placement import shards_of

# Distinct rows travel in place of bags only if the batch is large enough to repay counting them,
# if they could plausibly be fewer, and if they then are by a margin.
_LEAST_ELEMENTS, _LEAST_BAGS_PER_ENTRY, _MOST_ROWS_PER_BAG = 1 << 14, 0.3, 0.8


class Part(NamedTuple):
    """One shard's entries, in their order, in just the bags that have any."""

    shard: int
    bags: WireBags
    entries: Array | None  # Their numbers in the whole batch. `None` stands for the whole batch.
    bag_numbers: Array | None

    def of_entries(self, array: Array) -> Array:
        return array if self.entries is None else array[self.entries]

    def of_bags(self, array: Array) -> Array:
        return array if self.bag_numbers is None else HOST.gather(array, self.bag_numbers)

    def of_term(self, term: Term) -> Term:
        """This shard's share of a gradient's floats and winners. Ids and offsets are in `bags`."""
        if self.entries is None or self.bag_numbers is None:
            return term
        weights = None if term.weights is None else self.of_entries(term.weights)
        winners = None
        if term.winners is not None:
            # The last two places are where the winners -2 and -1 look.
            local = np.full(len(term.ids) + 2, -1, INT32)
            local[self.entries], local[-2] = np.arange(len(self.entries)), -2
            winners = local[term.winners[self.bag_numbers]]
        return Term(term.ids, term.offsets, self.of_bags(term.values), weights, winners)


def split(ids: Array, offsets: Array | None, shards: int) -> list[Part]:
    """A part for each shard that owns any of the ids. `offsets=None` stands for bags of one."""
    if not len(ids):
        return []
    if shards == 1:
        return [Part(0, shorten(ids, offsets), None, None)]
    offsets = even_offsets(len(ids), 1) if offsets is None else offsets
    owners = shards_of(ids, shards)
    counts = np.bincount(owners, minlength=shards)
    # Each shard has a stretch of each output, one place longer than its entries for the offsets.
    starts = np.cumsum(counts + 1) - counts - 1
    entries, bag_numbers, ends = (np.empty(len(ids) + shards, INT64) for _ in range(3))
    next_entry, last_bag = starts.copy(), starts.copy()
    bag_numbers[starts], ends[starts] = -1, starts
    place = place_entries()
    place(owners, offsets, len(offsets) - 1, next_entry, last_bag, entries, bag_numbers, ends)
    parts = []
    for shard in np.flatnonzero(counts).tolist():
        start, stop = starts[shard], last_bag[shard] + 1
        own = entries[start : next_entry[shard]]
        bags = shorten(ids[own], ends[start:stop] - start)
        parts.append(Part(shard, bags, own, bag_numbers[start + 1 : stop]))
    return parts


def split_rows(ids: Array, shards: int) -> list[Part]:
    """For ids that are each a bag of their own."""
    return split(ids, None, shards)


class Layout:
    """The two ways that a batch can travel, each worked out once for its lookup and its push."""

    def __init__(self, ids: Array, offsets: Array, shards: int) -> None:
        self.ids, self.offsets, self.shards = ids, offsets, shards
        self._parts: list[Part] | None = None
        self._row_parts: list[Part] | None = None
        self._distinct: tuple[Array, Array] | None = None

    def parts(self) -> list[Part]:
        """As bags."""
        if self._parts is None:
            self._parts = split(self.ids, self.offsets, self.shards)
        return self._parts

    def distinct(self) -> tuple[Array, Array]:
        """The distinct ids, and each entry's place among them."""
        if self._distinct is None:
            self._distinct = distinct(self.ids)
        return self._distinct

    def row_parts(self) -> list[Part]:
        """As one row for each distinct id."""
        if self._row_parts is None:
            self._row_parts = split_rows(self.distinct()[0], self.shards)
        return self._row_parts

    def rows_are_fewer(self, dim: int, shards: int) -> bool:
        """Whether the distinct rows take fewer bytes than the bags would on so many shards."""
        entries, bags = len(self.ids), len(self.offsets) - 1
        if entries * dim < _LEAST_ELEMENTS:
            return False
        partial_bags = bags * shards * (1 - (1 - 1 / shards) ** (entries / bags))
        if partial_bags < _LEAST_BAGS_PER_ENTRY * entries:
            return False
        return bool(len(self.distinct()[0]) < _MOST_ROWS_PER_BAG * partial_bags)
