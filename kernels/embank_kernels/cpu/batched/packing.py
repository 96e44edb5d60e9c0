"""Spans to and from their form on the wire: counts, narrow ids, and lengths if they differ."""

import operator
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu import scans
from embank_kernels.cpu.batched.arguments import SpansIn
from embank_kernels.dtypes import INT32, INT64, UINT8, UINT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import select
from embank_kernels.types import SpanKind, Spans

MOST_IN_A_BATCH = 2**31 - 1  # Of bags, and of entries. Winners are int32.
_LANES = 8
_NO_LENGTHS = np.empty(0, UINT8)


class Packed(NamedTuple):
    counts: Array  # int64 (2, spans): the bags and the entries of each
    ids: Array  # int32 if they fit
    lengths: Array | None  # uint8 if they fit. `None` where the counts tell them.


def pack(spans: Spans) -> Packed:
    counts = np.empty((2, len(spans.first_bags) - 1), INT64)
    longest = _survey()(counts.shape[1], *spans, counts)
    narrow = scans.converted(spans.ids, INT32, -(2**31), 2**31 - 1)
    lengths = None
    if longest > 0 or len(spans.offsets) - 1 > len(spans.ids):
        lengths = np.empty(len(spans.offsets) - 1, UINT8 if abs(longest) < 256 else INT32)
        _lengths(lengths.dtype)(spans.offsets, len(lengths), lengths)
    return Packed(counts, spans.ids if narrow is None else narrow, lengths)


@kernel
def _survey(k: Builder) -> None:
    """Fills in the counts. Returns the longest bag's length, negated if each span is even."""
    count, spans, counts = k.integer(), SpansIn(k), k.array(INT64)
    longest, differences = k.variable(0, INT64, _LANES), k.variable(0, INT64, _LANES)
    for span in k.range(count):
        bags, offsets = spans.bags(span), spans.offsets + spans.first_bags[span]
        counts[span], counts[count + span] = bags, spans.entries(span)
        usual = offsets[smaller(bags, 1)] - offsets[0]
        for bag, lanes in k.blocks(bags, _LANES):
            lengths = offsets.load(bag + 1, lanes) - offsets.load(bag, lanes)
            differences.value |= lengths ^ usual
            longest.value = larger(lengths, longest.value)
    are_even = differences.value.reduce(operator.or_).equals(0)
    most = longest.value.reduce(larger)
    k.finish(select(are_even, -most, most))


@kernel
def _lengths(k: Builder, dtype: DType) -> None:
    offsets, bags, lengths = k.array(INT64), k.integer(), k.array(dtype)
    for bag, lanes in k.blocks(bags, _LANES):
        lengths[bag] = offsets.load(bag + 1, lanes) - offsets.load(bag, lanes)


def add_up(kinds: Array, counts: Array, lowest_kind: SpanKind, firsts: Array) -> int:
    """Turn unchecked `counts` into `firsts`, `(2, spans + 1)`: the first bags and first entries.

    Returns the first span whose kind or counts cannot be, or -1.
    """
    return _add_up()(len(kinds), kinds, lowest_kind, counts, firsts)


@kernel
def _add_up(k: Builder) -> None:
    count, kinds, lowest_kind = k.integer(), k.array(INT64), k.integer()
    counts, firsts = k.array(INT64), k.array(INT64)
    totals = [firsts, firsts + (count + 1)]
    for total in totals:
        total[0] = 0
    for span in k.range(count):
        wrong = (kinds[span] < lowest_kind) | (kinds[span] > int(SpanKind.MAX))
        for total, size in zip(totals, (counts[span], counts[count + span]), strict=True):
            wrong |= size.to(UINT64) > (MOST_IN_A_BATCH - total[span]).to(UINT64)
            total[span + 1] = total[span] + size
        with k.when(wrong):
            k.finish(span)
    k.finish(-1)


def fill_offsets(spans: Spans, lengths: Array | None) -> int:
    """Write `spans.offsets`. Returns the first span whose bags do not hold its entries, or -1."""
    given = _NO_LENGTHS if lengths is None else lengths
    return _fill_offsets(given.dtype)(len(spans.first_bags) - 1, *spans, given, lengths is None)


@kernel
def _fill_offsets(k: Builder, dtype: DType) -> None:
    count, spans, lengths, are_even = k.integer(), SpansIn(k), k.array(dtype), k.integer() > 0
    spans.offsets[0] = 0
    for span in k.range(count):
        first, bags = spans.first_bags[span], spans.bags(span)
        ends, end = spans.offsets + (first + 1), k.variable(spans.first_entries[span])
        signs = k.variable(0)
        with k.when(are_even):
            length = spans.entries(span) // larger(bags, 1)
            for bag in k.range(bags):
                end.value += length
                ends[bag] = end.value
        with k.when(~are_even):
            for bag in k.range(bags):
                length = lengths[first + bag].to(INT64)
                signs.value |= length
                end.value += length
                ends[bag] = end.value
        with k.when((signs.value < 0) | ~end.value.equals(spans.first_entries[span + 1])):
            k.finish(span)
    k.finish(-1)
