"""The collections against PyTorch's own `embedding_bag` or `embedding` for each feature."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import embank
import embank.torch as remote
from tests.client.torch.jagged import Jagged, as_jagged, jagged_class
from tests.client.torch.tables import DIM, ROWS, new_table, rows_of
from tests.client.torch.twins import FORMS, MODES, TABLES, Twins, given_as, joined


def nodes_of(*tensors):
    found, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and not hasattr(node, "variable"):
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(found)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_whole", [False, True], ids=["forward", "concatenated"])
@pytest.mark.parametrize("is_ahead", [False, True], ids=["at once", "prefetched"])
def test_any_features_in_any_order_train_as_in_pytorch(client, where, form, is_whole, is_ahead):
    twins = Twins(client, where)
    for names in [TABLES, reversed(TABLES), ["seen", "user"], ["tag"], TABLES]:
        bags = twins.batch(names)
        given = given_as(form, bags)
        given = twins.bags.prefetch(given) if is_ahead else given
        expected = twins.plain(bags)
        if is_whole:
            got = twins.bags.concatenated(given)
            assert nodes_of(got) == 1
        else:
            pooled = twins.bags(given)
            assert list(pooled) == list(bags if form == "dict" else expected)
            assert nodes_of(*pooled.values()) == 1
            got = joined({name: pooled[name].mul_(1) for name in expected})
        assert_close(got, joined(expected), rtol=1e-4, atol=1e-4)
        got.mul_(1).sin().sum().backward()
        joined(expected).sin().sum().backward()
        twins.step()


@pytest.mark.parametrize("form", FORMS[1:])
def test_other_keys_are_ignored_and_weights_get_their_gradient(client, where, form):
    twins = Twins(client, where, modes=dict.fromkeys(TABLES, "sum"))
    bags = twins.batch(["rated", "other", "user", "liked"])
    sizes = [len(ids) for ids, _ in bags.values()]
    ours = torch.randn(sum(sizes), device=where, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    with torch.no_grad():
        ahead = twins.bags.prefetch(as_jagged(bags, form, ours))
    got = twins.bags.concatenated(ahead)
    expected = joined(twins.plain(bags, dict(zip(bags, theirs.split(sizes), strict=True))))
    assert_close(got, expected)
    assert nodes_of(got) == 2
    got.sin().sum().backward()
    expected.sin().sum().backward()
    assert_close(ours.grad, theirs.grad)
    twins.step()


def test_only_the_weights_of_used_features_get_a_gradient(client, where):
    twins = Twins(client, where)
    bags = twins.batch()
    ours = {
        name: torch.randn(len(bags[name][0]), device=where, requires_grad=True)
        for name in ("user", "tag", "rated")
    }
    theirs = copy.deepcopy(ours)
    got = twins.bags({name: (*bag, ours.get(name)) for name, bag in bags.items()})
    expected = twins.plain(bags, theirs)
    assert_close(got, expected)
    for pooled in (got, expected):
        sum(pooled[name].sin().sum() for name in ("rated", "seen", "user")).backward()
    assert ours["tag"].grad is None
    assert_close(
        [ours[n].grad for n in ("user", "rated")], [theirs["user"].grad, theirs["rated"].grad]
    )
    twins.step()


@pytest.mark.parametrize("used", [["user"], ["rated"], ["seen", "tag"], ["liked", "user"]])
def test_an_unused_feature_gets_no_gradient_rather_than_zeros(client, where, used):
    """Adam would move a row on a gradient of zeros."""
    twins = Twins(client, where, "Adam", modes=MODES | {"rated": "max"})
    twins.bags.concatenated(twins.batch(size=60)).sum().backward()
    twins.ours.step()
    before = {name: rows_of(table) for name, table in twins.tables.items()}
    bags = twins.batch()
    pooled = twins.bags(bags)
    sum(pooled[name].sum() for name in used).backward()
    twins.ours.step()
    for name, table in twins.tables.items():
        moved = (rows_of(table) != before[name]).any(1).nonzero().flatten().tolist()
        ids = {id for own in used if TABLES[own] == name for id in bags[own][0].tolist()}
        assert set(moved) <= ids


@pytest.mark.parametrize("used", [["rated"], ["seen", "tag"], ["liked", "rated"]])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_used_features_train_beside_unused_ones_of_their_table(client, where, used, mode):
    twins = Twins(client, where, modes=MODES | {"rated": mode})
    bags = twins.batch()
    for pooled in (twins.bags(bags), twins.plain(bags)):
        sum(pooled[name].sin().sum() for name in used).backward()
    twins.step()


def test_features_may_differ_in_batch_size_but_not_for_concatenated(client, where):
    twins = Twins(client, where)
    bags = twins.batch(["seen", "user"], 3) | twins.batch(["liked"], 6)
    got, expected = twins.bags(twins.bags.prefetch(bags)), twins.plain(bags)
    assert_close(got, expected)
    for pooled in (got, expected):
        sum(tensor.sin().sum() for tensor in pooled.values()).backward()
    twins.step()
    assert twins.bags({}) == {}
    for given in (bags, {}):
        with pytest.raises(embank.InvalidArgument, match="one size for all"):
            twins.bags.concatenated(given)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("has_end", [False, True])
def test_offsets_and_2d_ids_mix(client, where, has_end, size):
    table = new_table(client)
    bags = remote.EmbeddingBagCollection({"a": table, "b": table}, include_last_offset=has_end)
    ids, rows = torch.randint(ROWS, (size, 3), device=where), rows_of(table, where)
    offsets = 3 * torch.arange(size + has_end, device=where)
    got = bags.concatenated({"a": (ids.flatten().int(), offsets), "b": ids + 0})
    assert_close(got, rows[ids].sum(1).repeat(1, 2))
    got.sum().backward()
    remote.Optimizer(bags).step()
    counts = ids.flatten().bincount(minlength=ROWS)[:, None]
    assert_close(rows_of(table, where), rows - 2 * counts)


@pytest.mark.parametrize(
    "types", [["float16"] * 2, ["bfloat16", "float16"], ["float64", "bfloat16", "float32"]]
)
def test_tensors_come_in_their_tables_types(client, where, types):
    tables = {f"t{n}": new_table(client, f"t{n}", dtype=name) for n, name in enumerate(types)}
    bags, ids = remote.EmbeddingBagCollection(tables), torch.tensor([[1], [4]], device=where)
    plain = {name: remote.Embedding(table) for name, table in tables.items()}
    expected = {name: module(ids[:, 0]).detach() for name, module in plain.items()}
    given = dict.fromkeys(tables, ids)
    pooled, whole = bags(given), bags.concatenated(given)
    assert_close(pooled, expected)
    assert_close(whole, joined(expected))
    (whole.sum() + sum(tensor.sum() for tensor in pooled.values())).backward()
    remote.Optimizer(bags).step()
    assert_close(bags(given), {name: rows - 2 for name, rows in expected.items()})


def test_frozen_tables_and_modules_get_no_gradient(client, where):
    tables = {"cold": new_table(client, "cold", optimizer=None), "warm": new_table(client)}
    bags, before = remote.EmbeddingBagCollection(tables), rows_of(tables["warm"])
    given = dict.fromkeys(tables, torch.arange(ROWS, device=where)[:, None])
    assert [tensor.requires_grad for tensor in bags(given).values()] == [False, True]
    assert not bags.concatenated({"cold": given["cold"]}).requires_grad
    with torch.no_grad():
        assert not bags.concatenated(given).requires_grad
    assert not bags.requires_grad_(False).concatenated(given).requires_grad
    bags.requires_grad_().concatenated(given).sum().backward()
    remote.Optimizer(bags).step()
    assert_close(rows_of(tables["warm"]), before - 1)


def test_training_goes_on_after_a_load(cluster, client, where, tmp_path):
    twins = Twins(client, where)
    client.save(tmp_path / "saved")
    for optimizer in (twins.ours, twins.theirs):
        for group in optimizer.param_groups:
            group["lr"] = 0.3
    with embank.connect(cluster.addresses) as other:
        other.load(tmp_path / "saved")
    twins.step()
    client.load(tmp_path / "saved")
    twins.backward(twins.batch())
    twins.step()


@pytest.mark.filterwarnings("ignore:a copy of a module shares")
def test_a_copy_and_a_compiled_model_train(client):
    twins = Twins(client, "cpu")
    bags = twins.batch()
    twins.bags(bags)
    copied = copy.deepcopy(twins.bags)
    loss = torch.compile(
        lambda given: copied.concatenated(given).sin().sum() + copied(given)["tag"].sum(),
        backend="eager",
    )
    loss(as_jagged(bags)).backward()
    expected = twins.plain(bags)
    (joined(expected).sin().sum() + expected["tag"].sum()).backward()
    twins.step()
    with pytest.raises(embank.InvalidArgument, match=r"client\.save"):
        pickle.dumps(copied)


def test_a_changed_mode_takes_effect(client):
    table, ids = new_table(client), torch.tensor([[1, 2]])
    bags = remote.EmbeddingBagCollection({"a": table})
    assert_close(bags({"a": ids})["a"], rows_of(table)[ids].sum(1))
    bags.mode = "mean"
    assert_close(bags({"a": ids})["a"], rows_of(table)[ids].mean(1))


@pytest.mark.parametrize("form", FORMS)
def test_unpooled_rows_train_as_in_pytorch(client, where, form):
    twins = Twins(client, where)
    rows = remote.EmbeddingCollection(twins.bags.tables)
    for step in range(3):
        bags = twins.batch(["seen", "user", "liked"])
        ids = {name: own[None] if form == "dict" else own for name, (own, _) in bags.items()}
        given = ids if form == "dict" else as_jagged(twins.batch(["other"]) | bags, form)
        got = rows(rows.prefetch(given) if step else given)
        expected = {
            name: functional.embedding(own, twins.weights[TABLES[name]])
            for name, own in ids.items()
        }
        assert_close(got, expected, rtol=1e-4, atol=1e-4)
        for found in (got, expected):
            sum(tensor.sin().sum() for tensor in found.values()).backward()
        twins.step()


@pytest.mark.parametrize("form", FORMS[1:])
def test_variable_strides_are_refused(client, form):
    table, ids = new_table(client), torch.arange(4)
    given = jagged_class(form)(
        keys=["a", "b"], values=ids, lengths=ids * 0 + 1, stride_per_key_per_rank=[[1], [3]]
    )
    for kind in (remote.EmbeddingBagCollection, remote.EmbeddingCollection):
        with pytest.raises(embank.InvalidArgument, match="variable stride"):
            kind({"a": table, "b": table})(given)


def test_bad_input_is_named(client):
    tables = dict.fromkeys("ab", new_table(client))
    bags = remote.EmbeddingBagCollection(tables, mode={"a": "sum", "b": "mean"})
    rows = remote.EmbeddingCollection(tables)
    ids = torch.tensor([1, 2])
    ones = torch.ones(2).int()
    good = ids, ids - 1
    for call, message in [
        (lambda: remote.EmbeddingBagCollection(tables, mode={"a": "sum"}), "'b'.*mode lacks"),
        (lambda: remote.EmbeddingBagCollection(tables, padding_idx={"c": 0}), "names 'c'"),
        (lambda: remote.EmbeddingBagCollection(tables, padding_idx=ROWS), "padding_idx is 20"),
        (lambda: bags([ids]), "must be a dict"),
        (lambda: bags({"a": good, "b": (ids * 10, ids - 1)}), r"feature 'b'.*ids\[1\] is 20"),
        (lambda: bags({"a": good, "b": (ids, ids)}), r"feature 'b'.*offsets\[0\] is 1"),
        (lambda: bags({"a": (ids / 2, ids - 1)}), "feature 'a'.*must be integers"),
        (lambda: bags({"b": (*good, torch.ones(2))}), "feature 'b'.*needs mode \"sum\""),
        (lambda: bags({"a": (*good, torch.ones(DIM))}), "feature 'a'.*has shape"),
        (lambda: bags(Jagged(["x", "y"], ids, ones)), "at least one of 'a', 'b'"),
        (lambda: bags(Jagged(["a", "a"], ids, ones)), "'a' more than once"),
        (lambda: bags(Jagged(["b", "a"], ids, ones * 2)), "add up to 4"),
        (lambda: bags(Jagged(["b", "a"], ids, ones[:1] * 2)), "as many for each"),
        (lambda: bags(Jagged(["b", "a"], ids, 7 - 4 * ids)), r"'a'.*lengths\[1\] is -1"),
        (lambda: bags(Jagged(["b", "a"], ids * 10, ones)), "feature 'a'.* is 20"),
        (lambda: bags(Jagged(["b", "a"], ids, ones, ones / 2)), "feature 'b'.*must be 1"),
        (lambda: bags(Jagged(["b", "a"], ids, ones, torch.ones(3))), "weights has shape"),
        (lambda: rows({"c": ids}), "feature 'c': it is not one of"),
        (lambda: rows({"a": ids * 10}), "feature 'a'.* is 20"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            call()
