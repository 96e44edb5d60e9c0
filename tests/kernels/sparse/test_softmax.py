"""Sparse softmax without a server, and the device kernels under it."""

from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import embank_kernels as kernels
from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOATS
from embank_kernels.sparse.patterns import is_canonical_coo, is_canonical_csr
from tests.kernels.sparse.softmax_cases import INF, SoftmaxCases, assert_close, both_forms


def moved(move, x):
    """A dense or sparse array with its arrays moved. Lists go with any device."""
    if isinstance(x, kernels.Coo | kernels.Csr):
        return replace(x, **{f.name: moved(move, getattr(x, f.name)) for f in fields(x)})
    return move([x])[0] if hasattr(x, "strides") else x


def on_device(device, function, *arguments, **options):
    result = function(*(moved(device.upload, argument) for argument in arguments), **options)
    return result if type(result.values) is np.ndarray else moved(device.download, result)


class TestKernels(SoftmaxCases):
    @pytest.fixture
    def api(self, device):
        return SimpleNamespace(
            sparse_softmax=partial(on_device, device, kernels.sparse_softmax),
            sparse_softmax_backward=partial(on_device, device, kernels.sparse_softmax_backward),
        )


@both_forms
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(dtype, 1) for dtype in FLOATS] + [("float32", 2), ("float16", 16), ("float64", 34)],
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_groups_of_every_size_match_torch(device, shuffled, dtype, width, log):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.permutation([*range(35)] * 3 + [64, 65, 700]), 3, 0])
    order = rng.permutation(offsets[-1]) if shuffled else None
    x, dy = rng.standard_normal((2, offsets[-1], width)).astype(FLOATS[dtype])
    x_there, dy_there, *groups = device.upload([x, dy, offsets, order])
    y, log_sums = device.softmax(x_there, *groups, log)
    dx = device.softmax_backward(y, dy_there, *groups, log)
    y, log_sums, dx = device.download([y, log_sums, dx])

    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    for group in range(len(offsets) - 1):
        entries = np.arange(offsets[group], offsets[group + 1])
        entries = order[entries] if shuffled else entries
        scores, result, gradient = (torch.tensor(a[entries].astype(float)) for a in (x, y, dy))
        assert_close(y[entries], (scores.log_softmax if log else scores.softmax)(0), dtype)
        assert_close(dx[entries], backward(gradient, result, 0, torch.float64), dtype)
        computed_as = "float64" if dtype == "float64" else "float32"
        assert_close(log_sums[group], scores.logsumexp(0), computed_as)


@pytest.mark.parametrize("width", [1, 2])
def test_a_group_of_minus_infinities_has_that_log_sum_exp(device, width):
    """Merging shards relies on it: one shard's part of a bag may be masked whole."""
    values = np.repeat([[-INF], [-INF], [0.0]], width, axis=1)
    _, log_sums = device.softmax(*device.upload([values, np.array([0, 2, 2, 3])]))
    assert device.download([log_sums])[0].T.tolist() == [[-INF, -INF, 0]] * width


@both_forms
def test_threads_do_not_change_the_bits(log):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.integers(0, 30, 160_000)])
    x, dy = rng.standard_normal((2, offsets[-1], 1), np.float32)
    results = []
    for device in (open_device("cpu"), open_device("cpu", threads=2)):
        y, log_sums = device.softmax(x, offsets, log=log)
        results.append([y, log_sums, device.softmax_backward(y, dy, offsets, log=log)])
    for alone, shared in zip(*results, strict=True):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_one_index_out_of_order_or_range_is_found_wherever_it_is(device, index_type):
    rng = np.random.default_rng(0)
    rows = [np.sort(rng.permutation(50)[:size]) for size in [0, 3, 40, 0, 0, 1, 16, 17, 5, 0]]
    indptr, indices = np.cumsum([0, *map(len, rows)]), np.concatenate(rows).astype(index_type)
    for place in range(len(indices)):
        for value in (-1, 50, indices[place - 1], indices[place]):
            changed = indices.copy()
            changed[place] = value
            sorted_rows = all((np.diff(row) > 0).all() for row in np.split(changed, indptr))
            found = is_canonical_csr(device.xp, *device.upload([indptr, changed]), 50)
            assert found == (sorted_rows and 0 <= value < 50)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("shape", [(60,), (7, 9), (3, 5, 4)])
@pytest.mark.parametrize("count", [1, 2, 17, 35])
def test_one_coordinate_out_of_order_or_range_is_found_wherever_it_is(
    device, index_type, shape, count
):
    places = np.sort(np.random.default_rng(0).permutation(60)[:count])
    indices = np.array(np.unravel_index(places, shape), index_type)
    for axis, entry in np.ndindex(indices.shape):
        line = indices[axis]
        for value in (-1, shape[axis], line[entry - 1], line[entry], line[entry] + 1):
            changed = indices.copy()
            changed[axis, entry] = value
            entries = list(map(tuple, changed.T))
            expected = entries == sorted(set(entries)) and 0 <= value < shape[axis]
            assert is_canonical_coo(device.xp, *device.upload([changed]), shape) == expected


def test_a_result_shares_no_memory_with_its_input():
    indptr, indices, values = np.array([0, 2]), np.array([0, 1]), np.ones(2)
    for x in (
        kernels.Csr(indptr, indices, values, (1, 2)),
        kernels.Coo(indices[None], values, (2,)),
    ):
        for result in (kernels.sparse_softmax(x), kernels.sparse_softmax_backward(x, x)):
            for array in (result.values, result.indices, getattr(result, "indptr", result.values)):
                assert not any(
                    np.shares_memory(array, given) for given in (indptr, indices, values)
                )


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_reusing_the_input_changes_neither_a_result_nor_its_gradient(index_type):
    indptr, indices = np.array([0, 2, 3], index_type), np.array([[0, 0, 1], [0, 2, 1]], index_type)
    values = np.zeros(3)
    csr = kernels.sparse_softmax(kernels.Csr(indptr, indices[1], values, (2, 3)))
    coo = kernels.sparse_softmax(kernels.Coo(indices, values, (2, 3)))
    indptr[:], indices[:], values[:] = 0, 0, 9
    gradients = [kernels.sparse_softmax_backward(y, [[4.0, 0, 0], [0, 1, 0]]) for y in (csr, coo)]
    assert [y.values.tolist() for y in (csr, coo)] == [[0.5, 0.5, 1]] * 2
    csr.indptr[:], csr.indices[:], coo.indices[:] = 0, 0, 0
    assert [dx.values.tolist() for dx in gradients] == [[1, -1, 0]] * 2
    assert (gradients[0].indptr.tolist(), gradients[0].indices.tolist()) == ([0, 2, 3], [0, 2, 1])
    assert gradients[1].indices.tolist() == [[0, 0, 1], [0, 2, 1]]
