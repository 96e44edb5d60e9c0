"""Rprop on real shards: PyTorch's bits, and worked values."""

import numpy as np
import pytest

import embank
from embank import optim
from embank.init import Constant
from tests.harness.reference_optimizers import RowByRow, exact_gradient


def zeros(client, optimizer, dtype="float64"):
    return client.create_table(
        "items", rows=2, dim=1, optimizer=optimizer, init=Constant(0), dtype=dtype
    )


def moves(table, gradients):
    """How row 0 moves in each push. For `None` the push holds another row instead."""
    values = [table.read(0).item()]
    for gradient in gradients:
        table.push([int(gradient is None)], [[1 if gradient is None else gradient]])
        values.append(table.read(0).item())
    return np.diff(values)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_200_updates_are_bit_equal_to_pytorch(client, dtype):
    ids = np.arange(7)
    dim = 21
    rng = np.random.default_rng(0)
    table = client.create_table("items", rows=7, dim=dim, optimizer=optim.Rprop(), dtype=dtype)
    model = RowByRow(table.read(ids), "Rprop")
    for _ in range(200):
        pushed = rng.choice(ids, 8)
        values = exact_gradient(rng, 8, dim) + np.arange(dim) // 7
        table.push(pushed, values)
        model.push(pushed, values)
    state = table.state(ids)
    np.testing.assert_array_equal(table.read(ids), model.read(), strict=True)
    for name in ("prev", "step_size"):
        np.testing.assert_array_equal(state[name], model.slot(name, ids), strict=True)
    assert state["step_size"].min() == np.array(1e-6, dtype)
    assert state["step_size"].max() == 50


@pytest.mark.parametrize(
    ("options", "gradients", "expected"),
    [
        ({}, [1, 1, 1, -1, 1], [-0.1, -0.12, -0.144, 0, -0.072]),
        ({"backtrack": True}, [1, 1, 1, -1, 1], [-0.1, -0.12, -0.144, 0.144, -0.072]),
        ({}, [1, 0, 1], [-0.1, 0, -0.1]),
        ({}, [1, None, 1], [-0.1, 0, -0.12]),
        ({"step_sizes": (0.2, 0.25)}, [1, 1, 1], [-0.2, -0.24, -0.25]),
        ({"step_sizes": (0, 0.05)}, [1], [-0.05]),
    ],
)
def test_worked_moves(client, options, gradients, expected):
    table = zeros(client, optim.Rprop(lr=0.1, **options))
    assert {name: slot.item() for name, slot in table.state(0).items()} == {
        "prev": 0,
        "step_size": 0.1,
    }
    np.testing.assert_allclose(moves(table, gradients), expected, atol=1e-15)


def test_denormal_gradients_and_products_are_kept(client):
    table = zeros(client, optim.Rprop(lr=0.1), "float32")
    np.testing.assert_allclose(moves(table, [1e-42, 1, 1e-42]), [-0.1, -0.12, -0.144], rtol=1e-6)
    assert table.state(0)["prev"] == np.float32(1e-42) > 0


def test_changing_lr_warns_and_points_to_step_sizes(client):
    table = zeros(client, optim.Rprop(lr=0.1))
    with pytest.warns(UserWarning, match="step_sizes"):
        table.set_hyperparameters(lr=0.5)
    np.testing.assert_allclose(moves(table, [1]), [-0.1])
    table.set_hyperparameters(step_sizes=(0, 0.01))
    np.testing.assert_allclose(moves(table, [1]), [-0.01])


@pytest.mark.filterwarnings("error")
def test_the_bounds_of_the_minibatch_recipe_follow_lr(client):
    table = zeros(client, optim.Rprop.minibatch(lr=0.1))
    np.testing.assert_allclose(moves(table, [1, 1, -1, 1, -1, 1]), [-0.1, -0.1, 0, -0.05, 0, -0.03])
    table.set_hyperparameters(lr=0.01)
    np.testing.assert_allclose(moves(table, [1, -1, 1, -1, 1]), [-0.01, 0, -0.005, 0, -0.003])


@pytest.mark.parametrize(
    "changes",
    [
        {"lr": -0.1},
        {"etas": (0, 1.2)},
        {"etas": (1, 1.2)},
        {"etas": (0.5, 1)},
        {"step_sizes": (-1, 1)},
        {"step_sizes": (2, 1)},
    ],
    ids=str,
)
def test_a_schedule_cannot_leave_what_the_constructor_requires(client, changes):
    with pytest.raises(embank.InvalidArgument, match=f"Rprop requires .*{next(iter(changes))}"):
        zeros(client, optim.Rprop()).set_hyperparameters(**changes)
