"""A reader's longest pause while renames replace its table, on three shards."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.timing import Figure, Result
from embank.init import Constant

_DIM = 64
_ROWS = {"small": 100_000, "large": 4_000_000}  # 1 GB, and a rename has two.
_MOST_PAUSE_MS = 100
_SECONDS_AFTER = 1.0  # The replaced table is freed after the call has returned.
_BAGS = np.arange(32 * 16).reshape(32, 16)
# Each replaces the one before it, so the placement and the kind of index change too.
_OPTIONS: list[dict[str, Any]] = [{}, {}, {"shards": 2}, {"rows": None}, {}]


def _read(addresses: list[str], orders: Connection) -> None:
    """At each order, report since the last: the longest lookup, mixed results, and the value."""
    with embank.connect(addresses) as client:
        table = client.table("served")
        while True:
            longest = 0.0
            mixed = 0
            while True:
                start = time.perf_counter()
                values = table.embedding_bag(_BAGS, mode="sum").values
                longest = max(longest, time.perf_counter() - start)
                mixed += bool(np.ptp(values))
                if orders.poll():
                    break
            orders.recv()
            orders.send((1e3 * longest, mixed, values[0, 0] / _BAGS.shape[1]))


def _create(client: embank.Client, name: str, rows: int, number: int) -> None:
    options = {"rows": rows} | _OPTIONS[number]
    table = client.create_table(name, dim=_DIM, optimizer=None, init=Constant(number), **options)
    if options["rows"] is None:
        for ids in np.array_split(np.arange(rows), rows // 50_000):
            table.write(ids, np.full((len(ids), _DIM), number, np.float32))


def _measure(rows: int) -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    orders, readers_end = context.Pipe()
    quiet = []
    pauses = []
    calls = []
    mixed = 0

    def report_after(seconds: float) -> tuple[float, int, float]:
        time.sleep(seconds)
        orders.send(None)
        report: tuple[float, int, float] = orders.recv()
        return report

    with embank.LocalCluster(3) as cluster, embank.connect(cluster.addresses) as client:
        _create(client, "served", rows, 0)
        reader = context.Process(target=_read, args=(cluster.addresses, readers_end))
        reader.start()
        readers_end.close()  # So that a reader that fails ends the benchmark.
        try:
            for before, number in itertools.pairwise(range(len(_OPTIONS))):
                _create(client, "trained", rows, number)
                assert report_after(0)[2] == before
                quiet.append(report_after(_SECONDS_AFTER)[0])
                start = time.perf_counter()
                client.rename_table("trained", "served", replace=True)
                calls.append(1e3 * (time.perf_counter() - start))
                pause, newly_mixed, value = report_after(_SECONDS_AFTER)
                assert value == number
                pauses.append(pause)
                mixed += newly_mixed
        finally:
            reader.kill()
            reader.join()
    work = f"{rows:,} x {_DIM}, replaced {len(pauses)} times"
    note = f"{', '.join(f'{pause:.0f}' for pause in pauses)}; without a rename {max(quiet):.0f}"
    yield Figure(f"{work}: the longest lookup", max(pauses), "ms", _MOST_PAUSE_MS, note=note)
    yield Figure(f"{work}: results that mix two tables", mixed, "lookups", 0)
    yield Figure(f"{work}: rename_table", statistics.median(calls), "ms")


def pause(*sizes: str) -> Iterator[Result]:
    for size in sizes:
        yield from _measure(_ROWS[size])


PARTS = {"pause": Part(pause, list(_ROWS))}

if __name__ == "__main__":
    main(PARTS, __doc__)
