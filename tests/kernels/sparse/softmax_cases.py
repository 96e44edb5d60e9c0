"""What sparse softmax must do, wherever it runs. Subclasses give the `api` fixture.

`api` has `sparse_softmax` and `sparse_softmax_backward`, on arrays in host memory.
"""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

from embank_kernels import Coo, Csr, InvalidArgument
from embank_kernels.dtypes import FLOATS

INF, NAN = math.inf, math.nan
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
both_forms = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log"])


def random_coo(rng, sparse_dims=None, dense_dims=None):
    """Unsorted, with duplicates. Values are eighths, so duplicates add exactly in every type."""
    sparse_dims = rng.integers(1, 4) if sparse_dims is None else sparse_dims
    dense_dims = rng.integers(0, 3) if dense_dims is None else dense_dims
    sparse_shape = rng.choice([1, 2, 5, 40], sparse_dims).tolist()
    dense_shape = rng.choice([1, 2, 16], dense_dims).tolist()
    count = rng.integers(1, min(3 * math.prod(sparse_shape), 150) + 1)
    indices = np.stack([rng.integers(0, size, count) for size in sparse_shape])
    values = rng.integers(-24, 25, (count, *dense_shape)) / 8
    return Coo(indices, values, (*sparse_shape, *dense_shape))


def as_csr(x):
    """The same entries, with the columns of a row left in their order."""
    order = np.argsort(x.indices[0], kind="stable")
    indptr = np.searchsorted(x.indices[0][order], np.arange(x.shape[0] + 1))
    return Csr(indptr, x.indices[1][order], x.values[order], x.shape)


def indices_of(x):
    if isinstance(x, Coo):
        return x.indices
    return np.stack([np.repeat(np.arange(x.shape[0]), np.diff(x.indptr)), x.indices])


def as_torch(x):
    values = torch.tensor(x.values.astype(np.float64))
    indices = torch.tensor(indices_of(x), dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, x.shape, check_invariants=True).coalesce()


def dense_softmax(x, axis, log):
    """At the entries of a coalesced tensor, the dense softmax with minus infinity in the gaps."""
    index = tuple(x.indices())
    dense = torch.full(x.shape, -INF, dtype=torch.float64).index_put(index, x.values())
    return (torch.log_softmax if log else torch.softmax)(dense, axis)[index].numpy()


def dense_backward(y, dy, axis, log):
    """PyTorch's dense backward at the entries of `y`. `dy` has a value for each of them."""
    index, zeros = tuple(torch.tensor(indices_of(y))), torch.zeros(y.shape, dtype=torch.float64)
    dense_y = (zeros - INF if log else zeros).index_put(index, torch.tensor(y.values.astype(float)))
    dense_dy = zeros.index_put(index, torch.tensor(dy.astype(float)))
    backward = torch._log_softmax_backward_data if log else torch._softmax_backward_data
    return backward(dense_dy, dense_y, axis, torch.float64)[index].numpy()


def assert_close(actual, expected, dtype="float64"):
    tolerance = TOLERANCES[dtype]
    assert actual.dtype == FLOATS[dtype]
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=tolerance, atol=tolerance)


def assert_adjoint(forward, x, dx, dy, transposed):
    """`<dy, J dx> = <J^T dy, dx>`, with `J dx` from differences of the fourth order."""
    step = 1e-3
    near, far = (forward(x + h * dx) - forward(x - h * dx) for h in (step, 2 * step))
    directional = (8 * near - far) / (12 * step)
    assert np.vdot(transposed, dx) == pytest.approx(np.vdot(dy, directional), rel=1e-8, abs=1e-9)


def one_row(values):
    return Csr([0, len(values)], range(len(values)), values, (1, len(values)))


