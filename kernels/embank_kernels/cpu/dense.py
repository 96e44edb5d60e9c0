"""A program over whole arrays, as one loop nest."""

import enum
from collections.abc import Sequence

from embank_kernels.cpu.builder import Builder, Pointer
from embank_kernels.cpu.compile import kernel
from embank_kernels.cpu.render import LANES, Renderer
from embank_kernels.cpu.threads import Threads
from embank_kernels.cpu.values import Number, Value
from embank_kernels.dtypes import FLOAT64, Array, DType
from embank_kernels.expr.graph import Program


class _Columns(enum.IntEnum):
    """How an operand's columns lie in memory."""

    REPEATED = 0
    ADJACENT = 1
    STRIDED = 2


def run(threads: Threads, program: Program, operands: Sequence[Array], scalars: Array) -> None:
    rows, columns = len(operands[0]), 1
    arguments: list[object] = []
    layout = []
    for operand in operands:
        size, (row_stride, column_stride) = operand.itemsize, operand.strides
        if operand.shape[1] != 1:
            columns = operand.shape[1]
        arguments += (operand, row_stride // size, column_stride // size)
        layout.append((operand.dtype, 1 if column_stride == size else 2 if column_stride else 0))
    compiled = _run(program, tuple(layout))
    threads.split(compiled, rows, rows * columns * len(operands), columns, scalars, *arguments)


class _View:
    """One operand's arguments, and access to its elements."""

    def __init__(self, k: Builder, dtype: DType, columns: _Columns) -> None:
        self._k, self._columns = k, columns
        self._array, self._row_stride = k.array(dtype, "any"), k.integer()
        self._stride, self._staged = k.integer(), k.scratch(dtype, LANES)

    def _row(self, row: Value) -> Pointer:
        return self._array + row * self._row_stride

    def load(self, row: Value, column: Number, lanes: int) -> Value:
        if self._columns is _Columns.ADJACENT:
            return self._row(row).load(column, lanes)
        if self._columns is _Columns.REPEATED:
            return self._row(row).load(0).spread(lanes)
        for lane in range(lanes):
            self._staged[lane] = self._row(row).load((column + lane) * self._stride)
        return self._staged.load(0, lanes)

    def store(self, row: Value, column: Number, value: Value) -> None:
        if self._columns is _Columns.ADJACENT:
            self._row(row)[column] = value
        else:
            for lane in range(value.lanes):
                self._row(row)[(column + lane) * self._stride] = value.take([lane])


@kernel
def _run(k: Builder, program: Program, layout: tuple[tuple[DType, int], ...]) -> None:
    first, last, columns, scalars = k.integer(), k.integer(), k.integer(), k.array(FLOAT64)
    views = [_View(k, dtype, _Columns(spacing)) for dtype, spacing in layout]
    renderer = Renderer(k, program, [dtype for dtype, _ in layout], scalars)
    for row in k.range(first, last):

        def load(number: int, column: Number, lanes: int, row: Value = row) -> Value:
            return views[number].load(row, column, lanes)

        for number, column, value in renderer.row(columns, load):
            views[number].store(row, column, value)
