"""The arithmetic of int8 rows, whose layout `embank_kernels.quantizing` gives.

A row's offset is its lowest value. Its scale is the largest of 16 significant bits with which the
top code reads as no more than its highest value. So a step is a 255th of the range, to within
rounding, and quantizing what was read gives the same values again.

Logs hold floats and ids that are quantized again when they are replayed, so the arithmetic is
frozen by test vectors. It uses only operations that IEEE 754 defines exactly.
"""

from collections.abc import Iterator

from embank_kernels.cpu.tiles import Pass, passes
from embank_kernels.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    TRAILER_BYTES,
    UINT8,
)
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.functions import is_not_finite, larger, smaller
from embank_kernels.jit.values import Number, Value, intrinsic, select

TOP_CODE = 255
SCALE_BITS = 16
_LANES = 16
_LARGEST = (2 - 2.0**-23) * 2.0**127  # float32
_SMALLEST = 2.0**-149
_DROPPED_BITS = 53 - SCALE_BITS  # of a float64


class CodedRow:
    """An int8 row inside a kernel, which loads as a `Pointer` to floats does."""

    def __init__(self, start: Pointer, dim: int) -> None:
        self._codes = start.view(UINT8)
        trailer = (self._codes + dim).view(FLOAT32)
        self._scale, self._offset = trailer[0], trailer[1]

    def load(self, column: Number, lanes: int) -> Value:
        return decoded(self._codes.load(column, lanes).to(INT32), self._scale, self._offset)


def decoded(codes: Value, scales: Value, offsets: Value) -> Value:
    """The values of int32 codes."""
    return intrinsic("fmuladd", codes.to(FLOAT32), scales, offsets)


def prefetch_coded(start: Pointer, part: Pass, dim: int) -> None:
    """Ask for these columns of a row, and for its scale and offset."""
    if part.width == dim:
        Pass(0, dim + TRAILER_BYTES, []).prefetch(start)
    else:
        part.prefetch(start)
        start.prefetch(dim + TRAILER_BYTES - 1)


def write_coded(k: Builder, row: Pointer, values: Pointer, dim: int) -> None:
    """Inside a kernel: quantize `dim` float32 values into a row."""
    lowest, highest = _extremes(k, values, dim)
    offset = lowest + 0.0  # Which of two zeros is the lowest would depend on the lanes.
    scale = _scale(offset, highest)
    inverse = select(scale > 0, 1 / scale, 0)
    for column, lanes in _vectors(k, dim):
        steps = (values.load(column, lanes).to(FLOAT64) - offset.to(FLOAT64)) * inverse
        row.view(UINT8)[column] = smaller(steps + 0.5, TOP_CODE).to(INT32)
    trailer = (row + dim).view(FLOAT32)
    trailer[0] = scale
    trailer[1] = offset


@linear_kernel
def quantize_kernel(k: Builder, dim: int) -> None:
    rows = k.array(INT8)
    values = k.array(FLOAT32)
    count = k.integer()
    for row in k.range(count):
        write_coded(k, rows + row * (dim + TRAILER_BYTES), values + row * dim, dim)


@linear_kernel
def dequantize_kernel(k: Builder, dim: int) -> None:
    values = k.array(FLOAT32)
    rows = k.array(INT8)
    count = k.integer()
    for row in k.range(count):
        coded = CodedRow(rows + row * (dim + TRAILER_BYTES), dim)
        out = values + row * dim
        for part in passes(k, dim, FLOAT32):
            for column, lanes in part.tiles:
                out[column] = coded.load(column, lanes)


@kernel
def first_unfit_kernel(k: Builder, dim: int) -> None:
    """The first row with a value that is not finite or a range beyond float32, or -1."""
    values = k.array(FLOAT32)
    count = k.integer()
    for row in k.range(count):
        own = values + row * dim
        lowest, highest = _extremes(k, own, dim)
        is_unfit = k.variable(0, BOOL, _lanes(dim))
        for column, lanes in _vectors(k, dim):
            is_unfit.value |= is_not_finite(own.load(column, lanes))
        with k.when(is_unfit.value.any() | (highest.to(FLOAT64) - lowest.to(FLOAT64) > _LARGEST)):
            k.finish(row)
    k.finish(-1)


def _lanes(dim: int) -> int:
    return min(_LANES, 1 << (dim.bit_length() - 1))


def _vectors(k: Builder, dim: int) -> Iterator[tuple[Number, int]]:
    """Cover a row with vectors of one size. The last may overlap the one before it."""
    lanes = _lanes(dim)
    yield from k.blocks(dim - dim % lanes, lanes)
    if dim % lanes:
        yield dim - lanes, lanes


def _extremes(k: Builder, values: Pointer, dim: int) -> tuple[Value, Value]:
    first = values.load(0, _lanes(dim))
    lowest, highest = k.variable(first), k.variable(first)
    for column, lanes in _vectors(k, dim):
        own = values.load(column, lanes)
        lowest.value = smaller(own, lowest.value)
        highest.value = larger(own, highest.value)
    return lowest.value.reduce(smaller), highest.value.reduce(larger)


def _scale(offset: Value, highest: Value) -> Value:
    """A row's scale, as a float64 that float32 holds exactly."""
    low, high = offset.to(FLOAT64), highest.to(FLOAT64)
    # Sums up to the midpoint between `highest` and the next float32 round to no more than it.
    bits = (highest + 0.0).view(INT32)
    following = select(bits < 0, bits - 1, bits + 1).view(FLOAT32).to(FLOAT64)
    scale = _rounded_down(((high + smaller(following, 2.0**128)) * 0.5 - low) / TOP_CODE)
    top = scale.to(FLOAT32) * TOP_CODE + offset
    scale = select(top > highest, _rounded_down(scale * (1 - 2.0**-30)), scale)
    # A denormal scale may have lost so many bits that the codes would not reach `highest`.
    scale = select(scale * (TOP_CODE + 0.5) < high - low, scale + _SMALLEST, scale)
    return select(high > low, scale, 0)


def _rounded_down(scale: Value) -> Value:
    """Round towards zero, to a float32 of `SCALE_BITS` significant bits."""
    short = (scale.view(INT64) & -(1 << _DROPPED_BITS)).view(FLOAT64)
    units = smaller(short / _SMALLEST, 2.0**SCALE_BITS).to(INT64).to(FLOAT64)
    return select(units < 2.0**SCALE_BITS, units * _SMALLEST, short)
