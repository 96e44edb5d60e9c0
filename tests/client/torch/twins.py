"""A collection beside PyTorch's own `embedding_bag` for each feature."""

import torch
from torch.nn import functional
from torch.testing import assert_close

import embank.torch as remote
from embank import init, optim
from tests.client.torch.jagged import as_jagged, random_bags
from tests.client.torch.tables import ROWS, rows_of, weight_of

TABLES = {"user": "users", "liked": "films", "tag": "tags", "seen": "films", "rated": "films"}
MODES = {"user": "sum", "liked": "mean", "tag": "sum", "seen": "max", "rated": "sum"}
DIMS = {"users": 3, "films": 4, "tags": 2}
PADDING = {"liked": 0, "user": -1}
FORMS = ["dict", "stand-in", "torchrec"]


class Twins:
    """A collection, and its copy in PyTorch."""

    def __init__(self, client, where, rule="Adagrad", modes=MODES, **options):
        self.modes, self.where = modes, where
        first = {"rows": ROWS, "init": init.Normal(std=1.0), **options}
        self.tables = {
            name: client.create_table(
                name, dim=dim, optimizer=getattr(optim, rule)(lr=0.1), **first
            )
            for name, dim in DIMS.items()
        }
        self.bags = remote.EmbeddingBagCollection(
            {feature: self.tables[name] for feature, name in TABLES.items()},
            mode=modes,
            padding_idx=PADDING,
        )
        self.weights = {name: weight_of(table, where) for name, table in self.tables.items()}
        self.ours = remote.Optimizer(self.bags)
        self.theirs = getattr(torch.optim, rule)(self.weights.values(), lr=0.1)

    def batch(self, names=TABLES, size=5):
        return random_bags(names, ROWS, size, self.where)

    def plain(self, bags, shares=None):
        return {
            name: functional.embedding_bag(
                bags[name][0],
                self.weights[table],
                bags[name][1],
                mode=self.modes[name],
                padding_idx=PADDING.get(name),
                per_sample_weights=(shares or {}).get(name),
            )
            for name, table in TABLES.items()
            if name in bags
        }

    def backward(self, bags, scale=1.0):
        (self.bags.concatenated(as_jagged(bags)).sin().sum() * scale).backward()
        (joined(self.plain(bags)).sin().sum() * scale).backward()

    def step(self):
        self.ours.step()
        self.theirs.step()
        self.theirs.zero_grad()
        self.assert_same()

    def assert_same(self):
        for name, table in self.tables.items():
            expected = self.weights[name].detach().cpu()
            assert_close(rows_of(table), expected, rtol=1e-4, atol=1e-4)


def joined(pooled):
    return torch.cat(list(pooled.values()), dim=1)


def given_as(form, bags):
    return bags if form == "dict" else as_jagged(bags, form)
