"""A trainer whose table a rename replaces between its forward pass and its step."""

import pytest
import torch

import embank
import embank.torch
from embank.init import Constant

IDS = torch.arange(4)[None]
SGD = embank.optim.SGD(lr=1.0)


def bag(client):
    module = embank.torch.EmbeddingBag(create(client, "model/0", 2), mode="sum")
    return lambda: module(IDS), embank.torch.Optimizer(module)


def collection(client):
    module = embank.torch.EmbeddingBagCollection({"f": create(client, "model/0", 2)})
    return lambda: module({"f": IDS})["f"], embank.torch.Optimizer(module)


def converted(client):
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(4, 2, mode="sum"))
    embank.torch.convert(model, client, optimizer=SGD)
    return lambda: model(IDS), torch.optim.SGD(model.parameters(), lr=1.0)


def create(client, name, value):
    return client.create_table(name, rows=4, dim=2, optimizer=SGD, init=Constant(value))


@pytest.mark.parametrize("make", [bag, collection, converted])
def test_the_step_is_refused_and_the_next_trains_the_other_table(client, make):
    forward, optimizer = make(client)
    create(client, "trained", 1)
    loss = forward().sum()
    client.rename_table("trained", "model/0", replace=True)
    (loss + forward().sum()).backward()
    with pytest.raises(embank.NotFound, match="a rename has since replaced"):
        optimizer.step()
    optimizer.zero_grad()
    (3 * forward().sum()).backward()
    optimizer.step()
    assert (client.table("model/0").read(range(4)) == -2).all()
