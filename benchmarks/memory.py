"""A shard's resident memory, and the longest pause while a table without `rows` grows."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import embank
from benchmarks.timing import Figure, Result
from embank_kernels.dtypes import Array

_BATCH = 20_000
_DIM = 8
_ROW_BYTES = 2 * 4 * _DIM  # Adagrad keeps one slot.
_GROWN_ROWS = 10_000_000
_SPREAD = 0x2545F4914F6CDD1D  # Odd, so that distinct numbers give distinct 64-bit ids.


def run() -> Iterator[Result]:
    yield from _with_rows()
    yield from _without_rows("a table without rows")
    yield from _without_rows("the same, evicting", max_rows=_GROWN_ROWS, expire_after=3600.0)


@contextmanager
def _shard() -> Iterator[tuple[embank.Client, int]]:
    """A client of a shard that has served some steps, and the shard's process id."""
    with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        table = client.create_table(
            "warm", dim=_DIM, optimizer=embank.optim.Adagrad(), max_rows=_BATCH
        )
        for batch in range(10):
            table.embedding_bag(_ids(batch).reshape(-1, 20))
            _timed_push(table, batch)
        client.drop_table("warm")
        yield client, cluster.pids[0]


def peak_resident(pid: int) -> int:
    """The most bytes that the process has had in memory, so that passing copies count too."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def _ids(batch: int) -> Array:
    return np.arange(batch * _BATCH, (batch + 1) * _BATCH) * _SPREAD


def _timed_push(table: embank.Table, batch: int) -> float:
    ids = _ids(batch)
    values = np.ones((_BATCH, _DIM), np.float32)
    start = time.perf_counter()
    table.push(ids, values)
    return (time.perf_counter() - start) * 1e3


def _with_rows() -> Iterator[Result]:
    rows = 1_000_000
    dim = 64
    rng = np.random.default_rng(0)
    with _shard() as (client, pid):
        own = peak_resident(pid)
        table = client.create_table("wide", rows=rows, dim=dim, optimizer=embank.optim.Rprop())
        for _ in range(16):
            lookup = table.embedding_bag(rng.integers(rows, size=(4096, 20)), mode="sum")
            client.push(lookup.gradient(np.ones((4096, dim), np.float32)))
        arrays = 3 * 4 * rows * dim
        yield Figure("a shard's own memory", own / 1e6, "MB", 300)
        excess = 100 * ((peak_resident(pid) - own) / arrays - 1)
        yield Figure("a table with rows, beyond rows and slots", excess, "%", 5, note="wide, Rprop")


def _without_rows(work: str, **options: Any) -> Iterator[Result]:
    batches = _GROWN_ROWS // _BATCH
    with _shard() as (client, pid):
        own = peak_resident(pid)
        table = client.create_table("grown", dim=_DIM, optimizer=embank.optim.Adagrad(), **options)
        # A table with max_rows goes on past it, so that its pushes evict too.
        batches += 50 * ("max_rows" in options)
        times = [_timed_push(table, batch) for batch in range(batches)]
        excess = (peak_resident(pid) - own) / _GROWN_ROWS - _ROW_BYTES
        info = table.info()
        assert info.rows == _GROWN_ROWS
        assert (table.state(_ids(batches - 1))["sum"] == 1).all()
        assert table.contains(_ids(0)).all() != ("max_rows" in options)
    counted = f"{info.bytes / info.rows - _ROW_BYTES:.1f} counted against the memory limit"
    yield Figure(f"{work}, beyond rows and slots", excess, "bytes a row", 40, note=counted)
    usual = f"{_BATCH:,} new ids a push, median {statistics.median(times):.1f} ms"
    yield Figure(f"{work}, longest push on the way to 10M rows", max(times), "ms", 100, note=usual)
