"""Tables beside their copies in PyTorch."""

import numpy as np
import torch

from embank import init, optim
from embank.tables.handle import open_table_of

ROWS, DIM = 20, 4
PLAIN = optim.SGD(lr=1.0)  # One step subtracts the gradient.


def new_table(client, name="items", optimizer=PLAIN, **options):
    first = init.Normal(std=1.0)
    return client.create_table(name, rows=ROWS, dim=DIM, optimizer=optimizer, init=first, **options)


def rows_of(table, device="cpu"):
    return torch.from_numpy(table.read(np.arange(ROWS))).to(device)


def weight_of(table, device="cpu"):
    return rows_of(table, device).requires_grad_()


def updates(table):
    """How many updates shard 0 has applied to the table."""
    return open_table_of(table).session.cluster.describe(table.name)[0].tables[0].updates


def assert_stepped(table, weight, lr=1.0):
    """The table has made one step of SGD from `weight`."""
    expected = (weight - lr * weight.grad).detach().cpu()
    torch.testing.assert_close(rows_of(table), expected, rtol=1e-4, atol=1e-5)
