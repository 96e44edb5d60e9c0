"""Softmax and its backward within groups of entries.

Each formula is written once, over a `Walk`. With one column the lanes of a vector run along a
group's entries; with more they run across the columns.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import INT32, INT64, Array, DType, compute_type
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import exp, larger, smaller
from embank_kernels.jit.values import Number, Value, intrinsic, select

_VECTOR_BYTES = 64
_MOST_SPILL = 32  # Values: two vectors.
_TILE = 64  # Groups.
_AHEAD = 512  # Values.
_EXP_COST = 4  # In units of one element added to another.


def softmax(threads: Threads, values: Array, offsets: Array, log: bool) -> tuple[Array, Array]:
    groups = len(offsets) - 1
    width = values.shape[1]
    out = np.empty_like(values)
    real = compute_type(values.dtype)
    shifts, totals = np.empty((2, groups, width), real)
    forward = _forward(values.dtype, _tail(values), log)

    def run(first: int, last: int) -> int:
        scratch = np.empty(_largest_tile(offsets[first : last + 1]) * width + _MOST_SPILL, real)
        return forward(first, last, offsets, width, out, shifts, totals, values, scratch)

    threads.split(run, groups, values.size * _EXP_COST)
    with np.errstate(divide="ignore"):
        shifts += np.log(totals, out=totals)
    return out, shifts


def softmax_backward(threads: Threads, y: Array, dy: Array, offsets: Array, log: bool) -> Array:
    out = np.empty_like(y)
    run = _backward(y.dtype, _tail(y), log)
    threads.split(run, len(offsets) - 1, y.size, offsets, y.shape[1], out, y, dy)
    return out


def _largest_tile(offsets: Array) -> int:
    starts = offsets[::_TILE]
    return int((starts[1:] - starts[:-1]).max(initial=offsets[-1] - starts[-1]))


def _lanes(dtype: DType) -> int:
    return _VECTOR_BYTES // compute_type(dtype).itemsize


def _tail(values: Array) -> int | None:
    """The columns beyond whole vectors, which is all that a kernel is compiled for.

    It is `None` for a single column, which has a kernel of its own.
    """
    return None if values.shape[1] == 1 else values.shape[1] % _lanes(values.dtype)


class Walk:
    """Some columns of one group, an entry at a time. Iterating gives each vector's place."""

    def __init__(self, k: Builder, start: Value, stop: Value, step: Number, lanes: int) -> None:
        self._k = k
        self._start = start
        self._stop = stop
        self._step = step
        self.lanes = lanes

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
    a masked store costs many plain ones.
    """

    def __init__(self, k: Builder, start: Value, stop: Value, lanes: int) -> None:
        super().__init__(k, start, stop, lanes, lanes)

    def inside(self, place: Value, value: Value, neutral: float) -> Value:
        return select(self._mask(place), value, neutral)

    def combined(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return value.reduce(combine)

    def _mask(self, place: Value) -> Value:
        lane = self._k.vector(range(self.lanes), INT32)
        return lane < smaller(self._stop - place, self.lanes).to(INT32)


class MaskedWalkAlong(WalkAlong):
    """A `WalkAlong` that masks its last vector, for the end of an array or of a thread's part."""

    def load(self, array: Pointer, place: Value) -> Value:
        k = self._k
        fits = place <= self._stop - self.lanes
        value = k.variable(0, compute_type(array.dtype), self.lanes)
        with k.when(fits):
            value.value = array.load(place, self.lanes)
        with k.when(~fits):
            value.value = array.load(place, self.lanes, self._mask(place))
        return value.value

    def store(self, array: Pointer, place: Value, value: Value) -> None:
        fits = place <= self._stop - self.lanes
        with self._k.when(fits):
            array[place] = value
        with self._k.when(~fits):
            array.store(place, value, self._mask(place))


class Part(NamedTuple):
    """A kernel's first four arguments: the groups that one thread takes."""

    first: Value
    last: Value
    offsets: Pointer
    width: Value

    @classmethod
    def declare(cls, k: Builder) -> "Part":
        return cls(k.integer(), k.integer(), k.array(INT64), k.integer())


class Tile(NamedTuple):
    """Consecutive groups, few enough that their values stay in the cache."""

    walks: Callable[[], Iterator[tuple[Walk, Value]]]  # each with its place among the sums
    flat: Walk  # through all the values
    start: Value


