"""A step's round trips and Python calls do not grow with the number of tables."""

import warnings

import pytest
import torch
from torch.optim import lr_scheduler

import embank.torch as remote
from embank import optim
from embank.rpc.shards import Cluster
from embank.sharding.route import Route
from tests.client.torch.jagged import Jagged
from tests.client.torch.profiling import calls_of
from tests.client.torch.tables import ROWS, new_table

ADAM = optim.Adam(lr=0.1)


def new_tables(client, count, rule=ADAM):
    return {f"f{n}": new_table(client, f"{count}-{n}", rule) for n in range(count)}


def stepper(tables):
    """An optimizer, and a function that makes one step with it."""
    bags = remote.EmbeddingBagCollection(tables)
    optimizer = remote.Optimizer(bags)
    ids, lengths = torch.arange(8).repeat(len(tables)), torch.full((4 * len(tables),), 2)
    given = Jagged(list(tables)[::-1], ids, lengths)

    def step():
        optimizer.zero_grad()
        bags.concatenated(given).square().sum().backward()
        optimizer.step()

    return optimizer, step


def round_trips(function):
    return len(calls_of(function, Cluster.start, Cluster.describe))


def test_python_calls_do_not_grow_with_the_tables(client):
    plain, scheduled = [], []
    for count in (10, 100):
        optimizer, step = stepper(new_tables(client, count))
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
        step()
        schedule.step()
        step()
        # A step that a busy machine holds up also runs the code for slow calls.
        plain.append(min(len(calls_of(step)) for _ in range(5)))
        counts = []
        for _ in range(5):
            schedule.step()
            counts.append(calls_of(step).count("call"))
        scheduled.append(min(counts))
    # Waiting for the shards takes a few calls more or fewer.
    assert plain[1] < plain[0] + 90
    assert scheduled[1] < scheduled[0] + 90


def test_the_push_reuses_the_lookups_route(client, device_name):
    if device_name != "cpu":
        pytest.skip("a push to shards on a GPU has a route of its own")
    _, step = stepper(new_tables(client, 3))
    assert len(calls_of(step, Route.__init__)) == 1


@pytest.mark.parametrize("count", [2, 30])
def test_a_schedule_takes_one_more_round_trip(client, count):
    tables = new_tables(client, count)
    bags = remote.EmbeddingBagCollection(tables)
    assert round_trips(lambda: remote.Optimizer(bags)) == 1
    optimizer, step = stepper(tables)
    peaks = [0.01 * (1 + number) for number in range(count)]
    schedule = lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=10)
    step()
    for _ in range(3):
        schedule.step()
        assert round_trips(step) == 3
        assert round_trips(step) == 2
    for group, table in zip(optimizer.param_groups, tables.values(), strict=True):
        values = table.info().hyperparameters
        assert (values["lr"], values["betas"]) == (group["lr"], group["betas"])


def test_unpooled_rows_take_one_round_trip(client):
    rows = remote.EmbeddingCollection(tables := new_tables(client, 5))
    assert round_trips(lambda: rows(dict.fromkeys(tables, torch.arange(ROWS)))) == 1


def test_values_changed_in_place_reach_the_shards(client):
    optimizer, step = stepper(tables := new_tables(client, 2))
    lr, betas = torch.tensor(0.5), [0.5, 0.75]
    optimizer.param_groups[1].update(lr=lr, betas=betas)
    step()
    lr.fill_(0.25)
    betas[0] = 0.25
    step()
    values = tables["f1"].info().hyperparameters
    assert (values["lr"], values["betas"]) == (0.25, (0.25, 0.75))


def test_a_change_that_has_no_effect_is_warned_of_once(client):
    optimizer, step = stepper(new_tables(client, 2, optim.Rprop()))
    for group in optimizer.param_groups:
        group["lr"] = 0.5
    with pytest.warns(UserWarning, match="changing lr has no effect") as caught:
        step()
    assert len(caught) == 2
    with warnings.catch_warnings(action="error"):
        step()
