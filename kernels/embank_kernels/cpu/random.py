"""Random rows as a pure function of (seed, id, column).

Stored tables depend on these bits, so the arithmetic is frozen by test vectors. It uses only
operations that IEEE 754 defines exactly, and no function of the system's mathematics library.
"""

import math

from embank_kernels.cpu.codes import write_coded
from embank_kernels.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, TRAILER_BYTES, UINT64, DType
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import GOLDEN, mix, polynomial
from embank_kernels.jit.values import Number, Value, intrinsic

_LANES = 16
_SQRT_HALF_BITS = 0x3F3504F3


@kernel
def draw_kernel(k: Builder, dtype: DType, normal: bool) -> None:
    """`shift + scale * x`, where `x` is standard normal, or uniform from 0 to 1."""
    rows = k.array(dtype)
    ids = k.array(INT64)
    count = k.integer()
    dim = k.integer()
    seed = k.integer()
    shift = k.real()
    scale = k.real()
    for row in k.range(count):
        _draw(k, rows + row * dim, dim, _key(seed, ids[row]), normal, shift, scale)


@kernel
def coded_draw_kernel(k: Builder, dim: int, normal: bool) -> None:
    """Takes the arguments of `draw_kernel`, and quantizes its float32 rows."""
    rows = k.array(INT8)
    ids = k.array(INT64)
    count = k.integer()
    _ = k.integer()
    seed = k.integer()
    shift = k.real()
    scale = k.real()
    values = k.scratch(FLOAT32, dim + _LANES)
    for row in k.range(count):
        _draw(k, values, dim, _key(seed, ids[row]), normal, shift, scale)
        write_coded(k, rows + row * (dim + TRAILER_BYTES), values, dim)


@kernel
def constant_kernel(k: Builder, dtype: DType) -> None:
    """Takes the arguments of `draw_kernel`, and writes `shift` everywhere."""
    rows = k.array(dtype)
    _ = k.array(INT64)
    count = k.integer()
    dim = k.integer()
    _seed = k.integer()
    shift = k.real()
    _scale = k.real()
    if dtype == INT8:
        k.clear(rows, count * (dim + TRAILER_BYTES))
        for row in k.range(count):
            trailer = (rows + (row * (dim + TRAILER_BYTES) + dim)).view(FLOAT32)
            trailer[1] = shift.to(FLOAT32) + 0.0
    else:
        for index, lanes in k.blocks(count * dim, _LANES):
            rows[index] = shift.spread(lanes)


def _key(seed: Value, id: Value) -> Value:
    return mix(mix(seed + GOLDEN) ^ id.to(UINT64))


def _draw(
    k: Builder, row: Pointer, dim: Number, key: Value, normal: bool, shift: Value, scale: Value
) -> None:
    lanes = k.vector(range(_LANES), INT64)
    for column in k.range(0, dim, _LANES):
        bits = mix(key + (lanes + column + 1).to(UINT64) * GOLDEN)
        x = _normal(bits) if normal else _uniform(bits)
        row.store(column, shift + scale * x.to(FLOAT64), lanes + column < dim)


def _uniform(bits: Value) -> Value:
    return ((bits & 0x7FFFFF).to(INT32).to(FLOAT32) + 0.5) * 2.0**-23


def _normal(bits: Value) -> Value:
    """Box and Muller's transform, with the radius from the top 31 bits."""
    u = ((bits >> 33).to(INT32).to(FLOAT32) + 0.5) * 2.0**-31
    angle = (_uniform(bits) - 0.5) * math.pi
    taylor = [(-1) ** i / math.factorial(2 * i + 1) for i in range(6)]
    sine = angle * polynomial(angle * angle, taylor, fused=False)
    return intrinsic("sqrt", _log(u) * -2) * sine


def _log(x: Value) -> Value:
    """With `x = 2**e * m` and `m` near 1, `e * ln 2 + 2 * atanh((m - 1) / (m + 1))`."""
    exponent = (x.view(INT32) - _SQRT_HALF_BITS) >> 23
    m = (x.view(INT32) - (exponent << 23)).view(FLOAT32)
    t = (m - 1) / (m + 1)
    series = polynomial(t * t, [2 / (2 * i + 1) for i in range(5)], fused=False)
    return exponent.to(FLOAT32) * math.log(2) + t * series
