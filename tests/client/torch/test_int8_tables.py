"""Modules over tables of int8, against PyTorch's own on the values read."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
import embank.torch
from tests.harness.int8_model import assert_within_half_a_step

ROWS, DIM = 20, 19
VALUES = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
BAGS = torch.tensor([[0, 3, 19], [3, 3, 7]])


def test_modules_give_float32_and_the_gradient_of_their_weights(client):
    table = client.create_table("t", rows=ROWS, dim=DIM, optimizer=None, dtype=torch.int8)
    table.write(range(ROWS), VALUES)
    rows = torch.tensor(table.read(range(ROWS)))
    assert_close(embank.torch.Embedding(table)(BAGS), rows[BAGS], rtol=0, atol=0)
    with warnings.catch_warnings(action="error"):
        bag = embank.torch.EmbeddingBag(table, mode="sum").float()
    weights = torch.ones(BAGS.shape, requires_grad=True)
    pooled = bag(BAGS, per_sample_weights=weights)
    assert_close(pooled, rows[BAGS].sum(1))
    pooled.sum().backward()
    assert_close(weights.grad, rows[BAGS].sum(2))
    collection = embank.torch.EmbeddingBagCollection({"a": table})
    assert_close(collection({"a": BAGS})["a"], rows[BAGS].sum(1))


def test_convert_quantizes_a_frozen_module(client):
    def converted(values, name, optimizer=None):
        model = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor(values)))
        options = {"optimizer": optimizer, "name": name, "table_options": {"dtype": "int8"}}
        return embank.torch.convert(model, client, **options)

    model = converted(VALUES, "model")
    read = model(torch.arange(ROWS))
    assert_within_half_a_step(read.numpy(), VALUES)
    model.load_state_dict(model.state_dict())
    assert_close(model.state_dict()["0.weight"], read, rtol=0, atol=0)
    with pytest.raises(embank.InvalidArgument, match=r"has a row that spans over 3\.4"):
        converted(np.float32([[-3e38, 3e38]]), "wide")
    with pytest.raises(embank.InvalidArgument, match="int8, which is for frozen tables"):
        converted(VALUES, "trained", embank.optim.SGD())
