"""A trainer that runs until it is told to stop, and checks every lookup against a plain model.

    python counting_trainer.py ADDRESSES FOLDER MODE RANK

It uses only what release 0.1.0 has. SGD with lr=1 from zero on whole gradients is exact, so a push
that is lost or applied twice shows in the next lookup. It is steered through files in FOLDER:

    MODE-RANK.steps   gains a byte with each step, and a later run goes on from there
    MODE-RANK.hold    the trainer renames it to .held, and does not push until that is removed
    stop              all trainers end, and the ranks of a mode after the same step
"""

import sys
import time
from pathlib import Path

import numpy as np

import embank

RANKS = {"async": 1, "sync": 2}
ROWS, DIM = 32, 4
# The ids in use, for the table with rows and for the one without.
IDS = {"rows": np.arange(ROWS), "open": np.arange(ROWS) * 2**57 - 2**61 + 7}


def gradients(step, rank):
    """For each table, which of its ids a rank pushes at a step, and their gradients."""
    rng = np.random.default_rng([step, rank])
    return {kind: (rng.integers(0, ROWS, 16), rng.integers(1, 4, (16, DIM))) for kind in IDS}


class Model:
    """The rows of a mode's tables after a number of steps."""

    def __init__(self, mode, steps):
        self._ranks = RANKS[mode]
        self.steps = 0
        self.rows = {kind: np.zeros((ROWS, DIM)) for kind in IDS}
        while self.steps < steps:
            self.step()

    def step(self):
        for rank in range(self._ranks):
            for kind, (entries, values) in gradients(self.steps, rank).items():
                np.subtract.at(self.rows[kind], entries, values / self._ranks)
        self.steps += 1

    def check(self, tables):
        for kind, ids in IDS.items():
            message = f"{tables[kind].name} after {self.steps} steps"
            np.testing.assert_array_equal(tables[kind].read(ids), self.rows[kind], message)


def create_tables(client, mode):
    return {
        kind: client.create_table(
            f"{mode}_{kind}",
            rows=rows,
            dim=DIM,
            optimizer=embank.optim.SGD(lr=1.0),
            init=embank.init.Constant(0),
            update=embank.Sync(RANKS[mode]) if mode == "sync" else embank.Async(),
        )
        for kind, rows in {"rows": ROWS, "open": None, "stops": 1}.items()
    }


def wait_if_held(steps_file):
    hold, held = steps_file.with_suffix(".hold"), steps_file.with_suffix(".held")
    if hold.exists():
        hold.rename(held)
    while held.exists():
        time.sleep(0.01)


def train(client, folder, mode, rank):
    steps_file = folder / f"{mode}-{rank}.steps"
    model = Model(mode, steps_file.stat().st_size)
    tables = create_tables(client, mode)
    # The ranks may see the file "stop" at different steps, so they agree through this row.
    stops = tables["stops"]
    stops_before = stops.read([0])
    while np.array_equal(stops.read([0]), stops_before):
        model.check(tables)
        pushed = [
            tables[kind].embedding_bag(IDS[kind][entries, None], mode="sum").gradient(values * 1.0)
            for kind, (entries, values) in gradients(model.steps, rank).items()
        ]
        wait_if_held(steps_file)
        stop = np.full((1, DIM), float((folder / "stop").exists()))
        client.push(*pushed, stops.gradient([0], stop))
        model.step()
        with steps_file.open("a") as file:
            file.write(".")
        time.sleep(0.01)  # Leaves the cores to a shard that is starting.
    model.check(tables)


def main(addresses, folder, mode, rank):
    with embank.connect(addresses, rank=int(rank), timeout=240) as client:
        train(client, Path(folder), mode, int(rank))


if __name__ == "__main__":
    main(*sys.argv[1:])
