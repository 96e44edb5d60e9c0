"""Many trainer processes that take small steps on one table of one shard."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import embank
from benchmarks import trainer_process
from benchmarks.command import Part, main
from benchmarks.timing import PACE, Comparison, Figure, Result, Skipped, take_turns
from benchmarks.trainer_process import Trainer
from benchmarks.workloads import SMALL

_MOST_TRAINERS = 16
_RELEASE = "0.1.0"
_NOTICE_SECONDS = 0.02  # For every trainer to read its order before any begins.


def counts(*numbers: str) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(embank.LocalCluster(options=["--threads=1"]))
        trainers = _start(stack, cluster.addresses[0], max(map(int, numbers)))
        for count in map(int, numbers):
            times, seconds = _train(trainers[:count], PACE.seconds or 1.5)
            note = (
                f"99th percentile {np.percentile(times, 99):.1f} ms, "
                f"{len(times) / seconds:.0f} steps/s in all"
            )
            work = f"step, small, {count} trainers"
            yield Figure(work, statistics.median(times), "ms", note=note)


def release() -> Iterator[Result]:
    """The release has its own shard and its own clients, which have no `Features`."""
    from tests.harness.release import MissingHistory, unpack

    work = f"small, {_MOST_TRAINERS} trainers, the shard's time for each step"
    with contextlib.ExitStack() as stack:
        try:
            old = unpack(_RELEASE, stack.enter_context(tempfile.TemporaryDirectory()))
        except MissingHistory as error:
            yield Skipped(work, str(error))
            return
        (address,) = stack.enter_context(embank.LocalCluster(options=["--threads=1"])).addresses
        (old_address,) = stack.enter_context(old.shards(1, ["--threads=1"])).addresses
        ours = _start(stack, address, _MOST_TRAINERS)
        theirs = _start(
            stack, old_address, _MOST_TRAINERS, "--bags", python=old.python, env=old.env
        )
        times = take_turns({"ours": _turn(ours), "peer": _turn(theirs)}, turns=7, seconds=0.7)
    yield Comparison(work, f"release {_RELEASE}", times["ours"], times["peer"], 1.6)
    note = f"release {_RELEASE}: {1e3 / times['peer'].median:.0f}"
    rate = 1e3 / times["ours"].median
    yield Figure(f"small, {_MOST_TRAINERS} trainers", rate, "steps/s in all", note=note)


def _start(
    stack: contextlib.ExitStack, address: str, count: int, *flags: str, **options: Any
) -> list[Trainer]:
    def start(*more: str) -> Trainer:
        process = trainer_process.started(address, SMALL.name, *flags, *more, **options)
        return stack.enter_context(process)

    first = start("--create")
    first.wait()  # It checks its results before others change the table.
    others = [start() for _ in range(count - 1)]
    for trainer in others:
        trainer.wait()
        trainer.take_steps(0, 2)  # These load its kernels and open its streams.
        trainer.wait()
    return [first, *others]


def _train(trainers: Sequence[Trainer], seconds: float) -> tuple[list[float], float]:
    """The milliseconds of every step, and the seconds until the last had ended."""
    start = time.monotonic() + _NOTICE_SECONDS
    for first_batch, trainer in enumerate(trainers):
        trainer.train_for(first_batch, start, seconds)
    times = [ms for trainer in trainers for ms in trainer.wait()]
    return times, time.monotonic() - start


def _turn(trainers: Sequence[Trainer]) -> Callable[[float], float]:
    def turn(seconds: float) -> float:
        times, elapsed = _train(trainers, seconds)
        return elapsed / len(times) * 1e3

    return turn


PARTS = {"counts": Part(counts, ("1", "2", "4", "8", "16")), "release": Part(release)}

if __name__ == "__main__":
    main(PARTS, __doc__)
