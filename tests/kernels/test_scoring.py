"""Scoring rows against queries on the device, against NumPy."""

import numpy as np
import pytest

from embank_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.harness.nearest_model import scores_by_formula
from tests.kernels.device_cases import score


@pytest.mark.parametrize(
    ("dtype", "dim", "metric"),
    [
        (FLOAT32, 1, "dot"),
        (FLOAT32, 64, "dot"),
        (FLOAT32, 7, "l2"),
        (FLOAT32, 301, "cosine"),
        (FLOAT64, 5, "cosine"),
        (FLOAT64, 32, "l2"),
        (FLOAT16, 3, "cosine"),
        (FLOAT16, 40, "dot"),
        (BFLOAT16, 18, "l2"),
    ],
    ids=str,
)
def test_a_score_is_right_and_has_the_same_bits_in_any_company(device, dtype, dim, metric):
    rng = np.random.default_rng(dim)
    rows = rng.standard_normal((101, dim)).astype(dtype)
    queries = rng.standard_normal((14, dim), np.float32)
    scores = score(device, rows, queries, metric)
    tolerance = 1e-13 if dtype == FLOAT64 else 1e-5
    expected = scores_by_formula(queries, rows, metric)
    np.testing.assert_allclose(scores, expected, rtol=tolerance, atol=tolerance)
    for count in range(1, 8):
        start, stop = 3 * count, 101 - 11 * (count - 1)
        part = score(device, rows, queries[-count:], metric, start, stop)
        np.testing.assert_array_equal(part[:, start:stop], scores[-count:, start:stop])
        assert np.count_nonzero(~np.isnan(part)) == count * (stop - start)


@pytest.mark.parametrize("count", [1, 2, 5, 6, 7, 40])
def test_only_pairs_that_reach_their_floor_are_given_if_they_fit(device, count):
    rng = np.random.default_rng(0)
    rows, queries = (rng.integers(-2, 3, (size, 64)).astype(FLOAT32) for size in (300, count))
    floors = np.sort(queries @ rows.T)[:, -3].copy()
    expected = np.where(queries @ rows.T >= floors[:, None], queries @ rows.T, np.nan)
    pairs = int(np.count_nonzero(~np.isnan(expected)))
    found = score(device, rows, queries, "dot", floors=floors, most=pairs)
    np.testing.assert_array_equal(found, expected)
    assert score(device, rows, queries, "dot", floors=floors, most=pairs - 1) is None


@pytest.mark.parametrize(("dtype", "dim", "far"), [(FLOAT32, 301, 1e37), (FLOAT64, 5, 1e307)])
def test_a_cosine_does_not_depend_on_lengths_whose_squares_are_out_of_range(
    device, dtype, dim, far
):
    rows, queries = np.random.default_rng(0).standard_normal((2, 6, dim))
    lengths = np.array([[far], [1 / far], [1], [0], [far**0.5], [far**-0.5]])
    scaled = (rows * lengths).astype(dtype), (queries * lengths).astype(dtype)
    expected = scores_by_formula(queries * (lengths > 0), rows * (lengths > 0), "cosine")
    np.testing.assert_allclose(score(device, *scaled, "cosine"), expected, atol=1e-6)
    for number in (0, 1, 2):  # Alone and under a floor, as most rows of a scan are met.
        row, query = scaled[0][number : number + 1], scaled[1][2:3]
        floors = expected[2:3, number].astype(dtype)
        for sign in (1, -1):
            found = score(device, sign * row, query, "cosine", floors=sign * floors - 1e-4)
            np.testing.assert_allclose(found, sign * expected[2, number], atol=1e-6)
