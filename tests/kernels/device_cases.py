"""Inputs and plain models for the tests that run on every device."""

import numpy as np
import pytest

from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOATS
from embank_kernels.types import EVERY_ENTRY, Groups

each_dtype = pytest.mark.parametrize("dtype", FLOATS.values(), ids=str)
each_layout = pytest.mark.parametrize(
    ("dtype", "dim"),
    [
        *((dtype, dim) for dtype in FLOATS.values() for dim in (7, 64)),
        *((FLOATS["float32"], dim) for dim in (1, 2, 24, 1031, 65536)),
        (FLOATS["float16"], 260),
        (FLOATS["bfloat16"], 1032),
    ],
    ids=str,
)


def assert_same(got, expected):
    """Equal in type, shape and value, NaN and the sign of zero included."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.kind != "i":
        got, expected = got.astype(float), expected.astype(float)
        np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (got, expected)))
    np.testing.assert_array_equal(got, expected)


def whole_numbers(rng, shape, dtype):
    """Small ones, which add exactly in any order."""
    return rng.choice([-4, -3, -2, -1, 1, 2, 3, 4], shape).astype(dtype)


def random_bags(rng, rows, dim):
    """Positions and `bags + 1` offsets, with empty bags at both ends. Wide rows get few."""
    sizes = [0, 1, 3, 0] if dim > 2000 else [0, 1, 8, 9, 33, *rng.integers(0, 6, 14), 0]
    return rng.integers(0, rows, sum(sizes)), np.cumsum([0, *sizes])


def uploaded_groups(device, term):
    return Groups(*device.upload(open_device("cpu").group(term.ids, term.offsets)))


def sums_by_id(term):
    """The sorted ids, and each one's gradient added up in the order of the entries."""
    ids, places = np.unique(term.ids, return_inverse=True)
    bags = np.repeat(np.arange(len(term.values)), np.diff(term.offsets))
    shares = term.values[bags] * (1 if term.weights is None else term.weights[:, None])
    if term.winners is not None:
        winners = term.winners[bags]
        shares[(winners != np.arange(len(bags))[:, None]) & (winners != EVERY_ENTRY)] = 0
    sums = np.zeros((len(ids), shares.shape[1]), shares.dtype)
    np.add.at(sums, places, shares)
    return ids, sums
