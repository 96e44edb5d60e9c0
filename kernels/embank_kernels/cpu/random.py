"""Random rows as a pure function of (seed, id, column).

Stored tables depend on these bits, so the arithmetic is frozen by test vectors. It uses only
operations that IEEE 754 defines exactly, and no function of the system's mathematics library.
"""

import math

from embank_kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import GOLDEN, mix, polynomial
from embank_kernels.jit.values import Value, intrinsic

_LANES = 16
_SQRT_HALF_BITS = 0x3F3504F3


@kernel
def draw_kernel(k: Builder, dtype: DType, normal: bool) -> None:
    """`shift + scale * x`, where `x` is standard normal, or uniform from 0 to 1."""
    rows, ids, count, dim = k.array(dtype), k.array(INT64), k.integer(), k.integer()
    seed, shift, scale = k.integer(), k.real(), k.real()
    lanes = k.vector(range(_LANES), INT64)
    for row in k.range(count):
        key = mix(mix(seed + GOLDEN) ^ ids[row].to(UINT64))
        for column in k.range(0, dim, _LANES):
            bits = mix(key + (lanes + column + 1).to(UINT64) * GOLDEN)
            x = _normal(bits) if normal else _uniform(bits)
            rows.store(row * dim + column, shift + scale * x.to(FLOAT64), lanes + column < dim)


@kernel
def constant_kernel(k: Builder, dtype: DType) -> None:
    """Takes the arguments of `draw_kernel`, and writes `shift` everywhere."""
    rows, _, count, dim = k.array(dtype), k.array(INT64), k.integer(), k.integer()
    _seed, shift, _scale = k.integer(), k.real(), k.real()
    for index, lanes in k.blocks(count * dim, _LANES):
        rows[index] = shift.spread(lanes)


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
