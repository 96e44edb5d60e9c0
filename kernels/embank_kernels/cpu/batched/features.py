"""A batch of features, as callers lay it out, checked and copied into spans in one pass."""

from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched.arguments import SpansIn
from embank_kernels.dtypes import BOOL, INT64, UINT64, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import linear_kernel
from embank_kernels.jit.values import select
from embank_kernels.types import Spans

_LANES = 8
_NOTHING = np.empty(0, INT64)


class FeatureOrder(NamedTuple):
    """The features in the order that they take in the spans. Each array has one int64 for each."""

    numbers: Array  # among the features as the caller lists them
    spans: Array  # never decreasing, and leaving none out
    rows: Array  # of the table, or 0 if it takes any id
    is_padded: Array
    padding_ids: Array


def collect(
    order: FeatureOrder, span_count: int, ids: Array, lengths: Array | None, bags: int, traced: bool
) -> tuple[Spans, Array] | None:
    """The spans without the padding and, if `traced`, where in `ids` each of their entries was.

    Each feature has so many `bags`, all of one length if there are no `lengths`. Returns `None` if
    a length or an id is wrong.
    """
    features = len(order.numbers)
    firsts = np.empty((2, span_count + 1), INT64)
    offsets = np.empty(features * bags + 1, INT64)
    spans = Spans(np.empty(len(ids), INT64), offsets, firsts[0], firsts[1])
    sources = np.empty(len(ids), INT64) if traced else _NOTHING
    given = (ids, len(ids), _NOTHING if lengths is None else lengths, lengths is None, bags)
    starts = np.empty(features + 1, INT64)
    kept = _collect()(features, *order, *given, starts, span_count, *spans, sources, traced)
    if kept < len(ids):
        return None if kept < 0 else (spans._replace(ids=spans.ids[:kept]), sources[:kept])
    return spans, sources


@linear_kernel
def _collect(k: Builder) -> None:
    features = k.integer()
    numbers, span_numbers, rows, is_padded, padding_ids = (k.array(INT64) for _ in range(5))
    ids = k.array(INT64)
    id_count = k.integer()
    lengths = k.array(INT64)
    are_even = k.integer() > 0
    bags = k.integer()
    starts = k.array(INT64)
    span_count = k.integer()
    out = SpansIn(k)
    sources = k.array(INT64)
    traced = k.integer() > 0

    even_length = id_count // select(bags > 0, features * bags, 1)
    total = k.variable(0)
    too_long = k.variable(0, BOOL)
    for feature in k.range(features):
        starts[feature] = total.value
        with k.when(are_even):
            total.value += even_length * bags
        with k.when(~are_even):
            for bag in k.range(feature * bags, (feature + 1) * bags):
                too_long.value |= lengths[bag].to(UINT64) > id_count.to(UINT64)  # Or negative.
                total.value += lengths[bag]
    starts[features] = total.value
    with k.when(too_long.value | ~total.value.equals(id_count)):
        k.finish(-1)

    kept = k.variable(0)
    last_span = k.variable(-1)
    out.offsets[0] = 0
    for place in k.range(features):
        feature = numbers[place]
        span = span_numbers[place]
        with k.when(span > last_span.value):
            out.first_bags[span], out.first_entries[span] = place * bags, kept.value
            last_span.value = span
        start, size = starts[feature], starts[feature + 1] - starts[feature]
        with k.when(rows[place] > 0):
            limit = rows[place].to(UINT64)
            outside = k.variable(0, BOOL, _LANES)
            for index, lanes in k.blocks(size, _LANES):
                outside.value |= ids.load(start + index, lanes).to(UINT64) >= limit
            with k.when(outside.value.any()):
                k.finish(-1)

        ends = out.offsets + (place * bags + 1)
        length = k.variable(even_length)
        one_by_one = (is_padded[place] > 0) | traced
        padding = padding_ids[place]
        with k.when(~one_by_one):
            k.copy(out.ids + kept.value, ids + start, size * INT64.itemsize)
            for bag in k.range(bags):
                with k.when(~are_even):
                    length.value = lengths[feature * bags + bag]
                kept.value += length.value
                ends[bag] = kept.value
        with k.when(one_by_one):
            read = k.variable(start)
            for bag in k.range(bags):
                with k.when(~are_even):
                    length.value = lengths[feature * bags + bag]
                for entry in k.range(read.value, read.value + length.value):
                    out.ids[kept.value] = ids[entry]
                    with k.when(traced):
                        sources[kept.value] = entry
                    kept.value += (~(ids[entry].equals(padding) & (is_padded[place] > 0))).to(INT64)
                read.value += length.value
                ends[bag] = kept.value
    out.first_bags[span_count], out.first_entries[span_count] = features * bags, kept.value
    k.finish(kept.value)
