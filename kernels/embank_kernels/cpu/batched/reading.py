"""The CPU's lookup of many tables: each span's rows copied, summed or compared."""

from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu import rows
from embank_kernels.cpu.batched.arguments import BlocksIn, SpansIn, overlaps
from embank_kernels.cpu.batched.blocks import empty_blocks
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import INT32, INT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.types import BlockLayout, Blocks, RowFormat, SpanKind, Spans

UNUSED = np.empty(0, INT64)  # In place of kernels that no span calls, and that are not compiled.


def copier(row: RowFormat) -> Kernel:
    return rows.copy_rows(row.stored_bytes, False)


def summer(row: RowFormat, result: DType | None, weighted: bool) -> Kernel:
    """The kernel that sums such rows. A `result` of `None` stands for the compute type."""
    return rows.pool(row.dtype, row.dim, row.real if result is None else result, weighted)


def maximiser(row: RowFormat, result: DType | None) -> Kernel:
    return rows.pool_max(row.dtype, row.dim, row.real if result is None else result)


def pooling_kernels(
    formats: Formats, kinds: int, result: DType | None, weighted: bool
) -> tuple[Array, Array, Array]:
    """For each `SpanKind`, the spans' kernels. `kinds` has a bit for each kind that is needed."""
    return (
        formats.kernels(copier) if kinds >> SpanKind.ROWS & 1 else UNUSED,
        formats.kernels(summer, result, weighted) if kinds >> SpanKind.SUM & 1 else UNUSED,
        formats.kernels(maximiser, result) if kinds >> SpanKind.MAX & 1 else UNUSED,
    )


class CpuReader:
    """See `embank_kernels.device.Reader`."""

    def __init__(self, threads: Threads, formats: Sequence[RowFormat]) -> None:
        self._threads = threads
        self._formats = Formats(formats)
        self._run = _read()

    def __call__(
        self, spans: Spans, kinds: Array, weights: Array | None, layout: BlockLayout
    ) -> Blocks:
        formats = self._formats
        out = empty_blocks(layout)
        self._threads.split(
            self._run,
            len(spans.offsets) - 1,
            len(spans.ids) * formats.mean_dim,
            len(kinds),
            formats.sizes,
            kinds,
            *pooling_kernels(formats, layout.kinds, None, weights is not None),
            *spans,
            *rows.Weights.arguments(weights),
            *out,
        )
        return out


@kernel
def _read(k: Builder) -> None:
    first, last = k.integer(), k.integer()
    count = k.integer()
    sizes = SizesIn(k)
    kinds = k.array(INT64)
    copiers = k.array(INT64)
    summers = k.array(INT64)
    maximisers = k.array(INT64)
    spans = SpansIn(k)
    weights = rows.Weights(k)
    out = BlocksIn(k, count)
    source = (0, 1, spans.ids, spans.first_entries[count])
    for span, start, stop in overlaps(k, spans.first_bags, count, first, last):
        kind = kinds[span]
        block = out.values(span).address
        first_bag = spans.first_bags[span]
        origin = spans.first_entries[span]
        with k.when(kind.equals(SpanKind.ROWS)):
            packed = block - origin * sizes.stored_bytes(span)
            k.call(copiers[span], spans.offsets[start], spans.offsets[stop], packed, *source)
        stride = sizes.real_bytes(span)
        pooling = (start, stop, block - first_bag * stride, stride, *source, spans.offsets)
        with k.when(kind.equals(SpanKind.SUM)):
            k.call(summers[span], *pooling, weights.address, weights.size, False, rows.ANY_POSITION)
        with k.when(kind.equals(SpanKind.MAX)):
            winners = out.winners(span).address - first_bag * sizes.dim(span) * INT32.itemsize
            k.call(maximisers[span], *pooling, winners, origin)
