"""Every device's memory and kernels against NumPy. Updates are in test_device_update.py."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embank_kernels import InvalidArgument
from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOATS, compute_type
from embank_kernels.types import EVERY_ENTRY, NO_ENTRY, Survey, Term
from tests.kernels.device_cases import (
    assert_same,
    each_dtype,
    each_layout,
    random_bags,
    sums_by_id,
    uploaded_groups,
    whole_numbers,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def call(device, method, *arrays, **options):
    """A kernel on host arrays."""
    result = getattr(device, method)(*device.upload(arrays), **options)
    return device.download(result) if isinstance(result, tuple) else device.download([result])[0]


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", "CPU", ""])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(InvalidArgument, match='must be "cpu", "cuda" or "cuda:N"'):
        open_device(name)


def test_a_device_has_a_name_and_memory(device, device_name):
    assert device.name.startswith(device_name)
    assert open_device(device.name).total_memory() == device.total_memory() > 100 << 20


def test_arrays_come_back_as_they_went(device, rng):
    barely_aligned = np.frombuffer(rng.bytes(8 + 48), np.int64, offset=8)
    arrays = [None, barely_aligned, np.empty((0, 3), np.float32)]
    arrays += [np.arange(5, dtype=np.int32), None]
    arrays += [rng.standard_normal((3, 7)).astype(dtype) for dtype in FLOATS.values()]
    with device.call():
        back = device.download(device.upload(arrays))
    for got, given in zip(back, arrays, strict=True):
        if given is None:
            assert got is None
        else:
            assert_same(got, given)
    assert device.download(device.upload([])) == []
    assert device.download(device.upload([None])) == [None]


def test_downloads_outlive_later_calls(device):
    results = []
    for number in range(20):
        with device.call():
            results.append(call(device, "gather", np.full((4, 9), float(number)), np.arange(4)))
    for number, result in enumerate(results):
        assert_same(result, np.full((4, 9), float(number)))


@pytest.mark.parametrize("dtype", [*FLOATS.values(), np.dtype(np.int64)], ids=str)
@pytest.mark.parametrize("shape", [(), (5,)])
def test_storage_starts_zeroed_and_keeps_its_rows_as_it_grows(device, rng, dtype, shape):
    storage, expected = device.allocate((0, *shape), dtype, 50), np.zeros((0, *shape), dtype)
    for rows in (3, 40, 41, 43, 1000):
        storage = device.grow(storage, rows)
        expected = np.concatenate([expected, np.zeros((rows - len(expected), *shape), dtype)])
        assert_same(device.download([storage])[0], expected)
        positions = rng.permutation(rows)[:3]
        expected[positions] = values = whole_numbers(rng, (3, *shape), dtype)
        device.scatter(storage, *device.upload([positions, values]))
    assert_same(device.download([storage])[0], expected)


@pytest.mark.parametrize(("given", "wanted"), list(itertools.product(FLOATS, FLOATS)))
def test_casts_round_to_nearest_even(device, rng, given, wanted):
    ties = [1 + 2.0**-n * odd for n in (8, 11, 24) for odd in (1, 3)]
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65520, 3.4e38, 1e300, 6e-8, 1e-40, 1e-310]
    with np.errstate(over="ignore"):
        values = np.array([*ties, *edges, *rng.standard_normal(1982)]).astype(FLOATS[given])
        expected = values.astype(FLOATS[wanted])
    assert_same(call(device, "cast", values, dtype=FLOATS[wanted]), expected)


def test_casts_take_any_size(device):
    for shape in [(0, 4), (1,), (3, 7), (2, 4098)]:
        values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        assert_same(call(device, "cast", values, dtype=FLOATS["float64"]), values.astype(float))


@pytest.mark.parametrize("count", [1, 31, 33, 1025, 40_000])
def test_survey_finds_the_extremes(device, rng, count):
    ids = rng.integers(-(2**63), 2**63, count)
    offsets = np.sort(rng.integers(0, count + 1, count // 2 + 2))
    sizes = np.diff(offsets)
    expected = Survey(ids.min(), ids.max(), sizes.min(), offsets[0], offsets[-1])
    assert device.survey(*device.upload([ids, offsets])) == expected


def test_survey_takes_nothing_and_offsets_that_wrap(device):
    nothing = np.empty(0, np.int64)
    assert device.survey(*device.upload([nothing, np.array([0])])) == (0, -1, 0, 0, 0)
    wrapping = np.array([0, 2**63 - 1, -(2**63), 0])
    assert device.survey(*device.upload([nothing, wrapping[:3]])).shortest < 0
    assert device.survey(*device.upload([nothing, wrapping])).shortest < 0


@each_layout
def test_gather_and_scatter_move_whole_rows(device, rng, dtype, dim):
    rows, values = (rng.standard_normal((count, dim)).astype(dtype) for count in (12, 7))
    repeated, distinct = rng.integers(0, 12, 19), rng.permutation(12)[:7]
    assert_same(call(device, "gather", rows, repeated), rows[repeated])
    assert_same(call(device, "gather", rows, repeated[:0]), rows[:0])
    there = device.upload([rows.copy(), distinct, values])
    device.scatter(*there)
    rows[distinct] = values
    assert_same(device.download(there[:1])[0], rows)


@each_layout
@pytest.mark.parametrize("form", ["sum", "mean", "weighted"])
def test_pool_adds_in_order_in_the_compute_type(device, rng, dtype, dim, form):
    rows, real = rng.standard_normal((30, dim)).astype(dtype), compute_type(dtype)
    positions, offsets = random_bags(rng, 30, dim)
    weights = rng.standard_normal(len(positions)).astype(real) if form == "weighted" else None
    expected = np.zeros((len(offsets) - 1, dim), real)
    for bag, (start, stop) in enumerate(itertools.pairwise(offsets)):
        for entry in range(start, stop):
            row = rows[positions[entry]].astype(real)
            expected[bag] += row if weights is None else row * weights[entry]
        expected[bag] /= real.type(max(stop - start, 1) if form == "mean" else 1)
    pooled = call(device, "pool", rows, positions, offsets, weights, mean=form == "mean")
    assert_same(pooled, expected)


@each_layout
def test_pool_max_names_the_earliest_winner(device, rng, dtype, dim):
    rows = rng.integers(-5, 0, (30, dim)).astype(dtype)
    rows[0] = -np.inf
    positions, offsets = random_bags(rng, 30, dim)
    expected = np.zeros((len(offsets) - 1, dim), compute_type(dtype))
    winners = np.full(expected.shape, NO_ENTRY, np.int32)
    for bag, (start, stop) in enumerate(itertools.pairwise(offsets)):
        if start < stop:
            members = rows[positions[start:stop]].astype(float)
            expected[bag], winners[bag] = members.max(axis=0), start + members.argmax(axis=0)
    pooled = call(device, "pool_max", rows, positions, offsets)
    assert_same(pooled[0], expected)
    assert_same(pooled[1], winners)


@each_layout
def test_dot_multiplies_each_row_by_the_query_of_its_bag(device, rng, dtype, dim):
    positions, offsets = random_bags(rng, 30, dim)
    rows = whole_numbers(rng, (30, dim), dtype)
    queries = whole_numbers(rng, (len(offsets) - 1, dim), compute_type(dtype))
    spread = np.repeat(queries, np.diff(offsets), axis=0)
    expected = (rows[positions].astype(queries.dtype) * spread).sum(axis=1)
    assert_same(call(device, "dot", rows, positions, offsets, queries), expected)


@pytest.mark.parametrize("bags", [0, 3])
def test_kernels_take_no_entries(device, bags):
    rows, nothing = np.ones((2, 4), np.float32), np.empty(0, np.int64)
    offsets, zeros = np.zeros(bags + 1, np.int64), np.zeros((bags, 4), np.float32)
    assert_same(call(device, "pool", rows, nothing, offsets, mean=True), zeros)
    assert_same(call(device, "pool_max", rows, nothing, offsets)[0], zeros)
    assert call(device, "dot", rows, nothing, offsets, zeros).shape == (0,)
    term = Term(*device.upload([nothing, offsets, zeros]))
    groups = device.group(term.ids, term.offsets)
    assert device.download([groups.starts])[0].tolist() == [0]
    assert device.sum_rows(groups, term).shape == (0, 4)


@each_dtype
def test_kernels_take_arrays_that_start_anywhere(device, rng, dtype):
    flat = whole_numbers(rng, (1 + 30 * 8,), dtype)
    positions, offsets = random_bags(rng, 30, 8)
    there, *bags = device.upload([flat, positions, offsets])
    rows, view = flat[1:].reshape(30, 8), there[1:].reshape(30, 8)
    gathered, pooled = device.download([device.gather(view, bags[0]), device.pool(view, *bags)])
    assert_same(gathered, rows[positions])
    assert_same(pooled, call(device, "pool", rows.copy(), positions, offsets))


@pytest.mark.parametrize("count", [1, 500])
def test_group_keeps_the_order_of_each_id(device, rng, count):
    ids = rng.choice([-(2**63), 2**63 - 1, -1, 0, *rng.integers(-(2**63), 2**63, 60)], count)
    offsets = np.sort([0, 0, *rng.integers(0, count + 1, 90), count])
    distinct, starts, entries, bags = call(device, "group", ids, offsets)
    assert sorted(distinct) == sorted(set(ids))
    assert (starts[0], starts[-1]) == (0, count)
    for id_, (start, stop) in zip(distinct, itertools.pairwise(starts), strict=True):
        assert_same(entries[start:stop], np.flatnonzero(ids == id_))
    assert_same(bags, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[entries])


def summed(device, term):
    """By id, with the groups made on the host as a shard makes them."""
    groups = uploaded_groups(device, term)
    ids, sums = device.download([groups.ids, device.sum_rows(groups, Term(*device.upload(term)))])
    return sums[ids.argsort()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("dim", [1, 7, 64, 1030])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("contested", [False, True])
def test_sum_rows_adds_what_each_entry_gives(device, rng, dtype, dim, weighted, contested):
    ids, offsets = random_bags(rng, 9, dim)
    values = rng.standard_normal((len(offsets) - 1, dim)).astype(dtype)
    weights = rng.standard_normal(len(ids)).astype(dtype) if weighted else None
    choices = offsets[:-1, None] + rng.integers(0, 3, values.shape)
    special = rng.choice([NO_ENTRY, EVERY_ENTRY], values.shape)
    winners = np.where(rng.random(values.shape) < 0.3, special, choices).astype(np.int32)
    term = Term(ids, offsets, values, weights, winners if contested else None)
    assert_same(summed(device, term), sums_by_id(term)[1])


def hot_term(rng, sizes, values):
    ids = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return Term(ids, np.linspace(0, len(ids), len(values) + 1).astype(np.int64), values)


@pytest.mark.parametrize(
    "sizes",
    [[65], [64, 65, 1, 128, 129, 63, 66], [3, 4096, 4097, 70, 8193, 1, 4160], [5, 270_000]],
    ids=lambda sizes: str(max(sizes)),
)
def test_hot_ids_lose_no_entry(device, rng, sizes):
    term = hot_term(rng, sizes, whole_numbers(rng, (50, 6), np.float32))
    assert_same(summed(device, term), sums_by_id(term)[1])
    term = term._replace(weights=whole_numbers(rng, term.ids.shape, np.float32))
    assert_same(summed(device, term), sums_by_id(term)[1])


def test_a_rows_sum_does_not_depend_on_the_other_rows(device, rng):
    """This is why equal pushes give bit-equal rows on any number of shards."""
    sizes = [5000, 3, 65, 300, 4097, 64, 1000]
    term = hot_term(rng, sizes, rng.standard_normal((900, 4)).astype(np.float32))
    together = summed(device, term)
    np.testing.assert_allclose(together, sums_by_id(term)[1], rtol=1e-3, atol=1e-3)
    for members in ([0], [4], [2, 5], [1, 3, 4, 6]):
        kept = np.flatnonzero(np.isin(term.ids, members))
        part = Term(term.ids[kept], np.searchsorted(kept, term.offsets), term.values)
        assert_same(summed(device, part), together[members])


def test_many_threads_call_at_once(device, rng):
    rows = whole_numbers(rng, (30, 16), np.float32)
    storage = device.allocate(rows.shape, rows.dtype)
    with device.call():
        device.scatter(storage, *device.upload([np.arange(30), rows]))

    def work(seed):
        positions = np.random.default_rng(seed).integers(0, 30, (8, 5))
        with device.call():
            bags = device.upload([positions.reshape(-1), np.arange(9) * 5])
            (pooled,) = device.download([device.pool(storage, *bags)])
        assert_same(pooled, rows[positions].sum(axis=1))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(200)))
