"""Single passes over arrays, for the checks that every request goes through."""

import operator

import numpy as np

from embank_kernels.dtypes import BOOL, INT64, UINT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.functions import is_not_finite, larger, smaller
from embank_kernels.jit.values import select

_LANES = 16
_MOST = 2**63 - 1


def all_finite(array: Array) -> bool:
    return not any_not_finite(array.dtype)(array, array.size)


@kernel
def any_not_finite(k: Builder, dtype: DType) -> None:
    array = k.array(dtype)
    count = k.integer()
    found = k.variable(0, BOOL, _LANES)
    for index, lanes in k.blocks(count, _LANES):
        found.value |= is_not_finite(array.load(index, lanes))
    k.finish(found.value.any())


def converted(ids: Array, dtype: DType, lowest: int, highest: int) -> Array | None:
    """1-D integers as a new array of `dtype`, or `None` if any lies outside these bounds."""
    out = np.empty(len(ids), dtype)
    return None if _convert(ids.dtype, dtype)(ids, out, len(ids), lowest, highest) else out


@linear_kernel
def _convert(k: Builder, given: DType, wanted: DType) -> None:
    ids = k.array(given)
    out = k.array(wanted)
    count = k.integer()
    lowest, highest = k.integer(), k.integer()
    span = (highest - lowest).to(UINT64)
    outside = k.variable(0, BOOL, _LANES)
    for index, lanes in k.blocks(count, _LANES):
        out[index] = block = ids.load(index, lanes).to(INT64)
        outside.value |= (block - lowest).to(UINT64) > span
    k.finish(outside.value.any())


def common_size(offsets: Array) -> int:
    """The size of every bag, or 0 if they differ or there are none."""
    return _common_size()(offsets, len(offsets) - 1)


@linear_kernel
def _common_size(k: Builder) -> None:
    offsets = k.array(INT64)
    bags = k.integer()
    size = offsets[smaller(bags, 1)] - offsets[0]
    differences = k.variable(0, INT64, _LANES)
    for bag, lanes in k.blocks(bags, _LANES):
        differences.value |= (offsets.load(bag + 1, lanes) - offsets.load(bag, lanes)) ^ size
    k.finish(select(differences.value.reduce(operator.or_).equals(0), size, 0))


def equal(a: Array, b: Array) -> bool:
    """Whether two 1-D arrays of int64 are equal."""
    return len(a) == len(b) and not _differ()(a, b, len(a))


@linear_kernel
def _differ(k: Builder) -> None:
    a = k.array(INT64)
    b = k.array(INT64)
    count = k.integer()
    differences = k.variable(0, INT64, _LANES)
    for index, lanes in k.blocks(count, _LANES):
        differences.value |= a.load(index, lanes) ^ b.load(index, lanes)
    k.finish(~differences.value.reduce(operator.or_).equals(0))


def survey(ids: Array, offsets: Array) -> list[int]:
    """The fields of a `Survey`."""
    result = np.empty(5, INT64)
    _survey()(result, ids, ids.size, offsets, len(offsets) - 1)
    return result.tolist()


@linear_kernel
def _survey(k: Builder) -> None:
    result = k.array(INT64)
    ids = k.array(INT64)
    count = k.integer()
    offsets = k.array(INT64)
    bags = k.integer()
    lowest, shortest = (k.variable(_MOST, INT64, _LANES) for _ in range(2))
    highest = k.variable(-_MOST - 1, INT64, _LANES)
    for index, lanes in k.blocks(count, _LANES):
        block = ids.load(index, lanes)
        lowest.value, highest.value = smaller(block, lowest.value), larger(block, highest.value)
    for bag, lanes in k.blocks(bags, _LANES):
        start, stop = offsets.load(bag, lanes), offsets.load(bag + 1, lanes)
        size = select(stop < start, -1, stop - start)  # The difference alone could wrap.
        shortest.value = smaller(size, shortest.value)
    result[0] = select(count > 0, lowest.value.reduce(smaller), 0)
    result[1] = select(count > 0, highest.value.reduce(larger), -1)
    result[2] = select(bags > 0, shortest.value.reduce(smaller), 0)
    result[3] = offsets[0]
    result[4] = offsets[bags]
