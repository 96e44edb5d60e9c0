"""Kernels that read or write whole rows at random positions.

Each is compiled for one row width, so that a row's sums stay in registers. Their time goes on
memory, so each asks for rows well before it needs them.
"""

import operator

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.codes import CodedRow, prefetch_coded
from embank_kernels.cpu.tiles import Pass, passes
from embank_kernels.dtypes import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT8,
    UINT64,
    Array,
    DType,
    compute_type,
)
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import Value, intrinsic, select
from embank_kernels.types import NO_ENTRY

ANY_POSITION = -1  # As `row_count`, it turns the check off: unsigned, it is above all.
_MOST_PREFETCHED = 256  # Bytes of a row that is then read straight through.
_DOT_LANES = 16


class Source:
    """The arguments that say where each entry's row lies: at `base + positions[entry] * step`.

    A table has its address as `base` and the size of a row as `step`. With 0 and 1, the positions
    are addresses themselves, so rows of many tables can be mixed. Only int8 rows need their `dim`.
    """

    def __init__(self, k: Builder, dtype: DType, dim: int = 0) -> None:
        self._k = k
        self._dtype = dtype
        self._dim = dim
        self._base = k.integer()
        self._step = k.integer()
        self.positions = k.array(INT64)
        self._entries = k.integer()

    @staticmethod
    def arguments(rows: Array, positions: Array) -> tuple[int, int, Array, int]:
        step = rows.itemsize * (rows.shape[1] if rows.ndim == 2 else 1)
        return address_of(rows), step, positions, len(positions)

    def row(self, entry: Value) -> Pointer:
        return self._k.pointer(self._base + self.positions[entry] * self._step, self._dtype)

    def values(self, entry: Value) -> Pointer | CodedRow:
        """The row, to load its columns in the compute type."""
        return CodedRow(self.row(entry), self._dim) if self._dtype == INT8 else self.row(entry)

    def prefetch(self, entry: Value, part: Pass) -> None:
        """Ask for those columns of a row that will be needed soon."""
        row = self.row(smaller(entry + part.rows_ahead(self._dtype), self._entries - 1))
        if self._dtype == INT8:
            prefetch_coded(row, part, self._dim)
        else:
            part.prefetch(row)


