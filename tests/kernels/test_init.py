"""First values. Stored tables depend on these bits, so they never change."""

import hashlib

import numpy as np
import pytest

from embank_kernels.dtypes import FLOAT32, FLOAT64
from embank_kernels.init import Normal, Uniform, first_values

IDS = np.array([0, 1, -1, 2**63 - 1, 12345])
SEED = 2**64 - 3
GOLDEN = 0x9E3779B97F4A7C15


def mix(x):
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def test_first_values_follow_their_formula():
    keys = mix(mix(np.array([(SEED + GOLDEN) % 2**64], np.uint64)) ^ IDS.view(np.uint64))
    bits = mix(keys[:, None] + np.arange(1, 38, dtype=np.uint64) * np.uint64(GOLDEN))
    uniform = ((bits & np.uint64(2**23 - 1)) + 0.5) / 2**23
    radius = np.sqrt(-2 * np.log(((bits >> np.uint64(33)) + 0.5) / 2**31))
    normal = radius * np.sin((uniform - 0.5) * np.pi)
    assert (first_values(Uniform(-1, 3), SEED, IDS, 37, FLOAT64) == 4 * uniform - 1).all()
    drawn = first_values(Normal(0.5, 2), SEED, IDS, 37, FLOAT64)
    np.testing.assert_allclose(drawn, 0.5 + 2 * normal, atol=1e-5)


@pytest.mark.parametrize(
    ("init", "digest"),
    [
        (Normal(0.5, 2), "b8f19ea0a48842d101e846a01a1f6754"),
        (Uniform(-1, 3), "5bfc593f1436af8d9a0a680b0ca49e30"),
    ],
)
def test_first_values_are_frozen(init, digest):
    assert hashlib.sha256(first_values(init, SEED, IDS, 37, FLOAT32)).hexdigest()[:32] == digest


def test_normal_values_have_the_moments_of_a_normal_and_no_correlation():
    x = first_values(Normal(0, 1), 0, np.arange(40_000) * 1024, 8, FLOAT64)
    np.testing.assert_allclose([np.mean(x**n) for n in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.05)
    assert np.abs(np.corrcoef(np.hstack([x[1:], x[:-1]]).T) - np.eye(16)).max() < 0.02
