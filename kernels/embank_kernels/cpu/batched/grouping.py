"""The distinct ids of each span, its entries gathered by id, and each id's summed gradient."""

import functools
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu import group as single
from embank_kernels.cpu.addresses import kernel_table
from embank_kernels.cpu.batched.arguments import BlocksIn, GroupsIn, SpansIn
from embank_kernels.cpu.batched.blocks import empty_blocks, lay_out
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.cpu.rows import Weights
from embank_kernels.cpu.sums import sum_groups_kernel
from embank_kernels.dtypes import BOOL, INT32, INT64, UINT8, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import Value
from embank_kernels.offsets import even_offsets
from embank_kernels.types import Groups, RowFormat, SpanGroups, SpanKind, Spans, Terms

_ALL = np.empty(0, BOOL)


class Distinct(NamedTuple):
    ids: Array  # each span's, in order of first appearance
    first_ids: Array  # int64 (spans + 1,)
    places: Array  # int64 (entries,): each entry's place among its span's distinct ids


def distinct(ids: Array, first_entries: Array, wanted: Array = _ALL) -> Distinct:
    """Each span's distinct ids. A span that is not `wanted` gets none, and no places."""
    count = len(first_entries) - 1
    unique = np.empty(len(ids) + 1, INT64)
    places = np.empty(len(ids), INT64)
    first_ids = np.empty(count + 1, INT64)
    slots = np.empty(1 << _most_bits()(count, first_entries), INT32)
    table = (_finders(), slots, single.SALT)
    found = _distinct()(
        count, ids, first_entries, wanted, len(wanted), *table, unique, first_ids, places
    )
    return Distinct(unique[1 : found + 1], first_ids, places)


@functools.cache
def _finders() -> Array:
    return kernel_table(single.distinct_kernel(prefetch) for prefetch in (False, True))


def _bits(k: Builder, entries: Value) -> Value:
    """The size of a span's hash table, as `embank_kernels.cpu.group.distinct` chooses it."""
    least = larger(2 * entries + 1, smaller(4 * entries + 1, (1 << single.CACHED_BITS) - 1))
    bits = k.variable(1)
    for _ in k.repeat_while(lambda: (least >> bits.value) > 0):
        bits.value += 1
    return bits.value


@linear_kernel
def _most_bits(k: Builder) -> None:
    count = k.integer()
    first_entries = k.array(INT64)
    longest = k.variable(0)
    for span in k.range(count):
        longest.value = larger(longest.value, first_entries[span + 1] - first_entries[span])
    k.finish(_bits(k, longest.value))


@linear_kernel
def _distinct(k: Builder) -> None:
    count = k.integer()
    ids = k.array(INT64)
    first_entries = k.array(INT64)
    wanted = k.array(BOOL).view(UINT8)
    has_mask = k.integer() > 0
    finders = k.array(INT64)
    slots = k.array(INT32)
    salt = k.integer()
    unique = k.array(INT64)
    first_ids = k.array(INT64)
    places = k.array(INT64)
    found = k.variable(0)
    for span in k.range(count):
        first_ids[span] = found.value
        start = first_entries[span]
        entries = first_entries[span + 1] - first_entries[span]
        is_wanted = k.variable(entries > 0)
        with k.when(has_mask):
            is_wanted.value &= wanted[span] > 0
        with k.when(is_wanted.value):
            bits = _bits(k, entries)
            own = unique + found.value
            k.clear(slots, k.constant(INT32.itemsize, INT64) << bits)
            finder = finders[(bits > single.CACHED_BITS).to(INT64)]
            last_before = own[0]  # The finder uses this place for itself.
            table = (slots, bits, salt)
            found.value += k.call(finder, ids + start, entries, *table, own, places + start)
            own[0] = last_before
    first_ids[count] = found.value
    k.finish(found.value)


def group(spans: Spans, with_entries: bool = True) -> SpanGroups:
    """Gather each span's entries by id.

    Only weights and winners need `entries`. Without `with_entries`, that field is `bags` again.
    """
    ids, first_groups, places = distinct(spans.ids, spans.first_entries)
    starts = np.zeros(len(ids) + 2, INT64)
    bags = np.empty(len(places), INT64)
    entries = np.empty(len(places), INT64) if with_entries else bags
    _gather(with_entries)(
        len(first_groups) - 1, *spans, places, first_groups, starts, entries, bags
    )
    return SpanGroups(ids, starts[:-1], entries, bags, first_groups)


