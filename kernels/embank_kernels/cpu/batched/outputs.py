"""From the blocks that the shards sent to a caller's arrays, and from a gradient back to blocks.

An *output* is some bags of one span, with a place of their own in the caller's memory: one
feature's columns, or one query's result. Outputs follow each other in the order of their bags.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu import rows
from embank_kernels.cpu.batched.arguments import BlocksIn, SpansIn
from embank_kernels.cpu.batched.deduplicating import Deduplicated
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.cpu.batched.reading import UNUSED, pooling_kernels
from embank_kernels.cpu.tiles import passes
from embank_kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.functions import is_not_finite, larger, smaller
from embank_kernels.jit.values import Value, select
from embank_kernels.types import BlockLayout, Blocks, RowFormat, SpanKind, Spans

_NONE_AS_ROWS = np.empty(0, BOOL)
_AHEAD = 8  # bags


class Outputs(NamedTuple):
    """Output `o` has its own bag `b` at the address `base + starts[o] + b * strides[o]`."""

    spans: Array  # int64 (outputs,)
    means: Array  # bool (outputs,): whether sums are divided by their bags' lengths
    first_bags: Array  # int64 (outputs + 1,)
    starts: Array  # int64 (outputs,)
    strides: Array  # int64 (outputs,)
    base: int
    # Outputs that lie side by side in one array are worked through so many bags at a time, so that
    # the array is passed over once. Each then has the same number of bags. 0 for other outputs.
    band: int = 0


class _OutputsIn:
    def __init__(self, k: Builder) -> None:
        self.count = k.integer()
        self.spans = k.array(INT64)
        self._means = k.array(BOOL).view(UINT8)
        self.first_bags, self._starts, self.strides = (k.array(INT64) for _ in range(3))
        self._base = k.integer()
        self._band = k.integer()
        self._k = k

    def stretches(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loop over all the bags. Yields an output, a range of its bags, and their address."""
        k = self._k
        is_banded = self._band > 0
        band = select(is_banded, self._band, 2**32)
        done = k.variable(0)
        size = select(is_banded, self.first_bags[1], 1)
        for _ in k.repeat_while(lambda: done.value < size):
            for output in k.range(self.count):
                first = self.first_bags[output] + done.value
                last = smaller(first + band, self.first_bags[output + 1])
                address = self._base + self._starts[output] + done.value * self.strides[output]
                yield output, first, last, address
            done.value += band

    def is_mean(self, output: Value) -> Value:
        return self._means[output] > 0


@kernel
def _convert(k: Builder, given: DType, real: DType, wanted: DType, dim: int) -> None:
    """Move a row a bag, dividing a mean in `real`. Returns whether any value is not finite."""
    source, source_stride, target, target_stride = (k.integer() for _ in range(4))
    offsets = k.array(INT64)
    bags = k.integer()
    mean = k.integer() > 0
    wrong = k.variable(0, BOOL)
    for bag in k.range(bags):
        row = k.pointer(source + bag * source_stride, given)
        out = k.pointer(target + bag * target_stride, wanted)
        for part in passes(k, dim, real):
            part.prefetch(k.pointer(source + (bag + _AHEAD) * source_stride, given))
            part.prefetch(k.pointer(target + (bag + _AHEAD) * target_stride, wanted))
            values = [k.variable(row.load(*tile).to(real)) for tile in part.tiles]
            with k.when(mean):
                size = larger(offsets[bag + 1] - offsets[bag], 1).to(real)
                for value in values:
                    value.value /= size
            for (column, _), value in zip(part.tiles, values, strict=True):
                out[column] = value.value
                wrong.value |= is_not_finite(value.value).any()
    k.finish(wrong.value)


def _to_caller(row: RowFormat, result: DType | None) -> Kernel:
    return _convert(row.real, row.real, row.real if result is None else result, row.dim)


def _from_caller(row: RowFormat, given: DType) -> Kernel:
    return _convert(given, row.real, row.real, row.dim)


def finish(
    formats: Formats,
    kinds: Array,
    layout: BlockLayout,
    spans: Spans,
    weights: Array | None,
    form: Deduplicated | None,
    arrived: Blocks,
    outputs: Outputs,
    result: DType | None,
) -> Array:
    """Write the outputs as `result`, or in their blocks' types, and return the winners.

    `kinds` and `layout` are of the blocks that `spans` would have if none travelled as rows.
    """
    winners = np.empty(layout.winner_count, INT32)
    as_rows = _NONE_AS_ROWS
    places = UNUSED
    poolers = (UNUSED, UNUSED, UNUSED)
    if form:
        as_rows = form.as_rows
        places = form.places
        poolers = pooling_kernels(formats, layout.kinds, result, weights is not None)
    _finish()(
        len(kinds),
        formats.sizes,
        kinds,
        *spans,
        *rows.Weights.arguments(weights),
        *arrived,
        arrived.values,
        winners,
        layout.places,
        len(outputs.spans),
        *outputs,
        formats.kernels(_to_caller, result),
        len(as_rows),
        as_rows,
        places,
        *poolers,
    )
    return winners


