"""Trainers for `interrupts.py`, forked from one warm process so that each starts at once.

For each line of JSON that it reads, it prints a new trainer's process id and, when that has ended,
its exit status. A trainer runs as the main program does, so it ends as a real one would.
"""

import json
import os
import signal
import sys
from typing import Any

import numpy as np

import embank

IDS = np.arange(512)
ONES = np.ones((len(IDS), 16), np.float32)


def counter(client: embank.Client, name: str, update: embank.Sync | None = None) -> embank.Table:
    """A table whose rows count their pushes, downward."""
    return client.create_table(
        name,
        rows=len(IDS),
        dim=ONES.shape[1],
        optimizer=embank.optim.SGD(1.0),
        init=embank.init.Constant(0),
        update=update,
    )


def step(client: embank.Client, table: embank.Table, in_background: bool) -> None:
    query = embank.Rows(table, IDS)
    if in_background:
        (rows,) = client.lookup_async(query).result()
        client.push_async(rows.gradient(ONES))
    else:
        (rows,) = client.lookup(query)
        client.push(rows.gradient(ONES))


def _train(addresses: list[str], tls: embank.TLS | bool, background: bool, held: bool) -> None:
    client = embank.connect(addresses, tls=tls, rank=0)
    # The other rank never comes, so the shards hold the first push.
    table = counter(client, "held", embank.Sync(2)) if held else counter(client, "free")
    while True:
        step(client, table, background)


def _fork_for_each_order() -> Any:
    """Returns its order in a trainer, and None in this process."""
    for line in sys.stdin:
        order = json.loads(line)
        if not (trainer := os.fork()):
            return order
        print(os.waitstatus_to_exitcode(os.waitpid(trainer, 0)[1]), flush=True)
    return None


def main(addresses: list[str], authority: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
    tls = embank.TLS(authority) if authority else False
    with embank.connect(addresses, tls=tls) as client:
        step(client, counter(client, "free"), in_background=False)  # This loads the kernels.
    if order := _fork_for_each_order():
        print(os.getpid(), flush=True)
        _train(addresses, tls, **order)


if __name__ == "__main__":
    main(sys.argv[1].split(","), sys.argv[2])
