"""Mathematical functions on a kernel's values, each over all lanes at once."""

import math
from collections.abc import Sequence

from embank_kernels.dtypes import FLOAT32, INT32, INT64, UINT64
from embank_kernels.jit.values import Number, Value, alike, intrinsic, select

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


def smaller(a: Number, b: Number) -> Value:
    """The smaller, in one instruction. Gives `b` if either is NaN."""
    x, y = alike(a, b)
    return select(x < y, x, y)


def larger(a: Number, b: Number) -> Value:
    """The larger, in one instruction. Gives `b` if either is NaN."""
    x, y = alike(a, b)
    return select(x > y, x, y)


def minimum(a: Value, b: Value) -> Value:
    return select(b.equals(b), smaller(b, a), b)


def maximum(a: Value, b: Value) -> Value:
    return select(b.equals(b), larger(b, a), b)


def sign(x: Value) -> Value:
    zero = x.code.constant(0, x.dtype)
    return select(x > 0, 1, select(x < 0, -1, zero))


def is_not_finite(x: Value) -> Value:
    return ~(intrinsic("fabs", x) < math.inf)


def polynomial(x: Value, coefficients: Sequence[float], fused: bool) -> Value:
    """Horner's rule, lowest power first. Unfused, every processor gives the same bits."""
    total = x.code.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = intrinsic("fmuladd", total, x, coefficient) if fused else total * x + coefficient
    return total


def exp(x: Value) -> Value:
    """`e**x`, as `2**n * e**r` for a small `r`. It is right to about an ulp, denormals too."""
    single = x.dtype == FLOAT32
    integer, fraction_bits, bias, degree = (INT32, 23, 127, 7) if single else (INT64, 52, 1023, 13)
    # ln 2 in two parts, the first so short that its product with n is exact.
    ln2_high = 0.693359375 if single else 0.6931471803691238
    ln2_low = math.log(2) - ln2_high if single else 1.9082149292705877e-10
    low, high = (-104.0, 89.0) if single else (-746.0, 710.0)

    # Results that round to 0 are not computed, because denormal arithmetic is slow.
    vanishes = x < low
    x = select(vanishes, 0, smaller(high, x))
    rounder = x.code.constant(1.5 * 2.0**fraction_bits, x.dtype)
    shifted = intrinsic("fmuladd", x, 1 / math.log(2), rounder)
    n = shifted - rounder
    power = shifted.view(integer) - rounder.view(integer)
    r = intrinsic("fmuladd", n, -ln2_low, intrinsic("fmuladd", n, -ln2_high, x))
    result = polynomial(r, [1 / math.factorial(i) for i in range(degree + 1)], fused=True)
    half = power >> 1  # 2**n may be out of range where the result is not.
    for part in (half, power - half):
        result = result * ((part + bias) << fraction_bits).view(x.dtype)
    return select(vanishes, 0, result)


def mix(x: Value) -> Value:
    """The finaliser of SplitMix64: a bijection in which every bit affects every other.

    Routing, first values and the checksums of row files depend on it, so it must never change.
    """
    x = x.to(UINT64)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
