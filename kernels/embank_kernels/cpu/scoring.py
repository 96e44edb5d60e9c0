"""Consecutive rows scored against many queries, keeping the scores that reach each query's floor.

It is laid out as a matrix product. A *panel* of rows, two registers across, is transposed into a
buffer that stays in the cache. Each lane is then one row, and a few queries at a time run down the
panel's columns with their sums in registers. Scores are compared there, and never stored in bulk.

Invariant: a score is summed over its columns in order, in a lane of its own. So its bits do not
depend on where the row lies, on the threads, or on which other queries come with it.
"""

import functools
import operator

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import FLOAT32, INT32, INT64, UINT8, Array, DType, compute_type
from embank_kernels.jit.builder import CACHE_LINE, Builder, Pointer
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
_BYTES_AHEAD = 4 << 10
_WORK_A_THREAD = 1 << 29  # About 3 ms.
_MOST_THREADS_COUNTED = 2  # More may be busy, or be waiting for memory.


class CpuScorer:
    def __init__(self, threads: Threads, format: RowFormat, metric: Metric) -> None:
        self._threads = threads
        self._kernel = _score(format.dtype, format.dim, metric)
        self._panel_rows = _VECTORS * register_bytes() // format.real.itemsize
        # The panel, and a copy of the last rows with room to read past their end.
        self._buffer_bytes = 2 * self._panel_rows * format.real_bytes + 4 * CACHE_LINE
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


