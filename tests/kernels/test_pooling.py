"""`embedding_bag` and its backward without a server, against PyTorch."""

import numpy as np
import pytest
import torch

import embank_kernels as kernels
from embank_kernels.dtypes import compute_type
from tests.kernels.device_cases import assert_same, each_dtype, whole_numbers

each_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])
WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3) - 20


class Pooling:
    """The public functions on host arrays, run on the device. Lists are passed as they are."""

    def __init__(self, device):
        self._device = device

    def forward(self, *arguments, **options):
        return self._device.download([self._call(kernels.embedding_bag, arguments, options)])[0]

    def backward(self, *arguments, **options):
        return self._device.download(self._call(kernels.embedding_bag_backward, arguments, options))

    def _call(self, function, arguments, options):
        def moved(x):
            return self._device.upload([x])[0] if isinstance(x, np.ndarray) else x

        return function(*map(moved, arguments), **{name: moved(x) for name, x in options.items()})


@pytest.fixture
def pooling(device):
    return Pooling(device)


def random_case(rng, mode, dtype):
    """Whole numbers, so that maxima tie and sums are exact."""
    rows, dim = rng.integers(1, 20), rng.choice([3, 8])
    options = {"mode": mode, "padding_idx": rng.choice([None, int(rng.integers(-rows, rows))])}
    if rng.random() < 0.3:
        ids, offsets = rng.integers(0, rows, rng.integers(1, 12, 2)), None
    else:
        bounds = np.cumsum([0, *rng.choice([0, 0, 1, 2, 5, 19], rng.integers(1, 9))])
        options["include_last_offset"] = last = rng.random() < 0.5
        ids, offsets = rng.integers(0, rows, bounds[-1]), bounds if last else bounds[:-1]
    if mode == "sum" and rng.random() < 0.5:
        options["per_sample_weights"] = whole_numbers(rng, ids.shape, np.float32)
    return whole_numbers(rng, (rows, dim), dtype), ids, offsets, options


def by_torch(weight, ids, offsets, options):
    """The result, and a function from its gradient to the weight's."""
    leaf = torch.tensor(weight.astype(float), requires_grad=True)
    options = {
        name: torch.tensor(x.astype(float)) if isinstance(x, np.ndarray) else x
        for name, x in options.items()
    }
    offsets = None if offsets is None else torch.tensor(offsets)
    out = torch.nn.functional.embedding_bag(torch.tensor(ids), leaf, offsets, **options)
    return out.detach().numpy(), lambda dy: torch.autograd.grad(out, leaf, torch.tensor(dy))[0]


@each_mode
@each_dtype
def test_random_bags_match_torch(pooling, mode, dtype):
    rng, real = np.random.default_rng(0), compute_type(dtype)
    for _ in range(25):
        weight, ids, offsets, options = random_case(rng, mode, dtype)
        expected, gradient_of = by_torch(weight, ids, offsets, options)
        got = pooling.forward(weight, ids, offsets, **options)
        assert got.dtype == dtype
        np.testing.assert_array_equal(got.astype(float), expected.astype(real).astype(dtype))

        dy = whole_numbers(rng, expected.shape, np.float64)
        touched, rows = pooling.backward(dy, weight, ids, offsets, **options)
        padding = options["padding_idx"]
        left_out = set() if padding is None else {padding % len(weight)}
        assert touched.tolist() == sorted(set(ids.flat) - left_out)
        assert rows.dtype == real
        expected_rows = gradient_of(dy).numpy()[touched]
        np.testing.assert_allclose(rows, expected_rows, rtol=0, atol=200 * np.finfo(real).eps)


@each_mode
def test_empty_bags_give_zeros_and_no_gradient(pooling, mode):
    bags = (WEIGHT, [2, 0, 0], [0, 1, 1, 3, 3])
    pair = WEIGHT[0] * (2 if mode == "sum" else 1)
    zeros = np.zeros(3, np.float32)
    assert_same(pooling.forward(*bags, mode=mode), np.stack([WEIGHT[2], zeros, pair, zeros, zeros]))
    dy = np.repeat([[1.0], [100], [3], [100], [100]], 3, axis=1)
    ids, rows = pooling.backward(dy, *bags, mode=mode)
    assert ids.tolist() == [0, 2]
    assert rows.tolist() == [[6.0 if mode == "sum" else 3.0] * 3, [1.0] * 3]


@each_mode
def test_no_bags_give_no_rows(pooling, mode):
    for bags in [([], []), (np.empty((0, 2), int), None)]:
        assert pooling.forward(WEIGHT, *bags, mode=mode).shape == (0, 3)
        ids, rows = pooling.backward(np.empty((0, 3)), WEIGHT, *bags, mode=mode)
        assert (ids.shape, rows.shape) == ((0,), (0, 3))
    zeros = np.zeros((2, 3), np.float32)
    assert_same(pooling.forward(WEIGHT, np.empty((2, 0), int), mode=mode), zeros)
    assert_same(pooling.forward(WEIGHT[:0], [], [0, 0], mode=mode), zeros)


def test_a_tie_sends_the_gradient_to_the_earliest_id(pooling):
    weight = np.array([[1, 5], [1, 7], [0, 7]], np.float32)
    ids, rows = pooling.backward([[10, 20]], weight, [[2, 1, 0]], mode="max")
    assert (ids.tolist(), rows.tolist()) == ([0, 1, 2], [[0, 0], [10, 0], [0, 20]])