@kernel
def _finish(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    kinds = k.array(INT64)
    spans = SpansIn(k)
    weights = rows.Weights(k)
    arrived = BlocksIn(k, count)
    pooled = BlocksIn(k, count)
    outputs = _OutputsIn(k)
    converters = k.array(INT64)
    any_as_rows = k.integer() > 0
    as_rows = k.array(BOOL).view(UINT8)
    places = k.array(INT64)
    copiers = k.array(INT64)
    summers = k.array(INT64)
    maximisers = k.array(INT64)
    for output, first, last, out in outputs.stretches():
        span = outputs.spans[output]
        stride = outputs.strides[output]
        kind = kinds[span]
        block = arrived.values(span)
        mean = outputs.is_mean(output)
        first_bag = spans.first_bags[span]
        origin = spans.first_entries[span]
        dim = sizes.dim(span)
        pools_here = k.variable(0, BOOL)
        with k.when(any_as_rows):
            pools_here.value = as_rows[span] > 0

        with k.when(pools_here.value):
            source = (block, sizes.stored_bytes(span), places, spans.first_entries[span + 1])
            pooling = (first, last, out - first * stride, stride, *source, spans.offsets)
            with k.when(kind.equals(SpanKind.ROWS)):
                start, stop = spans.offsets[first], spans.offsets[last]
                k.call(copiers[span], start, stop, out - start * stride, *source)
            with k.when(kind.equals(SpanKind.SUM)):
                k.call(
                    summers[span], *pooling, weights.address, weights.size, mean, rows.ANY_POSITION
                )
            with k.when(kind.equals(SpanKind.MAX)):
                k.call(
                    maximisers[span], *pooling, pooled.winners(span) + -(first_bag * dim), origin
                )

        with k.when(~pools_here.value):
            skipped = first - first_bag
            size = sizes.real_bytes(span)
            own = block + skipped * size
            is_elsewhere = ~own.address.equals(out)
            with k.when(kind.equals(SpanKind.ROWS) & is_elsewhere):
                k.copy(k.pointer(out, UINT8), block, spans.entries(span) * stride)
            with k.when(~kind.equals(SpanKind.ROWS) & (is_elsewhere | mean)):
                bags = (spans.offsets + first, last - first, mean)
                k.call(converters[span], own, size, out, stride, *bags)
            with k.when(kind.equals(SpanKind.MAX)):
                target, sent = (side.winners(span) + skipped * dim for side in (pooled, arrived))
                k.copy(target, sent, (last - first) * dim * INT32.itemsize)


def spread(formats: Formats, spans: Spans, outputs: Outputs, given: DType, blocks: Blocks) -> bool:
    """Write the blocks' values from the outputs' gradient. Returns whether all are finite."""
    converters = formats.kernels(_from_caller, given)
    tables = (len(converters), formats.sizes, *spans, *blocks)
    return not _spread()(*tables, len(outputs.spans), *outputs, converters)


@kernel
def _spread(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    spans = SpansIn(k)
    blocks = BlocksIn(k, count)
    outputs = _OutputsIn(k)
    converters = k.array(INT64)
    wrong = k.variable(0)
    for output, first, last, address in outputs.stretches():
        span = outputs.spans[output]
        size = sizes.real_bytes(span)
        source = (address, outputs.strides[output])
        target = (blocks.values(span) + (first - spans.first_bags[span]) * size, size)
        bags = (spans.offsets + first, last - first)
        wrong.value |= k.call(converters[span], *source, *target, *bags, outputs.is_mean(output))
    k.finish(wrong.value)


def dots(
    formats: Formats, spans: Spans, form: Deduplicated, arrived: Blocks, queries: Blocks
) -> Array:
    """Each entry's row times its bag's query, as float64. All the spans arrived as rows."""
    products = [np.zeros(len(spans.ids), real) for real in (FLOAT32, FLOAT64)]
    kernels = formats.kernels(_dotter)
    _dots()(
        len(kernels), formats.sizes, kernels, *spans, form.places, *arrived, *queries, *products
    )
    return products[0] + products[1]


def _dotter(row: RowFormat) -> Kernel:
    return rows.dot(row.dtype, row.dim)


@kernel
def _dots(k: Builder) -> None:
    count = k.integer()
    sizes = SizesIn(k)
    kernels = k.array(INT64)
    spans = SpansIn(k)
    places = k.array(INT64)
    arrived = BlocksIn(k, count)
    queries = BlocksIn(k, count)
    products = {real: k.array(real) for real in (FLOAT32, FLOAT64)}
    for span in k.range(count):
        first, last = spans.first_bags[span], spans.first_bags[span + 1]
        source = (
            arrived.values(span),
            sizes.stored_bytes(span),
            places,
            spans.first_entries[span + 1],
        )
        own = queries.values(span) + -(first * sizes.real_bytes(span))
        for real, out in products.items():
            with k.when(sizes.is_of(span, real)):
                k.call(kernels[span], first, last, out, *source, spans.offsets, own)
