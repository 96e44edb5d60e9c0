"""Inputs and plain models for the tests that run on every device."""

import numpy as np
import pytest

from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOATS, INT32, compute_type, dim_of
from embank_kernels.nearest import Probes, probes_of, scores_of
from embank_kernels.offsets import running_totals
from embank_kernels.types import EVERY_ENTRY, NO_ENTRY, Groups, RowFormat, SpanKind, Spans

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


def joined(bags):
    """The spans of a batch, from each span's positions and bag sizes."""
    positions, sizes = zip(*bags, strict=True)
    offsets = running_totals(np.concatenate(sizes))
    first_bags = running_totals([len(own) for own in sizes])
    return Spans(np.concatenate(positions), offsets, first_bags, offsets[first_bags])


def pooled_by_numpy(rows, real, kind, positions, sizes, weights):
    """One span's block, and its winners."""
    if kind == SpanKind.ROWS:
        return rows[positions], np.empty(0, INT32)
    entries, offsets = rows[positions].astype(real), running_totals(sizes)
    block = np.zeros((len(sizes), rows.shape[1]), real)
    if kind == SpanKind.SUM:
        shares = entries if weights is None else entries * weights.astype(real)[:, None]
        np.add.at(block, np.arange(len(sizes)).repeat(sizes), shares)
        return block, np.empty(0, INT32)
    winners = np.full(block.shape, NO_ENTRY, INT32)
    for bag in np.flatnonzero(sizes):
        own = entries[offsets[bag] : offsets[bag + 1]]
        block[bag], winners[bag] = own.max(axis=0), offsets[bag] + own.argmax(axis=0)
    return block, winners.reshape(-1)


def score(device, rows, queries, metric, start=0, stop=None, floors=None, most=None):
    """A matrix of scores, with NaN for the pairs that were not given."""
    real, stop = compute_type(rows.dtype), len(rows) if stop is None else stop
    floors = np.full(len(queries), -np.inf, real) if floors is None else floors
    scorer = device.scorer(RowFormat(rows.dtype, dim_of(rows)), metric)
    with device.call():
        stored, *probes = device.upload([rows, *probes_of(queries.astype(real), metric)])
        most = len(rows) * len(queries) if most is None else most
        scored = scorer(stored, start, stop, Probes(*probes), floors, most)
    if scored is None:
        return None
    scores = np.full((len(queries), len(rows)), np.nan, real)
    scores[scored.queries, scored.positions] = scores_of(scored.merits, metric)
    assert np.count_nonzero(~np.isnan(scores)) == len(scored.merits)
    return scores