class Weights:
    """The arguments that give a weight for each entry: their address, and their size, or 0."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self.address = k.integer()
        self.size = k.integer()

    @staticmethod
    def arguments(weights: Array | None) -> tuple[int, int]:
        return (0, 0) if weights is None else (address_of(weights), weights.itemsize)

    def starting_at(self, entry: Value) -> tuple[Value, Value]:
        """The arguments for a kernel that numbers its entries from this one."""
        return self.address + entry * self.size, self.size

    def of(self, entry: Value, real: DType) -> Value:
        k = self._k
        weight = k.variable(0, real)
        for dtype in (FLOAT32, FLOAT64):
            with k.when(self.size.equals(dtype.itemsize)):
                weight.value = k.pointer(self.address, dtype)[entry].to(real)
        return weight.value


class _Pooling:
    """The arguments of every pooling kernel. Bag `b` goes to the address `out + b * stride`."""

    def __init__(self, k: Builder, dtype: DType, dim: int, result: DType) -> None:
        self._k = k
        self._result = result
        self.first, self.last = k.integer(), k.integer()
        self._out = k.integer()
        self._stride = k.integer()
        self.source = Source(k, dtype, dim)
        self.offsets = k.array(INT64)

    def out(self, bag: Value) -> Pointer:
        return self._k.pointer(self._out + bag * self._stride, self._result)


@kernel
def copy_rows(k: Builder, size: int, scatter: bool) -> None:
    """Rows of `size` bytes, from their positions to a packed array, or back if `scatter`."""
    first = k.integer()
    last = k.integer()
    packed = k.integer()
    source = Source(k, UINT8)
    for entry in k.range(first, last):
        source.prefetch(entry, Pass(0, min(size, _MOST_PREFETCHED), []))
        placed = source.row(entry)
        dense = k.pointer(packed + entry * size, UINT8)
        origin, target = (dense, placed) if scatter else (placed, dense)
        for part in passes(k, size, UINT8):
            for column, lanes in part.tiles:
                target[column] = origin.load(column, lanes)


@kernel
def add_rows(k: Builder, dtype: DType, dim: int) -> None:
    """As `copy_rows` with `scatter`, adding to the rows."""
    first = k.integer()
    last = k.integer()
    packed = k.integer()
    source = Source(k, dtype)
    for entry in k.range(first, last):
        row = source.row(entry)
        values = k.pointer(packed, dtype) + entry * dim
        for part in passes(k, dim, dtype):
            sums = [row.load(*tile) + values.load(*tile) for tile in part.tiles]
            for (column, _), total in zip(part.tiles, sums, strict=True):
                row[column] = total


@kernel
def pool(k: Builder, dtype: DType, dim: int, result: DType, weighted: bool) -> None:
    """Sum or average each bag. Returns 1 at once if a position is not below `row_count`."""
    real = compute_type(dtype)
    given = _Pooling(k, dtype, dim, result)
    weights = Weights(k)
    mean = k.integer() > 0
    row_count = k.integer().to(UINT64)
    source = given.source
    for bag in k.range(given.first, given.last):
        start = given.offsets[bag]
        stop = given.offsets[bag + 1]
        out = given.out(bag)
        for part in passes(k, dim, real):
            totals = [k.variable(0, real, lanes) for _, lanes in part.tiles]
            for entry in k.range(start, stop):
                source.prefetch(entry, part)
                with k.when(source.positions[entry].to(UINT64) >= row_count):
                    k.finish(1)
                row = source.values(entry)
                weight = weights.of(entry, real) if weighted else None
                for total, tile in zip(totals, part.tiles, strict=True):
                    total.value += row.load(*tile) if weight is None else row.load(*tile) * weight
            with k.when(mean):
                size = larger(stop - start, 1).to(real)
                for total in totals:
                    total.value /= size
            for total, (column, _) in zip(totals, part.tiles, strict=True):
                out[column] = total.value


@kernel
def pool_max(k: Builder, dtype: DType, dim: int, result: DType) -> None:
    """Bag `b` has its winners from `winners[b * dim]` on. They count entries from `origin`."""
    real = compute_type(dtype)
    given = _Pooling(k, dtype, dim, result)
    winners = k.pointer(k.integer(), INT32)
    origin = k.integer()
    source = given.source
    for bag in k.range(given.first, given.last):
        start = given.offsets[bag]
        stop = given.offsets[bag + 1]
        out = given.out(bag)
        for part in passes(k, dim, real, registers_a_tile=2):
            bests = [k.variable(0, real, lanes) for _, lanes in part.tiles]
            leaders = [k.variable(NO_ENTRY, INT32, lanes) for _, lanes in part.tiles]
            tiles = list(zip(part.tiles, bests, leaders, strict=True))
            with k.when(start < stop):
                for tile, best, leader in tiles:
                    best.value = source.values(start).load(*tile)
                    leader.value = (start - origin).to(INT32)
            for entry in k.range(start, stop):
                source.prefetch(entry, part)
                row = source.values(entry)
                number = (entry - origin).to(INT32)
                for tile, best, leader in tiles:
                    values = row.load(*tile)
                    leader.value = select(values > best.value, number, leader.value)
                    best.value = larger(values, best.value)
            for (column, _), best, leader in tiles:
                out[column] = best.value
                winners[bag * dim + column] = leader.value


@kernel
def dot(k: Builder, dtype: DType, dim: int) -> None:
    """Entry `e` of bag `b` goes to `out[e]`, and its query starts at `queries[b * dim]`."""
    real = compute_type(dtype)
    first = k.integer()
    last = k.integer()
    out = k.array(real)
    source = Source(k, dtype, dim)
    offsets = k.array(INT64)
    queries = k.array(real)
    lanes = min(_DOT_LANES, 1 << (dim.bit_length() - 1))
    whole = dim - dim % lanes
    coming = Pass(0, min(dim, 4 * _MOST_PREFETCHED // dtype.itemsize), [])
    for bag in k.range(first, last):
        for entry in k.range(offsets[bag], offsets[bag + 1]):
            source.prefetch(entry, coming)
            row = source.values(entry)
            query = queries + bag * dim
            sums = k.variable(0, real, lanes)
            for column, _ in k.blocks(whole, lanes):
                a, b = row.load(column, lanes), query.load(column, lanes)
                sums.value = intrinsic("fmuladd", a, b, sums.value)
            if whole < dim:  # The last vector overlaps, and its repeated lanes are left out.
                products = row.load(dim - lanes, lanes) * query.load(dim - lanes, lanes)
                is_new = k.vector(range(dim - lanes, dim), INT32) >= whole
                sums.value += select(is_new, products, 0)
            out[entry] = sums.value.reduce(operator.add)
