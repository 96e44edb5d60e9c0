"""The rows of an int8 table, by formula."""

import numpy as np


def decoded(rows):
    """Stored rows as float32: each code times the row's scale, plus its offset."""
    scales, offsets = rows[:, -8:].copy().view(np.float32).T
    return rows[:, :-8].view(np.uint8) * scales[:, None] + offsets[:, None]


def random_rows(rng, count, dim):
    """Stored rows with any codes, and scales of 16 significant bits."""
    scales = np.ldexp(rng.integers(0, 2**16, count), rng.integers(-24, -20, count))
    trailers = np.stack([scales, rng.standard_normal(count) - 2], axis=1).astype(np.float32)
    return np.hstack([rng.integers(-128, 128, (count, dim), np.int8), trailers.view(np.int8)])


def assert_within_half_a_step(read, original):
    """A step is a 255th of a row's range, which may count half a last place of float32 more.

    Rounding the value to float32 may add another half.
    """
    assert (read.dtype, read.shape) == (np.float32, original.shape)
    exact = original.astype(np.float64)
    _, exponents = np.frexp(np.abs(exact).max(axis=-1, keepdims=True))
    last_places = np.maximum(np.ldexp(1.0, exponents - 24), 2.0**-149)
    steps = (np.ptp(exact, axis=-1, keepdims=True) + last_places / 2) / 255
    assert (np.abs(read - exact) <= (steps + last_places) / 2).all()


def rows_of_every_size(dim, count=20_000):
    """Spans from denormal to huge, about zero and far from it. Only exact operations make them."""
    rng = np.random.default_rng(dim)
    spreads = np.ldexp(1.0, rng.integers(-152, 96, (count, 1)))
    centres = np.ldexp(spreads, rng.integers(-30, 30, (count, 1))) * rng.integers(-1, 2, (count, 1))
    return ((rng.random((count, dim)) * 2 - 1) * spreads + centres).astype(np.float32)
