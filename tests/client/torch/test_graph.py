"""Lookups in autograd's graph: what it keeps, second passes, second derivatives, recomputation."""

import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embank
import embank.torch as remote
from tests.client.torch.pairs import IDS, Pair
from tests.client.torch.tables import DIM, PLAIN, ROWS, new_table, rows_of
from tests.harness.needs import needs_torch

BAGS = torch.arange(2 * DIM).view(2, DIM)  # One input then serves as weights and as queries.
LOOKUPS = {  # How to make the module, and how to call it.
    "weights": (lambda t: remote.EmbeddingBag(t, mode="sum"), lambda m, x: m(BAGS, None, x)),
    "attention": (remote.AttentionBag, lambda m, x: m(x, BAGS)),
    "sampled": (remote.SampledSoftmaxLoss, lambda m, x: m(x, BAGS[:, 0], BAGS[:, 1:])),
    "split": (
        lambda t: remote.EmbeddingBagCollection({"a": t}),
        lambda m, x: m({"a": (BAGS, None, x)})["a"],
    ),
    "concatenated": (
        lambda t: remote.EmbeddingBagCollection({"a": t}),
        lambda m, x: m.concatenated({"a": (BAGS, None, x)}),
    ),
}


@pytest.fixture(params=LOOKUPS)
def look_up(request, client):
    """A function of weights or queries, with its `table` and `optimizer`."""
    make, call = LOOKUPS[request.param]
    module = make(table := new_table(client))

    def look_up(source):
        return call(module, source)

    look_up.table, look_up.optimizer = table, remote.Optimizer(module)
    return look_up


def new_source():
    return torch.linspace(-1, 1, 2 * DIM).view(2, DIM).requires_grad_()


@needs_torch("2.5", "a node cannot tell whether its graph is retained")
@pytest.mark.parametrize("kind", ["weights", "split", "concatenated"])
def test_a_kept_loss_holds_no_values_and_after_backward_no_ids(client, kind):
    table = client.create_table("wide", rows=ROWS, dim=512, optimizer=PLAIN)
    module, ids = LOOKUPS[kind][0](table), torch.randint(ROWS, (512, 8))
    optimizer, weights = remote.Optimizer(module), torch.ones(ids.shape, requires_grad=True)
    pool = {
        "weights": lambda: module(ids, None, weights),
        "split": lambda: module({"a": (ids, None, weights)})["a"],
        "concatenated": lambda: module.concatenated({"a": (ids, None, weights)}),
    }[kind]
    pool().sum().backward()
    optimizer.step()
    tracemalloc.start()
    try:
        total = sum(pool().sum() for _ in range(8))
        before_backward, _ = tracemalloc.get_traced_memory()
        total.backward()
        optimizer.zero_grad()
        after_backward, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    values_bytes = 512 * 512 * 4
    assert before_backward < 8 * values_bytes / 2
    assert before_backward - after_backward > 8 * ids.nbytes


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_a_second_backward_needs_retain_graph(look_up, wants_gradient):
    moves = []
    for passes in (1, 2):
        before = rows_of(look_up.table)
        output = look_up(new_source().requires_grad_(wants_gradient))
        for later in reversed(range(passes)):
            output.backward(torch.ones_like(output), retain_graph=bool(later))
        with pytest.raises(RuntimeError, match="through the graph a second time"):
            output.backward(torch.ones_like(output))
        look_up.optimizer.step()
        moves.append(rows_of(look_up.table) - before)
        look_up.table.write(range(ROWS), before.numpy())
    assert moves[0].any()
    assert_close(moves[1], 2 * moves[0])


@pytest.mark.parametrize("after", [torch.sum, lambda output: output.square().sum()])
def test_a_second_derivative_through_weights_or_queries_is_refused(look_up, after):
    source = new_source()
    (expected,) = torch.autograd.grad(after(look_up(source)), source)
    (grad,) = torch.autograd.grad(after(look_up(source)), source, create_graph=True)
    assert_close(grad, expected)
    with pytest.raises(RuntimeError, match=r"differentiate twice.*pool them in PyTorch"):
        (grad.square().sum() + source.sum()).backward()
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.functional.hessian(lambda x: after(look_up(x)), source)


def test_a_second_derivative_of_sparse_softmax_is_refused():
    x = torch.tensor([[1.0, 2.0]]).to_sparse().requires_grad_()
    y = remote.sparse_softmax(x)
    (grad,) = torch.autograd.grad(y, x, torch.tensor([[1.0, 3.0]]).to_sparse(), create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice through sparse_softmax"):
        torch.autograd.grad(grad, x, torch.ones(1, 2).to_sparse())


def test_a_gradient_penalty_reaches_the_table(client):
    def backward(model):
        rows = model[0](IDS)
        loss = model[1:](rows).sum()
        grads = torch.autograd.grad(loss, [rows, model[1].weight], create_graph=True)
        (loss + sum(grad.square().sum() for grad in grads)).backward()

    Pair(client).assert_trains_alike(backward)


def test_autograd_grad_and_backward_with_inputs_leave_the_table_alone(client):
    def backward(model):
        model(IDS).sum().backward(inputs=[model[1].weight])
        return torch.autograd.grad(model(IDS).sum(), model[1].bias)

    Pair(client).assert_trains_alike(backward)


@pytest.mark.filterwarnings("error", "ignore:`torch.cpu.amp.autocast")
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_collects_the_gradient_once(client, reentrant):
    def backward(model):
        factor = torch.tensor(2.0, requires_grad=True)
        checkpoint(lambda x: model(IDS) * x, factor, use_reentrant=reentrant).sum().backward()
        return factor.grad

    pair = Pair(client)
    for _ in range(2):
        pair.assert_trains_alike(backward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_with_updated_rows_is_warned_of(look_up, reentrant):
    def loss():
        return checkpoint(lambda x: look_up(x).sin(), new_source(), use_reentrant=reentrant).sum()

    with warnings.catch_warnings(action="error", category=UserWarning):
        loss().backward()
    overtaken = loss()
    look_up.table.push(range(ROWS), np.ones((ROWS, DIM)))
    with pytest.warns(UserWarning, match="outside the checkpointed function"):
        overtaken.backward()


def test_a_prefetched_lookup_cannot_be_recomputed(client):
    model = Pair(client).moved
    output = checkpoint(model, model[0].prefetch(IDS), use_reentrant=False)
    with pytest.raises(embank.InvalidArgument, match="finish it outside"):
        output.sum().backward()


def test_saved_tensor_hooks_change_nothing(client):
    def backward(model):
        with torch.autograd.graph.save_on_cpu():
            loss = model(IDS).sum()
        loss.backward()

    Pair(client).assert_trains_alike(backward)


def test_replicas_on_threads_add_up_as_under_data_parallel(client):
    pair = Pair(client, nn.EmbeddingBag(ROWS, DIM))
    replicas = [pair.moved[0]._replicate_for_data_parallel() for _ in IDS]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda bag, ids: bag(ids[None]).square().sum().backward(), replicas, IDS))
    pair.plain[0](IDS).square().sum().backward()
    pair.step()
