"""When a table follows its group's learning rate, and when it says that it does not."""

import pytest
from torch.optim import lr_scheduler

import embank
from tests.client.torch.conversion.loops import LOOPS, sgd, steps
from tests.client.torch.conversion.towers import LR, assert_same, batches, twins


def test_a_rule_that_adapts_its_steps_ignores_the_schedule_with_one_warning(client):
    rule = embank.optim.SoftRprop()
    _, converted = twins(client, optimizer=rule)
    with pytest.warns(UserWarning, match="adapts its own steps") as said:
        list(LOOPS["warm_up cosine"](converted, batches()))
    assert len(said) == 1
    assert converted.items.table.info().hyperparameters["lr"] == rule.lr


def test_a_schedule_can_be_turned_off(client):
    _, converted = twins(client, schedule=False)
    list(LOOPS["warm_up cosine"](converted, batches()))
    assert converted.items.table.info().hyperparameters["lr"] == LR


def test_a_warm_up_by_hand_needs_the_reference(client):
    def run(model):
        optimizer = sgd(model)
        for number, ids in enumerate(batches()):
            optimizer.param_groups[0]["lr"] = LR * min((number + 1) / 4, 1)
            list(steps(model, optimizer, [ids]))

    plain, converted = twins(client)
    with pytest.raises(embank.InvalidArgument, match="reference_lr"):
        run(converted)
    assert_same(converted, plain)
    plain, converted = twins(client, name="told", reference_lr=LR)
    run(plain)
    run(converted)
    assert_same(converted, plain)


def test_a_schedule_that_rises_above_its_start_is_warned_of(client):
    _, model = twins(client)
    optimizer = sgd(model)
    scheduler = lr_scheduler.CyclicLR(optimizer, LR / 10, LR, 2, cycle_momentum=False)
    list(steps(model, optimizer, batches(1)))
    scheduler.step()
    with pytest.warns(UserWarning, match="risen from 0.01 to 0.055.*reference_lr"):
        list(steps(model, optimizer, batches(1)))


def test_a_kept_table_that_a_schedule_has_slowed_is_warned_of(client):
    list(LOOPS["warm_up cosine"](twins(client)[1], batches()))
    with pytest.warns(UserWarning, match="from an earlier run"):
        twins(client, if_exists="keep", schedule=False)
