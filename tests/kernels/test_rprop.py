"""`rprop_` against `torch.optim.Rprop`, bit for bit."""

import numpy as np
import pytest
import torch

from embank_kernels import InvalidArgument, rprop_
from embank_kernels.dtypes import BFLOAT16, FLOAT16

LR = 0.01


def draw(shape, dtype, steps=40):
    """A weight, and gradients with zeros, runs of one sign, and products that underflow."""
    rng = np.random.default_rng(0)
    parts = 2 if np.dtype(dtype).kind == "c" else 1
    values = rng.standard_normal((steps + 1, *shape, parts)) + rng.choice([0, 3], (*shape, parts))
    values *= rng.choice([1, 1e-21, 1e-40], (*shape, parts)) * (rng.random(values.shape) > 0.1)
    values = (values @ [1, 1j] if parts == 2 else values[..., 0]).astype(dtype)
    return values[0, ...], [values[step + 1, ...] for step in range(steps)]


def first_state(weight):
    step = LR + LR * 1j if weight.dtype.kind == "c" else LR
    return [weight.copy(), np.zeros_like(weight), np.full_like(weight, step)]


def by_torch(weight, grads, **options):
    parameter = torch.tensor(weight, requires_grad=True)
    optimizer = torch.optim.Rprop([parameter], LR, **options)
    for grad in grads:
        parameter.grad = torch.tensor(grad)
        optimizer.step()
    state = optimizer.state[parameter]
    return [parameter.detach().numpy(), state["prev"].numpy(), state["step_size"].numpy()]


def assert_equal(arrays, expected):
    for got, want in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1001,), (3, 5, 7)])
@pytest.mark.parametrize(
    "options", [{}, {"etas": [0.3, 1.7], "step_sizes": (0.02, 0.5), "maximize": True}], ids=len
)
def test_steps_equal_torchs(device, dtype, shape, options):
    weight, grads = draw(shape, dtype)
    state = device.upload(first_state(weight))
    for grad in device.upload(grads):
        rprop_(state[0], grad, *state[1:], **options)
    assert_equal(device.download(state), by_torch(weight, grads, **options))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    "view",
    [lambda x: x[::2, 1:, ::-2], lambda x: x.T, lambda x: x[1, :, 4]],
    ids=["strided", "transposed", "column"],
)
def test_each_array_may_have_its_own_strides(device, dtype, view):
    whole, grads = draw((4, 5, 37), dtype, steps=5)
    weight, grads = view(whole).copy(), [view(grad).copy() for grad in grads]
    on_device, prev, step_size = device.upload([whole.copy(), *first_state(weight)[1:]])
    prev = device.xp.asfortranarray(prev)
    for grad in device.upload(grads):
        rprop_(view(on_device), grad, prev, step_size)
    view(whole)[...], *state = by_torch(weight, grads)
    assert_equal(device.download([on_device, prev.copy(), step_size]), [whole, *state])


def test_the_arrays_may_be_columns_of_one_buffer(device):
    weight, grads = draw((50,), "float32", steps=5)
    (buffer,) = device.upload([np.stack(first_state(weight), axis=1)])
    for grad in device.upload(grads):
        rprop_(buffer[:, 0], grad, buffer[:, 1], buffer[:, 2])
    assert_equal(device.download([buffer])[0].T, by_torch(weight, grads))


def test_gradients_that_are_not_finite_do_what_they_do_in_torch(device):
    weight = np.ones(4, np.float32)
    grads = np.float32([[1, np.nan, np.inf, np.inf], [np.nan, 1, 0, -1], [1, 1, 1, 1]])
    state = device.upload(first_state(weight))
    for grad in device.upload(list(grads)):
        rprop_(state[0], grad, *state[1:])
    assert_equal(device.download(state), by_torch(weight, grads))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_master_is_updated_in_float32_and_the_weight_is_its_rounding(device, dtype):
    weight, grads = draw((3, 35), dtype)
    start = weight.astype(np.float32)
    served, master, prev, step_size = device.upload([weight.copy(), *first_state(start)])
    for grad in device.upload(grads):
        rprop_(served, grad, prev, step_size, master=master)
    want = by_torch(start, [grad.astype(np.float32) for grad in grads])
    assert_equal(device.download([master, prev, step_size, served]), [*want, want[0].astype(dtype)])


def test_without_a_master_a_step_too_small_for_float16_is_lost(device):
    ones = np.ones(20, np.float32)
    weight, grad, prev, step = device.upload([ones.astype(FLOAT16), ones, ones * 0, ones * 1e-4])
    for _ in range(50):
        rprop_(weight, grad, prev, step, step_sizes=(0, 1e-4))
    assert_equal(device.download([weight, prev]), [ones.astype(FLOAT16), ones])


@pytest.mark.parametrize(
    "grad", [[1, -1], np.array([1.0, -1.0]), np.broadcast_to(np.float32([1, -1]), 2)]
)
def test_the_gradient_may_be_a_list_of_another_type_or_read_only(grad):
    weight, prev, step_size = first_state(np.zeros(2, np.float32))
    rprop_(weight, grad, prev, step_size)
    np.testing.assert_array_equal(weight, np.float32([-LR, LR]))


SHARED = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": [0.0] * 3}, "weight is a list"),
        ({"prev": None}, "prev is a NoneType"),
        ({"weight": np.zeros(3, int)}, "weight has type int64"),
        ({"grad": np.zeros(4, np.float32)}, r"grad has shape \(4,\)"),
        ({"grad": [1j, 0, 0]}, "must hold real numbers"),
        ({"step_size": np.ones(1, np.float32)}, r"step_size has shape \(1,\)"),
        ({"prev": np.zeros(3)}, "prev has type float64, but must be float32"),
        ({"prev": np.broadcast_to(np.float32(0), 3)}, "prev is read-only"),
        ({"prev": SHARED[1:], "step_size": SHARED[:3]}, "prev and step_size share memory"),
        (dict.fromkeys(["grad", "prev"], np.ones(3, np.float32)), "grad and prev share memory"),
        ({"master": np.zeros(3, np.float32)}, "float32 copy of a float16 or bfloat16"),
        ({"etas": (1.2, 0.5)}, r"0 < etas\[0\] < 1 < etas\[1\]"),
        ({"etas": 0.5}, "must be 2 numbers"),
        ({"step_sizes": (1, 0.5)}, r"step_sizes=\(1.0, 0.5\)"),
        ({"step_sizes": (0, np.nan)}, "finite"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_changes(changes, message):
    arrays = {name: np.ones(3, np.float32) for name in ("weight", "grad", "prev", "step_size")}
    with pytest.raises(InvalidArgument, match=message):
        rprop_(**{**arrays, **changes})
    assert all((array == 1).all() for array in arrays.values())
