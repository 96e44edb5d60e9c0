"""The sparse update: sum a row's gradient from its bags and run the rule on it, in one pass.

The rule writes each new value in place, and keeps the old one in scratch memory. If any new value
is not finite, the old ones are copied back, and the row counts as skipped. The time goes on cache
misses, so rows are prefetched well ahead.

Invariant: a row and its slots change together or not at all.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.piecewise import PiecewiseRenderer, renderer_for
from embank_kernels.cpu.render import LANES, Renderer
from embank_kernels.cpu.sums import GroupSum
from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8, Array, DType
from embank_kernels.jit.builder import CACHE_LINE, Builder, Pointer, narrow, widen
from embank_kernels.jit.compile import held_kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.functions import is_not_finite, smaller
from embank_kernels.jit.host import register_bytes
from embank_kernels.jit.values import Value, intrinsic
from embank_kernels.program.graph import GRADIENT, Kind, Program
from embank_kernels.types import Groups, Term

_LINES_AHEAD = 96  # Cache lines of rows that are asked for before they are needed.
_LEAD = 32  # Rows by which their first and last lines are asked for ahead.
_BURST = 4  # rows
_WIDEST_TYPE = 8  # bytes
_MOST_ON_STACK = 256  # Elements of a row that are kept on the stack.


class CpuUpdate:
    """See `embank_kernels.device.Update`."""

    def __init__(
        self, threads: Threads, program: Program, dtypes: Sequence[DType], dim: int
    ) -> None:
        self._threads = threads
        self.kernel: Kernel = _update(program, tuple(dtypes), dim)
        self.work_a_row = 2 * dim * (len(dtypes) - 1)
        self.scratch_bytes = 0 if dim <= _MOST_ON_STACK else len(dtypes) * dim * _WIDEST_TYPE
        self._dtypes = [dtype for number, dtype in enumerate(dtypes) if number != GRADIENT]

    def __call__(
        self,
        operands: Sequence[Array],
        scalars: Array,
        positions: Array,
        groups: Groups,
        term: Term,
    ) -> int:
        if [operand.dtype for operand in operands] != self._dtypes:
            raise TypeError(f"the update takes operands of {self._dtypes}")
        addresses = np.array([address_of(operand) for operand in operands], INT64)
        arguments = (addresses, scalars, positions, *GroupSum.arguments(groups, term))

        def run(first: int, last: int) -> int:
            return self.kernel(first, last, np.empty(self.scratch_bytes, UINT8), *arguments)

        return self._threads.split(run, len(positions), len(positions) * self.work_a_row)


@held_kernel
def _update(k: Builder, program: Program, dtypes: tuple[DType, ...], dim: int) -> None:
    first = k.integer()
    last = k.integer()
    scratch = k.array(UINT8)
    addresses = k.array(INT64)
    scalars = k.array(FLOAT64)
    positions = k.array(INT64)
    gradient = GroupSum(k, dtypes[GRADIENT], dim)
    numbers = [number for number in range(len(dtypes)) if number != GRADIENT]
    arrays = {n: k.pointer(addresses[place], dtypes[n]) for place, n in enumerate(numbers)}
    widths = [dim if kind is Kind.ELEMENT else 1 for kind in program.operands]
    # The summed gradient, and a row's old values until its new ones are known to be finite.
    if dim <= _MOST_ON_STACK:
        spare = [k.scratch(dtype, dim) for dtype in dtypes]
    else:
        spare = [(scratch + n * dim * _WIDEST_TYPE).view(dtype) for n, dtype in enumerate(dtypes)]
    lines = sum(-(-widths[n] * dtypes[n].itemsize // CACHE_LINE) for n in arrays)
    distance = max(1, min(_BURST, _LINES_AHEAD // lines))
    renderer = renderer_for(k, program, dtypes, scalars)
    skipped = k.variable(0)

    # A row's first line waits for its address to be translated, and the processor looks too little
    # ahead to overlap that wait between long rows. So their ends are asked for in bursts.
    burst = 1 if lines == len(arrays) else _BURST

    def ask_for_ends(start: Value, count: int) -> None:
        for group in k.range(start, smaller(start + count, last)):
            for number, array in arrays.items():
                row = array + positions[group] * widths[number]
                for column in {0, widths[number] - 1}:
                    row.prefetch(column)

    ask_for_ends(first, _LEAD)
    for group in k.range(first, last):
        with k.when(((group - first) % burst).equals(0)):
            ask_for_ends(group + _LEAD, burst)
        position = positions[group]
        ahead = positions[smaller(group + distance, last - 1)]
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
    renderer: Renderer | PiecewiseRenderer,
    dim: int,
    rows: dict[int, Pointer],
    old: list[Pointer],
    coming: dict[int, Pointer],
) -> Value:
    """Update a row, having kept its values in `old`, and tell whether any new one is not finite.

    Each store asks for the same place in a coming row. Whole rows at once would stall the rule.
    """
    wrong = k.variable(0, BOOL)
    real = rows[GRADIENT].dtype
    step = register_bytes() // FLOAT32.itemsize  # With more, a rule runs out of registers.
    # Zero times a value is zero if that is finite, and otherwise NaN, which a sum keeps.
    zeros = {number: k.variable(0, real, step) for number in coming}
    stores = renderer.row(dim, lambda number, at, lanes: rows[number].load(at, lanes), step)
    for number, column, value in stores:
        row = rows[number]
        if isinstance(column, Value) or column:
            coming[number].prefetch(column, value.lanes)
        old[number][column] = row.load(column, value.lanes)
        row[column] = value
        if row.dtype == INT64:
            wrong.value |= ~(intrinsic("fabs", value) < 2.0**63)
        elif value.lanes == step:
            stored = widen(narrow(value, row.dtype), row.dtype)
            zeros[number].value = intrinsic("fmuladd", stored, 0, zeros[number].value)
        else:
            wrong.value |= is_not_finite(widen(narrow(value, row.dtype), row.dtype)).any()
    total = functools.reduce(operator.add, (zero.value for zero in zeros.values()))
    return wrong.value | is_not_finite(total).any()
