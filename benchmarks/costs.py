"""What metrics add to a step.

A difference of 3% between two servers is lost in the noise, and medians would miss the few steps
that are sampled. So a real shard runs with a clock around all that it does for metrics, and that
time, with the clocks' own, is compared with the whole run.
"""

import statistics
import time
import urllib.request
from collections.abc import Iterator

from benchmarks.clocked_shard import PYTHON_THREADS, clocked, clocked_shard
from benchmarks.command import Part, main
from benchmarks.embank_steps import checked_step
from benchmarks.timing import PACE, Figure, Result
from benchmarks.workloads import WORKLOADS
from embank_kernels.cpu.batched import counting
from embank_server.changes.apply import Pending
from embank_server.metrics.collector import Metrics

_LIMIT_PERCENT = 3
_SECONDS = 3.0
_SCRAPE_INTERVAL = 5.0  # The compose file's. The chart scrapes less often.
_CLOCKED = {
    "sample_before": Pending,
    "sample_after": Pending,
    "count_ages": counting,
    "count_updates": counting,
    "observe_call": Metrics,
}


def metrics(*names: str) -> Iterator[Result]:
    for name in names:
        with clocked_shard(_add_clocks) as shard:
            step = checked_step(shard.client, WORKLOADS[name], "Rprop")
            step_ms, spent = shard.ms_a_step(step, PACE.seconds or _SECONDS)
            scrape = statistics.median(_scrape_seconds(shard.metrics_url) for _ in range(5))
        del spent[PYTHON_THREADS]
        if missed := [function for function in _CLOCKED if not spent.get(function)]:
            raise RuntimeError(f"no step called {', '.join(missed)}; clock what replaced it")
        share = sum(spent.values()) / step_ms
        note = (
            f"a step {step_ms:.2f} ms, sampling and counting {share:.2%}, "
            f"a scrape {scrape * 1e3:.1f} ms every {_SCRAPE_INTERVAL:g} s"
        )
        percent = 100 * (share + scrape / _SCRAPE_INTERVAL)
        yield Figure(f"metrics, {name}", percent, "% of a step", _LIMIT_PERCENT, note=note)


def _scrape_seconds(url: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    start = time.perf_counter()
    with opener.open(url) as response:
        assert b"embank_rprop_sign_flip_ratio{" in response.read()
    return time.perf_counter() - start


def _add_clocks() -> None:
    for name, owner in _CLOCKED.items():
        setattr(owner, name, clocked(name, getattr(owner, name)))


PARTS = {"metrics": Part(metrics, ("wide", "many", "small", "crowd"))}

if __name__ == "__main__":
    main(PARTS, __doc__)
