"""What --data-dir costs a step, how long a snapshot holds one up, and how fast data moves.

`python -m benchmarks.disk log` runs one part: `log`, `snapshot`, `restart`, `checkpoint` or
`increments`.
The folders go under $TMPDIR, which should be on the disk that is to be measured.
"""

import contextlib
import itertools
import os
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import NO_SNAPSHOTS, embank_step
from benchmarks.timing import Figure, Result, in_turns
from benchmarks.workloads import WIDE, WORKLOADS, AnyWorkload

_ROWS, _DIM = 2_000_000, 64  # With Adagrad's one slot, 1 GB.
_TABLE_BYTES = 2 * 4 * _ROWS * _DIM
_PROBED = np.arange(0, _ROWS, 997)


def log() -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(_temporary())
        steps = {}
        for name, flags in (("memory", None), ("log", []), ("log with --fsync", ["--fsync"])):
            data_dir = None if flags is None else folder / name
            client = stack.enter_context(_shard(data_dir, NO_SNAPSHOTS, *flags or ()))
            steps[name] = embank_step(client, WIDE, "Rprop")
            WIDE.check("Rprop", steps[name], name)
        times = in_turns(steps, turns=31, seconds=0.12)  # A small difference needs many turns.
    for name, limit in (("log", 25), ("log with --fsync", None)):
        pairs = zip(times[name].turns, times["memory"].turns, strict=True)
        cost = 100 * (statistics.median(logged / plain for logged, plain in pairs) - 1)
        note = f"{times[name].median:.1f} ms against {times['memory'].median:.1f}"
        yield Figure(f"{name}, added to a wide step", cost, "%", limit, note=note)


def snapshot(*names: str) -> Iterator[Result]:
    for name in names:
        yield _steps_in_a_snapshot(WORKLOADS[name])


def _steps_in_a_snapshot(workload: AnyWorkload) -> Result:
    """Train at full speed from before a snapshot begins until it has replaced the first log."""
    with _temporary() as folder, _shard(folder, "--snapshot-after=400MB") as client:
        step = embank_step(client, workload, "Rprop")
        workload.check("Rprop", step, "with snapshots")
        first, second = (folder / "shard-0" / f"log-{number:010d}" for number in (0, 1))
        before = list[float]()
        during = list[float]()
        for number in itertools.takewhile(lambda _: first.exists(), itertools.count()):
            start = time.perf_counter()
            step(number)
            (during if second.exists() else before).append((time.perf_counter() - start) * 1e3)
    usual = statistics.median(before)
    note = (
        f"steps took {usual:.1f} ms before, and a mean of {statistics.mean(during):.1f} ms during "
        f"its {sum(during) / 1e3:.1f} s"
    )
    work = f"longest pause of a {workload.name} step in a snapshot"
    return Figure(work, max(during) - usual, "ms", 100, note=note)


def restart() -> Iterator[Result]:
    with _temporary() as folder:
        with _shard(folder, kill=False) as client:
            expected = _large_table(client).read(_PROBED)
        (file,) = folder.glob("*/snapshot-*")
        copy_seconds = _copy_seconds([file], folder)
        start = time.perf_counter()
        with _shard(folder) as client:
            seconds = time.perf_counter() - start
            np.testing.assert_array_equal(client.table("large").read(_PROBED), expected)
    yield _rate("restart", seconds, copy_seconds)


def checkpoint() -> Iterator[Result]:
    with _temporary() as folder, _shard(None) as client:
        expected = _large_table(client).read(_PROBED)
        start = time.perf_counter()
        client.save(folder / "checkpoint")
        save_seconds = time.perf_counter() - start
        files = [path for path in folder.rglob("*") if path.is_file()]
        copy_seconds = _copy_seconds(files, folder)
        client.drop_table("large")
        start = time.perf_counter()
        client.load(folder / "checkpoint")
        load_seconds = time.perf_counter() - start
        np.testing.assert_array_equal(client.table("large").read(_PROBED), expected)
    yield _rate("save", save_seconds, copy_seconds)
    yield _rate("load", load_seconds, copy_seconds)


def increments() -> Iterator[Result]:
    """Change a random hundredth of the rows, eight times. Each clean stop takes a snapshot."""
    random = np.random.default_rng(0)
    ones = np.ones((_ROWS // 100, _DIM), np.float32)
    with _temporary() as folder:
        with _shard(folder, kill=False) as client:
            table = _large_table(client)
            client.save(folder / "full", track=True)
            table.push(random.choice(_ROWS, len(ones), replace=False), ones)
            client.save(folder / "delta", since=folder / "full")
        for _ in range(8):
            start = time.perf_counter()
            with _shard(folder, kill=False) as client:
                start_seconds = time.perf_counter() - start
                client.table("large").push(random.choice(_ROWS, len(ones), replace=False), ones)
                start = time.perf_counter()
            stop_seconds = time.perf_counter() - start
        whole, *parts = (file.stat().st_size for file in sorted(folder.glob("*/snapshot-*")))
        full, delta = (
            sum(file.stat().st_size for file in (folder / name).rglob("*"))
            for name in ("full", "delta")
        )
    note = f"the stop took {stop_seconds:.2f} s, and a start with 7 segments {start_seconds:.1f} s"
    yield Figure("a snapshot after 1% has changed", 100 * max(parts) / whole, "%", 2, note=note)
    yield Figure("a checkpoint after 1% has changed", 100 * delta / full, "%", 2)


@contextlib.contextmanager
def _temporary() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="embank-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def _shard(data_dir: Path | None, *flags: str, kill: bool = True) -> Iterator[embank.Client]:
    """`kill` spares the snapshot of a clean stop."""
    with embank.LocalCluster(data_dir=data_dir, options=["--threads=1", *flags]) as cluster:
        with embank.connect(cluster.addresses) as client:
            yield client
        if kill:
            os.kill(cluster.pids[0], signal.SIGKILL)


def _large_table(client: embank.Client) -> embank.Table:
    table = client.create_table("large", rows=_ROWS, dim=_DIM, optimizer=embank.optim.Adagrad())
    table.push(_PROBED, np.ones((len(_PROBED), _DIM), np.float32))
    return table


def _copy_seconds(files: list[Path], folder: Path) -> float:
    """As `cp` does it: from the page cache, and with no sync."""
    with tempfile.TemporaryDirectory(dir=folder) as copies:
        start = time.perf_counter()
        for number, file in enumerate(files):
            shutil.copyfile(file, Path(copies, str(number)))
        return time.perf_counter() - start


def _rate(work: str, seconds: float, copy_seconds: float) -> Figure:
    note = (
        f"{seconds:.1f} s; a plain copy of its files: {_TABLE_BYTES / copy_seconds / 1e6:.0f} MB/s"
    )
    return Figure(f"{work}, 1 GB table", _TABLE_BYTES / seconds / 1e6, "MB/s", note=note)


PARTS = {
    "log": Part(log),
    "snapshot": Part(snapshot, ("wide", "many", "crowd")),
    "restart": Part(restart),
    "checkpoint": Part(checkpoint),
    "increments": Part(increments),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