class _Panel:
    """Rows side by side: column `c` of row `r` is at `c * rows + r`, in the compute type."""

    def __init__(self, k: Builder, dtype: DType, dim: int, buffer: Pointer) -> None:
        self._k = k
        self._dtype = dtype
        self._dim = dim
        self.real = compute_type(dtype)
        self.lanes = register_bytes() // self.real.itemsize
        self.rows = _VECTORS * self.lanes
        self._values = k.pointer((buffer.address + (CACHE_LINE - 1)) & -CACHE_LINE, self.real)
        self._last_rows = (self._values + self.rows * dim).view(dtype)

    def column(self, column: Number) -> list[Value]:
        starts = range(0, self.rows, self.lanes)
        return [self._values.load(column * self.rows + start, self.lanes) for start in starts]

    def fill(self, rows: Pointer, left: Value) -> list[Value]:
        """Take the first of the `left` rows there, and give the sums of their squares."""
        k, dim, size = self._k, self._dim, self._dtype.itemsize
        side = _SHUFFLE_BYTES // self.real.itemsize
        address = k.variable(rows.address)
        with k.when(left * dim < self.rows * dim + -dim % side):  # Loads would pass the last row.
            k.clear(self._last_rows, k.constant((self.rows * dim + side) * size, INT64))
            k.copy(self._last_rows, rows, smaller(left, self.rows) * (dim * size))
            address.value = self._last_rows.address
        source = k.pointer(address.value, self._dtype)
        squares = [k.variable(0, self.real, self.lanes) for _ in range(_VECTORS)]
        ahead = max(self.rows * dim, _BYTES_AHEAD // size)
        for first, width in k.blocks(dim, side):
            rows.prefetch(first * self.rows + ahead, width * self.rows)
            for start, total in zip(range(0, self.rows, self.lanes), squares, strict=True):
                parts = [source.load(first + (start + r) * dim, side) for r in range(self.lanes)]
                for offset, column in enumerate(_transposed(parts)[:width]):
                    self._values[(first + offset) * self.rows + start] = column
                    total.value = intrinsic("fmuladd", column, column, total.value)
        return [total.value for total in squares]

    def lengths(self, squares: list[Value]) -> list[Value]:
        """The rows' norms, or 1 for a row of zeros.

        A row whose squares would overflow or vanish is first scaled by a power of two.
        """
        k = self._k
        limit, down, up = (80, -80, 95) if self.real == FLOAT32 else (800, -700, 700)
        one = k.constant(1, self.real)
        factors = [
            select(total > 2.0**limit, 2.0**down, select(total < 2.0**-limit, 2.0**up, one))
            for total in squares
        ]
        totals = [k.variable(total) for total in squares]
        with k.when(_any([~factor.equals(1) for factor in factors])):
            for total in totals:
                total.value = 0
            for column in k.range(self._dim):
                for number, values in enumerate(self.column(column)):
                    scaled, total = values * factors[number], totals[number]
                    self._values[column * self.rows + number * self.lanes] = scaled
                    total.value = intrinsic("fmuladd", scaled, scaled, total.value)
        return [select(total.value > 0, intrinsic("sqrt", total.value), 1) for total in totals]

    def sums(self, queries: Pointer, count: int, metric: Metric) -> list[list[Value]]:
        """For each query, its products with the rows, or its squared distances from them."""
        k = self._k
        sums = [
            [k.variable(0, self.real, self.lanes) for _ in range(_VECTORS)] for _ in range(count)
        ]
        for first, width in k.blocks(self._dim, _UNROLLED):
            for offset in range(width):
                column = self.column(first + offset)
                for number, totals in enumerate(sums):
                    element = queries[first + (number * self._dim + offset)]
                    for values, total in zip(column, totals, strict=True):
                        factors = (values - element,) * 2 if metric == "l2" else (values, element)
                        total.value = intrinsic("fmuladd", *factors, total.value)
        return [[total.value for total in totals] for totals in sums]


@kernel
def _score(k: Builder, dtype: DType, dim: int, metric: Metric) -> None:
    """Appends to the arrays of a `Scored`. `count` passes `most` if they were too short."""
    real = compute_type(dtype)
    start, stop = k.integer(), k.integer()
    panel = _Panel(k, dtype, dim, k.array(UINT8))
    rows = k.pointer(k.integer(), dtype)
    vectors, norms, floors, queries = k.array(real), k.array(real), k.array(real), k.integer()
    found_queries, found_positions, found_merits = k.array(INT64), k.array(INT64), k.array(real)
    count, most = k.array(INT64), k.integer()
    merits = k.scratch(real, _GROUP * panel.rows)

    def score_group(first: Value, size: int, lengths: list[Value]) -> Value:
        """Whether any merit reaches its floor. If so, they are all left in `merits`."""
        group = panel.sums(vectors + first * dim, size, metric)
        if metric == "l2":
            group = [[-total for total in totals] for totals in group]
        elif metric == "cosine":
            group = [
                [
                    larger(smaller(total / (length * norms[first + number]), 1), -1)
                    for total, length in zip(totals, lengths, strict=True)
                ]
                for number, totals in enumerate(group)
            ]
        reaches = _any(
            [~(merit < floors[first + n]) for n, own in enumerate(group) for merit in own]
        )
        with k.when(reaches):
            for number, merit in enumerate(merit for own in group for merit in own):
                merits[number * panel.lanes] = merit
        return reaches

    def append(query: Value, own: Pointer, position: Value) -> None:
        floor = floors[query]
        reaches = ~(own.load(0, panel.rows) < floor)
        with k.when(reaches.any()):
            size = smaller(stop - position, panel.rows)
            is_row = k.vector(range(panel.rows), INT32) < size.to(INT32)
            wanted = (reaches & is_row).to(INT32).reduce(operator.add).to(INT64)
            place = k.variable(count.add_atomically(0, wanted))
            with k.when(place.value + wanted > most):
                k.finish()
            for row in k.range(size):
                with k.when(~(own[row] < floor)):
                    found_queries[place.value] = query
                    found_positions[place.value] = position + row
                    found_merits[place.value] = own[row]
                    place.value += 1

    for position in k.range(start, stop, panel.rows):
        squares = panel.fill(rows + position * dim, stop - position)
        lengths = panel.lengths(squares) if metric == "cosine" else []
        for first in k.range(0, queries, _GROUP):
            size = smaller(queries - first, _GROUP)
            reached = k.variable(0)
            for known_size in range(_GROUP, 0, -1):
                with k.when(size.equals(known_size)):
                    reached.value = select(score_group(first, known_size, lengths), size, 0)
            for number in k.range(reached.value):
                append(first + number, merits + number * panel.rows, position)


def _any(truths: list[Value]) -> Value:
    return functools.reduce(operator.or_, truths).any()


def _transposed(parts: list[Value]) -> list[Value]:
    """From a few columns of each row, each of those columns over all the rows."""
    side, lanes = parts[0].lanes, len(parts)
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
    first, second = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return first.take(range(2 * first.lanes), second)
