"""Passes over the indices of sparse arrays that would take NumPy several times the softmax."""

import operator
from collections.abc import Sequence

import numpy as np

from embank_kernels.dtypes import BOOL, INT64, UINT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import smaller

_LANES = 16
_AHEAD = 32
_STREAM_AHEAD = 512  # The processor's own prefetching starts anew on each page.


def rows_ascend_within(indptr: Array, indices: Array, columns: int) -> bool:
    """Whether each row's indices rise strictly, from 0 or more to below `columns`.

    `indptr` must be checked already.
    """
    run = _rows_ascend_within(indptr.dtype, indices.dtype)
    return bool(run(indptr, len(indptr) - 1, indices, columns))


@kernel
def _rows_ascend_within(k: Builder, indptr_type: DType, index_type: DType) -> None:
    indptr = k.array(indptr_type)
    rows = k.integer()
    indices = k.array(index_type)
    columns = k.integer()
    # Count the places where an index does not rise, in vectors across the whole array, and subtract
    # those at the start of a row, where that is allowed. Every row ascends if none are left.
    falls = k.variable(0, INT64, _LANES)
    outside = k.variable(0, BOOL)
    others = k.variable(0)
    done = k.variable(0)
    count = indptr[rows]
    for row in k.range(rows):
        start, stop = indptr[row], indptr[row + 1]
        with k.when(start < stop):
            outside.value |= (indices[start] < 0) | (indices[stop - 1] >= columns)
            with k.when(start > 0):
                others.value -= (indices[start] <= indices[start - 1]).to(INT64)
        for _ in k.repeat_while(lambda: done.value + _LANES < stop):  # noqa: B023
            indices.prefetch(done.value + _STREAM_AHEAD, _LANES)
            before, after = (indices.load(done.value + step, _LANES) for step in (0, 1))
            falls.value += (after <= before).to(INT64)
            done.value += _LANES
    for entry in k.range(done.value + 1, count):
        others.value += (indices[entry] <= indices[entry - 1]).to(INT64)
    k.finish((falls.value.reduce(operator.add) + others.value).equals(0) & ~outside.value)


def entries_ascend_within(indices: Array, sizes: Sequence[int]) -> bool:
    """Whether the entries rise strictly, in lexicographic order, and lie within these sizes.

    `indices` has a line for each size. There is at least one line, and one entry.
    """
    run = _entries_ascend_within(indices.dtype, len(indices))
    return bool(run(indices, indices.shape[1], np.array(sizes, INT64)))


@kernel
def _entries_ascend_within(k: Builder, index_type: DType, dims: int) -> None:
    indices = k.array(index_type)
    count = k.integer()
    sizes = k.array(INT64)
    # Read without a sign, a negative index is a large one, so one comparison finds both faults.
    lines = [(indices + count * axis, sizes[axis].to(UINT64)) for axis in range(dims)]
    wrong = k.variable(0, BOOL, _LANES)
    for line, size in lines:
        wrong.value |= line[0].to(UINT64) >= size
    for entry, lanes in k.blocks(count - 1, _LANES):
        rises = k.constant(0, BOOL, lanes)
        for line, size in reversed(lines):
            line.prefetch(entry + _STREAM_AHEAD, lanes)
            before, after = (line.load(entry + step, lanes).to(INT64) for step in (0, 1))
            wrong.value |= after.to(UINT64) >= size
            rises = (after > before) | (after.equals(before) & rises)
        wrong.value |= ~rises
    k.finish(~wrong.value.any())


def counting_sort(keys: Array, bound: int) -> tuple[Array, Array]:
    """For keys from 0 to below `bound`: each key's offset once sorted, and the stable order."""
    offsets = np.zeros(bound + 2, INT64)
    order = np.empty(len(keys), INT64)
    _counting_sort()(keys, len(keys), bound, offsets, order)
    return offsets[:-1], order


@kernel
def _counting_sort(k: Builder) -> None:
    keys = k.array(INT64)
    count = k.integer()
    bound = k.integer()
    offsets = k.array(INT64)
    order = k.array(INT64)
    # A key is counted at `key + 2`, so after the prefix sum `offsets[key + 1]` is its start. That
    # is its write cursor, and ends at the start of `key + 1`, so no shift is needed afterwards.
    for entry in k.range(count):
        offsets[keys[entry] + 2] += 1
    for key in k.range(bound):
        offsets[key + 2] += offsets[key + 1]
    cursors = offsets + 1
    for entry in k.range(count):
        order.prefetch(cursors[keys[smaller(entry + _AHEAD, count - 1)]])
        cursor = cursors + keys[entry]
        order[cursor[0]] = entry
        cursor[0] += 1
