"""Sending a span's distinct ids in place of its bags, where that takes fewer bytes.

When bags are short and ids repeat, a client fetches the distinct rows and pools them itself, and
sums a gradient before it sends it. Such a span travels *as rows*: each distinct id is a bag.
"""

from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched import grouping
from embank_kernels.cpu.batched.arguments import BlocksIn, SpansIn
from embank_kernels.cpu.batched.blocks import empty_blocks, lay_out
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.cpu.batched.joining import kinds_of
from embank_kernels.cpu.rows import Weights
from embank_kernels.cpu.sums import sum_places_kernel
from embank_kernels.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.functions import larger
from embank_kernels.jit.values import intrinsic, select
from embank_kernels.types import RowFormat, SpanKind, Spans, Terms

# Counting distinct ids takes time, so it is done only in a large batch, and only for a span with
# enough bags for its entries. A small span needs more, since its ids repeat less. The span then
# travels as rows if those are fewer than its bags by a margin.
_LEAST_ELEMENTS = 1 << 14
_LEAST_BAGS_AN_ENTRY, _LEAST_BAGS_AN_ENTRY_IF_SMALL = 0.3, 0.7
_MOST_ROWS_A_BAG = 0.8
ALWAYS = 2**63 - 1  # As the limit of a span that is to travel as rows, however many they are.


class Deduplicated(NamedTuple):
    as_rows: Array  # bool (spans,)
    spans: Spans  # as they travel
    places: Array  # In a span that travels as rows, each entry's place among them.

    def travelling_weights(self, given: Spans, weights: Array) -> Array | None:
        """The weights of the spans that travel as bags, and ones elsewhere."""
        if self.as_rows.all():
            return None
        out = np.ones(len(self.spans.ids), weights.dtype)
        sent, own = (
            np.repeat(~self.as_rows, np.diff(s.first_entries)) for s in (self.spans, given)
        )
        out[sent] = weights[own]
        return out


def row_limits(spans: Spans, formats: Formats, shard_counts: Array) -> Array | None:
    """For each span, the number of distinct ids below which it should travel as rows.

    Returns `None` if no span is worth the counting.
    """
    limits = np.empty(len(shard_counts), INT64)
    any_candidate = _row_limits()(len(limits), formats.sizes, *spans, shard_counts, limits)
    return limits if any_candidate else None


