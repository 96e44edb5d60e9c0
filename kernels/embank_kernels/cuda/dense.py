"""Launching a program over whole arrays."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu, Kernel
from embank_kernels.cuda.grids import VECTOR_BYTES, Grid, by_columns, team_size, teams, vector_for
from embank_kernels.cuda.render import render
from embank_kernels.dtypes import Array, DType
from embank_kernels.expr.graph import Kind, Program
from embank_kernels.expr.interpret import real_type

# An operand's type, shape and strides, and its bytes past the start of a vector.
_Geometry: TypeAlias = tuple[DType, tuple[int, ...], tuple[int, ...], int]


def dense_source(program: Program, dtypes: tuple[DType, ...], vector: int) -> str:
    parts = text_of("operand.cuh"), render(program, dtypes, update=False), text_of("dense.cu")
    return assemble(*parts, vector=vector, Real=real_type(dtypes))


def run(gpu: Gpu, program: Program, operands: Sequence[Any], scalars: Array) -> None:
    addresses = [operand.data.ptr for operand in operands]
    geometry = tuple(
        [
            (operand.dtype, operand.shape, operand.strides, address % VECTOR_BYTES)
            for operand, address in zip(operands, addresses, strict=True)
        ]
    )
    kernel, grid, sizes = _prepared(gpu, program, geometry)
    arguments = list(sizes)
    arguments[2::3] = addresses
    gpu.launch(kernel, grid, arguments, scalars.tolist()[: program.scalars])
    if queue := gpu.queue:
        queue.held.append(operands)


@functools.lru_cache(maxsize=1024)
def _prepared(
    gpu: Gpu, program: Program, geometry: tuple[_Geometry, ...]
) -> tuple[Kernel, Grid, tuple[int, ...]]:
    """Kept, because this takes longer than a launch. The arguments lack the operands' addresses."""
    dtypes = tuple(dtype for dtype, *_ in geometry)
    pairs = list(zip(geometry, program.operands, strict=True))
    rows = geometry[0][1][0]
    columns = next((shape[1] for (_, shape, *_), kind in pairs if kind is Kind.ELEMENT), 1)
    vector, arguments = vector_for(columns, real_type(dtypes)), [rows, columns]
    for (dtype, shape, (row_stride, column_stride), excess), kind in pairs:
        size = dtype.itemsize
        # The stride of an axis of length 1 is never used, and may be anything.
        if (rows > 1 and row_stride % size) or (shape[1] > 1 and column_stride % size):
            raise TypeError("an operand's strides must be whole elements")
        in_packs = column_stride == size and (rows == 1 or row_stride % (vector * size) == 0)
        if kind is Kind.ELEMENT and (excess % (vector * size) or not in_packs):
            vector = 1
        arguments += (0, row_stride // size, column_stride // size)
    packs = columns // vector
    # Threads can wait for each other only within a warp.
    together = program.reduces or any(
        program.operands[operand] is not Kind.ELEMENT for operand, _ in program.stores
    )
    return (
        gpu.kernel("run", dense_source, program, dtypes, vector),
        teams(rows, team_size(packs)) if together else by_columns(rows, packs),
        tuple(arguments),
    )
