"""A shard's peak resident memory under overload, against the formula of docs/operations.md.

Each case fills the shard's tables to near their limit, and runs at its usual size and at ten times
that. `clients` checks the counts of 1,024 clients at once.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.memory import peak_resident
from benchmarks.timing import Figure, Result
from embank_server.process import allow_many_threads

MIB = 1 << 20
_LIMIT = 1024 * MIB
_IN_FLIGHT = 256 * MIB  # The default.
_OPTIONS = [f"--memory-limit={_LIMIT}"]
_SCALES = {"usual": 1, "tenfold": 10}
_DIM = 256
_ROW_BYTES = 4 * _DIM
_COUNTER: dict[str, Any] = {"optimizer": embank.optim.SGD(1.0), "init": embank.init.Constant(0)}
_TIMEOUT = 600
_CLIENTS = 1024
_PROCESSES = 16
_STEPS = 3


def formula(trainers: int) -> int:
    """As the manual has it, and not as the shard computes it."""
    for_calls = max(2 * _IN_FLIGHT, _LIMIT // 8, 128 * MIB)
    return _LIMIT + for_calls + 256 * MIB + trainers * 10 * MIB


def _figure(work: str, pid: int, trainers: int, note: str = "") -> Figure:
    peak = peak_resident(pid) / MIB
    most = formula(trainers) / MIB
    return Figure(f"{work}, peak resident", peak, "MiB", most, note=note)


@contextlib.contextmanager
def _shard(**more: Any) -> Iterator[tuple[embank.LocalCluster, embank.Client]]:
    with (
        embank.LocalCluster(1, options=_OPTIONS, **more) as cluster,
        embank.connect(cluster.addresses, timeout=_TIMEOUT) as client,
    ):
        yield cluster, client


def _fill(client: embank.Client, leaving: int = 0) -> None:
    """Add a table that takes the shard to within so many bytes of its limit."""
    used = sum(client.table(name).info().bytes for name in client.tables())
    rows = (_LIMIT - used - leaving) // _ROW_BYTES
    client.create_table("ballast", rows=rows, dim=_DIM, optimizer=None)


def _run_trainers(
    addresses: Sequence[str], count: int, train: Callable[[embank.Client, int], None]
) -> None:
    def run(rank: int) -> None:
        with embank.connect(addresses, rank=rank, timeout=_TIMEOUT) as client:
            train(client, rank)

    with ThreadPoolExecutor(count) as threads:
        list(threads.map(run, range(count)))


def pushes(*scales: str) -> Iterator[Result]:
    trainers = 24
    rounds = 2
    for scale in scales:
        rows = _SCALES[scale] * 24 * MIB // _ROW_BYTES
        ids = np.arange(rows)
        ones = np.ones((rows, _DIM), np.float32)

        def train(client: embank.Client, rank: int, ids: Any = ids, ones: Any = ones) -> None:
            for _ in range(rounds):
                client.table("t").push(ids, ones)

        with _shard() as (cluster, client):
            table = client.create_table("t", rows=rows, dim=_DIM, **_COUNTER)
            _fill(client)
            _run_trainers(cluster.addresses, trainers, train)
            assert (table.read(ids) == -trainers * rounds).all()
            work = f"{trainers} trainers push {ones.nbytes // MIB} MiB each"
            yield _figure(work, cluster.pids[0], trainers)


def lookups(*scales: str) -> Iterator[Result]:
    trainers = 24
    for scale in scales:
        rows = _SCALES[scale] * 24 * MIB // _ROW_BYTES

        def train(client: embank.Client, rank: int, rows: int = rows) -> None:
            for _ in range(2):
                found = client.table("t").embedding_bag(np.arange(rows)[:, None], mode="sum")
                assert found.values.min() == found.values.max() == 1

        with _shard() as (cluster, client):
            one = embank.init.Constant(1)
            client.create_table("t", rows=rows, dim=_DIM, optimizer=None, init=one)
            _fill(client)
            _run_trainers(cluster.addresses, trainers, train)
            work = f"{trainers} trainers look up {rows * _ROW_BYTES // MIB} MiB each"
            yield _figure(work, cluster.pids[0], trainers)


def sync(*scales: str) -> Iterator[Result]:
    ranks = 64
    steps = 3
    for scale in scales:
        rows = _SCALES[scale] * 1280
        ones = np.ones((rows, _DIM), np.float32)

        def train(client: embank.Client, rank: int, ones: Any = ones) -> None:
            for _ in range(steps):
                client.table("t").push(np.arange(len(ones)) + rank % 4 * len(ones), ones)

        with _shard() as (cluster, client):
            mode = embank.Sync(ranks, "sum")
            table = client.create_table("t", rows=4 * rows, dim=_DIM, update=mode, **_COUNTER)
            _fill(client, leaving=ranks * rows * (_ROW_BYTES + 8))
            _run_trainers(cluster.addresses, ranks, train)
            assert (table.read(np.arange(4 * rows)) == -steps * ranks / 4).all()
            work = f"Sync, {ranks} ranks push {ones.nbytes / MIB:g} MiB each"
            yield _figure(work, cluster.pids[0], ranks)


def growth(*scales: str) -> Iterator[Result]:
    """Small pushes of new ids, until the limit refuses them. Then a kill, and recovery."""
    trainers = 4
    for scale, tables in itertools.product(scales, (1, 60)):
        bags = _SCALES[scale] * 250 // tables
        batches = itertools.count()

        def train(
            client: embank.Client, rank: int, bags: int = bags, batches: Any = batches
        ) -> None:
            own = [client.table(name) for name in client.tables()]
            with contextlib.suppress(embank.ResourceExhausted):
                while True:
                    ids = np.arange(100 * bags).reshape(bags, 100) + (next(batches) << 32)
                    found = client.lookup(*(embank.Bags(table, ids, mode="sum") for table in own))
                    client.push(*(bags.gradient(np.ones_like(bags.values)) for bags in found))

        growing = "a table grows" if tables == 1 else f"{tables} tables grow"
        work = f"{growing} by {100 * bags * tables:,} ids a push"
        with tempfile.TemporaryDirectory() as folder:
            with _shard(data_dir=folder) as (cluster, client):
                for number in range(tables):
                    client.create_table(f"t{number}", dim=128, optimizer=embank.optim.Adam())
                _run_trainers(cluster.addresses, trainers, train)
                sizes = [client.table(name).info().bytes for name in client.tables()]
                note = f"tables {sum(sizes) // MIB} MiB"
                yield _figure(work, cluster.pids[0], trainers, note)
                client.close()
                os.kill(cluster.pids[0], signal.SIGKILL)
            with _shard(data_dir=folder) as (cluster, client):
                assert [client.table(name).info().bytes for name in client.tables()] == sizes
                yield _figure("its recovery", cluster.pids[0], 0)


def clients(*modes: str) -> Iterator[Result]:
    """Each client adds to a row of its own, and to one that all share."""
    for mode in modes:
        with _shard() as (cluster, client):
            update = embank.Sync(_CLIENTS, "sum") if mode == "Sync" else embank.Async()
            table = client.create_table("t", rows=_CLIENTS + 1, dim=8, update=update, **_COUNTER)
            client.create_table("warm", rows=1, dim=8, **_COUNTER)
            context = multiprocessing.get_context("spawn")
            connected = context.Barrier(_PROCESSES)
            processes = [
                context.Process(target=_run_clients, args=(cluster.addresses, first, connected))
                for first in range(_PROCESSES)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            expected = -_STEPS * np.array([1] * _CLIENTS + [_CLIENTS])[:, None]
            wrong = (table.read(np.arange(_CLIENTS + 1)) != expected).any(axis=1).sum()
            note = f"peak resident {peak_resident(cluster.pids[0]) // MIB} MiB"
            yield Figure(f"{_CLIENTS:,} clients under {mode}", wrong, "wrong rows", 0, note=note)


def _run_clients(addresses: Sequence[str], first: int, connected: Barrier) -> None:
    """One process's share of them. None begins or closes before all the others are ready to."""
    allow_many_threads()
    ranks = range(first, _CLIENTS, _PROCESSES)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(ranks)) as threads:
        own = {}
        for rank in ranks:
            connection = embank.connect(addresses, rank=rank, timeout=_TIMEOUT)
            own[rank] = stack.enter_context(connection)
            _move_to_direct_streams(own[rank])

        def train(rank: int) -> None:
            table = own[rank].table("t")
            for _ in range(_STEPS):
                bags = table.embedding_bag([[rank, _CLIENTS]], mode="sum")
                own[rank].push(bags.gradient(np.ones((1, 8))))

        connected.wait(_TIMEOUT)
        list(threads.map(train, ranks))
        connected.wait(_TIMEOUT)


def _move_to_direct_streams(client: embank.Client) -> None:
    """grpcio polls for each open stream, and a thousand clients' polling would fill two cores."""
    table = client.table("warm")
    for _ in range(2):
        client.push(table.embedding_bag([[0]]).gradient(np.ones((1, 8))))
        time.sleep(0.1)


PARTS = {
    "pushes": Part(pushes, list(_SCALES)),
    "lookups": Part(lookups, list(_SCALES)),
    "sync": Part(sync, list(_SCALES)),
    "growth": Part(growth, list(_SCALES)),
    "clients": Part(clients, ("Async", "Sync")),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
