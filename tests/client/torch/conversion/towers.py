"""A small model with every kind of embedding, and its converted twin."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import embank
import embank.torch

LR = 0.1
SGD = embank.optim.SGD(lr=LR)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(30, 4, padding_idx=0)
        self.items = nn.EmbeddingBag(40, 4, mode="mean")
        self.tags = nn.EmbeddingBag(20, 3, mode="max")
        self.head = nn.Linear(11, 1)
        with torch.no_grad():
            self.users.weight[0] = 0.5  # As in BERT, the padding row is not zero.

    def forward(self, ids):
        # The users' table is read twice, so its gradient has two parts.
        users = self.users(ids[:, 0]) * self.users(ids[:, 1])
        return self.head(torch.cat([users, self.items(ids), self.tags(ids[:, 1:])], 1).tanh())


def batches(count=6, size=8):
    return list(torch.randint(20, (count, size, 4), generator=torch.Generator().manual_seed(1)))


def loss_of(model, ids):
    return (model(ids).float() - 1).square().mean()


def twins(client, model=None, optimizer=SGD, **options):
    """The plain model, and a converted copy."""
    torch.manual_seed(0)
    plain = Towers() if model is None else model
    converted = embank.torch.convert(copy.deepcopy(plain), client, optimizer=optimizer, **options)
    return plain, converted


def train(model, optimizer=None, count=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=LR)
    for ids in batches(count):
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()
    return optimizer


def state_of(model):
    return copy.deepcopy(model.state_dict())


def assert_same(converted, plain, **tolerances):
    assert_close(converted.state_dict(), plain.state_dict(), check_device=False, **tolerances)
