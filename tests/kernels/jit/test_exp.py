"""The CPU's vector exponential against one of higher precision."""

import decimal

import numpy as np
import pytest

from embank_kernels.dtypes import FLOAT32, FLOAT64
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import exp

each_type = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


@kernel
def exp_kernel(k, dtype):
    out, x, count = k.array(dtype), k.array(dtype), k.integer()
    for index, lanes in k.blocks(count, 16):
        out[index] = exp(x.load(index, lanes))


def vector_exp(x):
    out = np.empty_like(x)
    exp_kernel(x.dtype)(out, x, len(x))
    return out


@each_type
def test_error_is_about_one_unit_in_the_last_place_down_to_the_denormals(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    low, high = np.log(float(limits.smallest_subnormal)) - 2, np.log(float(limits.max)) - 1e-3
    ranges = [(low, high), (-1, 1), (low, low + 40), (high - 1, high)]
    x = np.concatenate([rng.uniform(*bounds, 2_501) for bounds in ranges]).astype(dtype)
    y = vector_exp(x)
    errors = [
        abs(decimal.Decimal(power).exp() - decimal.Decimal(result)) / decimal.Decimal(unit)
        for power, result, unit in zip(x.tolist(), y.tolist(), np.spacing(y).tolist(), strict=True)
    ]
    assert max(errors) < 1.25


@each_type
def test_extremes_give_zero_or_infinity_and_nan_stays_nan(dtype):
    most = np.finfo(dtype).max
    x = [0, -0.0, -np.inf, -most, -800, np.inf, most, 800, np.log(float(most)) + 1e-3, np.nan]
    expected = [1, 1, 0, 0, 0, np.inf, np.inf, np.inf, np.inf, np.nan]
    np.testing.assert_array_equal(vector_exp(np.array(x * 3, dtype)), expected * 3)
