"""Consecutive rows scored against many queries, keeping the scores that reach each query's floor.

It is laid out as a matrix product. A *panel* of rows, two registers across, is transposed into a
buffer that stays in the cache. Each lane is then one row, and a few queries at a time run down the
panel's columns with their sums in registers. Scores are compared there, and never stored in bulk.

One group of queries would not repay the buffer. It is summed as the rows are transposed, and only
the rare panel in which a score reaches its floor is then scored again in the usual way.

Rows of int8 are transposed as words of four codes, which are then decoded a whole column at a time.

Invariant: a score is summed over its columns in order, in a lane of its own. So its bits do not
depend on where the row lies, on the threads, or on which other queries come with it.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.codes import TOP_CODE, decoded
from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import (
    BOOL,
    FLOAT32,
    INT8,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    compute_type,
    stored_width,
)
from embank_kernels.jit.builder import CACHE_LINE, Builder, Pointer, Variable
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.host import register_bytes
from embank_kernels.jit.values import Number, Value, intrinsic, select
from embank_kernels.nearest import Metric, Probes, Scored
from embank_kernels.types import RowFormat

_VECTORS = 2  # Registers across a panel.
_GROUP = 6  # Queries at a time. Their sums take 12 of the 16 registers that AVX2 has.
_SHUFFLE_BYTES = 16  # Shuffles are fast only within such a part of a register.
_UNROLLED = 4
_BYTES_AHEAD = 8 << 10
_WORK_A_THREAD = 3 << 27  # About 2.5 ms.
_MOST_THREADS_COUNTED = 2  # More may be busy, or be waiting for memory.


class CpuScorer:
    def __init__(self, threads: Threads, format: RowFormat, metric: Metric) -> None:
        self._threads = threads
        self._kernel = _score(format.dtype, format.dim, metric)
        self._panel_rows = _VECTORS * register_bytes() // format.real.itemsize
        # The panel, and a copy of the last rows with room to read past their end.
        row_bytes = format.real_bytes + max(format.real_bytes, format.stored_bytes)
        self._buffer_bytes = self._panel_rows * row_bytes + 4 * CACHE_LINE
        self.working_bytes = threads.count * self._buffer_bytes
        self.brief_work = _WORK_A_THREAD * min(threads.count, _MOST_THREADS_COUNTED)

    def __call__(
        self, rows: Array, start: int, stop: int, probes: Probes, floors: Array, most: int
    ) -> Scored | None:
        found = Scored(np.empty(most, INT64), np.empty(most, INT64), np.empty(most, floors.dtype))
        count = np.zeros(1, INT64)
        arguments = (address_of(rows), *probes, floors, len(floors), *found, count, most)

        def score_panels(first: int, last: int) -> int:
            begin, end = start + first * self._panel_rows, start + last * self._panel_rows
            buffer = np.empty(self._buffer_bytes, UINT8)
            return self._kernel(begin, min(end, stop), buffer, *arguments)

        panels = -(-(stop - start) // self._panel_rows)
        work = (stop - start) * rows.shape[1] * -(-len(floors) // (2 * _GROUP))
        self._threads.split(score_panels, panels, work)
        return None if count[0] > most else Scored(*(array[: count[0]] for array in found))


class _Rows(NamedTuple):
    """The positions that a panel holds."""

    first: Value
    size: Value
    most: int


class _Sums:
    """For each of a few queries, its products with a panel's rows, or its squared distances."""

    def __init__(self, panel: "_Panel", queries: Pointer, count: int, metric: Metric) -> None:
        self._queries = queries
        self._dim = panel.dim
        self._metric = metric
        self._totals = [panel.zeros() for _ in range(count)]

    def add(self, first: Number, offset: int, parts: dict[int, Value]) -> None:
        """Take in column `first + offset`, for the registers across the panel that are given."""
        for number, totals in enumerate(self._totals):
            element = self._queries[first + (number * self._dim + offset)]
            for part, values in parts.items():
                factors = (values - element,) * 2 if self._metric == "l2" else (values, element)
                totals[part].value = intrinsic("fmuladd", *factors, totals[part].value)

    def merits(self, lengths: list[Value], norms: Pointer) -> list[list[Value]]:
        """`lengths` are the rows' norms, and `norms` the queries'. Only a cosine reads them."""
        sums = [[total.value for total in totals] for totals in self._totals]
        if self._metric == "dot":
            return sums
        if self._metric == "l2":
            return [[-total for total in totals] for totals in sums]
        return [
            [
                larger(smaller(total / (length * norms[number]), 1), -1)
                for total, length in zip(totals, lengths, strict=True)
            ]
            for number, totals in enumerate(sums)
        ]


