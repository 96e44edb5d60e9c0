"""Launching a program over whole arrays."""

from collections.abc import Sequence
from typing import Any

from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import aligned, by_columns, team_size, teams, vector_for
from embank_kernels.cuda.piecewise import render
from embank_kernels.dtypes import Array, DType
from embank_kernels.program.graph import Kind, Program
from embank_kernels.program.interpret import real_type


def dense_source(program: Program, dtypes: tuple[DType, ...], vector: int) -> str:
    parts = text_of("operand.cuh"), render(program, dtypes, update=False), text_of("dense.cu")
    return assemble(*parts, vector=vector, Real=real_type(dtypes))


def run(gpu: Gpu, program: Program, operands: Sequence[Any], scalars: Array) -> None:
    dtypes = tuple(operand.dtype for operand in operands)
    wide = [a for a, kind in zip(operands, program.operands, strict=True) if kind is Kind.ELEMENT]
    rows = len(operands[0])
    columns = wide[0].shape[1] if wide else 1
    vector = aligned(vector_for(columns, real_type(dtypes)), wide)
    arguments = [rows, columns]
    for operand, kind in zip(operands, program.operands, strict=True):
        size = operand.itemsize
        row_stride, column_stride = operand.strides
        # The stride of an axis of length 1 is never used, and may be anything.
        if (rows > 1 and row_stride % size) or (operand.shape[1] > 1 and column_stride % size):
            raise TypeError("an operand's strides must be whole elements")
        in_packs = column_stride == size and (rows == 1 or row_stride % (vector * size) == 0)
        if kind is Kind.ELEMENT and not in_packs:
            vector = 1
        arguments += (operand.data.ptr, row_stride // size, column_stride // size)
    packs = columns // vector
    # Threads can wait for each other only within a warp.
    together = program.reduces or any(
        program.operands[operand] is not Kind.ELEMENT for operand, _ in program.stores
    )
    gpu.launch(
        gpu.kernel("run", dense_source, program, dtypes, vector),
        teams(rows, team_size(packs)) if together else by_columns(rows, packs),
        arguments,
        scalars[: program.scalars].tolist(),
    )
    if queue := gpu.queue:
        queue.held.append(operands)
