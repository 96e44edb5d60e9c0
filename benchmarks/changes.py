"""What tracking costs a step, publishing a few changed rows of a large table, and deleting."""

import collections
import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import embank
from benchmarks.clocked_shard import clocked, clocked_shard
from benchmarks.command import Part, main
from benchmarks.embank_steps import (
    NO_SNAPSHOTS,
    Step,
    check_and_warm,
    create_tables,
    features_step,
    hashed,
    local_shards,
)
from benchmarks.timing import PACE, Comparison, Figure, Result, Staged, in_turns, times_as_long
from benchmarks.workloads import UNIFORM, WORKLOADS
from embank_kernels.cpu.batched import counting
from embank_kernels.dtypes import Array

ROWS = 1_000_000
DIM = 64
CHANGED = 1000
_WORKLOADS = {**WORKLOADS, UNIFORM.name: UNIFORM}
_WRITTEN_AT_ONCE = 1 << 16


def marking(*names: str) -> Iterator[Result]:
    """What tracking adds to the one kernel call that it touches. Whole steps are too noisy."""
    for name in names:
        with clocked_shard(_add_clock) as shard:
            tables, step = _warm_step(shard.client, name)
            step_ms, plain = shard.ms_a_step(step, PACE.seconds or 2.0)
            cursors = _track(tables)
            _, tracked = shard.ms_a_step(step, PACE.seconds or 2.0)
            _check_tracked(cursors)
        yield _added(f"tracking, {name}", tracked["marking"] - plain["marking"], step_ms)


def unsaved(*names: str) -> Iterator[Result]:
    """The same for noting which rows the next snapshot needs, which begins with the first."""
    for name in names:
        with (
            tempfile.TemporaryDirectory() as folder,
            clocked_shard(_add_clock, f"--data-dir={folder}", NO_SNAPSHOTS) as shard,
        ):
            _, step = _warm_step(shard.client, name)
            step_ms, plain = shard.ms_a_step(step, PACE.seconds or 2.0)
            shard.client.purge()
            _, noted = shard.ms_a_step(step, PACE.seconds or 2.0)
        yield _added(f"noting unsaved rows, {name}", noted["marking"] - plain["marking"], step_ms)


def _warm_step(client: embank.Client, name: str) -> tuple[list[embank.Table], Step]:
    tables = create_tables(client, _WORKLOADS[name], "Adagrad")
    step = features_step(client, _WORKLOADS[name], tables)
    check_and_warm(_WORKLOADS[name], "Adagrad", step)
    return tables, step


def _added(work: str, added_ms: float, step_ms: float) -> Figure:
    note = f"{added_ms * 1e3:.1f} us of {step_ms:.2f} ms"
    return Figure(work, 100 * added_ms / step_ms, "% of a step", 3, note=note)


def _add_clock() -> None:
    counting.count_updates = clocked("marking", counting.count_updates, time.thread_time)


def steps(*names: str) -> Iterator[Result]:
    """Two shards take turns at the same steps, and one of them tracks all its tables."""
    for name in names:
        workload = _WORKLOADS[name]
        with contextlib.ExitStack() as stack:
            contenders = {}
            for contender in ("plain", "tracked"):
                client = stack.enter_context(local_shards()).client
                tables = create_tables(client, workload, "Adagrad")
                if contender == "tracked":
                    cursors = _track(tables)
                contenders[contender] = features_step(client, workload, tables)
                check_and_warm(workload, "Adagrad", contenders[contender])
            times = in_turns(contenders, turns=21, seconds=0.15)
            _check_tracked(cursors)
        yield times_as_long(f"a step with tracking, {name}", times["tracked"], times["plain"])


def _track(tables: list[embank.Table]) -> dict[embank.Table, str]:
    return {table: _followed(table.changes())[1] for table in tables}


def _check_tracked(cursors: dict[embank.Table, str]) -> None:
    for table, cursor in cursors.items():
        changes = table.changes(cursor)
        if changes.full or not _followed(changes)[0]:
            raise RuntimeError(f"{table.name} was not tracked")


def publishing() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    gradient = np.ones((CHANGED, DIM), np.float32)
    with _filled_table() as (table, ids):
        _, cursor = _followed(table.changes())

        def train(_: int) -> None:
            table.push(rng.choice(ids, CHANGED, replace=False), gradient)

        def publish(_: None) -> None:
            nonlocal cursor
            rows, cursor = _followed(table.changes(cursor))
            assert rows == CHANGED

        def scan(_: int) -> None:
            collections.deque(table.scan(), maxlen=0)

        times = in_turns({"changes": Staged(train, publish), "scan": scan})
    work = f"publishing {CHANGED:,} changed rows of {ROWS:,} x {DIM}"
    yield Comparison(work, "a scan", times["changes"], times["scan"])


def deleting(*counts: str) -> Iterator[Result]:
    """The rows that one call deletes are written again before the next, into their holes."""
    with _filled_table() as (table, ids):
        for count in map(int, counts):
            yield from _deleting(table, ids, count)


def _deleting(table: embank.Table, ids: Array, count: int) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    batches = itertools.cycle([rng.choice(ids, count, replace=False) for _ in range(8)])
    rows = np.ones((count, DIM), np.float32)

    def stored(_: int) -> Array:
        batch = next(batches)
        table.write(batch, rows)
        return batch

    def deleted(number: int) -> Array:
        batch = stored(number)
        table.delete(batch)
        return batch

    def delete(batch: Array) -> None:
        removed = table.delete(batch)
        assert removed == count

    def push(batch: Array) -> None:
        table.push(batch, rows)

    times = in_turns({"delete": Staged(stored, delete), "push": Staged(deleted, push)})
    yield Figure(f"deleting {count:,} rows of {ROWS:,} x {DIM}", times["delete"].median, "ms")
    yield Figure("a push that stores them again", times["push"].median, "ms")


def _followed(changes: embank.Changes) -> tuple[int, str]:
    """How many rows it gives, and its cursor."""
    return sum(len(ids) for ids, _ in changes), changes.cursor


@contextlib.contextmanager
def _filled_table() -> Iterator[tuple[embank.Table, Array]]:
    """A table without `rows`, and its ids."""
    with local_shards() as (_, client):
        table = client.create_table("items", dim=DIM, optimizer=embank.optim.Adagrad())
        ids = hashed(np.arange(ROWS))
        for start in range(0, ROWS, _WRITTEN_AT_ONCE):
            piece = ids[start : start + _WRITTEN_AT_ONCE]
            table.write(piece, np.ones((len(piece), DIM), np.float32))
        yield table, ids


PARTS = {
    "marking": Part(marking, tuple(_WORKLOADS)),
    "unsaved": Part(unsaved, tuple(WORKLOADS)),
    "steps": Part(steps, tuple(_WORKLOADS)),
    "publishing": Part(publishing),
    "deleting": Part(deleting, ("1", "1000", "100000")),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
