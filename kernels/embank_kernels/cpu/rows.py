"""Kernels that read or write whole rows at random positions.

Each is compiled for one row width, so that a block of a row is one LLVM vector and stays in
registers. Their time goes on memory, so each asks for rows well before it needs them.
"""

import operator

from embank_kernels.dtypes import INT32, INT64, UINT8, UINT64, DType, compute_type
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import Number, Value, intrinsic, select
from embank_kernels.types import NO_ENTRY

_BLOCK_BYTES = 256  # Eight AVX2 registers.
_AHEAD = 32


def block_lanes(dtype: DType) -> int:
    return _BLOCK_BYTES // compute_type(dtype).itemsize


def _prefetch(
    rows: Pointer, positions: Pointer, entry: Value, count: Value, dim: int, column: Number, n: int
) -> None:
    rows.prefetch(positions[smaller(entry + _AHEAD, count - 1)] * dim + column, n)


@kernel
def copy_rows(k: Builder, size: int, scatter: bool) -> None:
    """Rows of `size` bytes, from their positions to a packed array, or back if `scatter`."""
    rows, positions, packed, count = k.array(UINT8), k.array(INT64), k.array(UINT8), k.integer()
    for entry in k.range(count):
        _prefetch(rows, positions, entry, count, size, 0, min(size, _BLOCK_BYTES))
        placed, dense = rows + positions[entry] * size, packed + entry * size
        source, target = (dense, placed) if scatter else (placed, dense)
        for column, lanes in k.blocks(size, 64):
            target[column] = source.load(column, lanes)


@kernel
def add_rows(k: Builder, dtype: DType, dim: int) -> None:
    """`rows[positions] += values`."""
    rows, positions, values, count = k.array(dtype), k.array(INT64), k.array(dtype), k.integer()
    for entry in k.range(count):
        row = rows + positions[entry] * dim
        for column, lanes in k.blocks(dim, block_lanes(dtype)):
            row[column] = row.load(column, lanes) + values.load(entry * dim + column, lanes)


@kernel
def pool(k: Builder, dtype: DType, dim: int, weighted: bool, mean: bool) -> None:
    """Gives up at a position outside the rows, and then returns 1."""
    real = compute_type(dtype)
    first, last, out, rows = k.integer(), k.integer(), k.array(real), k.array(dtype)
    row_count, positions, offsets = k.integer().to(UINT64), k.array(INT64), k.array(INT64)
    weights = k.array(real) if weighted else None
    count = offsets[last]
    for bag in k.range(first, last):
        start, stop = offsets[bag], offsets[bag + 1]
        for column, lanes in k.blocks(dim, block_lanes(dtype)):
            total = k.variable(0, real, lanes)
            for entry in k.range(start, stop):
                _prefetch(rows, positions, entry, count, dim, column, lanes)
                position = positions[entry]
                with k.when(position.to(UINT64) >= row_count):
                    k.finish(1)
                row = rows.load(position * dim + column, lanes)
                total.value += row if weights is None else row * weights[entry]
            if mean:
                total.value /= larger(stop - start, 1).to(real)
            out[bag * dim + column] = total.value


@kernel
def pool_max(k: Builder, dtype: DType, dim: int) -> None:
    real = compute_type(dtype)
    first, last, out, winners = k.integer(), k.integer(), k.array(real), k.array(INT32)
    rows, positions, offsets = k.array(dtype), k.array(INT64), k.array(INT64)
    count = offsets[last]
    for bag in k.range(first, last):
        start, stop = offsets[bag], offsets[bag + 1]
        for column, lanes in k.blocks(dim, block_lanes(dtype)):
            best, winner = k.variable(0, real, lanes), k.variable(NO_ENTRY, INT32, lanes)
            with k.when(start < stop):
                best.value = rows.load(positions[start] * dim + column, lanes)
                winner.value = start.to(INT32)
            for entry in k.range(start, stop):
                _prefetch(rows, positions, entry, count, dim, column, lanes)
                row = rows.load(positions[entry] * dim + column, lanes)
                winner.value = select(row > best.value, entry.to(INT32), winner.value)
                best.value = larger(row, best.value)
            out[bag * dim + column], winners[bag * dim + column] = best.value, winner.value


@kernel
def dot(k: Builder, dtype: DType, dim: int) -> None:
    real = compute_type(dtype)
    first, last, out, rows = k.integer(), k.integer(), k.array(real), k.array(dtype)
    positions, offsets, queries = k.array(INT64), k.array(INT64), k.array(real)
    count, width = offsets[last], min(dim, 16)
    for bag in k.range(first, last):
        for entry in k.range(offsets[bag], offsets[bag + 1]):
            _prefetch(rows, positions, entry, count, dim, 0, min(dim, block_lanes(dtype)))
            row, query = rows + positions[entry] * dim, queries + bag * dim
            wide, rest = k.variable(0, real, width), k.variable(0, real)
            for column, lanes in k.blocks(dim, width):
                a, b = row.load(column, lanes), query.load(column, lanes)
                if lanes == width:
                    wide.value = intrinsic("fmuladd", a, b, wide.value)
                else:
                    rest.value = (a * b).reduce(operator.add)
            out[entry] = wide.value.reduce(operator.add) + rest.value
