"""A collection's gradients between `backward` and `step`: optimizers, scaling and refusals."""

import gc

import pytest
import torch

import embank
import embank.torch as remote
from tests.client.torch.jagged import as_jagged
from tests.client.torch.tables import ROWS, new_table, updates
from tests.client.torch.twins import DIMS, Twins, joined


@pytest.mark.parametrize("passes", [3, 150])
def test_backward_passes_add_up_in_bounded_memory(client, where, passes):
    twins = Twins(client, where, "SGD")
    for _ in range(passes):
        twins.backward(twins.batch(), 1 / passes)
    held, _ = twins.bags._collector_set.totals(1.0)
    assert len(held) <= 64
    assert all(len(gradient.terms) <= 64 for gradient in held)
    twins.step()
    twins.step()
    assert updates(twins.tables["films"]) == 1


def test_one_module_discards_only_its_own_tables_gradients(client, where):
    twins = Twins(client, where)
    twins.backward(twins.batch())
    remote.Embedding(twins.tables["films"]).zero_grad()
    twins.weights["films"].grad = None
    twins.step()
    twins.backward(twins.batch())
    twins.bags.zero_grad()
    twins.theirs.zero_grad()
    twins.step()


def test_tables_may_be_split_between_optimizers(client, where):
    twins = Twins(client, where)
    modules = {name: remote.Embedding(table) for name, table in twins.tables.items()}
    twins.backward(twins.batch())
    remote.Optimizer(modules.pop("users")).step()
    assert [updates(table) for table in twins.tables.values()] == [1, 0, 0]
    remote.Optimizer(modules.values()).step()
    twins.step()
    assert [updates(table) for table in twins.tables.values()] == [1, 1, 1]


def test_a_gradient_does_not_outlive_its_tables_modules(client):
    kept, other = new_table(client), new_table(client, "other")
    survivor, ids = remote.Embedding(kept), torch.arange(ROWS)[:, None]
    bags = remote.EmbeddingBagCollection({"a": kept, "b": other})
    bags.concatenated({"a": ids, "b": ids}).sum().backward()
    del bags
    gc.collect()
    remote.Optimizer([survivor, remote.Embedding(other)]).step()
    assert (updates(kept), updates(other)) == (1, 0)


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_follows_pytorch(client, where, unscale):
    twins = Twins(client, where, "SGD")
    batches = [(twins.batch(), factor) for factor in (1.0, torch.inf, 1.0, 1.0, torch.nan, 1.0)]
    scales = []
    for pool, optimizer in [
        (lambda bags: twins.bags.concatenated(as_jagged(bags)), twins.ours),
        (lambda bags: joined(twins.plain(bags)), twins.theirs),
    ]:
        scaler = torch.amp.GradScaler(where.type, init_scale=96.0, growth_interval=2)
        for bags, factor in batches:
            scaler.scale(pool(bags).sin().sum() * factor).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [48.0, 48.0]
    twins.assert_same()


def test_each_tables_proxy_scales_its_own_gradient(client, where):
    twins = Twins(client, where, "SGD")
    twins.backward(twins.batch())
    users, films, _ = (group["params"][0] for group in twins.ours.param_groups)
    films.grad = films.grad * 0.25
    with pytest.warns(UserWarning, match=r'does not discard the gradient of table "users"'):
        users.grad = None
    twins.weights["films"].grad *= 0.25
    twins.step()
    twins.backward(twins.batch())
    twins.step()


def test_a_refused_step_keeps_the_gradients_and_names_the_table(client, where):
    twins = Twins(client, where)
    twins.backward(twins.batch())
    twins.ours.param_groups[0]["lr"] = 0.5
    twins.ours.param_groups[2]["lr"] = -1.0
    with pytest.raises(embank.InvalidArgument, match=r'"tags".*lr'):
        twins.ours.step()
    assert twins.tables["users"].info().hyperparameters["lr"] == 0.1
    for group in twins.ours.param_groups:
        group["lr"] = 0.1
    twins.step()
    whole = twins.bags.concatenated(twins.batch(size=20))
    (whole[:, DIMS["users"]] * torch.nan).sum().backward()
    with pytest.raises(embank.InvalidArgument, match=r'"films".* is nan'):
        twins.ours.step()
    twins.assert_same()


def test_sync_tables_without_a_gradient_fill_their_step(cluster, client, where):
    twins = Twins(client, where, update=embank.Sync(2, "sum", timeout=0.3))
    twins.backward(twins.batch(["user"]))
    with pytest.raises(embank.StepTimeout) as failure:
        twins.ours.step()
    with embank.connect(cluster.addresses, rank=1) as other:
        for name in DIMS:
            other.table(name).leave()
    failure.value.retry()
    assert [updates(table) for table in twins.tables.values()] == [1, 1, 1]
    twins.step()
