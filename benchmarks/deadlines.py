"""A lookup's own timeout: what it costs and how punctual it is; and many lookups from asyncio."""

import asyncio
import contextlib
import os
import signal
import statistics
import time
from collections.abc import Iterator

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.timing import Figure, Result, in_turns, times_as_long

_TIMEOUT = 0.05
_PENDING = 5000


@contextlib.contextmanager
def _served() -> Iterator[tuple[embank.LocalCluster, embank.Client, embank.Rows]]:
    with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        table = client.create_table("t", rows=1000, dim=64, optimizer=None)
        query = embank.Rows(table, np.arange(32))
        client.lookup(query)
        yield cluster, client, query


def cost() -> Iterator[Result]:
    with _served() as (_, client, query):
        timings = in_turns(
            {
                "with": lambda _: client.lookup(query, timeout=1),
                "without": lambda _: client.lookup(query),
            }
        )
    yield times_as_long("32 rows with a timeout", timings["with"], timings["without"])


def lateness() -> Iterator[Result]:
    late = []
    with _served() as (cluster, client, query):
        os.kill(cluster.pids[0], signal.SIGSTOP)
        try:
            for _ in range(40):
                start = time.perf_counter()
                with contextlib.suppress(TimeoutError):
                    client.lookup(query, timeout=_TIMEOUT)
                late.append(1e3 * (time.perf_counter() - start - _TIMEOUT))
        finally:
            os.kill(cluster.pids[0], signal.SIGCONT)
    work = f"a stopped shard, beyond timeout={_TIMEOUT}"
    yield Figure(work, statistics.median(late), "ms", note=f"at most {max(late):.1f}")


def pending() -> Iterator[Result]:
    with _served() as (_, client, query):
        seconds, pauses = asyncio.run(_drain(client, query))
    yield Figure(f"{_PENDING} lookup_aio at once", _PENDING / seconds, "lookups/s")
    note = f"at most {max(pauses):.1f}"
    yield Figure("a sleep of 1 ms on their loop", statistics.median(pauses), "ms", note=note)


async def _drain(client: embank.Client, query: embank.Rows) -> tuple[float, list[float]]:
    """The seconds for all, and the milliseconds of each sleep once all have been queued."""
    start = time.perf_counter()
    lookups = asyncio.gather(*(client.lookup_aio(query) for _ in range(_PENDING)))
    await asyncio.sleep(0)
    pauses: list[float] = []
    while not (pauses and lookups.done()):
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        pauses.append(1e3 * (time.perf_counter() - before))
    await lookups
    return time.perf_counter() - start, pauses


PARTS = {"cost": Part(cost), "lateness": Part(lateness), "pending": Part(pending)}

if __name__ == "__main__":
    main(PARTS, __doc__)
