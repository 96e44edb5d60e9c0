"""A step's cost by threads, trainers, shards and size, and how soon a shard is ready."""

import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

import embank
from benchmarks.steps import one_shard
from benchmarks.timing import Comparison, Figure, Result, in_turns
from benchmarks.workloads import BATCHES, LR, SMALL, WIDE, Workload
from embank.cli.scrape import scrape
from embank_kernels.backends import open_device
from embank_kernels.dtypes import Array

_WARM_STEPS = 40  # Metrics sample each of a table's first updates.
_TRAINER_SECONDS = 2.0


class _Trainer:
    def __init__(self, client: embank.Client, workload: Workload) -> None:
        self._client, self._ids = client, workload.ids()[:, 0]
        self._gradients = workload.gradients()[:, 0]
        name, rule = f"{workload.rows}x{workload.dim}", embank.optim.Rprop(lr=LR)
        self._table = client.create_table(
            name, rows=workload.rows, dim=workload.dim, optimizer=rule
        )
        for number in range(_WARM_STEPS):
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


def run() -> Iterator[Result]:
    yield from _readiness()
    yield from _threads()
    yield from _sizes()
    yield _overlap()
    yield from _shards()
    yield from _trainers()


def _readiness() -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, EMBANK_CACHE_DIR=cache),
    ):
        for kernels, limit in (("not cached", 15), ("cached", 3)):
            start = time.perf_counter()
            with one_shard() as client:
                rule = embank.optim.Rprop()
                table = client.create_table("t", rows=SMALL.rows, dim=SMALL.dim, optimizer=rule)
                bags = table.embedding_bag([[1, 2]], mode="sum")
                client.push(bags.gradient(bags.values))
                seconds = time.perf_counter() - start
            yield Figure(f"a shard's start and first step, kernels {kernels}", seconds, "s", limit)


def _threads() -> Iterator[Result]:
    from benchmarks.in_process import fused_update  # Trainer processes need not load PyTorch.

    one, two = open_device("cpu", 1), open_device("cpu", 2)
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


def _sizes() -> Iterator[Result]:
    workloads = {
        "base": WIDE,
        "rows": dataclasses.replace(WIDE, rows=10 * WIDE.rows),
        "ids": dataclasses.replace(WIDE, bags=10 * WIDE.bags),
    }
    with one_shard() as client:
        times = in_turns({name: _Trainer(client, w).step for name, w in workloads.items()}, turns=5)
    for name, limit in (("rows", 1.5), ("ids", 11)):
        ratio = Comparison("", "", times["base"], times[name]).ratio
        yield Figure(f"step, wide, ten times the {name}", ratio, "times as long", limit)


def _overlap() -> Result:
    compute = 0.015  # The trainer waits, as for its GPU.
    with one_shard() as client:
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
    return Comparison(work, "blocking calls", times["async"], times["blocking"])


def _shards() -> Iterator[Result]:
    steps, alone = 8 * BATCHES, 0.0
    for shards in (1, 2, 4, 8):
        with (
            embank.LocalCluster(shards, options=["--threads=1"]) as cluster,
            embank.connect(cluster.addresses) as client,
        ):
            trainer = _Trainer(client, WIDE)
            before, start = _usage(cluster), time.process_time()
            for number in range(steps):
                trainer.step(number)
            client_ms = (time.process_time() - start) / steps * 1e3
            size, seconds = (_usage(cluster) - before) / steps
        alone = alone or size
        note = (
            f"{size / shards / 1e6:.2f} MB and {seconds / shards * 1e3:.1f} ms of CPU a shard, "
            f"{client_ms:.1f} ms in the client"
        )
        limit = 6 if shards == 8 else None
        yield Figure(f"bytes, wide, {shards} shards", size / alone, "times one's", limit, note=note)


def _usage(cluster: embank.LocalCluster) -> Array:
    """Bytes of arrays and seconds of CPU, over all shards."""
    names = ("embank_received_bytes_total", "embank_sent_bytes_total", "process_cpu_seconds_total")
    scrapes = [scrape(url) for url in cluster.metrics_urls]
    received, sent, seconds = (sum(s.total(name) or 0 for s in scrapes) for name in names)
    return np.array([received + sent, seconds])


def _trainers() -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    with (
        embank.LocalCluster(1) as cluster,
        context.Manager() as manager,
        ProcessPoolExecutor(16, context) as processes,
    ):
        for trainers in (1, 2, 4, 8, 16):
            barrier = manager.Barrier(trainers)
            futures = [
                processes.submit(_train, cluster.addresses, barrier) for _ in range(trainers)
            ]
            times = [ms for future in futures for ms in future.result()]
            note = (
                f"99th percentile {np.percentile(times, 99):.1f} ms, "
                f"{len(times) / _TRAINER_SECONDS:.0f} steps/s in all"
            )
            yield Figure(
                f"step, small, {trainers} trainers", statistics.median(times), "ms", note=note
            )


def _train(addresses: list[str], barrier: "multiprocessing.synchronize.Barrier") -> list[float]:
    with embank.connect(addresses) as client:
        trainer, times = _Trainer(client, SMALL), []
        barrier.wait(timeout=120)
        end = time.perf_counter() + _TRAINER_SECONDS
        while (start := time.perf_counter()) < end:
            trainer.step(len(times))
            times.append((time.perf_counter() - start) * 1e3)
    return times
