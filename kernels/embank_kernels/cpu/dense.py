"""A program over whole arrays, as one loop nest."""

import enum
import functools
from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.piecewise import renderer_for
from embank_kernels.cpu.render import LANES
from embank_kernels.cpu.threads import Threads
from embank_kernels.dtypes import FLOAT64, INT64, Array, DType
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.values import Number, Value
from embank_kernels.program.graph import Program


class _Columns(enum.IntEnum):
    """How an operand's columns lie in memory."""

    REPEATED = 0
    ADJACENT = 1
    STRIDED = 2


_SPACINGS = {0: _Columns.REPEATED, 1: _Columns.ADJACENT}


def run(threads: Threads, program: Program, operands: Sequence[Array], scalars: Array) -> None:
    geometry = tuple([(operand.dtype, operand.shape, operand.strides) for operand in operands])
    compiled, rows, work, sizes = _prepared(program, geometry)
    threads.split(compiled, rows, work, sizes, scalars, *operands)


@functools.lru_cache(maxsize=1024)
def _prepared(
    program: Program, geometry: tuple[tuple[DType, tuple[int, ...], tuple[int, ...]], ...]
) -> tuple[Kernel, int, int, Array]:
    """The kernel, rows, work and sizes. Cached, since on a small array this outlasts the kernel."""
    rows = geometry[0][1][0]
    columns = next((shape[1] for _, shape, _ in geometry if shape[1] != 1), 1)
    sizes = [columns]
    layout = []
    for dtype, _, strides in geometry:
        sizes += [stride // dtype.itemsize for stride in strides]
        layout.append((dtype, _SPACINGS.get(sizes[-1], _Columns.STRIDED)))
    work = rows * columns * len(geometry)
    return _run(program, tuple(layout)), rows, work, np.array(sizes, INT64)


class _View:
    """One operand's argument, and access to its elements."""

    def __init__(self, k: Builder, dtype: DType, columns: _Columns, strides: Pointer) -> None:
        self._array = k.array(dtype, "any")
        self._columns = columns
        self._row_stride, self._stride = strides[0], strides[1]
        self._staged = k.scratch(dtype, LANES)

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
def _run(k: Builder, program: Program, layout: tuple[tuple[DType, _Columns], ...]) -> None:
    """`sizes` holds the number of columns, and then each operand's two strides, in elements."""
    first = k.integer()
    last = k.integer()
    sizes = k.array(INT64)
    scalars = k.array(FLOAT64)
    columns = sizes[0]
    views = [_View(k, *operand, sizes + 1 + 2 * number) for number, operand in enumerate(layout)]
    renderer = renderer_for(k, program, [dtype for dtype, _ in layout], scalars)
    for row in k.range(first, last):

        def load(number: int, column: Number, lanes: int, row: Value = row) -> Value:
            return views[number].load(row, column, lanes)

        for number, column, value in renderer.row(columns, load):
            views[number].store(row, column, value)
