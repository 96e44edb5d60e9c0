"""Shards that keep their tables on the GPU. Run with `--device cuda`."""

import numpy as np
import pytest
import torch

import embank
from tests.kernels.device_cases import whole_numbers

ROWS, DIM = 50, 8


@pytest.fixture(scope="module")
def client(device_name):
    if device_name == "cpu":
        pytest.skip("needs --device cuda; test_emulated.py runs it without a GPU")
    with (
        embank.LocalCluster(shards=2, device=device_name) as cluster,
        embank.connect(cluster.addresses, timeout=20) as client,
    ):
        yield client


@pytest.mark.parametrize("rows", [ROWS, None])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_training_follows_torch(client, mode, rows):
    rng = np.random.default_rng(0)
    optimizer = embank.optim.Adagrad(lr=0.1, initial_accumulator_value=0.1)
    table = client.create_table(f"{mode}-{rows}", rows=rows, dim=DIM, optimizer=optimizer)
    weight = torch.tensor(table.read(np.arange(ROWS)), requires_grad=True)
    reference = torch.optim.Adagrad([weight], lr=0.1, initial_accumulator_value=0.1)
    ids, offsets = rng.integers(0, ROWS, 200), np.arange(0, 200, 20)
    target, losses = rng.standard_normal((10, DIM), np.float32), []
    for _ in range(12):
        bags = table.embedding_bag(ids, offsets, mode=mode)
        client.push(bags.gradient(bags.values - target))
        losses.append(np.square(bags.values - target).sum())
        reference.zero_grad()
        arguments = torch.tensor(ids), weight, torch.tensor(offsets)
        pooled = torch.nn.functional.embedding_bag(*arguments, mode=mode)
        pooled.backward(pooled.detach() - torch.tensor(target))
        reference.step()
    assert losses[-1] < 0.9 * losses[0]
    np.testing.assert_allclose(table.read(np.arange(ROWS)), weight.detach(), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rprop_follows_torch_through_its_master(client, dtype):
    rng, ids = np.random.default_rng(0), np.arange(ROWS)
    options = {"optimizer": embank.optim.Rprop(), "init": embank.init.Constant(1.0)}
    table = client.create_table(dtype, rows=ROWS, dim=DIM, dtype=dtype, **options)
    weight = torch.ones(ROWS, DIM)
    reference = torch.optim.Rprop([weight])
    for gradient in whole_numbers(rng, (6, ROWS, DIM), np.float32):
        table.push(ids, gradient)
        weight.grad = torch.tensor(gradient)
        reference.step()
    served = weight.to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(table.read(ids).astype(np.float32), served)
    np.testing.assert_array_equal(
        table.state(ids)["step_size"], reference.state[weight]["step_size"]
    )


@pytest.mark.parametrize("kind", ["attention_bag", "candidate_softmax"])
def test_softmax_lookups_and_their_gradients_follow_torch(client, kind):
    rng = np.random.default_rng(0)
    options = {"optimizer": embank.optim.SGD(lr=1.0), "init": embank.init.Normal(std=1.0)}
    table = client.create_table(kind, rows=ROWS, dim=DIM, **options)
    ids = rng.integers(0, ROWS, (6, 40))
    weight = torch.tensor(table.read(np.arange(ROWS)), requires_grad=True)
    query = torch.tensor(rng.standard_normal((6, DIM), np.float32), requires_grad=True)
    expected = torch.softmax(0.5 * torch.einsum("bkd,bd->bk", weight[ids], query), dim=1)
    if kind == "attention_bag":
        expected = torch.einsum("bk,bkd->bd", expected, weight[ids])
    dy = rng.standard_normal(expected.shape, np.float32)
    expected.backward(torch.tensor(dy))

    lookup = getattr(table, kind)(query.detach().numpy(), ids, scale=0.5)
    np.testing.assert_allclose(lookup.values, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(lookup.input_gradient(dy), query.grad, atol=1e-5)
    client.push(lookup.gradient(dy))
    np.testing.assert_allclose(
        table.read(np.arange(ROWS)), weight.detach() - weight.grad, atol=1e-5
    )