REFUSALS = [
    (Coo([[0, 1]], [1, 2], (3,)), "values has type int64, but must be one of float32"),
    (Csr([0, 1], [0], np.ones(1, np.int32), (1, 1)), "values has type int32"),
    (Coo([[0]], [1j], (3,)), "values has type complex128"),
    (Coo([[0, 1], [1, 4]], [1.0, 2.0], (2, 4)), r"indices\[1\]\[1\] is 4, but axis 1 .* 0 to 3"),
    (Coo([[0, -1]], [1.0, 2.0], (2,)), r"indices\[0\]\[1\] is -1"),
    (Coo(np.int32([[-(2**31)]]), [1.0], (2**40,)), r"is -2147483648, but axis 0"),
    (Coo([[0]], [1.0], (0,)), "has no indices"),
    (Coo([[0.5]], [1.0], (2,)), r"indices\[0, 0\] is 0.5"),
    (Coo([0, 1], [1.0, 2.0], (2,)), r"indices has shape \(2,\)"),
    (Coo([[0], [0]], [1.0], (2,)), r"indices has shape \(2, 1\)"),
    (Coo([[0, 1]], [1.0], (2,)), r"values has shape \(1,\), but must have shape \(2,\)"),
    (Coo([[0]], [[1.0]], (2, 3)), r"values has shape \(1, 1\), but must have shape \(1, 3\)"),
    (Coo([[0]], [1.0], (-2,)), r"shape\[0\] is -2"),
    (Coo([[0]], [1.0], (2.0,)), r"shape\[0\] is 2.0"),
    (Coo([[0]], [1.0], None), "shape is None"),
    (Csr([0, 1], [3], [1.0], (1, 3)), r"indices\[0\] is 3, but axis 1"),
    (Csr([0, 1], [-1], [1.0], (1, 3)), r"indices\[0\] is -1"),
    (Csr([0, 2, 1, 2], [0, 1], [1.0, 2.0], (3, 3)), r"indptr\[2\] is 1 after 2"),
    (Csr([1, 2], [0, 1], [1.0, 2.0], (1, 3)), r"indptr\[0\] is 1, but must be 0"),
    (Csr([0, 3], [0, 1], [1.0, 2.0], (1, 3)), r"indptr\[1\] is 3, but .* indices, 2"),
    (Csr([0, 1], [0], [1.0], (2, 3)), r"2 rows need shape \(3,\)"),
    (Csr([0, 1], [[0]], [1.0], (1, 3)), "must be 1-D"),
    (Csr([0, 1], [0], [[1.0]], (1, 3, 1)), "a Csr must have two dimensions"),
    (np.ones((2, 2)), "x is of type ndarray, but must be a Coo"),
    (scipy.sparse.csc_array(np.eye(2)), "x is of type csc_array"),
]


