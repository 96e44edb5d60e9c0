import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
from embank.rpc.shards import Cluster
from embank.torch import convert, lookup_all
from tests.client.torch.conversion.towers import LR, SGD, assert_same, batches, train, twins
from tests.harness.needs import needs_torch


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls to the shards, each to any number of them at once."""
    made = []
    for owner, name in (Cluster, "call"), (embank.changes.queue.ChangeQueue, "push"):
        method = getattr(owner, name)

        def counted(self, *args, method=method, name=name, **kwargs):
            if name == "push" or args[0] is embank.rpc.call.LOOKUP:
                made.append("push" if name == "push" else "lookup")
            return method(self, *args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    return made


def step(model, loss, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    optimizer.zero_grad()
    loss.backward()
    norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return norm


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_bags_with_every_setting_equal_pytorchs(dtype, client, where):
    bag = nn.EmbeddingBag(9, 4, mode="sum", padding_idx=2, include_last_offset=True, dtype=dtype)
    results = []
    for model in twins(client, bag.to(where)):
        weights = torch.tensor([1, 0.5, -2, 4], dtype=dtype, device=where, requires_grad=True)
        ids, offsets = (torch.tensor(own, device=where) for own in ([1, 2, 5, 1], [0, 3, 3, 4]))
        output = model(ids, offsets, per_sample_weights=weights)
        step(model, output.sum())
        results.append((output, weights.grad, model.state_dict()))
    loose = {"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    assert_close(results[1], results[0], check_device=False, **loose)
    assert client.tables() == ["model"]


def test_a_module_keeps_its_identity_its_hooks_and_its_shared_weight(client):
    def make():
        torch.manual_seed(0)
        model = nn.ModuleDict({"a": nn.Embedding(9, 4, sparse=True), "b": nn.EmbeddingBag(9, 4)})
        model["b"].weight = model["a"].weight
        model["again"] = model["a"]
        model["a"].register_forward_hook(lambda module, inputs, output: output * 2)
        return model, [model["a"], model["b"]]

    (plain, own), (model, aliases) = make(), make()
    plain["a"].sparse = False
    convert(model, client, optimizer={"b": SGD})
    assert client.tables() == ["model/a"]
    ids = torch.tensor([[1, 2], [2, 3]])
    for parent, (a, b) in (plain, own), (model, aliases):
        step(parent, (a(ids).sum(1) * b(ids)).sum(), clip=0.5)
    assert_same(model, plain)


def test_half_changes_the_output_and_not_the_table(client):
    plain, model = twins(client, nn.Embedding(9, 4))
    ids = torch.tensor([1, 2])
    assert_close(model.half()(ids), plain.half()(ids))
    assert_same(model, plain)
    # Libraries take a model's type from its first parameter.
    assert next(model.parameters()).dtype == torch.float16
    assert model.table.info().dtype == "float32"


def test_a_half_model_loses_none_of_many_lookups(client):
    zeros = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False).bfloat16()
    model = convert(zeros, client, optimizer=SGD, table_options={"dtype": "float32"})
    step(model, sum(model(torch.tensor([1])).float().sum() for _ in range(600)))
    assert model.table.read(1).item() == pytest.approx(-600 * LR)


def test_a_frozen_weight_stays_frozen_and_may_have_a_frozen_table(client):
    pretrained = nn.Sequential(nn.Embedding.from_pretrained(torch.randn(20, 4)), nn.Linear(4, 1))
    for name, rule in ("ruled", SGD), ("frozen", None):
        plain, model = twins(client, pretrained, optimizer=rule, name=name)
        train(plain)
        train(model)
        assert_same(model, plain)
    model.requires_grad_(True)
    with pytest.raises(embank.InvalidArgument, match="frozen"):
        train(model)


@needs_torch("2.6", "its own modules take none")
def test_nested_ids_give_pytorchs_result(client):
    ids = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([3])], layout=torch.jagged)
    plain, model = twins(client, nn.ModuleList([nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)]))
    assert_close(model[0](ids).values(), plain[0](ids).values())
    assert_close(model[1](ids), plain[1](ids))


def test_a_module_on_the_meta_device_starts_as_pytorchs_would(client):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(2000, 50, padding_idx=7), nn.Linear(50, 1))
    convert(model, client, optimizer=SGD, table_options={"shards": 1})
    model.to_empty(device="cpu")
    for module in model:
        module.reset_parameters()
    rows = model.state_dict()["0.weight"]
    assert not rows[7].any()
    assert abs(rows.mean()) < 0.02
    assert abs(rows.std() - 1) < 0.02
    assert 0 in model[0].table.info().rows_per_shard
    train(model)
    assert not torch.equal(model.state_dict()["0.weight"][:20], rows[:20])


def test_a_table_may_take_any_id(client):
    with pytest.warns(UserWarning, match="takes any id"):
        plain, model = twins(client, nn.EmbeddingBag(20, 4), table_options={"rows": None})
    for module in plain, model:
        step(module, module(batches()[0]).square().sum(), clip=0.1)
    assert_close(model(batches()[1]), plain(batches()[1]))
    step(model, model(torch.tensor([[2**60]])).sum())
    assert model.table.contains([2**60]).all()
    model.load_state_dict(model.state_dict())


class Fields(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.fields = nn.ModuleList(modules)


def test_a_step_makes_one_push_and_lookup_all_one_round_trip(client, calls):
    plain, model = twins(client, Fields(nn.Embedding(20 + n, 2 + n % 3) for n in range(26)))
    ids = torch.randint(20, (8, 26))

    def loss(model):
        return torch.cat(lookup_all(model.fields, ids.T), dim=1).square().sum()

    expected = step(plain, loss(plain), clip=1)
    calls.clear()
    assert_close(step(model, loss(model), clip=1), expected)
    assert calls == ["lookup", "push"]
    assert_same(model, plain)
    calls.clear()
    step(model, sum(module(ids[:, 0]).sum() for module in model.fields))
    assert calls == ["lookup"] * 26 + ["push"]


@pytest.mark.parametrize("is_one_batch", [True, False])
def test_lookup_all_equals_calling_each_module(is_one_batch, client, calls):
    modules = [
        nn.Embedding(9, 2, padding_idx=None if is_one_batch else 1),
        nn.EmbeddingBag(9, 3, mode="sum"),
        nn.EmbeddingBag(9, 3, mode="max", padding_idx=2),
        nn.Embedding(9, 4),  # The loss does not use it.
        nn.Embedding(9, 5).requires_grad_(False),
        nn.Linear(1, 1),
    ]
    modules[2].weight = modules[1].weight
    results = []
    for model in twins(client, Fields(modules)):
        weights = torch.tensor([1.0, 2, 3], requires_grad=True)
        bags = torch.tensor([1, 2, 1]), torch.tensor([0, 1])
        ids = torch.tensor([1, 4])
        inputs = [ids.view(2, 1), (*bags, weights), bags, ids, ids, torch.ones(1)]
        calls.clear()
        outputs = lookup_all(model.fields, inputs)
        lookups = list(calls)
        step(model, sum(output.square().sum() for output in outputs[:3] + outputs[4:]))
        unused = [parameter.grad is None for parameter in model.parameters()]
        results.append((outputs, weights.grad, unused, model.state_dict()))
    assert_close(results[1], results[0])
    assert lookups == ["lookup"]


def test_lookup_all_names_a_wrong_id_and_a_wrong_count(client):
    _, model = twins(client, Fields([nn.Embedding(9, 2), nn.Embedding(5, 2)]))
    with pytest.raises(embank.InvalidArgument, match=r"model/fields.1.*ids\[2\] is 7"):
        lookup_all(model.fields, torch.tensor([[1, 1, 7], [1, 1, 7]]))
    with pytest.raises(embank.InvalidArgument, match=r"ids\.T"):
        lookup_all(model.fields, torch.ones(3, 2, dtype=torch.long))


def torchrec_collection(is_weighted=False, device=None):
    torchrec = pytest.importorskip("torchrec")

    pooling = torchrec.PoolingType.SUM if is_weighted else torchrec.PoolingType.MEAN
    config = torchrec.EmbeddingBagConfig
    tables = [
        config(name="a", embedding_dim=4, num_embeddings=400, feature_names=["x", "y"]),
        config(name="b", embedding_dim=8, num_embeddings=9, feature_names=["y"], pooling=pooling),
    ]
    return torchrec.EmbeddingBagCollection(tables, is_weighted, device)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_torchrec_collection_makes_one_round_trip(is_weighted, client, calls):
    torchrec = pytest.importorskip("torchrec")

    results = []
    for model in twins(client, torchrec_collection(is_weighted)):
        weights = torch.arange(1.0, 8, requires_grad=True)
        features = torchrec.KeyedJaggedTensor(
            keys=["y", "other", "x"],
            values=torch.tensor([1, 2, 1, 900, 5, 6, 1]),
            lengths=torch.tensor([3, 0, 0, 1, 1, 2]),
            weights=weights,
        )
        calls.clear()
        pooled = model(features)
        lookups = list(calls)
        norm = step(model, pooled.values().square().sum(), clip=0.1)
        assert pooled.keys() == ["x", "y@a", "y@b"]
        results.append((pooled.to_dict(), norm, weights.grad, model.state_dict()))
    assert_close(results[1], results[0])
    assert lookups == ["lookup"]


def test_a_torchrec_collection_on_the_meta_device_starts_as_torchrecs_would(client):
    model = convert(torchrec_collection(device=torch.device("meta")), client, optimizer=SGD)
    rows, expected = (own.state_dict() for own in (model, torchrec_collection()))
    key = "embedding_bags.a.weight"
    assert_close(rows[key].aminmax(), expected[key].aminmax(), atol=0.002, rtol=0)
