"""What metrics add to a step.

A difference of 3% between two servers is lost in the noise, and medians would miss the few steps
that are sampled. So a real shard runs with a clock around all that it does for metrics, and that
time, with the clocks' own, is compared with the whole run.
"""

import contextlib
import multiprocessing
import os
import socket
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

import embank
from benchmarks.steps import embank_step
from benchmarks.timing import Figure, Result
from benchmarks.workloads import MANY, SMALL, WIDE, Workload
from embank_server.__main__ import main as serve
from embank_server.metrics.collector import Metrics
from embank_server.tables.update_stats import FIRST_UPDATES, UpdateStats

_LIMIT_PERCENT = 3
_SECONDS = 3.0
_SCRAPE_INTERVAL = 5.0  # The compose file's. The chart scrapes less often.


def run() -> Iterator[Result]:
    for workload in (WIDE, MANY, SMALL):
        with _clocked_shard() as (client, url, spent):
            yield _measure(workload, embank_step(client, workload, "Rprop"), url, spent)


def _measure(workload: Workload, step: Callable[[int], object], url: str, spent: Any) -> Figure:
    workload.check("Rprop", step, "embank's Rprop")
    for number in range(FIRST_UPDATES):
        step(number)
    before, start, steps = spent.value, time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _SECONDS:
        step(steps)
        steps += 1
    counting = (spent.value - before) / seconds
    scrape = statistics.median(_scrape_seconds(url) for _ in range(5))
    note = (
        f"a step {seconds / steps * 1e3:.2f} ms, sampling and counting {counting:.2%}, "
        f"a scrape {scrape * 1e3:.1f} ms every {_SCRAPE_INTERVAL:g} s"
    )
    percent = 100 * (counting + scrape / _SCRAPE_INTERVAL)
    return Figure(f"metrics, {workload.name}", percent, "% of a step", _LIMIT_PERCENT, note=note)


def _scrape_seconds(url: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    with opener.open(url) as response:
        assert b"embank_rprop_sign_flip_ratio{" in response.read()
    return time.perf_counter() - start


@contextlib.contextmanager
def _clocked_shard() -> Iterator[tuple[embank.Client, str, Any]]:
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        address, metrics = (f"127.0.0.1:{held.getsockname()[1]}" for held in (a, b))
    flags = [f"--listen={address}", f"--metrics-listen={metrics}", f"--parent={os.getpid()}"]
    spent = context.RawValue("d")
    process = context.Process(target=_serve_clocked, args=([*flags, "--threads=1"], spent))
    process.start()
    try:
        with embank.connect(address) as client:
            yield client, f"http://{metrics}/metrics", spent
    finally:
        process.terminate()
        process.join()


def _serve_clocked(flags: list[str], spent: Any) -> None:
    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent.value += time.perf_counter() - start
            return result and clocked(result)  # `before` returns the second half of its work.

        return call

    for owner, name in (
        (UpdateStats, "before"),
        (UpdateStats, "observe_staleness"),
        (Metrics, "observe_call"),
    ):
        setattr(owner, name, clocked(getattr(owner, name)))
    with contextlib.redirect_stdout(None):
        serve(flags)