@linear_kernel
def _gather(k: Builder, with_entries: bool) -> None:
    count = k.integer()
    spans = SpansIn(k)
    places, first_groups, starts, entries, bags = (k.array(INT64) for _ in range(5))
    # A counting sort. Sizes are counted two places on, so that placing the entries leaves each
    # start where it belongs.
    for span in k.range(count):
        sizes = starts + (first_groups[span] + 2)
        for entry in k.range(spans.first_entries[span], spans.first_entries[span + 1]):
            sizes[places[entry]] += 1
    total = k.variable(0)
    for number in k.range(2, first_groups[count] + 2):
        total.value += starts[number]
        starts[number] = total.value
    for span in k.range(count):
        cursors = starts + (first_groups[span] + 1)
        origin = spans.first_entries[span]
        offsets = spans.offsets + spans.first_bags[span]
        for bag in k.range(spans.bags(span)):
            for entry in k.range(offsets[bag], offsets[bag + 1]):
                cursor = cursors + places[entry]
                at = cursor[0]
                bags[at], cursor[0] = bag, at + 1
                if with_entries:
                    entries[at] = entry - origin


def singletons(spans: Spans) -> SpanGroups:
    """The groups of `row_spans` whose ids are known to be distinct."""
    numbers = spans.offsets[:-1] - spans.first_entries[:-1].repeat(np.diff(spans.first_entries))
    return SpanGroups(spans.ids, spans.offsets, numbers, numbers, spans.first_entries)


def groups_of(groups: SpanGroups, span: int) -> Groups:
    """One span's groups, numbered as `term_of` numbers its entries and bags."""
    first, last = groups.first_groups[span : span + 2]
    starts = groups.starts[first : last + 1]
    own = slice(starts[0], starts[-1])
    return Groups(groups.ids[first:last], starts - starts[0], groups.entries[own], groups.bags[own])


def row_spans(ids: Array, first_ids: Array) -> Spans:
    """Spans in which each id is a bag of its own."""
    return Spans(ids, even_offsets(len(ids), 1), first_ids, first_ids)


def summed(terms: Terms, groups: SpanGroups, formats: Formats, chosen: Array) -> Terms:
    """For the `chosen` spans in that order, each distinct id with its summed gradient.

    `formats` is of all the spans, and the result shares no memory with the arguments.
    """
    sizes = np.diff(groups.first_groups)[chosen]
    first_ids = np.concatenate(([0], sizes.cumsum()))
    kinds = np.full(len(chosen), SpanKind.SUM, INT64)
    blocks = empty_blocks(lay_out(formats.take(chosen), kinds, first_ids, first_ids))
    ids = np.empty(first_ids[-1], INT64)
    _sum()(
        len(formats.rows),
        formats.sizes,
        formats.kernels(_summer),
        *groups,
        *terms.blocks,
        *Weights.arguments(terms.weights),
        len(chosen),
        chosen,
        ids,
        *blocks,
    )
    return Terms(row_spans(ids, first_ids), blocks)


def _summer(row: RowFormat) -> Kernel:
    return sum_groups_kernel(row.real, row.dim)


@kernel
def _sum(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    summers = k.array(INT64)
    groups = GroupsIn(k)
    blocks = BlocksIn(k, count)
    weights = Weights(k)
    chosen_count = k.integer()
    chosen = k.array(INT64)
    ids = k.array(INT64)
    out = BlocksIn(k, chosen_count)
    written = k.variable(0)
    for number in k.range(chosen_count):
        span = chosen[number]
        first, last = groups.first_groups[span], groups.first_groups[span + 1]
        k.copy(ids + written.value, groups.ids + first, (last - first) * INT64.itemsize)
        written.value += last - first
        rows = out.values(number) + -(first * sizes.real_bytes(span))
        shares = blocks.shares(span, weights, groups.origin(span))
        k.call(summers[span], first, last, rows, *groups.of(span), *shares)
