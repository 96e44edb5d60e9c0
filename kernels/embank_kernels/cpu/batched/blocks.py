"""Laying out, checking and scaling the blocks of floats that belong to spans."""

import operator

import numpy as np

from embank_kernels.cpu.batched.arguments import BlocksIn, SpansIn
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.cpu.rows import Weights
from embank_kernels.cpu.scans import any_not_finite
from embank_kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import linear_kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.functions import is_not_finite, larger
from embank_kernels.jit.values import Value, intrinsic, select
from embank_kernels.types import (
    EVERY_ENTRY,
    NO_ENTRY,
    BlockLayout,
    Blocks,
    RowFormat,
    SpanKind,
    Spans,
    Term,
    Terms,
)

ALIGNMENT = 16  # Each block starts at a multiple of so many bytes.
NO_WINNERS = np.empty(0, INT32)
_LANES = 8


def lay_out(formats: Formats, kinds: Array, first_bags: Array, first_entries: Array) -> BlockLayout:
    """Blocks one after another, in the order of their spans. `kinds` has a `SpanKind` for each."""
    places = np.empty((2, len(kinds)), INT64)
    totals = np.empty(3, INT64)
    _lay_out()(len(kinds), formats.sizes, kinds, first_bags, first_entries, places, totals)
    return BlockLayout(places, *totals.tolist())


