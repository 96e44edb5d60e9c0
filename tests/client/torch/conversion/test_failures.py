"""A step whose push fails is finished or given up, and nothing is lost or applied twice."""

import os
import signal

import pytest
import torch

import embank
from tests.client.torch.conversion.towers import LR, assert_same, batches, loss_of, train, twins

WAITS = embank.Sync(2, "sum", timeout=0.2)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=LR)


def timed_out(optimizer, closure=None):
    """Rank 1 has not come."""
    with pytest.raises(embank.StepTimeout) as failure:
        optimizer.step(closure)
    return failure.value


def let_go_on(cluster):
    with embank.connect(cluster.addresses, rank=1) as other:
        for name in other.tables():
            other.table(name).leave()


def test_retry_and_a_second_step_finish_the_step(cluster, client):
    plain, model = twins(client, update=WAITS)
    optimizer = sgd(model.parameters())
    loss_of(model, batches()[0]).backward()
    error = timed_out(optimizer)
    with pytest.raises(embank.Error, match="nothing was sent"):
        optimizer.step()
    assert_same(model.head, plain.head)
    let_go_on(cluster)
    error.retry()
    model(batches()[1])
    optimizer.step()
    train(model, optimizer)
    train(plain, count=1)
    train(plain)
    assert_same(model, plain)


def test_a_closure_is_not_run_again_on_a_gradient_that_was_sent(cluster, client):
    def closure():
        optimizer.zero_grad()
        loss_of(model, batches()[0]).backward()

    plain, model = twins(client, update=WAITS)
    optimizer = sgd(model.parameters())
    error = timed_out(optimizer, closure)
    let_go_on(cluster)
    error.retry()
    with pytest.raises(embank.InvalidArgument, match="without a closure"):
        optimizer.step(closure)
    optimizer.step()
    optimizer.step(closure)
    for _ in range(2):
        train(plain, count=1)
    assert_same(model, plain)


def test_a_step_that_is_not_repeated_costs_no_later_gradient(cluster, client):
    plain, model = twins(client, update=WAITS)
    own = sgd(model.users.parameters())  # It has no dense layer, so `retry` does all its work.
    rest = sgd(p for name, p in model.named_parameters() if "users" not in name)
    for number, ids in enumerate(batches(3)):
        model.zero_grad()
        loss_of(model, ids).backward()
        if number == 0:
            error = timed_out(own)
            let_go_on(cluster)
            error.retry()
        else:
            own.step()
        rest.step()
    train(plain)
    assert_same(model, plain)


def test_an_outage_at_the_change_of_lr_is_mended_in_the_same_way(cluster, client):
    with embank.connect(cluster.addresses, timeout=2) as impatient:
        plain, model = twins(impatient)
        optimizers = [train(own) for own in (plain, model)]
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] /= 2
        os.kill(cluster.pids[1], signal.SIGSTOP)
        try:
            with pytest.raises(embank.Unavailable) as failure:
                optimizers[1].step()
        finally:
            os.kill(cluster.pids[1], signal.SIGCONT)
        failure.value.retry()
        for optimizer in optimizers:
            optimizer.step()
        assert_same(model, plain)
