"""Spans to and from their form on the wire: counts, narrow ids, and lengths if they differ."""

import enum
import operator
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu import scans
from embank_kernels.cpu.batched.arguments import SpansIn
from embank_kernels.cpu.batched.blocks import write_layout
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.dtypes import INT32, INT64, UINT8, UINT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import linear_kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import select
from embank_kernels.types import BlockLayout, SpanKind, Spans

MOST_IN_A_BATCH = 2**31 - 1  # Of bags, and of entries. Winners are int32.
_LANES = 8
_NO_LENGTHS = np.empty(0, UINT8)


class Line(enum.IntEnum):
    """The lines of the protocol's `Batch.spans`, which has a column for each span."""

    TABLE = 0
    KIND = 1
    BAGS = 2
    ENTRIES = 3
    SEEN = 4
    STEP = 5


LOOKUP_LINES, PUSH_LINES = Line.ENTRIES + 1, Line.STEP + 1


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


@linear_kernel
def _survey(k: Builder) -> None:
    """Fills in the counts. Returns the longest bag's length, negated if each span is even."""
    count = k.integer()
    spans = SpansIn(k)
    counts = k.array(INT64)
    longest = k.variable(0, INT64, _LANES)
    differences = k.variable(0, INT64, _LANES)
    for span in k.range(count):
        bags = spans.bags(span)
        offsets = spans.offsets + spans.first_bags[span]
        counts[span], counts[count + span] = bags, spans.entries(span)
        usual = offsets[smaller(bags, 1)] - offsets[0]
        for bag, lanes in k.blocks(bags, _LANES):
            lengths = offsets.load(bag + 1, lanes) - offsets.load(bag, lanes)
            differences.value |= lengths ^ usual
            longest.value = larger(lengths, longest.value)
    are_even = differences.value.reduce(operator.or_).equals(0)
    most = longest.value.reduce(larger)
    k.finish(select(are_even, -most, most))


@linear_kernel
def _lengths(k: Builder, dtype: DType) -> None:
    offsets = k.array(INT64)
    bags = k.integer()
    lengths = k.array(dtype)
    for bag, lanes in k.blocks(bags, _LANES):
        lengths[bag] = offsets.load(bag + 1, lanes) - offsets.load(bag, lanes)


class Measured(NamedTuple):
    first_bags: Array
    first_entries: Array
    bags: int
    entries: int
    layout: BlockLayout


def measure(lines: Array, formats: Formats) -> Measured | int:
    """Where the spans and their blocks start, or the first span whose lines are impossible."""
    count = lines.shape[1]
    first_bags, first_entries = np.empty(count + 1, INT64), np.empty(count + 1, INT64)
    places = np.empty((2, count), INT64)
    totals = np.empty(5, INT64)
    wrong = _measure(len(lines))(
        count, formats.sizes, lines, first_bags, first_entries, places, totals
    )
    if wrong >= 0:
        return wrong
    value_bytes, winners, kinds, bags, entries = totals.tolist()
    layout = BlockLayout(places, value_bytes, winners, kinds)
    return Measured(first_bags, first_entries, bags, entries, layout)


def lowest_kind(line_count: int) -> SpanKind:
    return SpanKind.ROWS if line_count == LOOKUP_LINES else SpanKind.SUM


@linear_kernel
def _measure(k: Builder, line_count: int) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    given = k.array(INT64)
    first_bags, first_entries, places, totals = (k.array(INT64) for _ in range(4))
    lines = [given + count * line for line in range(line_count)]
    first_bags[0], first_entries[0] = 0, 0
    for span in k.range(count):
        kind = lines[Line.KIND][span]
        wrong = (kind < lowest_kind(line_count)) | (kind > SpanKind.MAX)
        for firsts, line in ((first_bags, Line.BAGS), (first_entries, Line.ENTRIES)):
            wrong |= lines[line][span].to(UINT64) > (MOST_IN_A_BATCH - firsts[span]).to(UINT64)
            firsts[span + 1] = firsts[span] + lines[line][span]
        for optional in lines[LOOKUP_LINES:]:
            wrong |= optional[span] < -1
        with k.when(wrong):
            k.finish(span)
    write_layout(k, count, sizes, lines[Line.KIND], first_bags, first_entries, places, totals)
    totals[3], totals[4] = first_bags[count], first_entries[count]
    k.finish(-1)


def unpack(measured: Measured, ids: Array, lengths: Array | None) -> Spans | int:
    """The spans, in new arrays; or the first one whose bags do not hold its entries."""
    first_bags, first_entries, bags, entries, _ = measured
    spans = Spans(np.empty(entries, INT64), np.empty(bags + 1, INT64), first_bags, first_entries)
    given = _NO_LENGTHS if lengths is None else lengths
    wrong = _unpack(ids.dtype, given.dtype)(
        len(first_bags) - 1, *spans, ids, given, lengths is None
    )
    return spans if wrong < 0 else wrong


@linear_kernel
def _unpack(k: Builder, id_type: DType, length_type: DType) -> None:
    count = k.integer()
    spans = SpansIn(k)
    ids = k.array(id_type)
    lengths = k.array(length_type)
    are_even = k.integer() > 0
    for entry, lanes in k.blocks(spans.first_entries[count], _LANES):
        spans.ids[entry] = ids.load(entry, lanes)
    spans.offsets[0] = 0
    for span in k.range(count):
        first = spans.first_bags[span]
        bags = spans.bags(span)
        ends = spans.offsets + (first + 1)
        end = k.variable(spans.first_entries[span])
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
