"""Trains tables of many kinds, or prints a digest of each: `log_writer.py train|digest ADDRESS`.

It runs on any release's library.
"""

import hashlib
import sys

import numpy as np

import embank
from embank import optim

ROWS = 200
RULES = [optim.Rprop(), optim.Adam(), optim.RowwiseAdagrad(), optim.SGD(momentum=0.9), optim.Ftrl()]
KINDS = [
    {"rows": ROWS},
    {"rows": ROWS, "dtype": "float16"},
    {"rows": ROWS, "dtype": "bfloat16", "master_weights": False},
    {"rows": ROWS, "dtype": "float64", "update": embank.Async(max_staleness=0)},
    {},
    {"dtype": "bfloat16", "init": embank.init.Uniform(-1, 1)},
    {"max_rows": 150, "admit_after": 2},
    {"rows": ROWS, "update": embank.Sync(3)},
    {"update": embank.Sync(3, reduce="sum"), "dtype": "float16"},
    {"update": embank.Sync(3), "max_rows": 190, "dtype": "float64"},
    {"init": embank.init.Constant(0.1), "dtype": "float16", "unknown": "zeros"},
]
DIMS = [1, 6, 17, 48, 50, 130, 300]


def gradients(client, rng, tables):
    found = []
    for table in tables:
        ids = rng.zipf(1.2, (40, rng.choice([1, 7]))) % ROWS
        mode = rng.choice(["sum", "mean", "max"])
        weights = rng.standard_normal(ids.shape) if mode == "sum" else None
        bags = client.table(table).embedding_bag(ids, mode=str(mode), per_sample_weights=weights)
        found.append(bags.gradient(rng.standard_normal(bags.values.shape)))
    return found


def train(address):
    rng, clients = np.random.default_rng(0), [embank.connect(address, rank=r) for r in range(3)]
    for number, kind in enumerate(KINDS):
        rule, dim = RULES[number % len(RULES)], DIMS[number % len(DIMS)]
        clients[0].create_table(f"t{number}", dim=dim, optimizer=rule, **kind)
    for _ in range(6):
        pushes = [gradients(client, rng, client.tables()) for client in clients]
        for client, push in zip(clients, pushes, strict=True):
            client.push_async(*push)
        for client in clients:
            client.flush()


def digest(address):
    client = embank.connect(address)
    for name in client.tables():
        table = client.table(name)
        ids = np.concatenate([ids for ids, _ in table.scan()])  # In the order of their positions.
        arrays = [ids, table.read(range(ROWS)), *table.state(range(ROWS)).values()]
        print(name, len(ids), hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest())


if __name__ == "__main__":
    {"train": train, "digest": digest}[sys.argv[1]](sys.argv[2])
