"""A small plain model, and the same with its embedding moved to a table."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import embank.torch as remote
from tests.client.torch.tables import DIM, PLAIN, ROWS, rows_of

IDS = torch.tensor([[1, 2, 0], [3, 1, 1]])


class Pair:
    def __init__(self, client, module=None, name="items", **options):
        torch.manual_seed(0)
        module = nn.Embedding(ROWS, DIM) if module is None else module
        kind = remote.Embedding if isinstance(module, nn.Embedding) else remote.EmbeddingBag
        self.plain = nn.Sequential(module, nn.Linear(DIM, 2), nn.Tanh())
        self.moved = copy.deepcopy(self.plain)
        self.moved[0] = kind.from_torch(module, client, name, optimizer=PLAIN, **options)
        self.table = self.moved[0].table
        self.ours = remote.Optimizer(self.moved)
        self.theirs = torch.optim.SGD(module.parameters(), lr=1.0)

    def assert_trains_alike(self, backward):
        """`backward(model)` returns a result to compare, or `None`."""
        assert_close(backward(self.moved), backward(self.plain))
        assert_close(self.moved[1].weight.grad, self.plain[1].weight.grad)
        self.step()

    def step(self):
        self.ours.step()
        self.theirs.step()
        self.theirs.zero_grad()
        assert_close(rows_of(self.table), self.plain[0].weight.detach())