@linear_kernel
def _lay_out(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    kinds = k.array(INT64)
    write_layout(k, count, sizes, kinds, *(k.array(INT64) for _ in range(4)))


def write_layout(
    k: Builder,
    count: Value,
    sizes: SizesIn,
    kinds: Pointer,
    first_bags: Pointer,
    first_entries: Pointer,
    places: Pointer,
    totals: Pointer,
) -> None:
    """`lay_out` within a kernel. `totals` gets the numbers of a `BlockLayout`."""
    size = k.variable(0)
    winners = k.variable(0)
    seen = k.variable(0)
    for span in k.range(count):
        kind = kinds[span]
        bags = first_bags[span + 1] - first_bags[span]
        as_rows = (first_entries[span + 1] - first_entries[span]) * sizes.stored_bytes(span)
        block = select(kind.equals(SpanKind.ROWS), as_rows, bags * sizes.real_bytes(span))
        places[span] = size.value
        places[count + span] = select(kind.equals(SpanKind.MAX), winners.value, -1)
        size.value += (block + (ALIGNMENT - 1)) & -ALIGNMENT
        winners.value += select(kind.equals(SpanKind.MAX), bags * sizes.dim(span), 0)
        seen.value |= k.constant(1, INT64) << kind
    totals[0], totals[1], totals[2] = size.value, winners.value, seen.value


def empty_blocks(layout: BlockLayout, winners: Array | None = None) -> Blocks:
    """Blocks that are yet to be written. The gaps between them are zeros, since they travel."""
    values = np.empty(layout.value_bytes, UINT8)
    _clear_gaps()(values, len(values), layout.places, layout.places.shape[1])
    if winners is None:
        winners = np.empty(layout.winner_count, INT32) if layout.winner_count else NO_WINNERS
    return Blocks(values, winners, layout.places)


def zero_blocks(layout: BlockLayout) -> Blocks:
    """Blocks as empty bags give them."""
    winners = np.full(layout.winner_count, NO_ENTRY, INT32)
    return Blocks(np.zeros(layout.value_bytes, UINT8), winners, layout.places)


@linear_kernel
def _clear_gaps(k: Builder) -> None:
    values = k.array(UINT8)
    size = k.integer()
    places = k.array(INT64)
    count = k.integer()
    for span in k.range(count):
        end = select(span + 1 < count, places[span + 1], size)
        with k.when(end > places[span]):
            values[end - ALIGNMENT] = k.constant(0, UINT8, ALIGNMENT)


def is_plain(terms: Terms) -> bool:
    """Whether all of a bag's entries get the same gradient."""
    return terms.weights is None and not len(terms.blocks.winners)


def term_of(terms: Terms, formats: Formats, span: int) -> Term:
    """One span's gradient. Its ids, values and winners are views."""
    spans = terms.spans
    blocks = terms.blocks
    row = formats.rows[span]
    start, stop = spans.first_entries[span : span + 2]
    offsets = spans.offsets[spans.first_bags[span] : spans.first_bags[span + 1] + 1] - start
    shape = (len(offsets) - 1, row.dim)
    values_at, winners_at = blocks.places[:, span].tolist()
    values: Array = np.ndarray(shape, row.real, blocks.values, values_at)
    weights = winners = None
    if terms.weights is not None:
        with np.errstate(over="ignore"):
            weights = terms.weights[start:stop].astype(row.real, copy=False)
    if winners_at >= 0:
        winners = blocks.winners[winners_at : winners_at + values.size].reshape(shape)
    return Term(spans.ids[start:stop], offsets, values, weights, winners)


def faulty_spans(terms: Terms, formats: Formats) -> Array | None:
    """Whether each span has a float that is not finite or a winner outside its bag, if any has."""
    faulty = np.empty(len(formats.rows), BOOL)
    found = _find_faults()(
        len(faulty),
        formats.sizes,
        formats.kernels(_not_finite),
        *terms.spans,
        *terms.blocks,
        *Weights.arguments(terms.weights),
        faulty,
    )
    return faulty if found else None


def _not_finite(row: RowFormat) -> Kernel:
    return any_not_finite(row.real)


@linear_kernel
def _find_faults(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    not_finite = k.array(INT64)
    spans = SpansIn(k)
    blocks = BlocksIn(k, count)
    weights = Weights(k)
    faulty = k.array(BOOL).view(UINT8)
    found = k.variable(0, BOOL)
    for span in k.range(count):
        dim = sizes.dim(span)
        origin = spans.first_entries[span]
        wrong = k.variable(
            k.call(not_finite[span], blocks.values(span), spans.bags(span) * dim) > 0
        )
        for real in (FLOAT32, FLOAT64):
            with k.when((weights.size > 0) & sizes.is_of(span, real)):
                for entry in k.range(origin, spans.first_entries[span + 1]):
                    wrong.value |= is_not_finite(weights.of(entry, real))
        with k.when(blocks.has_winners(span)):
            offsets = spans.offsets + spans.first_bags[span]
            for bag in k.range(spans.bags(span)):
                start, stop = offsets[bag] - origin, offsets[bag + 1] - origin
                for column, lanes in k.blocks(dim, _LANES):
                    winners = blocks.winners(span).load(bag * dim + column, lanes).to(INT64)
                    inside = (winners >= start) & (winners < stop)
                    wrong.value |= (~inside & ((winners >= 0) | (winners < EVERY_ENTRY))).any()
        faulty[span] = wrong.value
        found.value |= wrong.value
    k.finish(found.value)


def norms(spans: Spans, blocks: Blocks, formats: Formats, wanted: Array) -> Array:
    """The Euclidean norm of each `wanted` span's block, as float64, and 0 for the others."""
    result = np.zeros(len(wanted), FLOAT64)
    _norms()(len(wanted), formats.sizes, spans.first_bags, *blocks, wanted, result)
    return result


@linear_kernel
def _norms(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    first_bags = k.array(INT64)
    blocks = BlocksIn(k, count)
    wanted = k.array(BOOL).view(UINT8)
    result = k.array(FLOAT64)
    for span in k.range(count):
        elements = (first_bags[span + 1] - first_bags[span]) * sizes.dim(span)
        for real in (FLOAT32, FLOAT64):
            with k.when((wanted[span] > 0) & sizes.is_of(span, real)):
                result[span] = _norm(k, blocks.values(span).view(real), elements)


def _norm(k: Builder, values: Pointer, count: Value) -> Value:
    """The values are divided by the largest, so that their squares do not overflow."""
    largest = k.variable(0, FLOAT64, _LANES)
    for index, lanes in k.blocks(count, _LANES):
        magnitudes = intrinsic("fabs", values.load(index, lanes).to(FLOAT64))
        largest.value = larger(magnitudes, largest.value)
    peak = largest.value.reduce(larger)
    unit = select(peak > 0, peak, 1)
    whole, rest = k.variable(0, FLOAT64, _LANES), k.variable(0, FLOAT64)
    for index, lanes in k.blocks(count, _LANES):
        scaled = values.load(index, lanes).to(FLOAT64) / unit
        squares = whole if lanes > 1 else rest
        squares.value += scaled * scaled
    return unit * intrinsic("sqrt", whole.value.reduce(operator.add) + rest.value)


def scale(spans: Spans, blocks: Blocks, formats: Formats, factors: Array) -> None:
    """Multiply each block by its float64 factor, in place, with one rounding."""
    _rescale(divide=False)(len(factors), formats.sizes, spans.first_bags, *blocks, factors)


def divide(spans: Spans, blocks: Blocks, formats: Formats, divisor: int) -> None:
    """Divide every block in place, in its own type."""
    divisors = np.full(len(formats.rows), divisor, FLOAT64)
    _rescale(divide=True)(len(divisors), formats.sizes, spans.first_bags, *blocks, divisors)


@linear_kernel
def _rescale(k: Builder, divide: bool) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    first_bags = k.array(INT64)
    blocks = BlocksIn(k, count)
    numbers = k.array(FLOAT64)
    for span in k.range(count):
        elements = (first_bags[span + 1] - first_bags[span]) * sizes.dim(span)
        number = numbers[span]
        for real in (FLOAT32, FLOAT64):
            with k.when(~number.equals(1) & sizes.is_of(span, real)):
                values = blocks.values(span).view(real)
                for index, lanes in k.blocks(elements, _LANES):
                    old = values.load(index, lanes)
                    values[index] = old / number.to(real) if divide else old.to(FLOAT64) * number
