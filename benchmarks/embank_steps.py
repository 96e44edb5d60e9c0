"""A workload's tables on embank's shards, and its step.

An earlier release's client imports this too, so it uses only the public interface.
"""

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import embank
from benchmarks.timing import Staged
from benchmarks.workloads import BATCHES, LR, SPARE_ROWS, AnyWorkload, Batch, Workload
from embank_kernels.dtypes import Array

Step = Callable[[int], Any]  # Returns its lookup.

NO_SNAPSHOTS = "--snapshot-after=1TB"
WARM_STEPS = 40  # Metrics sample each of a table's first 32 updates.
# It costs what the default does, but is within the checks' tolerance of the plain model's zeros.
NEARLY_ZERO = embank.init.Normal(std=1e-6)
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # Odd, so that no two ids collide.


class Shards(NamedTuple):
    cluster: embank.LocalCluster
    client: embank.Client


@contextlib.contextmanager
def local_shards(
    count: int = 1, *flags: str, data_dir: Path | None = None, **connection: Any
) -> Iterator[Shards]:
    """Each has one compute thread, and metrics on. `connection` goes to `connect`."""
    with embank.LocalCluster(count, data_dir=data_dir, options=["--threads=1", *flags]) as cluster:
        with embank.connect(cluster.addresses, **connection) as client:
            yield Shards(cluster, client)
        if data_dir:  # This spares the snapshot of a clean stop.
            for pid in cluster.pids:
                os.kill(pid, signal.SIGKILL)


def hashed(ids: Array) -> Array:
    """The ids that a table without `rows` gets: they use all 64 bits, as hashes do."""
    return (ids.astype(np.uint64) * _HASH_FACTOR).view(np.int64)


def create_tables(
    client: embank.Client, workload: AnyWorkload, optimizer: str, **options: Any
) -> list[embank.Table]:
    """The workload's tables, with its first rows. `options` go to `create_table`."""
    rule = getattr(embank.optim, optimizer)(lr=LR)
    tables = []
    for number, (rows, dim, any_id) in enumerate(workload.shapes):
        table = client.create_table(
            f"{workload.name}/{optimizer}/{number}",
            rows=None if any_id else rows,
            dim=dim,
            optimizer=rule,
            init=NEARLY_ZERO,
            **options,
        )
        ids = np.arange(rows)
        table.write(hashed(ids) if any_id else ids, workload.first_rows(number))
        tables.append(table)
    return tables


def open_tables(client: embank.Client, workload: AnyWorkload, optimizer: str) -> list[embank.Table]:
    """Those that another client has made with `create_tables`."""
    numbers = range(len(workload.shapes))
    return [client.table(f"{workload.name}/{optimizer}/{number}") for number in numbers]


def embank_step(client: embank.Client, workload: AnyWorkload, optimizer: str) -> Step:
    """Create the workload's tables, and return its step through `Features`."""
    return features_step(client, workload, create_tables(client, workload, optimizer))


def checked_step(
    client: embank.Client, workload: AnyWorkload, optimizer: str, **options: Any
) -> Step:
    """As `embank_step`, but checked and warmed up. `options` go to `create_table`."""
    tables = create_tables(client, workload, optimizer, **options)
    step = features_step(client, workload, tables)
    check_and_warm(workload, optimizer, step)
    if any(shape.any_id for shape in workload.shapes):
        _check_growth(workload, tables, step)
    return step


def check_and_warm(workload: AnyWorkload, optimizer: str, step: Step) -> None:
    workload.check(optimizer, step, f"embank's {optimizer}")
    for number in range(WARM_STEPS):
        step(number)


def features_step(
    client: embank.Client, workload: AnyWorkload, tables: Sequence[embank.Table]
) -> Step:
    features = embank.Features({table.name: table for table in tables})
    batches = workload.batches()
    calls = itertools.count()

    def prepare(number: int) -> tuple[Array, Array | None, Array]:
        batch = batches[number % BATCHES]
        if workload.bag_size is None:
            return _with_new_ids(workload, batch, next(calls)), batch.lengths, batch.gradient
        return batch.ids.reshape(len(tables), workload.bags, -1), None, batch.gradient

    def run(given: tuple[Array, Array | None, Array]) -> Array:
        ids, lengths, gradient = given
        found = features.lookup(ids, lengths)
        client.push(found.gradient(gradient))
        return found.values

    return Staged(prepare, run)


def bags_step(client: embank.Client, workload: Workload, tables: Sequence[embank.Table]) -> Step:
    """The step through `client.lookup`, with a query and a gradient for each table."""
    ids = workload.ids()
    gradients = workload.gradients()

    def prepare(number: int) -> tuple[list[Array], list[Array]]:
        return list(ids[number % BATCHES]), list(gradients[number % BATCHES])

    def run(given: tuple[list[Array], list[Array]]) -> list[Array]:
        table_ids, table_gradients = given
        batch = zip(tables, table_ids, strict=True)
        lookups = client.lookup(*(embank.Bags(table, bags, mode="sum") for table, bags in batch))
        pairs = zip(lookups, table_gradients, strict=True)
        client.push(*(lookup.gradient(gradient) for lookup, gradient in pairs))
        return [lookup.values for lookup in lookups]

    return Staged(prepare, run)


def _with_new_ids(workload: AnyWorkload, batch: Batch, call: int) -> Array:
    """The batch's ids, in which the new ones differ from those of every other call."""
    tables = []
    for shape, ids in zip(workload.shapes, batch.table_ids(), strict=True):
        if shape.any_id:
            tables.append(hashed(np.where(ids < shape.rows, ids, ids + call * SPARE_ROWS)))
        else:
            tables.append(ids)
    return np.concatenate(tables)


def _check_growth(workload: AnyWorkload, tables: Sequence[embank.Table], step: Step) -> None:
    """A batch that has been pushed before still stores a row for each of its new ids."""

    def stored() -> Array:
        return np.array([sum(table.info().rows_per_shard) for table in tables])

    before = stored()
    step(0)
    pairs = zip(workload.shapes, workload.batches()[0].table_ids(), strict=True)
    new = [np.count_nonzero(ids >= shape.rows) for shape, ids in pairs]
    np.testing.assert_array_equal(stored() - before, new)
