"""What `step()` pushes: accumulation, loss scaling, schedules, Sync tables and failures."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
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
from tests.harness.needs import needs_torch

IDS = torch.arange(ROWS)


def trained(table):
    embedding = remote.Embedding(table)
    return embedding, remote.Optimizer(embedding)


@pytest.mark.parametrize("passes", [3, 150])
def test_backward_passes_add_up_to_one_update(client, where, passes):
    embedding, optimizer = trained(table := new_table(client))
    weight = weight_of(table, where)
    for ids in torch.randint(ROWS, (passes, 5), device=where):
        embedding(ids).square().mean().backward()
        weight[ids].square().mean().backward()
    assert len(embedding._collectors[0].total(1.0)._terms) <= 64
    assert updates(table) == 0
    optimizer.step()
    optimizer.step()
    assert updates(table) == 1
    assert_stepped(table, weight)


def test_zero_grad_discards_and_a_closure_is_run(client):
    embedding, optimizer = trained(table := new_table(client))
    before = rows_of(table)
    for owner in (optimizer, embedding):
        embedding(IDS).sum().backward()
        owner.zero_grad()
        assert optimizer.step(lambda: embedding(IDS).sum().backward() or 7) == 7
    assert_close(rows_of(table), before - 2)


@pytest.mark.parametrize("unscale", [False, True])
def test_autocast_with_a_grad_scaler_follows_pytorch(client, where, unscale):
    local = nn.EmbeddingBag(ROWS, DIM, device=where)
    moved = remote.EmbeddingBag.from_torch(local, client, "items", optimizer=optim.SGD(lr=0.1))
    head, batches = nn.Linear(DIM, 1, device=where), torch.randint(ROWS, (12, 4, 2), device=where)
    scales = []
    for bag, optimizer in [
        (local, torch.optim.SGD(local.parameters(), lr=0.1)),
        (moved, remote.Optimizer(moved)),
    ]:
        scaler = torch.amp.GradScaler(where.type, init_scale=2.0**20, growth_interval=3)
        scales.append([])
        for ids in batches:
            with torch.autocast(where.type, torch.float16):
                loss = head(bag(ids)).float().square().mean()
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales[-1].append(scaler.get_scale())
    assert scales[0] == scales[1]
    assert 0 < updates(moved.table) < len(batches)
    assert_close(rows_of(moved.table, where), local.weight.detach(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["attention", "sampled", "weights"])
def test_an_overflow_reaches_the_scaler_through_queries_and_weights(client, where, kind):
    table, ids = new_table(client), torch.arange(8, device=where).view(2, DIM)
    source = torch.randn(2, DIM, device=where, requires_grad=True)
    module, inputs = {
        "attention": (remote.AttentionBag(table), (source, ids)),
        "sampled": (remote.SampledSoftmaxLoss(table), (source, ids[:, 0], ids)),
        "weights": (remote.EmbeddingBag(table, mode="sum"), (ids, None, source)),
    }[kind]
    scaler = torch.amp.GradScaler(where.type, init_scale=8.0)
    scaler.scale(module(*inputs).sum() * torch.inf).backward()
    scaler.step(remote.Optimizer(module))
    scaler.update()
    assert not source.grad.isfinite().all()
    assert (updates(table), scaler.get_scale()) == (0, 4.0)


@pytest.mark.parametrize("idle", ["no gradient", "overflow", "frozen"])
def test_an_idle_rank_still_fills_its_place_in_a_sync_step(cluster, client, where, idle):
    table = new_table(client, update=embank.Sync(2, timeout=20))
    embedding, optimizer = trained(table)
    before = rows_of(table)
    scaler = torch.amp.GradScaler(where.type)
    rows = embedding.requires_grad_(idle != "frozen")(IDS.to(where))
    loss = scaler.scale(rows.sum() * torch.inf)
    if idle == "overflow":
        loss.backward()
    with embank.connect(cluster.addresses, rank=1) as other, ThreadPoolExecutor() as pool:
        pushed = pool.submit(other.table("items").push, IDS, np.ones((ROWS, DIM)))
        scaler.step(optimizer)
        scaler.update()
        pushed.result()
    assert_close(rows_of(table), before - 0.5)


SCHEDULES = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "warm-up": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.3, total_steps=10),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
}


@pytest.mark.filterwarnings("error", "ignore:The epoch parameter")
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers_change_the_shards_updates(client, name):
    embedding, ours = trained(table := new_table(client, optimizer=optim.Adam(lr=0.1)))
    weight = weight_of(table)
    for rows, optimizer in [
        (lambda: embedding(IDS), ours),
        (lambda: weight, torch.optim.Adam([weight], lr=0.1)),
    ]:
        schedule = SCHEDULES[name](optimizer)
        for _ in range(6):
            optimizer.zero_grad()
            rows().square().sum().backward()
            optimizer.step()
            if name == "plateau":
                schedule.step(1.0)
            else:
                schedule.step()
    assert_close(rows_of(table), weight.detach())


def test_a_loaded_state_dict_reaches_the_shards(client):
    _, optimizer = trained(table := new_table(client))
    optimizer.param_groups[0]["lr"] = torch.tensor(0.25)
    optimizer.step()
    saved = optimizer.state_dict()
    table.set_hyperparameters(lr=3.0)
    assert trained(table)[1].param_groups[0]["lr"] == 3.0
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert table.info().hyperparameters["lr"] == 0.25


def test_a_late_rank_starts_its_schedule_where_the_others_did(client):
    table = new_table(client, update=embank.Sync(2))
    table.set_hyperparameters(lr=0.001)
    assert trained(table)[1].param_groups[0]["lr"] == 1.0


def test_only_an_async_table_that_nobody_chose_is_warned_of(cluster, client, monkeypatch):
    default = new_table(client)
    with embank.connect(cluster.addresses) as other:
        new_table(other, "async", update=embank.Async())
        new_table(other, "sync", update=embank.Sync(2))
    with warnings.catch_warnings(action="error"):
        trained(default)
        monkeypatch.setenv("WORLD_SIZE", "2")
        trained(client.table("async"))
        trained(client.table("sync"))
    with pytest.warns(UserWarning, match=r'"items" is Async by default.*Sync\(2\)') as caught:
        trained(default)
    assert caught[0].filename.endswith("test_optimizer.py")


def test_a_failed_push_is_finished_by_retry_with_nothing_lost_or_repeated(cluster, client, where):
    table = new_table(client, update=embank.Sync(2, "sum", timeout=0.3))
    embedding, optimizer = trained(table)
    before = rows_of(table)
    scaler, ids = torch.amp.GradScaler(where.type, init_scale=8.0), IDS.to(where)
    scaler.scale(embedding(ids).sum()).backward()
    with pytest.raises(embank.StepTimeout) as failure:
        scaler.step(optimizer)
    scaler.update()

    optimizer.param_groups[0]["lr"] = 0.5
    scaler.scale(20 * embedding(ids).sum()).backward()
    with pytest.raises(embank.Error, match="nothing was sent"):
        scaler.step(optimizer)
    with embank.connect(cluster.addresses, rank=1) as other:
        other.table("items").leave()
    failure.value.retry()
    assert_close(rows_of(table), before - 1)
    scaler.step(optimizer)
    assert_close(rows_of(table), before - 11)


def test_an_abandoned_push_is_not_sent_again(cluster, client):
    kept, dropped = new_table(client), new_table(client, "dropped")
    bags = remote.EmbeddingBagCollection({"kept": kept, "dropped": dropped})
    optimizer, before = remote.Optimizer(bags), rows_of(kept)
    sum(bags({"kept": IDS[None], "dropped": IDS[None]}).values()).sum().backward()
    with embank.connect(cluster.addresses) as other:
        other.drop_table("dropped")
    with pytest.raises(embank.NotFound) as failure:
        optimizer.step()
    assert failure.value.applied_shards == ()
    failure.value.abandon()
    (10 * bags({"kept": IDS[None]})["kept"]).sum().backward()
    optimizer.step()
    assert_close(rows_of(kept), before - 10)


def test_a_refused_step_keeps_the_gradient(client):
    embedding, optimizer = trained(table := new_table(client))
    before = rows_of(table)
    embedding(IDS).sum().backward()
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(embank.InvalidArgument, match="lr"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 2.0
    optimizer.step()
    (embedding(IDS).sum() * torch.nan).backward()
    with pytest.raises(embank.InvalidArgument, match=r'"items".* is nan'):
        optimizer.step()
    assert_close(rows_of(table), before - 2)


def test_what_is_no_model_of_one_client_is_refused(cluster, client):
    embedding, optimizer = trained(new_table(client))
    dense = nn.Linear(1, 1)
    with embank.connect(cluster.addresses) as other:
        for model, message in [
            (dense.parameters(), "takes the model itself"),
            (dense, "no embank module"),
            ([embedding, remote.Embedding(other.table("items"))], "another client"),
        ]:
            with pytest.raises(embank.InvalidArgument, match=message):
                remote.Optimizer(model)
    with pytest.raises(embank.InvalidArgument, match="only its model's tables"):
        optimizer.add_param_group({"params": dense.parameters()})


@needs_torch("2.6", "it refuses an optimizer with gradients and no state")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_holds_the_hyperparameters(client, tmp_path):
    table = new_table(client)

    def start():
        model = nn.Sequential(remote.Embedding(table), nn.Linear(DIM, 1))
        return model, torch.optim.Adam(model.parameters()), remote.Optimizer(model)

    def state_of(model, *optimizers):
        return dict(zip(["model", "optim"], get_state_dict(model, optimizers), strict=True))

    model, adam, ours = start()
    adam.param_groups[0]["lr"], ours.param_groups[0]["lr"] = 0.5, 0.25
    dcp.save(state_of(model, adam, ours), checkpoint_id=tmp_path)
    model, adam, ours = start()
    dcp.load(saved := state_of(model, adam, ours), checkpoint_id=tmp_path)
    given = {"model_state_dict": saved["model"], "optim_state_dict": saved["optim"]}
    with pytest.raises(KeyError, match="with its own load_state_dict"):
        set_state_dict(model, [adam, ours], **given)
    set_state_dict(model, adam, **given)
    ours.load_state_dict(saved["optim"])
    ours.step()
    assert (adam.param_groups[0]["lr"], table.info().hyperparameters["lr"]) == (0.5, 0.25)


def test_a_state_dict_that_numbers_the_tables_loads(client):
    _, optimizer = trained(table := new_table(client))
    saved = {"state": {}, "param_groups": [{"params": [0], "table": "items", "lr": 0.25}]}
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert table.info().hyperparameters["lr"] == 0.25
