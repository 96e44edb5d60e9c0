"""A real shard with clocks around some of its work, whose totals the benchmark can read."""

import collections
import contextlib
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import embank
from benchmarks.embank_steps import Step
from benchmarks.timing import repeat_for
from embank_server.__main__ import main as serve

PYTHON_THREADS = "python threads"  # The CPU time of the shard's Python threads. Always kept.

# In the shard's process: seconds by name. One trainer's calls seldom overlap, so there is no lock.
totals: dict[str, float] = collections.defaultdict(float)


class ClockedShard(NamedTuple):
    client: embank.Client
    metrics_url: str
    pipe: Connection

    def ms_a_step(self, step: Step, seconds: float) -> tuple[float, dict[str, float]]:
        """Take steps for so long. Gives the mean milliseconds of one, and of each clock in one."""
        before = self._totals()
        times = repeat_for(seconds, step)
        spent = {name: total - before.get(name, 0) for name, total in self._totals().items()}
        return sum(times) / len(times), {name: 1e3 * spent[name] / len(times) for name in spent}

    def _totals(self) -> dict[str, float]:
        self.pipe.send(None)
        return self.pipe.recv()


@contextlib.contextmanager
def clocked_shard(add_clocks: Callable[[], None], *more_flags: str) -> Iterator[ClockedShard]:
    """`add_clocks` runs in the shard's process, before the shard starts."""
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        address, metrics = (f"127.0.0.1:{held.getsockname()[1]}" for held in (a, b))
    flags = [f"--listen={address}", f"--metrics-listen={metrics}", f"--parent={os.getpid()}"]
    flags += more_flags
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=([*flags, "--threads=1"], add_clocks, theirs))
    process.start()
    theirs.close()
    try:
        with embank.connect(address) as client:
            yield ClockedShard(client, f"http://{metrics}/metrics", ours)
    finally:
        process.terminate()
        process.join()
        ours.close()


def clocked(
    name: str, function: Callable[..., Any], clock: Callable[[], float] = time.perf_counter
) -> Callable[..., Any]:
    """`function`, adding the time of each call to `totals[name]`."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        start = clock()
        result = function(*arguments, **keywords)
        spent = clock() - start
        totals[name] += spent
        return result

    return call


def _serve(flags: list[str], add_clocks: Callable[[], None], pipe: Connection) -> None:
    add_clocks()
    threading.Thread(target=_report, args=(pipe,), daemon=True).start()
    with contextlib.redirect_stdout(None):
        serve(flags)


def _report(pipe: Connection) -> None:
    cpu_seconds: dict[threading.Thread, float] = {}  # A thread that ends keeps its last reading.
    with contextlib.suppress(EOFError):
        while True:
            pipe.recv()
            for thread in threading.enumerate():
                if thread is not threading.current_thread() and thread.is_alive():
                    clock = time.pthread_getcpuclockid(thread.ident)
                    cpu_seconds[thread] = time.clock_gettime(clock)
            pipe.send({**totals, PYTHON_THREADS: sum(cpu_seconds.values())})
