"""Dense parameters on real shards, against one PyTorch parameter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embank
from embank import optim
from tests.harness.reference_optimizers import OPTIMIZERS, exact_gradient, optimizer_class

ELEMENTWISE = [case for case in OPTIMIZERS if case != "RowwiseAdagrad"]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("case", ELEMENTWISE)
def test_updates_and_state_equal_pytorchs(client, case):
    name, options = OPTIMIZERS[case]
    value = normal(7, 11, 101)
    rng = np.random.default_rng(1)
    parameter = client.create_parameter("head", value, optimizer=getattr(optim, name)(**options))
    tensor = torch.tensor(value, requires_grad=True)
    optimizer = optimizer_class(name)([tensor], **options)
    for grad in exact_gradient(rng, 4, *value.shape):
        parameter.push(grad)
        tensor.grad = torch.tensor(grad)
        optimizer.step()
    np.testing.assert_allclose(parameter.read(), tensor.detach(), rtol=1e-5, atol=1e-5)
    for slot, got in parameter.state().items():
        want = np.full(value.shape, 4) if slot == "step" else optimizer.state[tensor][slot].numpy()
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (10_007,), (2, 3, 4, 5), (1100, 1000)])
def test_any_shape_is_read_written_and_pushed(client, shape):
    value = normal(*shape)
    parameter = client.create_parameter("head", value, optimizer=optim.SGD(lr=1))
    np.testing.assert_array_equal(parameter.read(), value, strict=True)
    parameter.write(value * 4)
    parameter.push(value * 2)
    np.testing.assert_array_equal(client.parameter("head").read(), value * 2, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_the_values_type_is_kept_and_small_steps_add_up(client, dtype):
    parameter = client.create_parameter("head", np.ones(5, dtype), optimizer=optim.SGD(lr=2**-13))
    for _ in range(32):
        parameter.push(np.ones(5))
    np.testing.assert_array_equal(parameter.read(), np.full(5, 1 - 2**-8, dtype), strict=True)


def test_lists_and_strided_arrays_are_taken_and_the_result_is_the_callers(client):
    parameter = client.create_parameter("head", [[1, 2], [3, 4]], optimizer=optim.SGD(lr=1))
    parameter.push(np.float32([[1, 0], [2, 0]]).T)
    parameter.read()[:] = 9
    np.testing.assert_array_equal(parameter.read(), [[0, 0], [3, 4]])


def test_a_parameter_and_a_table_share_a_lookup_a_push_and_a_global_norm(client):
    optimizer = optim.SGD(lr=1, grad_clip=optim.ClipByGlobalNorm(1))
    parameter = client.create_parameter("head", np.zeros((1, 3), np.float32), optimizer=optimizer)
    table = client.create_table(
        "items", rows=4, dim=1, optimizer=optimizer, init=embank.init.Constant(0)
    )
    dense, rows = client.lookup(embank.Rows(parameter), embank.Rows(table, [2]))
    np.testing.assert_array_equal(dense.values, np.zeros((1, 3), np.float32), strict=True)
    gradient = dense.gradient([[1, 0, 0]]) + parameter.gradient([[2, 0, 0]])
    client.push(gradient, rows.gradient([[4]]))
    np.testing.assert_allclose(parameter.read(), [[-0.6, 0, 0]], rtol=1e-5)
    np.testing.assert_allclose(table.read(2), [-0.8], rtol=1e-5)


def test_a_schedule_changes_the_step_and_a_write_keeps_the_state(client):
    parameter = client.create_parameter("head", [0.0], optimizer=optim.SGD(lr=1, momentum=0.5))
    parameter.push([1])
    parameter.write([10])
    parameter.set_hyperparameters(lr=2)
    parameter.push([1])
    assert parameter.read() == 7


def test_a_prime_size_gets_no_padding_for_a_rule_to_divide_by(client):
    parameter = client.create_parameter("head", np.zeros(10_007), optimizer=optim.Adagrad(eps=0))
    parameter.push(np.ones(10_007))
    np.testing.assert_array_equal(parameter.read(), np.full(10_007, -0.01))


def test_one_creator_supplies_the_whole_first_value(client, cluster):
    def create(number):
        with embank.connect(cluster.addresses) as own:
            value = np.full(50_000, number, np.float32)
            return own.create_parameter("head", value, optimizer=optim.SGD()).read()

    with ThreadPoolExecutor(4) as pool:
        seen = np.unique(list(pool.map(create, [1, 2, 3, 4])))
    assert seen.tolist() in ([1], [2], [3], [4])
    np.testing.assert_array_equal(np.unique(create(5)), seen)


@pytest.mark.parametrize(
    ("shape", "optimizer", "message"),
    [((3, 2), optim.SGD(), "shape"), ((2, 3), optim.SGD(1), "lr")],
)
def test_another_shape_or_optimizer_is_another_parameter(client, shape, optimizer, message):
    client.create_parameter("head", normal(2, 3), optimizer=optim.SGD())
    with pytest.raises(embank.AlreadyExists, match=message):
        client.create_parameter("head", normal(*shape), optimizer=optimizer)


@pytest.mark.parametrize(
    ("value", "optimizer", "message"),
    [
        ([1.0], optim.RowwiseAdagrad(), "row"),
        ([1.0, np.nan], optim.SGD(), "finite"),
        ([], optim.SGD(), "must have elements"),
        ([1j], optim.SGD(), "complex"),
    ],
)
def test_what_cannot_be_a_parameter_is_refused_and_leaves_nothing(
    client, value, optimizer, message
):
    with pytest.raises(embank.InvalidArgument, match=message):
        client.create_parameter("head", value, optimizer=optimizer)
    with pytest.raises(embank.NotFound, match="head"):
        client.parameter("head")


@pytest.mark.parametrize("method", ["push", "write"])
@pytest.mark.parametrize(
    ("value", "message"),
    [(np.ones((3, 2)), r"\(2, 3\)"), (1.0, r"\(2, 3\)"), (np.full((2, 3), np.inf), "finite")],
)
def test_a_bad_push_or_write_changes_nothing(client, method, value, message):
    parameter = client.create_parameter("head", normal(2, 3), optimizer=optim.SGD())
    with pytest.raises(embank.InvalidArgument, match=message):
        getattr(parameter, method)(value)
    np.testing.assert_array_equal(parameter.read(), normal(2, 3))