@linear_kernel
def _row_limits(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    spans = SpansIn(k)
    shard_counts = k.array(INT64)
    limits = k.array(INT64)
    elements = k.variable(0)
    candidates = k.variable(0)
    for span in k.range(count):
        own = spans.entries(span) * sizes.dim(span)
        entries = spans.entries(span).to(FLOAT64)
        bags = larger(spans.bags(span), 1).to(FLOAT64)
        shards = shard_counts[span].to(FLOAT64)
        partial_bags = bags * shards * (1 - intrinsic("pow", 1 - 1 / shards, entries / bags))
        if_small = k.constant(_LEAST_BAGS_AN_ENTRY_IF_SMALL, FLOAT64)
        least = select(own < _LEAST_ELEMENTS, if_small, _LEAST_BAGS_AN_ENTRY) * entries
        limit = intrinsic("ceil", partial_bags * _MOST_ROWS_A_BAG).to(INT64)
        limits[span] = select(partial_bags >= least, limit, 0)
        elements.value += own
        candidates.value |= limits[span]
    k.finish((candidates.value > 0) & (elements.value >= _LEAST_ELEMENTS))


def deduplicate(spans: Spans, limits: Array) -> Deduplicated | None:
    """The spans as they travel, or `None` if none has fewer distinct ids than its limit."""
    count = len(limits)
    ids, first_ids, places = grouping.distinct(spans.ids, spans.first_entries, limits > 0)
    as_rows = np.empty(count, BOOL)
    firsts = np.empty((2, count + 1), INT64)
    chosen = _choose()(count, *spans, first_ids, limits, as_rows, firsts)
    if not chosen:
        return None
    if chosen == count:
        return Deduplicated(as_rows, grouping.row_spans(ids, first_ids), places)
    bags, entries = firsts[:, -1].tolist()
    out = Spans(np.empty(entries, INT64), np.empty(bags + 1, INT64), firsts[0], firsts[1])
    _mix()(count, *spans, ids, first_ids, as_rows, *out)
    return Deduplicated(as_rows, out, places)


@linear_kernel
def _choose(k: Builder) -> None:
    count = k.integer()
    spans = SpansIn(k)
    first_ids = k.array(INT64)
    limits = k.array(INT64)
    as_rows = k.array(BOOL).view(UINT8)
    first_bags = k.array(INT64)
    chosen = k.variable(0)
    first_entries = first_bags + (count + 1)
    first_bags[0], first_entries[0] = 0, 0
    for span in k.range(count):
        distinct = first_ids[span + 1] - first_ids[span]
        as_rows[span] = fewer = distinct < limits[span]
        first_bags[span + 1] = first_bags[span] + select(fewer, distinct, spans.bags(span))
        first_entries[span + 1] = first_entries[span] + select(fewer, distinct, spans.entries(span))
        chosen.value += fewer.to(INT64)
    k.finish(chosen.value)


@linear_kernel
def _mix(k: Builder) -> None:
    count = k.integer()
    spans = SpansIn(k)
    ids = k.array(INT64)
    first_ids = k.array(INT64)
    as_rows = k.array(BOOL).view(UINT8)
    out = SpansIn(k)
    out.offsets[0] = 0
    for span in k.range(count):
        start, size = out.first_entries[span], out.entries(span) * INT64.itemsize
        ends = out.offsets + (out.first_bags[span] + 1)
        with k.when(as_rows[span] > 0):
            k.copy(out.ids + start, ids + first_ids[span], size)
            for bag in k.range(out.bags(span)):
                ends[bag] = start + bag + 1
        with k.when(as_rows[span].equals(0)):
            origin = spans.first_entries[span]
            k.copy(out.ids + start, spans.ids + origin, size)
            for bag in k.range(out.bags(span)):
                ends[bag] = spans.offsets[spans.first_bags[span] + bag + 1] + (start - origin)


def travelling_terms(terms: Terms, formats: Formats, form: Deduplicated) -> Terms:
    """The gradient as it travels, in new blocks. A row's sum has the bits that a shard's would."""
    kinds = np.where(form.as_rows, SpanKind.SUM, kinds_of(terms.blocks))
    blocks = empty_blocks(lay_out(formats, kinds, *form.spans[2:]))
    weights = None if terms.weights is None else form.travelling_weights(terms.spans, terms.weights)
    _reduce()(
        len(kinds),
        formats.sizes,
        formats.kernels(_summer),
        form.as_rows,
        form.places,
        *terms.spans,
        *terms.blocks,
        *Weights.arguments(terms.weights),
        *form.spans,
        *blocks,
    )
    return Terms(form.spans, blocks, weights)


def _summer(row: RowFormat) -> Kernel:
    return sum_places_kernel(row.real, row.dim)


@kernel
def _reduce(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    summers = k.array(INT64)
    as_rows = k.array(BOOL).view(UINT8)
    places = k.array(INT64)
    spans = SpansIn(k)
    blocks = BlocksIn(k, count)
    weights = Weights(k)
    out_spans = SpansIn(k)
    out_blocks = BlocksIn(k, count)
    for span in k.range(count):
        origin = spans.first_entries[span]
        out = out_blocks.values(span)
        size = out_spans.bags(span) * sizes.real_bytes(span)
        with k.when(as_rows[span] > 0):
            k.clear(out, size)
            bags = (spans.offsets + spans.first_bags[span], spans.bags(span))
            k.call(
                summers[span], out, places + origin, *bags, *blocks.shares(span, weights, origin)
            )
        with k.when(as_rows[span].equals(0)):
            k.copy(out, blocks.values(span), size)
            with k.when(blocks.has_winners(span)):
                winner_bytes = spans.bags(span) * sizes.dim(span) * INT32.itemsize
                k.copy(out_blocks.winners(span), blocks.winners(span), winner_bytes)
