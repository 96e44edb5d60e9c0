"""Softmax and its backward within groups of entries.

Each formula is written once, over a `Walk`. With one column the lanes of a vector run along a
group's entries; with more they run across the columns.
"""

import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from embank_kernels.cpu.builder import Builder, Pointer
from embank_kernels.cpu.compile import kernel
from embank_kernels.cpu.functions import exp, larger, smaller
from embank_kernels.cpu.threads import Threads
from embank_kernels.cpu.values import Number, Value, intrinsic, select
from embank_kernels.dtypes import INT32, INT64, Array, DType, compute_type

_VECTOR_BYTES = 64
_EXP_COST = 4  # In units of one element added to another.


def softmax(threads: Threads, values: Array, offsets: Array, log: bool) -> tuple[Array, Array]:
    groups, width = len(offsets) - 1, values.shape[1]
    out = np.empty_like(values)
    shifts, totals = np.empty((2, groups, width), compute_type(values.dtype))
    run = _forward(values.dtype, _tail(values), log)
    threads.split(run, groups, values.size * _EXP_COST, offsets, width, out, shifts, totals, values)
    with np.errstate(divide="ignore"):
        return out, np.log(totals) + shifts


def softmax_backward(threads: Threads, y: Array, dy: Array, offsets: Array, log: bool) -> Array:
    out = np.empty_like(y)
    run = _backward(y.dtype, _tail(y), log)
    threads.split(run, len(offsets) - 1, y.size, offsets, y.shape[1], out, y, dy)
    return out


def _lanes(dtype: DType) -> int:
    return _VECTOR_BYTES // compute_type(dtype).itemsize


def _tail(values: Array) -> int | None:
    """The columns beyond whole vectors, so that few kernels serve all widths. `None` for one."""
    return None if values.shape[1] == 1 else values.shape[1] % _lanes(values.dtype)


class Walk:
    """Some columns of one group, an entry at a time. Iterating gives each vector's place."""

    def __init__(self, k: Builder, start: Value, stop: Value, step: Number, lanes: int) -> None:
        self._k, self._start, self._stop, self._step, self.lanes = k, start, stop, step, lanes

    def __iter__(self) -> Iterator[Value]:
        return self._k.range(self._start, self._stop, self._step)  # type: ignore[arg-type]

    def load(self, array: Pointer, place: Value) -> Value:
        return array.load(place, self.lanes)

    def store(self, array: Pointer, place: Value, value: Value) -> None:
        array[place] = value

    def inside(self, place: Value, value: Value, neutral: float) -> Value:
        """`value`, with `neutral` in the lanes that are not the group's."""
        return value

    def combined(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """From one value a lane to one a column."""
        return value


class WalkAlong(Walk):
    """A group of one column, a vector of entries at a time.

    The last vector spills into the groups that follow, which are written later: on some processors
    a masked store costs many plain ones. A mask is used only at `end`, the end of a thread's part.
    """

    def __init__(self, k: Builder, start: Value, stop: Value, end: Value, lanes: int) -> None:
        super().__init__(k, start, stop, lanes, lanes)
        self._end = end

    def load(self, array: Pointer, place: Value) -> Value:
        k, fits = self._k, place <= self._end - self.lanes
        value = k.variable(0, compute_type(array.dtype), self.lanes)
        with k.when(fits):
            value.value = array.load(place, self.lanes)
        with k.when(~fits):
            value.value = array.load(place, self.lanes, self._before(self._end, place))
        return value.value

    def store(self, array: Pointer, place: Value, value: Value) -> None:
        fits = place <= self._end - self.lanes
        with self._k.when(fits):
            array[place] = value
        with self._k.when(~fits):
            array.store(place, value, self._before(self._end, place))

    def inside(self, place: Value, value: Value, neutral: float) -> Value:
        return select(self._before(self._stop, place), value, neutral)

    def combined(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return value.reduce(combine)

    def _before(self, limit: Value, place: Value) -> Value:
        lane = self._k.vector(range(self.lanes), INT32)
        return lane < smaller(limit - place, self.lanes).to(INT32)


class Walks:
    """A kernel's first four arguments. Iterating gives each walk, and its place among the sums."""

    def __init__(self, k: Builder, dtype: DType, tail: int | None) -> None:
        self._k, self._lanes, self._tail = k, _lanes(dtype), tail
        self._first, self._last = k.integer(), k.integer()
        self._offsets, self._width = k.array(INT64), k.integer()

    def __iter__(self) -> Iterator[tuple[Walk, Value]]:
        k, offsets, width, lanes = self._k, self._offsets, self._width, self._lanes
        end = offsets[self._last]
        for group in k.range(self._first, self._last):
            start, stop = offsets[group], offsets[group + 1]
            if self._tail is None:
                yield WalkAlong(k, start, stop, end, lanes), group
                continue
            for column, count in self._columns(self._tail):
                walk = Walk(k, start * width + column, stop * width, width, count)
                yield walk, group * width + column

    def _columns(self, tail: int) -> Iterator[tuple[Value, int]]:
        for column in self._k.range(0, self._width - tail, self._lanes):
            yield column, self._lanes
        if tail:
            yield self._width - tail, tail


@kernel
def _forward(k: Builder, dtype: DType, tail: int | None, log: bool) -> None:
    """Leaves the log-sum-exp as `log(totals) + shifts`: that is faster for all groups at once."""
    real, walks = compute_type(dtype), Walks(k, dtype, tail)
    out, shifts, totals, values = k.array(dtype), k.array(real), k.array(real), k.array(dtype)
    # In half precision `out` would round the exponentials, so they are computed twice instead.
    keeps_exp = dtype == real and not log
    for walk, result in walks:
        peaks = k.variable(-math.inf, real, walk.lanes)
        for place in walk:
            peaks.value = larger(
                walk.inside(place, walk.load(values, place), -math.inf), peaks.value
            )
        peak = walk.combined(peaks.value, larger)
        # Not shifting a group of minus infinities makes its log-sum-exp minus infinity, not NaN.
        shift = select(peak > -math.inf, peak, 0)

        sums = k.variable(0, real, walk.lanes)
        for place in walk:
            power = exp(walk.inside(place, walk.load(values, place) - shift, -math.inf))
            sums.value += power
            if keeps_exp:
                walk.store(out, place, power)
        total = walk.combined(sums.value, operator.add)
        shifts[result], totals[result] = shift, total

        correction = intrinsic("log", total) if log else 1 / total
        for place in walk:
            if keeps_exp:
                y = walk.load(out, place) * correction
            else:
                shifted = walk.load(values, place) - shift
                y = shifted - correction if log else exp(shifted) * correction
            walk.store(out, place, y)


@kernel
def _backward(k: Builder, dtype: DType, tail: int | None, log: bool) -> None:
    walks = Walks(k, dtype, tail)
    out, ys, dys = k.array(dtype), k.array(dtype), k.array(dtype)
    for walk, _ in walks:
        sums = k.variable(0, compute_type(dtype), walk.lanes)
        for place in walk:
            dy = walk.load(dys, place)
            sums.value += walk.inside(place, dy if log else dy * walk.load(ys, place), 0)
        total = walk.combined(sums.value, operator.add)
        for place in walk:
            y, dy = walk.load(ys, place), walk.load(dys, place)
            walk.store(out, place, dy - exp(y) * total if log else y * (dy - total))
