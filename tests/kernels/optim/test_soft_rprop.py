"""SoftRprop on a real shard, against its formula. These run under CUDA's emulation too."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import embank
from embank import init, optim
from tests.harness.reference_optimizers import exact_gradient
from tests.harness.soft_rprop_model import SoftRpropModel

ROWS, DIM = 8, 19
ALL = np.arange(ROWS)
# Bounds that a dozen pushes reach.
RULE = optim.SoftRprop(lr=0.1, eta=1.5, beta=0.5, step_sizes=(0.09, 0.2))
each_form = pytest.mark.parametrize("rowwise", [False, True], ids=["elementwise", "rowwise"])
pytestmark = pytest.mark.parametrize("cluster", [1], indirect=True)


def make(client, optimizer, name="items", **options):
    first = init.Normal(std=0.1)
    return client.create_table(
        name, rows=ROWS, dim=DIM, optimizer=optimizer, init=first, seed=0, **options
    )


def pushes(count=12):
    """With repeated ids. Row 0 agrees with itself, row 1 alternates, and the last is left out."""
    rng = np.random.default_rng(0)
    for number in range(count):
        ids = np.array([0, 1, *rng.integers(2, ROWS - 1, 6)])
        values = exact_gradient(rng, len(ids), DIM)
        values[0], values[1] = 1, (-1) ** number
        values[:, -1] = 0  # This column never has a gradient.
        yield ids, values


def assert_agrees(table, model):
    rows = table.read(ALL)
    close = 1e-12 if rows.dtype == np.float64 else 5e-6
    rounding = float(ml_dtypes.finfo(rows.dtype).eps) / 2
    np.testing.assert_allclose(rows.astype(float), model.weight, rtol=close + rounding, atol=close)
    state = table.state(ALL)
    assert state.keys() == model.slots.keys()
    for name, slot in state.items():
        np.testing.assert_allclose(slot, model.slots[name], rtol=close, atol=close, err_msg=name)


@each_form
@pytest.mark.parametrize(
    ("dtype", "master"),
    [
        *((dtype, True) for dtype in ("float32", "float64", "float16", "bfloat16")),
        *((dtype, False) for dtype in ("float16", "bfloat16")),
    ],
)
def test_it_follows_the_formula_in_every_type(client, dtype, master, rowwise):
    rule = dataclasses.replace(RULE, rowwise=rowwise)
    table = make(client, rule, dtype=dtype, master_weights=master)
    table.write(ALL, table.read(ALL))  # A master copy starts with more digits than are served.
    model = SoftRpropModel(table.read(ALL), rule)
    for ids, values in pushes():
        table.push(ids, values)
        model.push(ids, values)
        assert_agrees(table, model)
        if not master:
            model.weight[:] = table.read(ALL)
    steps = model.slots["step_size"]
    assert (steps.min(), steps.max()) == rule.step_sizes


def test_new_hyperparameters_weight_decay_and_maximize_reach_it(client):
    rule = dataclasses.replace(RULE, maximize=True, weight_decay=0.5)
    table = make(client, rule, dtype="float64")
    model = SoftRpropModel(table.read(ALL), rule)
    for changes in ({}, {"eta": 1.1, "beta": 0.8, "step_sizes": (0.01, 0.12)}):
        table.set_hyperparameters(**changes)
        model.optimizer = dataclasses.replace(rule, **changes)
        for ids, values in pushes(4):
            table.push(ids, values)
            model.push(ids, values)
        assert_agrees(table, model)


@each_form
def test_the_scale_of_the_loss_changes_no_bit(client, rowwise):
    rule, results = dataclasses.replace(RULE, rowwise=rowwise), []
    for scale in (1, 2.0**-40, 2.0**40):
        table = make(client, rule, f"scaled-{scale}")
        for ids, values in pushes():
            table.push(ids, values * np.float32(scale))
        results.append(table.read(ALL))
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_with_an_eta_of_1_it_is_adagrad(client):
    soft = make(client, optim.SoftRprop(lr=0.3, eta=1), "soft")
    adagrad = make(client, optim.Adagrad(lr=0.3), "adagrad")
    for ids, values in pushes():
        client.push(soft.gradient(ids, values), adagrad.gradient(ids, values))
    np.testing.assert_allclose(soft.read(ALL), adagrad.read(ALL), atol=1e-5)


def test_a_dense_parameter_follows_the_formula_too(client):
    first = np.random.default_rng(1).normal(0, 0.1, (ROWS, DIM))
    parameter = client.create_parameter("head", first, optimizer=RULE)
    model = SoftRpropModel(first, RULE)
    for _, values in pushes():
        parameter.push(values)
        model.push(ALL, values)
    np.testing.assert_allclose(parameter.read(), model.weight, atol=1e-12)
    with pytest.raises(embank.InvalidArgument, match="row"):
        client.create_parameter("other", first, optimizer=optim.SoftRprop(rowwise=True))


def test_changing_lr_warns_and_names_what_to_change_instead(client):
    table = make(client, optim.SoftRprop())
    with pytest.warns(UserWarning, match="changing lr has no effect.*step_sizes"):
        table.set_hyperparameters(lr=0.01)


@pytest.mark.parametrize(
    "wrong",
    [{"lr": -1}, {"eta": 0.9}, {"beta": 1}, {"beta": -0.1}, {"step_sizes": (2, 1)}],
    ids=str,
)
def test_bad_hyperparameters_are_refused_at_first_and_later(client, wrong):
    message = f"SoftRprop requires .*{next(iter(wrong))}"
    with pytest.raises(embank.InvalidArgument, match=message):
        optim.SoftRprop(**wrong)
    with pytest.raises(embank.InvalidArgument, match=message):
        make(client, optim.SoftRprop()).set_hyperparameters(**wrong)
