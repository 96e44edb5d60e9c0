"""The modules against PyTorch's own, forward and backward."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import embank
import embank.torch as remote
from embank import optim
from tests.client.torch.tables import (
    DIM,
    ROWS,
    assert_stepped,
    new_table,
    rows_of,
    updates,
    weight_of,
)


def assert_same_backward(module, got, expected, weight, inputs=()):
    assert_close(got, expected, rtol=1e-4, atol=1e-5)
    grad = torch.randn_like(expected)
    weight.grad, *wanted = torch.autograd.grad(expected, [weight, *inputs], grad)
    got.backward(grad)
    assert_close([given.grad for given in inputs], wanted, rtol=1e-4, atol=1e-5)
    remote.Optimizer(module).step()
    assert_stepped(module.table, weight)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_model_follows_one_with_a_sparse_embedding_bag_for_100_steps(client, where, name):
    bag, head = nn.EmbeddingBag(50, 8, sparse=True).to(where), nn.Linear(8, 3).to(where)
    moved = remote.EmbeddingBag.from_torch(bag, client, "t", optimizer=getattr(optim, name)(lr=0.1))
    local, ours = nn.ModuleList([bag, head]), nn.ModuleList([moved, copy.deepcopy(head)])
    make = getattr(torch.optim, name)
    runs = [
        (local, [make(local.parameters(), lr=0.1)]),
        (ours, [make(ours.parameters(), lr=0.1), remote.Optimizer(ours)]),
    ]
    for _ in range(100):
        ids = torch.randint(50, (40,), device=where)
        offsets = torch.tensor([0, 3, 3, 10, 22, 31], device=where)
        losses = []
        for model, optimizers in runs:
            loss = functional.cross_entropy(model[1](model[0](ids, offsets)), ids[offsets] % 3)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert_close(moved.to_torch().weight, bag.weight.cpu(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -1}, {"include_last_offset": True}])
def test_embedding_bag_equals_pytorch(client, where, mode, options):
    bag = remote.EmbeddingBag(new_table(client), mode=mode, **options)
    weight = weight_of(bag.table, where)
    ids = torch.tensor([3, 19, 3, 7, 19, 0], device=where, dtype=torch.int32)
    offsets = torch.tensor([0, 2, 2, 6], device=where, dtype=torch.int32)
    expected = functional.embedding_bag(ids, weight, offsets, mode=mode, **options)
    assert_same_backward(bag, bag(ids, offsets), expected, weight)


def test_per_sample_weights_get_their_gradient(client, where):
    bag = remote.EmbeddingBag(new_table(client), mode="sum", padding_idx=1)
    weight, ids = weight_of(bag.table, where), torch.randint(4, (5, 3), device=where)
    shares = torch.randn(5, 3, device=where, requires_grad=True)
    expected = (weight[ids] * (shares * (ids != 1))[..., None]).sum(1)
    got = bag(ids, per_sample_weights=shares).mul_(1)
    assert_same_backward(bag, got, expected, weight, [shares])


@pytest.mark.parametrize("shape", [(), (0,), (2, 3, 4)])
@pytest.mark.parametrize("padding", [None, 2])
def test_embedding_gives_rows_and_zeros_at_padding(client, where, shape, padding):
    embedding = remote.Embedding(new_table(client), padding_idx=padding)
    weight, ids = weight_of(embedding.table, where), torch.randint(4, shape, device=where)
    expected = weight[ids] if padding is None else weight[ids] * (ids != padding)[..., None]
    assert_same_backward(embedding, embedding(ids).mul_(1), expected, weight)


def test_attention_equals_the_dense_formula(client, where):
    attention = remote.AttentionBag(new_table(client), scale=0.7, padding_idx=0)
    weight = weight_of(attention.table, where)
    ids = torch.tensor([[1, 0, 5], [2, 2, 9]], device=where)
    query = torch.randn(2, DIM, device=where, requires_grad=True)
    scores = 0.7 * (weight[ids] * query[:, None]).sum(2)
    expected = (scores.masked_fill(ids == 0, -torch.inf).softmax(1)[..., None] * weight[ids]).sum(1)
    assert_same_backward(attention, attention(query, ids), expected, weight, [query])


@pytest.mark.parametrize("shape", [(6,), (5, 6)], ids=["shared", "own"])
@pytest.mark.parametrize(("remove", "reduction"), [(True, "mean"), (False, "sum"), (True, "none")])
def test_sampled_softmax_equals_cross_entropy(client, where, shape, remove, reduction):
    options = {"scale": 2.0, "remove_accidental_hits": remove, "reduction": reduction}
    loss = remote.SampledSoftmaxLoss(new_table(client), **options)
    weight = weight_of(loss.table, where)
    query = torch.randn(5, DIM, device=where, requires_grad=True)
    positives, negatives = torch.arange(5, device=where), torch.randint(6, shape, device=where)
    log_q = torch.rand(ROWS, device=where).log()
    ids = torch.cat([positives[:, None], negatives.expand(5, 6)], 1)
    hits = (ids == ids[:, :1]) & (torch.arange(7, device=where) > 0)
    assert hits.any()
    logits = 2 * (weight[ids] * query[:, None]).sum(2) - log_q[ids]
    logits = logits.masked_fill(hits & remove, -torch.inf)
    expected = functional.cross_entropy(logits, positives * 0, reduction=reduction)
    chances = {"positive_log_q": log_q[positives], "negative_log_q": log_q[negatives]}
    got = loss(query, positives, negatives, **chances)
    assert_same_backward(loss, got, expected, weight, [query])


def test_features_and_modules_that_share_a_table_make_one_summed_update(client, where):
    table = new_table(client, optimizer=optim.Adagrad(lr=0.5))
    other = new_table(client, "other")
    bags = remote.EmbeddingBagCollection({"a": table, "b": client.table("items"), "c": other})
    single = remote.Embedding(table)
    weight, other_weight = weight_of(table, where), weight_of(other, where)
    ids, offsets = torch.arange(ROWS, device=where), torch.tensor([0, 5], device=where)
    shares = torch.rand(ROWS, device=where)
    pooled = bags({"a": (ids, offsets), "b": (ids, offsets, shares), "c": ids.view(2, -1)})
    expected = {
        "a": functional.embedding_bag(ids, weight, offsets, mode="sum"),
        "b": functional.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=shares),
        "c": other_weight.view(2, -1, DIM).sum(1),
    }
    assert_close(pooled, expected)
    (sum(pooled.values()).square().sum() + single(ids).sum()).backward()
    (sum(expected.values()).square().sum() + weight.sum()).backward()
    optimizer = remote.Optimizer([bags, single])
    optimizer.step()
    torch.optim.Adagrad([weight], lr=0.5).step()
    assert [group["table"] for group in optimizer.param_groups] == ["items", "other"]
    assert updates(table) == 1
    assert_close(rows_of(table, where), weight.detach())
    assert_close(torch.tensor(table.state(range(ROWS))["sum"]), weight.grad.cpu() ** 2)
    assert_stepped(other, other_weight)


def test_a_prefetched_lookup_trains_as_a_plain_one(client, where):
    bag = remote.EmbeddingBag(new_table(client), mode="sum")
    weight, ids = weight_of(bag.table, where), torch.randint(ROWS, (5, 3), device=where)
    shares = torch.randn(5, 3, device=where, requires_grad=True)
    expected = (weight[ids.clone()] * shares[..., None]).sum(1)
    ahead = bag.prefetch(ids, per_sample_weights=shares)
    ids.zero_()
    with pytest.raises(embank.InvalidArgument, match="call that module"):
        remote.EmbeddingBag(bag.table)(ahead)
    with pytest.raises(embank.InvalidArgument, match="goes alone"):
        bag(ahead, ids)
    assert_same_backward(bag, bag(ahead), expected, weight, [shares])
    with pytest.raises(embank.InvalidArgument, match="has been used"):
        bag(ahead)


def test_every_module_prefetches(client, where):
    table, ids = new_table(client), torch.randint(ROWS, (3, 2), device=where)
    query = torch.randn(3, DIM, device=where)
    for module, inputs in [
        (remote.Embedding(table), [ids]),
        (remote.EmbeddingBagCollection({"a": table}), [{"a": (ids, None)}]),
        (remote.AttentionBag(table), [query, ids]),
        (remote.SampledSoftmaxLoss(table), [query, ids[:, 0], ids[0]]),
    ]:
        assert_close(module(module.prefetch(*inputs)), module(*inputs))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_tracked_without_grad(client, where, context):
    embedding = remote.Embedding(new_table(client))
    with context():
        rows = embedding(torch.arange(ROWS, device=where))
    assert not rows.requires_grad
    assert_close(rows, rows_of(embedding.table, where))


@pytest.mark.parametrize("frozen", ["module", "table", "only the query is asked for"])
def test_a_query_gets_its_gradient_while_the_table_gets_none(client, where, frozen):
    table = new_table(client, optimizer=None if frozen == "table" else optim.SGD(lr=1.0))
    attention, rows = remote.AttentionBag(table, scale=1.0), rows_of(table, where)
    attention.requires_grad_(frozen != "module")
    query = torch.randn(1, DIM, device=where, requires_grad=True)
    (expected,) = torch.autograd.grad(((query @ rows.T).softmax(1) @ rows).sum(), query)
    pooled = attention(query, torch.arange(ROWS, device=where)[None])
    pooled.sum().backward(inputs=None if frozen in ("module", "table") else [query])
    remote.Optimizer([attention, remote.Embedding(new_table(client, "other"))]).step()
    assert_close(query.grad, expected)
    assert updates(table) == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_weights_move_in_and_out_unchanged(client, where, dtype):
    options = {"mode": "sum", "padding_idx": 3, "include_last_offset": True}
    original = nn.EmbeddingBag(ROWS, DIM, dtype=dtype, device=where, **options)
    moved = remote.EmbeddingBag.from_torch(original, client, "items", optimizer=optim.SGD(lr=1.0))
    back = moved.to_torch()
    assert_close(back.weight, original.weight.cpu(), rtol=0, atol=0)
    assert {name: getattr(back, name) for name in options} == options
    pooled = moved(torch.tensor([[5]], device=where))
    assert_close(pooled, original.weight[5:6])
    pooled.sum().backward()
    remote.Optimizer(moved).step()
    assert_close(moved.to_torch().weight[5], original.weight[5].cpu() - 1)


@pytest.mark.filterwarnings("ignore:.*holds other weights")
def test_a_later_trainer_does_not_overwrite_the_moved_weights(client):
    first, second = nn.Embedding(ROWS, DIM, padding_idx=0), nn.Embedding(ROWS, DIM, padding_idx=0)
    for module in (first, second):
        moved = remote.Embedding.from_torch(module, client, "items", optimizer=optim.SGD())
    assert_close(moved.to_torch().weight, first.weight)
    assert client.create_table("items", rows=ROWS, dim=DIM, optimizer=optim.SGD()).dim == DIM
    with pytest.raises(embank.AlreadyExists):
        remote.Embedding.from_torch(second, client, "items", optimizer=optim.SGD(), exist_ok=False)


def test_raw_ids_train_as_rows_of_their_own(client, where):
    table = client.create_table("raw", dim=1, optimizer=optim.SGD(lr=1.0))
    embedding, ids = remote.Embedding(table), torch.tensor([-(2**63), 0, 2**63 - 1], device=where)
    before, grad = embedding(ids), torch.tensor([[1.0], [2.0], [3.0]], device=where)
    before.backward(grad)
    remote.Optimizer(embedding).step()
    assert_close(embedding(ids), before - grad)
    with pytest.raises(embank.InvalidArgument, match=r"use table\.scan"):
        embedding.to_torch()


@pytest.mark.filterwarnings("ignore:a copy of a module shares")
def test_modules_hold_no_state_and_copies_share_the_table(client):
    model = nn.Sequential(remote.EmbeddingBag(new_table(client)), nn.Linear(DIM, 1))
    assert list(model.state_dict()) == ["1.weight", "1.bias"]
    assert len(list(model.parameters())) == 2
    assert copy.deepcopy(model)[0].table is model[0].table
    assert 'table "items"' in repr(model)
    with pytest.raises(embank.InvalidArgument, match=r"client\.save"):
        pickle.dumps(model)


def test_a_compiled_model_trains(client):
    bag = remote.EmbeddingBag(new_table(client))
    weight, ids = weight_of(bag.table), torch.tensor([[1, 2], [2, 3]])
    compiled = torch.compile(nn.Sequential(bag, nn.Tanh()), backend="eager")
    assert_same_backward(bag, compiled(ids), weight[ids].mean(1).tanh(), weight)


def test_bad_input_is_named(client):
    table = new_table(client)
    ids = torch.tensor([1, 2])
    query = torch.zeros(2, DIM)
    bags, loss = remote.EmbeddingBagCollection({"a": table}), remote.SampledSoftmaxLoss(table)
    bounded = nn.EmbeddingBag(2, 2, max_norm=1.0)
    for call, message in [
        (lambda: remote.EmbeddingBag("items"), "must be a Table"),
        (lambda: remote.EmbeddingBag(table, mode="avg"), "mode is 'avg'"),
        (lambda: remote.Embedding(table, padding_idx=ROWS), "padding_idx is 20"),
        (lambda: remote.Embedding(table, padding_idx=0)(ids * 10), r"ids\[1\] is 20"),
        (lambda: remote.Embedding(table)(ids / 2), "must be integers"),
        (lambda: remote.Embedding(table)(ids.to_sparse()), "take dense tensors"),
        (lambda: remote.EmbeddingBagCollection({}), "must map features"),
        (lambda: bags({"b": ids[None]}), "feature 'b': it is not one of 'a'"),
        (lambda: bags({"a": ids}), "feature 'a'.*need offsets"),
        (lambda: remote.AttentionBag(table)(query), "ids"),
        (lambda: remote.SampledSoftmaxLoss(table, reduction="max"), "reduction is 'max'"),
        (lambda: loss(query[0], ids, ids), r"query has shape \(4,\)"),
        (lambda: loss(query, ids[:1], ids), "positives has shape"),
        (lambda: loss(query, ids, ids[None]), "negatives has shape"),
        (lambda: loss(query, ids, ids, negative_log_q=torch.zeros(3)), "must broadcast"),
        (lambda: loss(query, ids, ids, positive_log_q=(ids - 1).log()), r"log_q\[0\] is -inf"),
        (lambda: remote.EmbeddingBag.from_torch(bounded, client, "b", optimizer=None), "max_norm"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            call()


def test_without_pytorch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import embank; import embank.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'embank[torch]'" in result.stderr


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_a_module_made_in_another_mode_does_not_spoil_its_tables_training(client, mode):
    rule, zero = embank.optim.SGD(lr=1.0), embank.init.Constant(0)
    table = client.create_table("modes", rows=2, dim=1, optimizer=rule, init=zero)
    with mode():
        first = embank.torch.EmbeddingBag(table)
    second = embank.torch.EmbeddingBag(table)
    optimizer = embank.torch.Optimizer([first, second])
    second(torch.tensor([[1]])).sum().backward()
    optimizer.step()
    assert table.read([0, 1]).tolist() == [[0], [-1]]


@pytest.mark.parametrize("ids", [[[0, 1], [2, 0]], [[1]], 0])
def test_a_pretrained_padding_row_is_given_and_not_trained(client, where, ids):
    plain = nn.Embedding.from_pretrained(torch.randn(ROWS, DIM, device=where), False, padding_idx=0)
    moved = remote.Embedding.from_torch(plain, client, "items", optimizer=optim.SGD(lr=1.0))
    assert_close(moved.to_torch().weight, plain.weight.cpu())
    ids = torch.tensor(ids, device=where)
    assert_close(remote.Embedding(moved.table, padding_idx=0, zero_padding=False)(ids), plain(ids))
    assert_same_backward(moved, moved(ids), plain(ids), plain.weight)
