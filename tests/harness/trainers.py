"""Trainers that tests run as processes: `python -m tests.harness.trainers JOB ADDRESSES ARGS`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import embank

ROWS, DIM, STEPS = 200, 8, 12
CROWD, CROWD_STEPS = 64, 10


def launch(job, addresses, *args):
    command = [sys.executable, "-m", __name__, job, ",".join(addresses), *map(str, args)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)


def regression_table(client, name, update=None):
    optimizer = embank.optim.Adagrad(lr=0.1, eps=1e-3)
    return client.create_table(name, rows=ROWS, dim=DIM, optimizer=optimizer, seed=1, update=update)


def regression_step(client, table, step, ranks):
    """A step on the mean loss of these ranks' batches."""
    rngs = [np.random.default_rng([step, rank]) for rank in ranks]
    ids = np.concatenate([rng.integers(0, ROWS, (32, 5)) for rng in rngs])
    targets = np.concatenate([rng.standard_normal((32, DIM)) for rng in rngs])
    bags = table.embedding_bag(ids)
    client.push(bags.gradient((bags.values - targets) / len(ids)))


def regress(addresses, rank):
    with embank.connect(addresses, rank=int(rank)) as client:
        for name in ("first", "second"):
            table = regression_table(client, name, embank.Sync(4))
            for step in range(STEPS):
                regression_step(client, table, step, [int(rank)])


def crowd(addresses, first, last):
    """Each rank adds its own column, and a shared one, to every row."""

    def train(rank):
        with embank.connect(addresses, rank=rank) as client:
            for name in ("sync", "async"):
                table = client.table(name)
                for _ in range(CROWD_STEPS):
                    bags = table.embedding_bag([np.arange(16)], mode="sum")
                    client.push(bags.gradient([np.isin(range(CROWD + 1), [rank, CROWD])]))

    with ThreadPoolExecutor(CROWD) as threads:
        list(threads.map(train, range(int(first), int(last))))


def obey(addresses, rank):
    """Push each number that comes on standard input to all of table "t"."""
    client = embank.connect(addresses, rank=int(rank))
    table = client.table("t")
    for line in sys.stdin:
        table.push(np.arange(12), np.full((12, 1), float(line)))
        print("pushed", flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
