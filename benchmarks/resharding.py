"""Moving 1 GB from two shards to three under load: the copy's speed, the pause, and the cost.

Two trainers push Zipf batches to Rprop tables as fast as they can. They, the command and the five
shards share the machine. The rows and their state make 1 GB.
"""

import contextlib
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import local_shards
from benchmarks.timing import Figure, Result
from embank.resharding.mover import Mover
from embank.rpc.settings import read_settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.dtypes import Array

_BYTES = 10**9
_DIM = 64
_ROW_BYTES = 3 * 4 * _DIM  # Rprop has two slots.
_TRAINERS = 2
_IDS_A_STEP = 16_384
_BAG_SIZE = 4
_BATCHES = 64
_QUIET_SECONDS = 4.0
_MOST_SECONDS_A_GB = 1000 / 150


class _Case(NamedTuple):
    tables: int
    any_id: bool = False
    is_sync: bool = False


_CASES = {
    "one": _Case(1),
    "any-id": _Case(8, any_id=True),
    "sync": _Case(8, is_sync=True),
    "crowd": _Case(200),
}


def _rows(case: _Case) -> int:
    return _BYTES // _ROW_BYTES // case.tables


def _train(addresses: list[str], case: _Case, rank: int, orders: Connection) -> None:
    """Until told to stop. Then it sends the time at which each step ended."""
    logging.disable(logging.WARNING)  # It says that it follows the tables.
    bags = _IDS_A_STEP // _BAG_SIZE // case.tables
    random = np.random.default_rng(rank)
    shape = (_BATCHES, case.tables, bags, _BAG_SIZE)
    batches = (random.zipf(1.05, shape) * 7919) % _rows(case)
    gradient = random.standard_normal((bags, case.tables * _DIM), np.float32)
    ends: list[float] = []
    with embank.connect(addresses, rank=rank) as client:
        features = embank.Features({name: client.table(name) for name in client.tables()})
        while not orders.poll():
            client.push(features.lookup(batches[len(ends) % _BATCHES]).gradient(gradient))
            ends.append(time.monotonic())
            if len(ends) == 40:
                orders.send(None)
    orders.send(ends)


def _create(client: embank.Client, case: _Case) -> None:
    for number in range(case.tables):
        table = client.create_table(
            f"t{number}",
            dim=_DIM,
            rows=None if case.any_id else _rows(case),
            optimizer=embank.optim.Rprop(),
            update=embank.Sync(_TRAINERS) if case.is_sync else None,
        )
        if case.any_id:
            table.write(np.arange(_rows(case)), np.ones((_rows(case), _DIM), np.float32))


@contextlib.contextmanager
def _training(addresses: list[str], case: _Case) -> Iterator[list[Array]]:
    """The list gets each trainer's times when the block ends."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(_TRAINERS)]
    trainers = [
        context.Process(target=_train, args=(addresses, case, rank, theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]
    ends: list[Array] = []
    try:
        for trainer, (_, theirs) in zip(trainers, pipes, strict=True):
            trainer.start()
            theirs.close()  # So that a trainer that fails ends the benchmark.
        for ours, _ in pipes:
            ours.recv()
        yield ends
        for ours, _ in pipes:
            ours.send(None)
        ends += [np.array(ours.recv()) for ours, _ in pipes]
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.join()


def _measure(name: str) -> Iterator[Result]:
    case = _CASES[name]
    first_round: list[float] = []  # The times of its reports.

    def note_first_round(activity: str, done: int, total: int) -> None:
        if activity == "copying":
            first_round.append(time.monotonic())

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        old = stack.enter_context(local_shards(2, data_dir=folder / "old"))
        new = stack.enter_context(local_shards(3, data_dir=folder / "new"))
        _create(old.client, case)
        sources, targets = (
            read_settings(side.cluster.addresses, 60, None, None, None) for side in (old, new)
        )
        watchdog = Watchdog(60)
        stack.callback(watchdog.stop)
        with _training(old.cluster.addresses, case) as ends:
            time.sleep(_QUIET_SECONDS)
            began = time.monotonic()
            outcome = Mover(sources, targets, watchdog, 5.0, False, note_first_round, print).run()
            ended = time.monotonic()
            time.sleep(_QUIET_SECONDS)
    assert outcome
    every = np.concatenate(ends)

    def rate(start: float, stop: float) -> float:
        return np.count_nonzero((every >= start) & (every < stop)) / (stop - start)

    before = rate(began - _QUIET_SECONDS, began)
    during = rate(began, ended)
    longest = max(np.diff(own)[own[1:] > began].max() for own in ends)
    note = f"frozen for {outcome.pause:.2f} s"
    yield Figure(f"{name}: the longest step", longest, "s", 1.0, note=note)
    note = (
        f"{outcome.bytes / 1e6 / outcome.seconds:.0f} MB/s, {outcome.bytes / 1e6:.0f} MB in all "
        f"rounds and {first_round[-1] - first_round[0]:.1f} s for the first; the command took "
        f"{ended - began:.1f} s"
    )
    seconds = outcome.seconds / (outcome.bytes / 1e9)
    yield Figure(f"{name}: the copy of a GB", seconds, "s", _MOST_SECONDS_A_GB, note=note)
    after = rate(ended + 1, ended + _QUIET_SECONDS)
    note = f"{before:.0f} steps a second before, {during:.0f} during and {after:.0f} after"
    yield Figure(f"{name}: steps lost meanwhile", 100 * (1 - during / before), "%", note=note)


def move(*names: str) -> Iterator[Result]:
    for name in names:
        yield from _measure(name)


PARTS = {"move": Part(move, list(_CASES))}

if __name__ == "__main__":
    main(PARTS, __doc__)
