"""What bounds a cluster's speed-up: the CPU time that a step takes on a shard, and its bytes.

CPU time is that of a shard's whole process, from the kernel's CPU clock for it, in nanoseconds.
"""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import (
    checked_step,
    create_tables,
    features_step,
    local_shards,
)
from benchmarks.timing import (
    PACE,
    Figure,
    Result,
    cpu_seconds,
    repeat_for,
    take_turns,
    times_as_long,
)
from benchmarks.workloads import BATCHES, CROWD, WIDE, AnyWorkload, AsOneTable
from embank.cli.scrape import scrape

_EIGHT_WIDE = dataclasses.replace(WIDE, name="eight-wide", tables=8)


def one_table() -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        turns = {"crowd": _cpu_turn(stack, CROWD), "one": _cpu_turn(stack, AsOneTable(CROWD))}
        times = take_turns(turns, turns=7, seconds=0.25)
    work = "a shard's CPU time, crowd, against the same rows as one table"
    yield times_as_long(work, times["crowd"], times["one"], 1.25)


def one_of_four(*placements: str) -> Iterator[Result]:
    """Each table is "spread" over all four shards, as by default, or is "whole" on one."""
    options = {"spread": {}, "whole": {"shards": 1}}
    with contextlib.ExitStack() as stack:
        turns = {name: _cpu_turn(stack, CROWD, 4, **options[name]) for name in placements}
        times = take_turns({**turns, "lone": _cpu_turn(stack, CROWD)}, turns=7, seconds=0.25)
    for name in placements:
        work = f"a shard's CPU time, crowd, as one of 4 with tables {name}, against a lone shard's"
        yield times_as_long(work, times[name], times["lone"], 0.45)


def placed_bytes() -> Iterator[Result]:
    """The two clusters run one after the other, since each takes 4 GB."""
    alone, _ = _bytes_of_eight_wide(1)
    placed, used = _bytes_of_eight_wide(8)
    work = "bytes, 8 wide tables, each on one of 8 shards"
    note = f"{placed / 1e6:.2f} MB against {alone / 1e6:.2f}, {used} shards hold rows"
    yield Figure(work, placed / alone, "times one shard's", 1.1, note=note)


def wide(*counts: str) -> Iterator[Result]:
    """One wide table over more and more shards."""
    alone = 0.0
    for count in sorted({1, *map(int, counts)}):
        with local_shards(count) as (cluster, client):
            step = checked_step(client, WIDE, "Rprop")
            first_bytes = _bytes_moved(cluster)
            shard_start = _cpu_seconds(cluster)
            client_start = time.process_time()
            steps = len(repeat_for(PACE.seconds or 1.0, step))
            client_ms = (time.process_time() - client_start) / steps * 1e3
            shard_ms = (_cpu_seconds(cluster) - shard_start) / steps * 1e3
            size = (_bytes_moved(cluster) - first_bytes) / steps
        alone = alone or size
        note = (
            f"{size / count / 1e6:.2f} MB and {shard_ms:.1f} ms of CPU a shard, "
            f"{client_ms:.1f} ms in the client"
        )
        limit = 6 if count == 8 else None
        yield Figure(f"bytes, wide, {count} shards", size / alone, "times one's", limit, note=note)


def _cpu_turn(
    stack: contextlib.ExitStack, workload: AnyWorkload, count: int = 1, **options: Any
) -> Callable[[float], float]:
    cluster, client = stack.enter_context(local_shards(count))
    step = checked_step(client, workload, "Rprop", **options)

    def turn(seconds: float) -> float:
        start = _cpu_seconds(cluster)
        steps = len(repeat_for(seconds, step))
        return (_cpu_seconds(cluster) - start) / steps * 1e3

    return turn


def _bytes_of_eight_wide(count: int) -> tuple[float, int]:
    """The bytes of a step, and how many of the shards hold rows."""
    with local_shards(count) as (cluster, client):
        tables = create_tables(client, _EIGHT_WIDE, "Adagrad", shards=1)
        step = features_step(client, _EIGHT_WIDE, tables)
        _EIGHT_WIDE.check("Adagrad", step, f"{count} shards")
        before = _bytes_moved(cluster)
        for number in range(BATCHES):
            step(number)
        size = (_bytes_moved(cluster) - before) / BATCHES
        rows = zip(*(table.info().rows_per_shard for table in tables), strict=True)
        return size, sum(map(any, rows))


def _cpu_seconds(cluster: embank.LocalCluster) -> float:
    """The mean over the shards."""
    return statistics.mean(map(cpu_seconds, cluster.pids))


def _bytes_moved(cluster: embank.LocalCluster) -> float:
    """Of arrays, in both directions, over all the shards."""
    names = ("embank_received_bytes_total", "embank_sent_bytes_total")
    scrapes = map(scrape, cluster.metrics_urls)
    return sum(metrics.total(name) or 0 for metrics in scrapes for name in names)


PARTS = {
    "one_table": Part(one_table),
    "one_of_four": Part(one_of_four, ("spread", "whole")),
    "placed_bytes": Part(placed_bytes),
    "wide": Part(wide, ("1", "2", "4", "8")),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