class SoftmaxCases:
    @both_forms
    @pytest.mark.parametrize("seed", range(12))
    def test_coo_matches_torch_sparse_along_every_axis(self, api, seed, log):
        rng = np.random.default_rng(seed)
        x = random_coo(rng)
        source = as_torch(x).requires_grad_()
        for axis in range(len(x.shape)):
            expected = (torch.sparse.log_softmax if log else torch.sparse.softmax)(source, axis)
            y = api.sparse_softmax(x, axis - len(x.shape) * (seed % 2), log)
            assert type(y) is Coo
            assert y.shape == x.shape
            np.testing.assert_array_equal(y.indices, source.indices())
            assert_close(y.values, expected.detach().coalesce().values().numpy())

            dy = replace(y, values=rng.standard_normal(y.values.shape))
            (expected_dx,) = torch.autograd.grad(expected, source, as_torch(dy))
            dx = api.sparse_softmax_backward(y, dy, axis, log)
            np.testing.assert_array_equal(dx.indices, y.indices)
            assert_close(dx.values, expected_dx.coalesce().values().numpy())

    @both_forms
    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("kind", [Coo, Csr])
    def test_matches_a_dense_softmax_with_minus_infinity_in_the_gaps(self, api, kind, dtype, log):
        rng = np.random.default_rng(1)
        for _ in range(6):
            x = random_coo(rng, 2, 1) if kind is Coo else as_csr(random_coo(rng, 2, 0))
            x = replace(x, values=x.values.astype(FLOATS[dtype]))
            source = as_torch(x)
            for axis in range(len(x.shape)):
                y = api.sparse_softmax(x, axis, log)
                assert type(y) is kind
                np.testing.assert_array_equal(indices_of(y), source.indices())
                assert_close(y.values, dense_softmax(source, axis, log), dtype)
                dy = rng.standard_normal(y.values.shape).astype(FLOATS[dtype])
                dx = api.sparse_softmax_backward(y, replace(y, values=dy), axis, log)
                assert type(dx) is kind
                assert_close(dx.values, dense_backward(y, dy, axis, log), dtype)

    @both_forms
    @pytest.mark.parametrize("kind", [Coo, Csr])
    def test_backward_is_the_adjoint(self, api, kind, log):
        rng = np.random.default_rng(2)
        for _ in range(3):
            given = random_coo(rng) if kind is Coo else as_csr(random_coo(rng, 2, 0))
            pattern = api.sparse_softmax(given)
            x, dx, dy = rng.standard_normal((3, *pattern.values.shape))
            for axis in range(len(given.shape)):

                def forward(values, pattern=pattern, axis=axis):
                    return api.sparse_softmax(replace(pattern, values=values), axis, log).values

                y, gradient = (replace(pattern, values=array) for array in (forward(x), dy))
                transposed = api.sparse_softmax_backward(y, gradient, axis, log).values
                assert_adjoint(forward, x, dx, dy, transposed)

    def test_a_stored_zero_takes_part_and_a_gap_does_not(self, api):
        y = api.sparse_softmax(Coo([[0, 0], [0, 2]], [0.0, math.log(3)], (1, 5)))
        assert_close(y.values, [0.25, 0.75])

    @pytest.mark.parametrize("kind", [Coo, Csr])
    def test_duplicates_are_summed_first_and_the_input_is_not_changed(self, api, kind):
        x = Coo(np.array([[0, 0, 0], [2, 0, 2]]), np.array([1.0, 3.0, 2.0]), (1, 3))
        x = x if kind is Coo else as_csr(x)
        y = api.sparse_softmax(x)
        assert indices_of(y).tolist() == indices_of(x)[:, 1:].tolist() == [[0, 0], [0, 2]]
        assert_close(y.values, [0.5, 0.5])
        assert x.values.tolist() == [1, 3, 2]
        assert y.values.flags.writeable

    @both_forms
    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("axis", [0, 1])
    def test_values_that_are_not_finite_stay_in_their_group(self, api, axis, dtype, log):
        groups = [[0, -INF], [-INF, -INF], [1, 1], [NAN, 1], [2, 2], [INF, 1], [-INF, 5]]
        expected = [[1, 0], [NAN, NAN], [0.5, 0.5], [NAN, NAN], [0.5, 0.5], [NAN, NAN], [0, 1]]
        values, expected = (np.array(a).T if axis == 0 else np.array(a) for a in (groups, expected))
        expected = torch.tensor(expected).log().numpy() if log else expected
        values, rows = values.astype(FLOATS[dtype]), np.arange(len(values))
        x = Coo(np.indices(values.shape).reshape(2, -1), values.reshape(-1), values.shape)
        for form in (x, as_csr(x), Coo(rows[None], values, values.shape)):
            y = api.sparse_softmax(form, axis, log)
            assert_close(y.values.reshape(values.shape), expected, dtype)
            dx = api.sparse_softmax_backward(y, np.ones(values.shape), axis, log)
            assert np.isnan(dx.values.astype(float)).sum() == 6

    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("sign", [1, -1])
    def test_large_values_do_not_overflow(self, api, sign, dtype):
        x = one_row(np.array([sign * 1e4, sign * 1e4, -2e4], FLOATS[dtype]))
        assert_close(api.sparse_softmax(x).values, [0.5, 0.5, 0], dtype)
        expected = [-math.log(2), -math.log(2), -2e4 - sign * 1e4 - math.log(2)]
        assert_close(api.sparse_softmax(x, log=True).values, expected, dtype)

    @pytest.mark.parametrize(
        "x",
        [
            Coo([[], []], [], (3, 4)),
            Coo([], [], (0, 0)),
            Coo(np.empty((1, 0), int), np.empty((0, 4)), (3, 4)),
            Coo([[1]], np.empty((1, 0)), (3, 0)),
            Csr([0, 0, 0], [], [], (2, 4)),
            Csr([0], [], [], (0, 4)),
        ],
    )
    @pytest.mark.parametrize("axis", [0, 1])
    def test_no_entries_in_no_entries_out(self, api, x, axis):
        y = api.sparse_softmax(x, axis)
        for result in (y, api.sparse_softmax_backward(y, y, axis)):
            assert type(result) is type(x)
            assert result.shape == x.shape
            assert result.values.shape == np.shape(x.values)

    @pytest.mark.parametrize("size", [2**40, 2**63 - 1])
    @pytest.mark.parametrize("dims", [2, 4])
    def test_cost_ignores_the_shape(self, api, size, dims):
        top = size - 1
        x = Coo([[top, 0, top]] * (dims - 1) + [[top, top, 7]], np.zeros(3), (size,) * dims)
        y = api.sparse_softmax(x)
        assert y.indices.tolist() == [[0, top, top]] * (dims - 1) + [[top, 7, top]]
        assert_close(y.values, [1, 0.5, 0.5])
        assert_close(api.sparse_softmax(x, 0).values, [0.5, 1, 0.5] if dims == 2 else [1, 1, 1])
        dy = Coo([[top, 5]] * dims, [4.0, 9.0], x.shape)
        assert_close(api.sparse_softmax_backward(y, dy).values, [0, -1, 1])

    def test_csr_may_be_wider_than_memory(self, api):
        x = Csr([0, 2, 3], [2**40 - 1, 3, 3], np.zeros(3), (2, 2**40))
        assert_close(api.sparse_softmax(x, 0).values, [0.5, 1, 0.5])

    def test_coo_may_have_no_sparse_dimensions(self, api):
        x = Coo(np.empty((0, 2), int), [[1.0, 0.0], [0.0, 1.0]], (2,))
        y = api.sparse_softmax(x)
        assert_close(y.values, [[0.5, 0.5]])
        assert_close(api.sparse_softmax_backward(y, [4.0, 0.0]).values, [[1, -1]])

    @both_forms
    @pytest.mark.parametrize("kind", [Coo, Csr])
    def test_a_gradient_of_any_pattern_is_read_at_the_entries(self, api, kind, log):
        rng = np.random.default_rng(3)
        for _ in range(5):
            x = random_coo(rng, 2, 1) if kind is Coo else random_coo(rng, 2, 0)
            y = api.sparse_softmax(x if kind is Coo else as_csr(x), 1, log)
            indices = np.stack([rng.integers(0, size, 60) for size in x.shape[:2]])
            other = Coo(indices, rng.standard_normal((60, *x.shape[2:])), x.shape)
            dense = as_torch(other).to_dense().numpy()
            expected = dense_backward(y, dense[tuple(indices_of(y))], 1, log)
            forms = [other, dense, dense.tolist()]
            if kind is Csr:
                forms.append(as_csr(other))
            for dy in forms:
                assert_close(api.sparse_softmax_backward(y, dy, 1, log).values, expected)
            nothing = Coo(indices[:, :0], other.values[:0], x.shape)
            assert not api.sparse_softmax_backward(y, nothing, 1, log).values.any()

    def test_the_result_of_backward_has_the_type_of_y(self, api):
        y = one_row(np.float32([0.5, 0.5]))
        for dy in ([[4, 0]], one_row(np.float64([4, 0])), one_row(np.float16([4, 0]))):
            assert_close(api.sparse_softmax_backward(y, dy).values, [1, -1], "float32")

    @pytest.mark.parametrize("index_type", [np.uint8, np.int16, np.int32, np.uint64])
    def test_arrays_may_be_strided_read_only_and_of_any_integer_type(self, api, index_type):
        indices = np.array([[0, 1], [0, 0], [1, 1]], index_type).T
        values = np.array([0.0, 9, 0, 9, 0, 9])[::2]
        indices.flags.writeable = values.flags.writeable = False
        y = api.sparse_softmax(Coo(indices, values, [np.int64(2), 2]))
        assert y.shape == (2, 2)
        assert_close(y.values, [0.5, 0.5, 1])

    @pytest.mark.parametrize("name", ["coo_array", "coo_matrix", "csr_array", "csr_matrix"])
    def test_scipy_arrays_are_taken(self, api, name):
        x = getattr(scipy.sparse, name)(np.array([[1.0, 0, 1], [0, 2, 0]]))
        y = api.sparse_softmax(x)
        assert type(y) is (Coo if name.startswith("coo") else Csr)
        assert_close(y.values, [0.5, 0.5, 1])
        dy = getattr(scipy.sparse, name)(np.array([[4.0, 1, 0], [0, 0, 0]]))
        assert_close(api.sparse_softmax_backward(y, dy).values, [1, -1, 0])

    @pytest.mark.parametrize(("x", "message"), REFUSALS)
    def test_a_bad_array_is_refused(self, api, x, message):
        with pytest.raises(InvalidArgument, match=message):
            api.sparse_softmax(x)
        with pytest.raises(InvalidArgument, match=r"^y\b"):
            api.sparse_softmax_backward(x, x)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"axis": 2}, r"axis is 2, but shape \(1, 2\) has axes -2 to 1"),
            ({"axis": -3}, "axis is -3"),
            ({"axis": 1.0}, "axis is 1.0, but must be an integer"),
            ({"log": "no"}, "log is 'no', but must be True or False"),
        ],
    )
    def test_a_bad_option_is_refused(self, api, options, message):
        x = one_row([0.5, 0.5])
        with pytest.raises(InvalidArgument, match=message):
            api.sparse_softmax(x, **options)
        with pytest.raises(InvalidArgument, match=message):
            api.sparse_softmax_backward(x, x, **options)

    @pytest.mark.parametrize(
        ("dy", "message"),
        [
            (np.ones(2), r"dy has shape \(2,\), but must have shape \(1, 2\)"),
            (one_row([1.0]), r"dy has shape \(1, 1\)"),
            (one_row([1, 2]), "dy: values has type int64"),
            (Coo([[0], [2]], [1.0], (1, 2)), r"dy: indices\[1\]\[0\] is 2"),
            (Coo([[0]], [[1.0, 2.0]], (1, 2)), "dy has 1 dense dimensions, but must have 0"),
            (np.ones((1, 2), complex), "dy has type complex128"),
        ],
    )
    def test_a_bad_gradient_is_refused(self, api, dy, message):
        with pytest.raises(InvalidArgument, match=message):
            api.sparse_softmax_backward(one_row([0.5, 0.5]), dy)
