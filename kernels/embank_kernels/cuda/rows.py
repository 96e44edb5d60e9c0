"""Launching the kernels that read or write whole rows."""

import math
from typing import Any

import cupy

from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import aligned, by_columns, team_size, teams, vector_for
from embank_kernels.dtypes import INT8, INT32, INT64, UINT16, DType, compute_type, dim_of

_WORDS = {1: INT8, 2: UINT16, 4: INT32, 8: INT64}
_NO_PADDING = -1
_ENTRIES_A_TEAM = 4


def cast_source(given: DType, wanted: DType, vector: int) -> str:
    return assemble(text_of("cast.cu"), vector=vector, From=given, To=wanted)


def copy_source(word: DType, vector: int) -> str:
    return assemble(text_of("copy.cu"), vector=vector, Word=word)


def pool_source(stored: DType, result: DType, vector: int) -> str:
    parts = text_of("columns.cuh"), text_of("pool.cuh"), text_of("pool.cu")
    real = compute_type(stored)
    return assemble(*parts, vector=vector, Stored=stored, Real=real, Result=result)


def dot_source(stored: DType, vector: int) -> str:
    parts = text_of("columns.cuh"), text_of("dot.cu")
    return assemble(*parts, vector=vector, Stored=stored, Real=compute_type(stored))


def cast(gpu: Gpu, array: Any, dtype: DType) -> Any:
    out = cupy.empty(array.shape, dtype)
    size = array.size
    vector = aligned(4 if size % 4 == 0 else 1, [array])
    kernel = gpu.kernel("cast", cast_source, array.dtype, dtype, vector)
    gpu.launch(kernel, by_columns(min(size, 1), size // vector), (out, array, size))
    return out


def gather(gpu: Gpu, rows: Any, positions: Any) -> Any:
    packed = cupy.empty((len(positions), *rows.shape[1:]), rows.dtype)
    _copy(gpu, "gather", packed, rows, positions)
    return packed


def scatter(gpu: Gpu, rows: Any, positions: Any, values: Any) -> None:
    if values.dtype != rows.dtype or values.shape != (len(positions), *rows.shape[1:]):
        raise TypeError("scatter takes one row of the same type for each position")
    _copy(gpu, "scatter", values, rows, positions)


def _copy(gpu: Gpu, name: str, packed: Any, rows: Any, positions: Any) -> None:
    count = len(positions)
    dim = math.prod(rows.shape[1:])
    vector = aligned(vector_for(dim, rows.dtype), (packed, rows))
    kernel = gpu.kernel(name, copy_source, _WORDS[rows.itemsize], vector)
    gpu.launch(kernel, by_columns(count, dim // vector), (packed, rows, positions, count, dim))


def pool(
    gpu: Gpu, rows: Any, positions: Any, offsets: Any, weights: Any, mean: bool, spare: Any
) -> Any:
    out = cupy.empty((len(offsets) - 1, dim_of(rows)), compute_type(rows.dtype))
    _pool(gpu, "pool", out, rows, spare, positions, offsets, _NO_PADDING, None, weights, int(mean))
    return out


def pool_max(gpu: Gpu, rows: Any, positions: Any, offsets: Any) -> tuple[Any, Any]:
    shape = (len(offsets) - 1, dim_of(rows))
    out = cupy.empty(shape, compute_type(rows.dtype))
    winners = cupy.empty(shape, INT32)
    _pool(gpu, "pool_max", out, rows, None, positions, offsets, _NO_PADDING, None, winners)
    return out, winners


def check_and_pool(
    gpu: Gpu,
    rows: Any,
    ids: Any,
    offsets: Any,
    bags: int,
    mode: str,
    weights: Any,
    padding: int | None,
) -> Any:
    out = cupy.empty((bags, rows.shape[1]), rows.dtype)
    fault = gpu.flag()
    name, *rest = ("pool_max", None) if mode == "max" else ("pool", weights, int(mode == "mean"))
    skipped = _NO_PADDING if padding is None else padding
    _pool(gpu, name, out, rows, None, ids, offsets, skipped, fault.address, *rest)
    gpu.wait()
    return None if fault.bytes[0] else out


def _pool(
    gpu: Gpu,
    name: str,
    out: Any,
    rows: Any,
    spare: Any,
    positions: Any,
    offsets: Any,
    padding: int,
    fault: int | None,
    *rest: Any,
) -> None:
    count, dim = out.shape
    dtype = rows.dtype
    vector = aligned(vector_for(dim, dtype), (rows, spare))
    given = 0 if offsets is None else offsets.size
    table = (rows, len(rows), spare, 0 if spare is None else len(spare), dim)
    bags = (*table, positions, positions.size, offsets, given, count, padding, fault)
    kernel = gpu.kernel(name, pool_source, dtype, out.dtype, vector)
    gpu.launch(kernel, by_columns(count, dim // vector), (*bags, out, *rest))


def dot(gpu: Gpu, rows: Any, positions: Any, offsets: Any, queries: Any, spare: Any) -> Any:
    bags = len(offsets) - 1
    dim = dim_of(rows)
    out = cupy.empty(len(positions), compute_type(rows.dtype))
    vector = aligned(vector_for(dim, rows.dtype), (rows, spare, queries))
    spread = len(positions) // (_ENTRIES_A_TEAM * bags or 1)
    gpu.launch(
        gpu.kernel("dot", dot_source, rows.dtype, vector),
        teams(bags, team_size(dim // vector), spread),
        (out, rows, spare, dim, positions, offsets, bags, queries),
    )
    return out
