"""The lookup of many tables: one upload, a launch for each shape of row, and one download."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.cuda import memory
from embank_kernels.cuda.batches import WORD, ComputeTypes, batch_of, launch_groups, set_fields
from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import by_columns, vector_for
from embank_kernels.dtypes import INT32, INT64, Array, DType, compute_type
from embank_kernels.offsets import running_totals
from embank_kernels.types import BlockLayout, Blocks, RowFormat, SpanKind, Spans

_SPAN_WORDS = 7  # of read.cu's `Span`


def read_source(stored: DType, vector: int) -> str:
    parts = map(text_of, ("batch.cuh", "columns.cuh", "pool.cuh", "read.cu"))
    real = compute_type(stored)
    return assemble(
        *parts, vector=vector, Stored=stored, Real=real, ROWS=SpanKind.ROWS, SUM=SpanKind.SUM
    )


class _Shape(NamedTuple):
    """What the tables of a launch group have in common."""

    dtype: DType
    vector: int
    packs: int  # A row's, rounded up to a power of two.


def _shape_of(row: RowFormat) -> _Shape:
    vector = vector_for(row.dim, row.dtype)
    return _Shape(row.dtype, vector, 1 << (row.dim // vector - 1).bit_length())


class CudaReader:
    """See `embank_kernels.device.Reader`. Rows are aligned as in an array that `allocate` gave."""

    def __init__(self, gpu: Gpu, formats: Sequence[RowFormat]) -> None:
        self._gpu = gpu
        self._order, stretches = launch_groups([_shape_of(row) for row in formats])
        rows = [formats[span] for span in self._order.tolist()]
        self._groups = [(_shape_of(rows[stretch.start]), stretch) for stretch in stretches]
        self._dims = np.array([row.dim for row in rows], INT64)
        self._reals = ComputeTypes([row.real for row in rows])

    def __call__(
        self, spans: Spans, kinds: Array, weights: Array | None, layout: BlockLayout
    ) -> Blocks:
        return self._gpu.do(self._read, spans, kinds, weights, layout)

    def _read(
        self, gpu: Gpu, spans: Spans, kinds: Array, weights: Array | None, layout: BlockLayout
    ) -> Blocks:
        order = self._order
        items = np.where(
            kinds == SpanKind.ROWS, np.diff(spans.first_entries), np.diff(spans.first_bags)
        )
        first_items = running_totals(items[order])
        structs = np.empty((len(order), _SPAN_WORDS), INT64)
        # The kernels get bare addresses. `upload` and `out` keep that memory until the download.
        upload = memory.Upload(
            [first_items, structs, spans.ids, spans.offsets, *self._reals.rounded(weights)]
        )
        first_items_at, structs_at, ids_at, offsets_at, *weights_at = upload.addresses
        out = memory.zeros(gpu, layout.value_bytes + layout.winner_count * INT32.itemsize)
        origins = spans.first_entries[order]
        blocks, winners = layout.places[:, order]
        set_fields(
            structs,
            ids_at + origins * WORD,
            offsets_at + spans.first_bags[order] * WORD,
            self._reals.weights_at(weights_at, origins),
            out.data.ptr + blocks,
            out.data.ptr + layout.value_bytes + winners * INT32.itemsize,
            kinds[order],
            self._dims,
        )
        upload.send(gpu)
        for shape, stretch in self._groups:
            count, batch = batch_of(first_items, first_items_at, stretch)
            if count:
                kernel = gpu.kernel("read_spans", read_source, shape.dtype, shape.vector)
                own = structs_at + stretch.start * _SPAN_WORDS * WORD
                gpu.launch(kernel, by_columns(count, shape.packs), (*batch, own))
        (host,) = memory.download(gpu, [out])
        values = host[: layout.value_bytes]
        return Blocks(values, host[layout.value_bytes :].view(INT32), layout.places)
