"""The CPU as a `Device`."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, cast

import numpy as np

from embank_kernels.cpu import dense, group, memory, scans, softmax, sums, update
from embank_kernels.cpu import rows as row_kernels
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched.reading import CpuReader
from embank_kernels.cpu.batched.updating import CpuUpdates
from embank_kernels.cpu.scoring import CpuScorer
from embank_kernels.cpu.threads import Threads
from embank_kernels.device import Reader, Update, Updates
from embank_kernels.dtypes import INT32, Array, DType, compute_type, dim_of
from embank_kernels.nearest import Metric, Scorer
from embank_kernels.offsets import even_offsets
from embank_kernels.program.graph import Program
from embank_kernels.types import Groups, RowFormat, Survey, Term

_NOTHING_TO_DO = contextlib.nullcontext()


class CpuDevice:
    name = "cpu"
    xp: ModuleType = np

    def __init__(self, threads: int) -> None:
        self._threads = Threads(threads)

    def total_memory(self) -> int:
        return memory.total_memory()

    def call(self) -> AbstractContextManager[object]:
        return _NOTHING_TO_DO

    def allocate(self, shape: tuple[int, ...], dtype: DType, most_rows: int = 0) -> Array:
        return memory.allocate(shape, dtype, most_rows)

    def grow(self, array: Array, rows: int) -> Array:
        return memory.grow(array, rows)

    def upload(self, arrays: Sequence[Array | None]) -> list[Any]:
        return list(arrays)

    def download(self, arrays: Sequence[Array | None]) -> list[Any]:
        return list(arrays)

    def address_of(self, array: Array) -> int:
        return address_of(array)

    def write_pieces(self, targets: Array, sizes: Array, write: Callable[[Array], None]) -> None:
        write(targets)

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype:
            return array
        with np.errstate(over="ignore"):
            return array.astype(dtype)

    def survey(self, ids: Array, offsets: Array) -> Survey:
        return Survey(*scans.survey(ids, offsets))

    def gather(self, rows: Array, positions: Array) -> Array:
        packed = np.empty((len(positions), *rows.shape[1:]), rows.dtype)
        _copy_rows(rows, positions, packed, scatter=False)
        return packed

    def scatter(self, rows: Array, positions: Array, values: Array) -> None:
        if values.dtype != rows.dtype or values.shape != (len(positions), *rows.shape[1:]):
            raise TypeError("scatter takes one row of the same type for each position")
        _copy_rows(rows, positions, values, scatter=True)

    def pool(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        weights: Array | None = None,
        mean: bool = False,
        spare: Array | None = None,
    ) -> Array:
        pooled = self._pool(rows, positions, offsets, weights, mean, spare)
        assert pooled is not None
        return pooled

    def check_and_pool(
        self,
        rows: Array,
        ids: Array,
        offsets: Array | None,
        bags: int,
        mode: str,
        weights: Array | None,
        padding: int | None,
    ) -> Array | None:
        if mode == "max" or padding is not None:
            return None
        if offsets is None:
            offsets = even_offsets(*ids.shape)
        elif len(offsets) == bags:
            offsets = np.concatenate((offsets, (ids.size,)))
        survey = self.survey(offsets[:0], offsets)
        if survey.first_offset or survey.shortest < 0 or survey.last_offset != ids.size:
            return None
        pooled = self._pool(rows, ids.reshape(-1), offsets, weights, mode == "mean")
        return None if pooled is None else self.cast(pooled, rows.dtype)

    def _pool(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        weights: Array | None,
        mean: bool,
        spare: Array | None = None,
    ) -> Array | None:
        bags, dim = len(offsets) - 1, dim_of(rows)
        out = np.empty((bags, dim), compute_type(rows.dtype))
        gave_up = self._threads.split(
            row_kernels.pool(rows.dtype, dim, out.dtype, weights is not None),
            bags,
            len(positions) * dim,
            address_of(out),
            dim * out.itemsize,
            *_source(rows, positions, spare),
            offsets,
            *row_kernels.Weights.arguments(weights),
            mean,
            len(rows) if spare is None else row_kernels.ANY_POSITION,
        )
        return None if gave_up else out

    def pool_max(self, rows: Array, positions: Array, offsets: Array) -> tuple[Array, Array]:
        bags, dim = len(offsets) - 1, dim_of(rows)
        out = np.empty((bags, dim), compute_type(rows.dtype))
        winners = np.empty((bags, dim), INT32)
        self._threads.split(
            row_kernels.pool_max(rows.dtype, dim, out.dtype),
            bags,
            len(positions) * dim,
            address_of(out),
            dim * out.itemsize,
            *_source(rows, positions),
            offsets,
            address_of(winners),
            0,
        )
        return out, winners

    def dot(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        queries: Array,
        spare: Array | None = None,
    ) -> Array:
        out = np.empty(len(positions), compute_type(rows.dtype))
        kernel = row_kernels.dot(rows.dtype, dim_of(rows))
        work = len(positions) * rows.shape[1]
        source = _source(rows, positions, spare)
        self._threads.split(kernel, len(offsets) - 1, work, out, *source, offsets, queries)
        return out

    def scorer(self, format: RowFormat, metric: Metric) -> Scorer:
        return CpuScorer(self._threads, format, metric)

    def softmax(
        self, values: Array, offsets: Array, order: Array | None = None, log: bool = False
    ) -> tuple[Array, Array]:
        y, log_sums = softmax.softmax(self._threads, self._in_order(values, order), offsets, log)
        return self._in_place(y, order), log_sums

    def softmax_backward(
        self, y: Array, dy: Array, offsets: Array, order: Array | None = None, log: bool = False
    ) -> Array:
        y, dy = self._in_order(y, order), self._in_order(dy, order)
        return self._in_place(softmax.softmax_backward(self._threads, y, dy, offsets, log), order)

    def _in_order(self, values: Array, order: Array | None) -> Array:
        return values if order is None else self.gather(values, order)

    def _in_place(self, ordered: Array, order: Array | None) -> Array:
        if order is None:
            return ordered
        values = np.empty_like(ordered)
        self.scatter(values, order, ordered)
        return values

    def group(self, ids: Array, offsets: Array) -> Groups:
        return group.group(ids, offsets)

    def sum_rows(self, groups: Groups, term: Term) -> Array:
        return sums.sum_groups(self._threads, groups, term)

    def compile_update(self, program: Program, dtypes: Sequence[DType], dim: int) -> Update:
        return update.CpuUpdate(self._threads, program, dtypes, dim)

    def reader(self, formats: Sequence[RowFormat]) -> Reader:
        return CpuReader(self._threads, formats)

    def updates(self, updates: Sequence[Update], records: Array) -> Updates:
        return CpuUpdates(self._threads, cast(Sequence[update.CpuUpdate], updates), records)

    def run(self, program: Program, operands: Sequence[Array], scalars: Array) -> None:
        dense.run(self._threads, program, operands, scalars)


def _copy_rows(rows: Array, positions: Array, packed: Array, scatter: bool) -> None:
    if packed.size:
        kernel = row_kernels.copy_rows(packed.nbytes // len(packed), scatter)
        kernel(0, len(positions), address_of(packed), *_source(rows, positions))


def _source(rows: Array, positions: Array, spare: Array | None = None) -> tuple[object, ...]:
    base, step, positions, count = row_kernels.Source.arguments(rows, positions)
    if spare is None:
        return base, step, positions, count
    addresses = positions * step + base
    outside = np.flatnonzero(positions < 0)
    addresses[outside] = ~positions[outside] * step + address_of(spare)
    return 0, 1, addresses, count