class _Panel:
    """Rows side by side: column `c` of row `r` is at `c * rows + r`, in the compute type."""

    def __init__(self, k: Builder, dtype: DType, dim: int, buffer: Pointer) -> None:
        self._k = k
        self._dtype = dtype
        self.dim = dim
        self.width = stored_width(dtype, dim)
        self._real = compute_type(dtype)
        self._side = _SHUFFLE_BYTES // self._real.itemsize
        self.lanes = register_bytes() // self._real.itemsize
        self.rows = _VECTORS * self.lanes
        self._values = k.pointer((buffer.address + (CACHE_LINE - 1)) & -CACHE_LINE, self._real)
        self._last_rows = (self._values + self.rows * dim).view(dtype)

    def zeros(self) -> list[Variable]:
        return [self._k.variable(0, self._real, self.lanes) for _ in range(_VECTORS)]

    def source(self, rows: Pointer, left: Value) -> Pointer:
        """Where the first of the `left` rows can be read: in a copy, if loads would pass them."""
        k = self._k
        width = self.width
        size = self._dtype.itemsize
        beyond = _SHUFFLE_BYTES if self._dtype == INT8 else -width % self._side
        address = k.variable(rows.address)
        with k.when(left * width < self.rows * width + beyond):
            k.clear(self._last_rows, k.constant((self.rows * width + beyond) * size, INT64))
            k.copy(self._last_rows, rows, smaller(left, self.rows) * (width * size))
            address.value = self._last_rows.address
        return k.pointer(address.value, self._dtype)

    def read(self, source: Pointer, sums: _Sums | None) -> list[Value]:
        """Transpose rows into `sums`, or else into the panel. Gives their sums of squares."""
        squares = self.zeros()
        transpose = self._decoded_columns if self._dtype == INT8 else self._float_columns
        for part, total in enumerate(squares):  # Fewer rows at a time come faster from memory.
            rows = range(part * self.lanes, (part + 1) * self.lanes)
            for first, offset, column in transpose(source, rows):
                total.value = intrinsic("fmuladd", column, column, total.value)
                if sums:
                    sums.add(first, offset, {part: column})
                else:
                    self._values[(first + offset) * self.rows + rows.start] = column
        return [total.value for total in squares]

    def _float_columns(self, source: Pointer, rows: range) -> Iterator[tuple[Number, int, Value]]:
        """Loop over the columns of these rows. Yields each one's number, in two terms, and it."""
        dim = self.dim
        side = self._side
        for first, count in self._k.blocks(dim, side):
            self._prefetch(source, rows, first, count)
            columns = _transposed([source.load(first + row * dim, side) for row in rows])
            for offset, column in enumerate(columns[:count]):
                yield first, offset, column

    def _decoded_columns(self, source: Pointer, rows: range) -> Iterator[tuple[Number, int, Value]]:
        """As `_float_columns`, for int8."""

        def words_from(first: Number) -> list[Value]:
            starts = [(source + (first + row * self.width)).view(INT32) for row in rows]
            return _transposed([start.load(0, self._side) for start in starts])

        self._prefetch(source, rows, self.dim, self.width - self.dim)
        scales, offsets = (word.view(FLOAT32) for word in words_from(self.dim)[:2])
        for first, count in self._k.blocks(self.dim, _SHUFFLE_BYTES):
            self._prefetch(source, rows, first, count)
            words = words_from(first)
            for offset in range(count):
                word, byte = divmod(offset, INT32.itemsize)
                codes = (words[word] >> (8 * byte)) & TOP_CODE
                yield first, offset, decoded(codes, scales, offsets)

    def _prefetch(self, source: Pointer, rows: range, first: Number, count: int) -> None:
        """Ask for as many bytes of later rows as these columns have."""
        ahead = max(self.lanes * self.width, _BYTES_AHEAD // self._dtype.itemsize)
        later = first * self.lanes + (rows.start * self.width + ahead)
        source.prefetch(later, count * self.lanes, to_l1=True)

    def add_to(self, sums: _Sums) -> None:
        for first, width in self._k.blocks(self.dim, _UNROLLED):
            for offset in range(width):
                sums.add(first, offset, self._column(first + offset))

    def rescale(self, squares: list[Value]) -> list[Value]:
        """Apply `_factors` to the rows, and give their new sums of squares."""
        k = self._k
        totals = [k.variable(total) for total in squares]
        with k.when(_needs_scaling(squares)):
            factors = _factors(squares)
            for total in totals:
                total.value = 0
            for column in k.range(self.dim):
                for part, values in self._column(column).items():
                    scaled = values * factors[part]
                    total = totals[part]
                    self._values[column * self.rows + part * self.lanes] = scaled
                    total.value = intrinsic("fmuladd", scaled, scaled, total.value)
        return [total.value for total in totals]

    def _column(self, column: Number) -> dict[int, Value]:
        start = self._values + column * self.rows
        return {part: start.load(part * self.lanes, self.lanes) for part in range(_VECTORS)}


class _Found:
    """The arguments that a `Scored` is appended to. `count` passes `most` if they are too short."""

    def __init__(self, k: Builder, real: DType) -> None:
        self._k = k
        self._queries = k.array(INT64)
        self._positions = k.array(INT64)
        self._merits = k.array(real)
        self._count = k.array(INT64)
        self._most = k.integer()

    def append(self, query: Value, floor: Value, merits: Pointer, rows: _Rows) -> None:
        """Those of a panel's merits that reach the floor. Without room, the kernel ends."""
        k = self._k
        reaches = ~(merits.load(0, rows.most) < floor)
        with k.when(reaches.any()):
            is_row = k.vector(range(rows.most), INT32) < rows.size.to(INT32)
            wanted = (reaches & is_row).to(INT32).reduce(operator.add).to(INT64)
            place = k.variable(self._count.add_atomically(0, wanted))
            with k.when(place.value + wanted > self._most):
                k.finish()
            for row in k.range(rows.size):
                with k.when(~(merits[row] < floor)):
                    self._queries[place.value] = query
                    self._positions[place.value] = rows.first + row
                    self._merits[place.value] = merits[row]
                    place.value += 1


@kernel
def _score(k: Builder, dtype: DType, dim: int, metric: Metric) -> None:
    real = compute_type(dtype)
    start, stop = k.integer(), k.integer()
    panel = _Panel(k, dtype, dim, k.array(UINT8))
    rows = k.pointer(k.integer(), dtype)
    vectors = k.array(real)
    norms = k.array(real)
    floors = k.array(real)
    queries = k.integer()
    found = _Found(k, real)
    kept = k.scratch(real, _GROUP * panel.rows)

    def may_reach(source: Pointer, count: int) -> Value:
        sums = _Sums(panel, vectors, count, metric)
        squares = panel.read(source, sums)
        reaches = _any_reaches(sums.merits(_lengths(squares), norms), floors)
        return reaches | _needs_scaling(squares) if metric == "cosine" else reaches

    def score_group(first: Value, count: int, lengths: list[Value]) -> Value:
        """Whether any merit reaches its floor. If so, they are all left in `kept`."""
        sums = _Sums(panel, vectors + first * dim, count, metric)
        panel.add_to(sums)
        merits = sums.merits(lengths, norms + first)
        reaches = _any_reaches(merits, floors + first)
        with k.when(reaches):
            for number, merit in enumerate(itertools.chain(*merits)):
                kept[number * panel.lanes] = merit
        return reaches

    def score_panel(source: Pointer, own: _Rows) -> None:
        squares = panel.read(source, None)
        lengths = _lengths(panel.rescale(squares)) if metric == "cosine" else []
        for first in k.range(0, queries, _GROUP):
            size = smaller(queries - first, _GROUP)
            reached = k.variable(0)
            for count in range(_GROUP, 0, -1):
                with k.when(size.equals(count)):
                    reached.value = select(score_group(first, count, lengths), size, 0)
            for number in k.range(reached.value):
                query = first + number
                found.append(query, floors[query], kept + number * panel.rows, own)

    for position in k.range(start, stop, panel.rows):
        source = panel.source(rows + position * panel.width, stop - position)
        is_wanted = k.variable(1, BOOL)
        for count in range(1, _GROUP + 1):
            with k.when(queries.equals(count)):
                is_wanted.value = may_reach(source, count)
        with k.when(is_wanted.value):
            score_panel(source, _Rows(position, smaller(stop - position, panel.rows), panel.rows))


def _any_reaches(merits: list[list[Value]], floors: Pointer) -> Value:
    return _any([~(merit < floors[number]) for number, own in enumerate(merits) for merit in own])


def _lengths(squares: list[Value]) -> list[Value]:
    """The rows' norms, or 1 for a row of zeros."""
    return [select(total > 0, intrinsic("sqrt", total), 1) for total in squares]


def _factors(squares: list[Value]) -> list[Value]:
    """For each row, a power of two that keeps its squares from overflowing or vanishing."""
    real = squares[0].dtype
    limit, down, up = (80, -80, 95) if real == FLOAT32 else (800, -700, 700)
    one = squares[0].code.constant(1, real)
    return [
        select(total > 2.0**limit, 2.0**down, select(total < 2.0**-limit, 2.0**up, one))
        for total in squares
    ]


def _needs_scaling(squares: list[Value]) -> Value:
    return _any([~factor.equals(1) for factor in _factors(squares)])


def _any(truths: list[Value]) -> Value:
    return functools.reduce(operator.or_, truths).any()


def _transposed(parts: list[Value]) -> list[Value]:
    """From a few columns of each row, each of those columns over all the rows."""
    side = parts[0].lanes
    lanes = len(parts)
    vectors = [_joined(parts[row::side]) for row in range(side)]
    half = side // 2
    low = [
        start + lane + other
        for start in range(0, lanes, side)
        for lane in range(half)
        for other in (0, lanes)
    ]
    high = [lane + half for lane in low]
    for _ in range(side.bit_length() - 1):  # So many perfect shuffles transpose a square.
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.take(order, b) for a, b in pairs for order in (low, high)]
    return vectors


def _joined(parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first = _joined(parts[: len(parts) // 2])
    second = _joined(parts[len(parts) // 2 :])
    return first.take(range(2 * first.lanes), second)