def _tiles(k: Builder, dtype: DType, tail: int | None, part: Part) -> Iterator[Tile]:
    lanes = _lanes(dtype)
    width = k.constant(1, INT64) if tail is None else part.width

    def start(group: Value) -> Value:
        return part.offsets[group] * width

    def walks(first: Value, last: Value, spill: bool) -> Iterator[tuple[Walk, Value]]:
        for group in k.range(first, last):
            begin, end = start(group), start(group + 1)
            if tail is not None:
                for column, count in _columns(k, width, lanes, tail):
                    yield Walk(k, begin + column, end, width, count), group * width + column
            elif spill:  # Twice the lanes, so that most groups take one turn of each loop.
                yield WalkAlong(k, begin, end, 2 * lanes), group
            else:
                yield MaskedWalkAlong(k, begin, end, lanes), group

    for first in k.range(part.first, part.last, _TILE):
        last = smaller(first + _TILE, part.last)
        begin, end = start(first), start(last)
        flat = MaskedWalkAlong(k, begin, end, lanes)
        if tail is not None:
            yield Tile(partial(walks, first, last, False), flat, begin)
            continue
        has_room = end + _MOST_SPILL <= start(part.last)
        with k.when(has_room):
            yield Tile(partial(walks, first, last, True), WalkAlong(k, begin, end, lanes), begin)
        with k.when(~has_room):
            yield Tile(partial(walks, first, last, False), flat, begin)


def _columns(k: Builder, width: Value, lanes: int, tail: int) -> Iterator[tuple[Value, int]]:
    for column in k.range(0, width - tail, lanes):
        yield column, lanes
    if tail:
        yield width - tail, tail


@kernel
def _forward(k: Builder, dtype: DType, tail: int | None, log: bool) -> None:
    """Leaves the log-sum-exp as `log(totals) + shifts`: that is faster for all groups at once.

    It makes three passes over a tile of groups: subtract each group's maximum, exponentiate, and
    normalise. Done one group at a time, these would form a long dependency chain, and each group's
    last vector would waste lanes of the costly `exp`.
    """
    real = compute_type(dtype)
    part = Part.declare(k)
    out = k.array(dtype)
    shifts = k.array(real)
    totals = k.array(real)
    values = k.array(dtype)
    scratch = k.array(real)
    for tile in _tiles(k, dtype, tail, part):
        powers = scratch + -tile.start

        for walk, result in tile.walks():
            peaks = k.variable(-math.inf, real, walk.lanes)
            for place in walk:
                x = walk.inside(place, walk.load(values, place), -math.inf)
                peaks.value = larger(x, peaks.value)
            peak = walk.combined(peaks.value, larger)
            # Do not shift a group of only minus infinities: its log-sum-exp would become NaN.
            shift = shifts[result] = select(peak > -math.inf, peak, 0)
            for place in walk:
                walk.store(powers, place, walk.load(values, place) - shift)

        for place in tile.flat:
            tile.flat.store(powers, place, exp(tile.flat.load(powers, place)))

        for walk, result in tile.walks():
            sums = k.variable(0, real, walk.lanes)
            for place in walk:
                sums.value += walk.inside(place, walk.load(powers, place), 0)
            total = totals[result] = walk.combined(sums.value, operator.add)
            if log:
                shift = shifts.load(result, total.lanes)
                log_total = intrinsic("log", total)
                for place in walk:
                    walk.store(out, place, walk.load(values, place) - shift - log_total)
            else:
                factor = 1 / total
                for place in walk:
                    walk.store(out, place, walk.load(powers, place) * factor)


@kernel
def _backward(k: Builder, dtype: DType, tail: int | None, log: bool) -> None:
    part = Part.declare(k)
    out = k.array(dtype)
    ys = k.array(dtype)
    dys = k.array(dtype)
    for tile in _tiles(k, dtype, tail, part):
        for walk, _ in tile.walks():
            sums = k.variable(0, compute_type(dtype), walk.lanes)
            for place in walk:
                for array in (ys, dys, out):
                    array.prefetch(place + _AHEAD, walk.lanes)
                dy = walk.load(dys, place)
                sums.value += walk.inside(place, dy if log else dy * walk.load(ys, place), 0)
            total = walk.combined(sums.value, operator.add)
            for place in walk:
                y, dy = walk.load(ys, place), walk.load(dys, place)
                walk.store(out, place, dy - exp(y) * total if log else y * (dy - total))
