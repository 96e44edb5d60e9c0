"""The modules' backward passes are the adjoints of their forward passes."""

import numpy as np
import pytest
import torch

import embank
import embank.torch
from tests.harness.memory import warm_peak_bytes
from tests.kernels.sparse.softmax_cases import assert_adjoint

ROWS, DIM = 9, 3  # Bags have DIM ids too, so that one input serves as weights and as queries.


def attention(table):
    module = embank.torch.AttentionBag(table)
    return module, lambda ids, query: module(query, ids)


def weighted(table):
    module = embank.torch.EmbeddingBag(table, mode="sum")
    return module, lambda ids, weights: module(ids, None, weights)


def embedding(table):
    module = embank.torch.Embedding(table)
    return module, lambda ids, factors: module(ids) * factors[..., None]


def own_negatives(table):
    module = embank.torch.SampledSoftmaxLoss(table, scale=0.7)
    return module, lambda ids, query: module(query, ids[:, 0], ids[:, 1:])


def shared_negatives(table):
    module = embank.torch.SampledSoftmaxLoss(table, scale=0.7)
    return module, lambda ids, query: module(query, ids[:, 0], ids[:, 1])


MODULES = [attention, weighted, embedding, own_negatives, shared_negatives]


@pytest.mark.parametrize("make", MODULES)
def test_backward_is_the_adjoint(client, make):
    rng, sgd = np.random.default_rng(0), embank.optim.SGD(lr=1.0)
    table = client.create_table("t", rows=ROWS, dim=DIM, dtype="float64", optimizer=sgd)
    module, call = make(table)
    ids = torch.tensor(rng.integers(0, ROWS, (4, DIM)))
    weight, weight_step = rng.standard_normal((2, ROWS, DIM))
    other, other_step = rng.standard_normal((2, 4, DIM))

    table.write(range(ROWS), weight)
    remote, leaf = embank.torch.Optimizer(module), torch.tensor(other, requires_grad=True)
    output = call(ids, leaf)
    dy = np.asarray(rng.standard_normal(tuple(output.shape)))
    output.backward(torch.tensor(dy))
    remote.step()
    d_weight = weight - table.read(range(ROWS))

    @torch.no_grad()
    def forward(weight, other):
        table.write(range(ROWS), weight)
        return call(ids, torch.tensor(other)).numpy()

    assert_adjoint(lambda x: forward(x, other), weight, weight_step, dy, d_weight)
    assert_adjoint(lambda x: forward(weight, x), other, other_step, dy, leaf.grad.numpy())


@pytest.mark.parametrize("make", MODULES)
def test_backward_takes_memory_by_the_entries_and_not_by_the_table(client, make):
    """NumPy's memory is traced. PyTorch's is not, but nothing could be sized by such ids."""
    table = client.create_table("t", dim=DIM, optimizer=embank.optim.SGD(lr=1.0))
    module, call = make(table)
    remote, ids = embank.torch.Optimizer(module), 2**62 - torch.arange(4 * DIM).reshape(4, DIM)

    def step():
        call(ids, torch.ones(4, DIM, requires_grad=True)).sum().backward()
        remote.step()

    assert warm_peak_bytes(step) < 1 << 20
    assert 4 <= table.info().rows <= ids.numel()
