"""The sparse update: sum a row's gradient from its bags and run the rule on it, in one pass."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.builder import CACHE_LINE, Builder, Pointer, narrow, widen
from embank_kernels.cpu.compile import kernel
from embank_kernels.cpu.entry import Kernel
from embank_kernels.cpu.functions import is_not_finite, smaller
from embank_kernels.cpu.render import LANES, Renderer
from embank_kernels.cpu.rows import block_lanes
from embank_kernels.cpu.threads import Threads
from embank_kernels.cpu.values import Number, Value, intrinsic, select
from embank_kernels.device import EVERY_ENTRY, Groups, Term
from embank_kernels.dtypes import BOOL, FLOAT64, INT32, INT64, Array, DType
from embank_kernels.expr.graph import GRADIENT, Kind, Program

_LINES_AHEAD = 96  # Cache lines of rows that are asked for before they are needed.
_ENTRIES_AHEAD = 16
_MOST_PREFETCHED = 128  # Elements of a row; the processor follows a longer one by itself.
_MOST_ON_STACK = 256  # Elements of a row that are kept on the stack.


class _Sum:
    """The arguments that describe a grouped gradient, and the code that sums one group."""

    def __init__(self, k: Builder, real: DType, dim: int) -> None:
        self._k, self._real, self._dim = k, real, dim
        self._starts, self._entries, self._bags = (k.array(INT64) for _ in range(3))
        self._values, self._weights, self._winners = k.array(real), k.array(real), k.array(INT32)
        self._weighted, self._contested = k.integer() > 0, k.integer() > 0
        self._count = k.integer()

    @staticmethod
    def arguments(groups: Groups, term: Term) -> tuple[object, ...]:
        return (
            groups.starts,
            groups.entries,
            groups.bags,
            term.values,
            term.values if term.weights is None else term.weights,
            _NO_WINNERS if term.winners is None else term.winners,
            term.weights is not None,
            term.winners is not None,
            len(groups.bags),
        )

    def write(self, group: Value, out: Pointer) -> None:
        k, dim = self._k, self._dim
        start, stop = self._starts[group], self._starts[group + 1]
        plain = ~(self._weighted | self._contested)
        for column, lanes in k.blocks(dim, block_lanes(self._real)):
            total = k.variable(0, self._real, lanes)
            with k.when(plain):
                for at in k.range(start, stop):
                    ahead = self._bags[smaller(at + _ENTRIES_AHEAD, self._count - 1)]
                    self._values.prefetch(ahead * dim + column, lanes)
                    total.value += self._values.load(self._bags[at] * dim + column, lanes)
            with k.when(~plain):
                for at in k.range(start, stop):
                    total.value += self._share(at, column, lanes)
            out[column] = total.value

    def _share(self, at: Value, column: Number, lanes: int) -> Value:
        k, entry, index = self._k, self._entries[at], self._bags[at] * self._dim + column
        share = k.variable(self._values.load(index, lanes))
        with k.when(self._weighted):
            share.value *= self._weights[entry]
        with k.when(self._contested):
            winners = self._winners.load(index, lanes)
            won = winners.equals(entry.to(INT32)) | winners.equals(EVERY_ENTRY)
            share.value = select(won, share.value, 0)
        return share.value


_NO_WINNERS = np.empty(0, INT32)


def sum_rows(threads: Threads, groups: Groups, term: Term) -> Array:
    count, dim = len(groups.starts) - 1, term.values.shape[1]
    out = np.empty((count, dim), term.values.dtype)
    work = len(groups.bags) * dim
    threads.split(_sum_rows(out.dtype, dim), count, work, out, *_Sum.arguments(groups, term))
    return out


@kernel
def _sum_rows(k: Builder, real: DType, dim: int) -> None:
    first, last, out, gradient = k.integer(), k.integer(), k.array(real), _Sum(k, real, dim)
    for group in k.range(first, last):
        gradient.write(group, out + group * dim)


class CpuUpdate:
    """See `embank_kernels.device.Update`."""

    def __init__(
        self, threads: Threads, program: Program, dtypes: Sequence[DType], dim: int
    ) -> None:
        self._threads, self._dtypes, self._dim = threads, tuple(dtypes), dim
        self._kernel: Kernel = _update(program, self._dtypes, dim)

    def __call__(
        self,
        operands: Sequence[Array],
        scalars: Array,
        positions: Array,
        groups: Groups,
        term: Term,
    ) -> int:
        run = self._kernel if self._dim <= _MOST_ON_STACK else self._run_wide
        work = len(positions) * self._dim * 2 * len(operands)
        arguments = (scalars, positions, *_Sum.arguments(groups, term), *operands)
        return self._threads.split(run, len(positions), work, *arguments)

    def _run_wide(self, *arguments: object) -> int:
        return self._kernel(*arguments, *(np.empty(self._dim, dtype) for dtype in self._dtypes))


@kernel
def _update(k: Builder, program: Program, dtypes: tuple[DType, ...], dim: int) -> None:
    first, last, scalars, positions = k.integer(), k.integer(), k.array(FLOAT64), k.array(INT64)
    gradient = _Sum(k, dtypes[GRADIENT], dim)
    arrays = {number: k.array(dtype) for number, dtype in enumerate(dtypes) if number != GRADIENT}
    widths = [dim if kind is Kind.ELEMENT else 1 for kind in program.operands]
    # The summed gradient, and a row's old values until its new ones are known to be finite.
    spare = [k.scratch(dtype, dim) if dim <= _MOST_ON_STACK else k.array(dtype) for dtype in dtypes]
    lines = sum(-(-widths[n] * dtypes[n].itemsize // CACHE_LINE) for n in arrays)
    distance = max(1, _LINES_AHEAD // lines)
    renderer, skipped = Renderer(k, program, dtypes, scalars), k.variable(0)

    for group in k.range(first, smaller(first + distance, last)):
        for number, array in arrays.items():
            array.prefetch(positions[group] * widths[number], min(widths[number], _MOST_PREFETCHED))
    for group in k.range(first, last):
        position, ahead = positions[group], positions[smaller(group + distance, last - 1)]
        with k.when(position >= 0):
            gradient.write(group, spare[GRADIENT])
            rows = {number: array + position * widths[number] for number, array in arrays.items()}
            coming = {number: array + ahead * widths[number] for number, array in arrays.items()}
            wrong = _run_rule(k, renderer, dim, {**rows, GRADIENT: spare[GRADIENT]}, spare, coming)
            with k.when(wrong):
                skipped.value += 1
                for number, _ in program.stores:
                    for column, lanes in k.blocks(widths[number], LANES):
                        rows[number][column] = spare[number].load(column, lanes)
    k.finish(skipped.value)


def _run_rule(
    k: Builder,
    renderer: Renderer,
    dim: int,
    rows: dict[int, Pointer],
    old: list[Pointer],
    coming: dict[int, Pointer],
) -> Value:
    """Update a row, having kept its values in `old`, and tell whether any new one is not finite.

    Each store asks for the same place in a coming row. Requests in bursts would stall the rule.
    """
    wrong, real = k.variable(0, BOOL), rows[GRADIENT].dtype
    # Zero times a value is zero if that is finite, and otherwise NaN, which a sum keeps.
    zeros = {number: k.variable(0, real, LANES) for number in coming}
    for number, column, value in renderer.row(dim, lambda n, at, lanes: rows[n].load(at, lanes)):
        row = rows[number]
        coming[number].prefetch(column, value.lanes)
        old[number][column] = row.load(column, value.lanes)
        row[column] = value
        if row.dtype == INT64:
            wrong.value |= ~(intrinsic("fabs", value) < 2.0**63)
        elif value.lanes == LANES:
            stored = widen(narrow(value, row.dtype), row.dtype)
            zeros[number].value = intrinsic("fmuladd", stored, 0, zeros[number].value)
        else:
            wrong.value |= is_not_finite(widen(narrow(value, row.dtype), row.dtype)).any()
    total = functools.reduce(operator.add, (zero.value for zero in zeros.values()))
    return wrong.value | is_not_finite(total).any()