@pytest.mark.parametrize("kind", ["int8", "uint8", "int32", "uint64"])
def test_ids_and_offsets_may_be_of_any_integer_type(pooling, kind):
    got = pooling.forward(WEIGHT, np.array([3, 1, 2], kind), np.array([0, 2], "int16"), mode="sum")
    assert_same(got, np.stack([WEIGHT[3] + WEIGHT[1], WEIGHT[2]]))


def test_arrays_may_be_strided_and_are_left_unchanged(device):
    given = [WEIGHT, np.array([[3, 0], [1, 1], [2, 0]]), np.arange(6.0).reshape(3, 2)]
    weight, ids, weights = there = device.upload([array.copy() for array in given])
    out = kernels.embedding_bag(weight[::-1, ::2], ids.T, mode="sum", per_sample_weights=weights.T)
    expected = (WEIGHT[::-1, ::2][given[1].T] * given[2].T[..., None]).sum(axis=1)
    assert_same(device.download([out])[0], expected.astype(np.float32))
    for got, array in zip(device.download(there), given, strict=True):
        assert_same(got, array)


LAST = {"include_last_offset": True}
WEIGHTS = {"mode": "sum", "per_sample_weights": np.ones(2)}


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("ids", "offsets", "options", "message"),
    [
        ([0, 4], [0], {}, r"ids\[1\] is 4, but the table has rows 0 to 3"),
        ([0] * 20 + [-1], [0], {"mode": "max"}, r"ids\[20\] is -1"),
        ([0, -1], [0], {"padding_idx": -1}, r"ids\[1\] is -1"),
        ([[0, 1], [2**62, 0]], None, {}, rf"ids\[1, 0\] is {2**62}"),
        (np.array([0, 2**63], "uint64"), [0], {}, rf"ids\[1\] is {2**63}.*fit in int64"),
        ([0, 1.5], [0], {}, r"ids\[1\] is 1.5, but ids must be integers"),
        (np.array([True]), [0], {}, "ids must be integers"),
        ([0, 1], [1], {}, r"offsets\[0\] is 1, but must be 0"),
        ([0, 1], [-1], {}, r"offsets\[0\] is -1, but must be 0"),
        ([0, 1], [0, 2, 1], {}, r"offsets\[2\] is 1 after 2"),
        ([0, 1], [0, -(2**63)], {}, "offsets must not decrease"),
        ([0, 1], [0, 3], {}, r"offsets\[1\] is 3, but there are only 2 ids"),
        ([0, 1], [0, 2**62, 2], LAST, "there are only 2 ids"),
        ([0, 1], [0, 1], LAST, "the last offset must be the number of ids, 2"),
        ([0, 1], [0], LAST, "the last offset must be the number of ids, 2"),
        ([], [], LAST, "include_last_offset needs at least one"),
        ([0, 1], [], {}, "there are 2 ids, but no offsets"),
        ([0, 1], None, {}, "1-D ids need offsets"),
        ([[0, 1]], [0], {}, "offsets must be None"),
        ([[[0]]], None, {}, "must be 1-D or 2-D"),
        ([0], [[0]], {}, r"offsets has shape \(1, 1\)"),
        ([0], [0], {"mode": "min"}, "must be one of sum, mean, max"),
        ([0], [0], {"padding_idx": 4}, "padding_idx is 4, but must be from -4 to 3"),
        ([0], [0], WEIGHTS, r"per_sample_weights has shape \(2,\), but must have shape \(1,\)"),
        ([0, 1], [0], {**WEIGHTS, "mode": "mean"}, 'needs mode "sum"'),
    ],
)
def test_wrong_bags_are_refused(pooling, direction, ids, offsets, options, message):
    gradient = [np.ones((1, 3))] if direction == "backward" else []
    with pytest.raises(kernels.InvalidArgument, match=message):
        getattr(pooling, direction)(*gradient, WEIGHT, ids, offsets, **options)
    assert_same(pooling.forward(WEIGHT, [[1]]), WEIGHT[1:2])


@pytest.mark.parametrize("weight", [np.ones(3), np.ones((3, 0)), np.ones((3, 2), int)])
def test_a_wrong_weight_is_refused(pooling, weight):
    with pytest.raises(kernels.InvalidArgument, match="must be 2-D, with columns, and one of"):
        pooling.forward(weight, [[0]])


def test_a_gradient_of_the_wrong_shape_is_refused(pooling):
    with pytest.raises(kernels.InvalidArgument, match=r"\(2, 3\), but must have shape \(1, 3\)"):
        pooling.backward(np.ones((2, 3)), WEIGHT, [[0]])


@each_mode
@pytest.mark.parametrize("count", [1, 3])
def test_results_share_no_memory_with_the_arguments(mode, count):
    """Bags of one, with sorted and distinct ids, could be answered with the arguments as given."""
    weight, grad_output = np.ones((2, count, 4), np.float32)
    ids, offsets = np.arange(count), np.arange(count)
    pooled = kernels.embedding_bag(weight, ids, offsets, mode=mode)
    gradient = kernels.embedding_bag_backward(grad_output, weight, ids, offsets, mode=mode)
    for result in (pooled, *gradient):
        assert not any(np.shares_memory(result, a) for a in (weight, grad_output, ids, offsets))
