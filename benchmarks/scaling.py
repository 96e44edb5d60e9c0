"""A step's cost by threads, size and overlap, and how soon a shard is ready."""

import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import WARM_STEPS, local_shards
from benchmarks.timing import Comparison, Figure, Result, in_turns, times_as_long
from benchmarks.workloads import BATCHES, LR, SMALL, WIDE, Workload
from embank_kernels.backends import open_device


class _Trainer:
    def __init__(self, client: embank.Client, workload: Workload) -> None:
        self._client = client
        self._ids = workload.ids()[:, 0]
        self._gradients = workload.gradients()[:, 0]
        name = f"{workload.rows}x{workload.dim}"
        rule = embank.optim.Rprop(lr=LR)
        self._table = client.create_table(
            name, rows=workload.rows, dim=workload.dim, optimizer=rule
        )
        for number in range(WARM_STEPS):
            self.step(number)
        self._ahead = client.lookup_async(self._query(0))

    def step(self, number: int, compute: float = 0) -> None:
        (bags,) = self._client.lookup(self._query(number))
        if compute:
            time.sleep(compute)
        self._client.push(bags.gradient(self._gradients[number % BATCHES]))

    def overlapped_step(self, number: int, compute: float) -> None:
        (bags,) = self._ahead.result()
        self._ahead = self._client.lookup_async(self._query(number + 1))
        time.sleep(compute)
        self._client.push_async(bags.gradient(self._gradients[number % BATCHES]))

    def _query(self, number: int) -> embank.Bags:
        return embank.Bags(self._table, self._ids[number % BATCHES], mode="sum")


def readiness() -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, EMBANK_CACHE_DIR=cache),
    ):
        for kernels, limit in (("not cached", 15), ("cached", 3)):
            start = time.perf_counter()
            with local_shards() as (_, client):
                rule = embank.optim.Rprop()
                table = client.create_table("t", rows=SMALL.rows, dim=SMALL.dim, optimizer=rule)
                bags = table.embedding_bag([[1, 2]], mode="sum")
                client.push(bags.gradient(bags.values))
                seconds = time.perf_counter() - start
            yield Figure(f"a shard's start and first step, kernels {kernels}", seconds, "s", limit)


def threads() -> Iterator[Result]:
    from benchmarks.in_process import fused_update  # The other parts need no PyTorch.

    one = open_device("cpu", 1)
    two = open_device("cpu", 2)
    (weight, alone), (same, shared) = (
        fused_update(WIDE, "Rprop", one),
        fused_update(WIDE, "Rprop", two),
    )
    ids = WIDE.ids().reshape(BATCHES, -1)
    for push in (alone, shared):
        push(0)
    assert np.array_equal(
        one.pool(weight, ids[0], WIDE.offsets), two.pool(same, ids[0], WIDE.offsets)
    )
    times = in_turns({"one": alone, "two": shared}, turns=5)
    yield Comparison("backward and update, wide, 2 threads", "1 thread", times["two"], times["one"])
    times = in_turns(
        {
            "one": lambda number: one.pool(weight, ids[number % BATCHES], WIDE.offsets),
            "two": lambda number: two.pool(weight, ids[number % BATCHES], WIDE.offsets),
        },
        seconds=0.1,
    )
    yield Comparison("pooling, wide, 2 threads", "1 thread", times["two"], times["one"])


def sizes() -> Iterator[Result]:
    workloads = {
        "base": WIDE,
        "rows": dataclasses.replace(WIDE, rows=10 * WIDE.rows),
        "ids": dataclasses.replace(WIDE, bags=10 * WIDE.bags),
    }
    with local_shards() as (_, client):
        times = in_turns({name: _Trainer(client, w).step for name, w in workloads.items()}, turns=5)
    for name, limit in (("rows", 1.5), ("ids", 11)):
        yield times_as_long(f"step, wide, ten times the {name}", times[name], times["base"], limit)


def overlap() -> Iterator[Result]:
    compute = 0.015  # The trainer waits, as for its GPU.
    with local_shards() as (_, client):
        trainer = _Trainer(client, WIDE)
        times = in_turns(
            {
                "blocking": lambda number: trainer.step(number, compute),
                "async": lambda number: trainer.overlapped_step(number, compute),
            },
            turns=5,
            seconds=0.4,
        )
    work = "step, wide, with 15 ms of compute, lookup_async and push_async"
    yield Comparison(work, "blocking calls", times["async"], times["blocking"])


PARTS = {part.__name__: Part(part) for part in (readiness, threads, sizes, overlap)}

if __name__ == "__main__":
    main(PARTS, __doc__)
