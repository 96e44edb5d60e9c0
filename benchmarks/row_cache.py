"""A disk table that is ten times its row cache, beside the same table in memory.

On a CPU, both shards have a data folder, and log each push. Times are means, so that they include
what compaction and snapshots take. The row files are left to the page cache, except in the part
`cold`.
"""

import contextlib
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import NO_SNAPSHOTS, Step, hashed, local_shards
from benchmarks.timing import PACE, Figure, Result, repeat_for, take_turns, timed, times_as_long
from benchmarks.workloads import LR, WIDE, draw_ids
from embank.cli.scrape import scrape
from embank_kernels.dtypes import Array
from embank_server.state.memory_rule import BYTES_A_TRAINER, OWN_BYTES, MemoryRule

ROWS = 4_000_000
DIM = 64
TABLE_BYTES = ROWS * DIM * 4 * 2  # With Adagrad's slot.
CACHE_BYTES = TABLE_BYTES // 10
_MEMORY_LIMIT, _BYTES_IN_FLIGHT = 400 << 20, 64 << 20  # Of the shard with the disk table.
_ZIPF_BATCHES = 512  # Together they have several times the rows of the cache.
_HOT_BATCHES = 8
_WRITTEN_AT_ONCE = 1 << 16


class _Shard(NamedTuple):
    table: embank.Table
    client: embank.Client
    cluster: embank.LocalCluster
    folder: Path

    def metric(self, name: str) -> float:
        return scrape(self.cluster.metrics_urls[0]).total(f"embank_{name}") or 0

    def reads(self) -> Array:
        """The row cache's hits and misses so far, and the pages that came from the disk itself."""
        hits, misses = (self.metric(f"row_cache_{name}_total") for name in ("hits", "misses"))
        from_disk = self.told("io", "read_bytes") if self.row_files() else 0
        return np.array([hits, misses, from_disk / mmap.PAGESIZE])

    def told(self, file: str, field: str) -> int:
        """A number that Linux keeps for the process."""
        text = Path(f"/proc/{self.cluster.pids[0]}/{file}").read_text()
        return int(text.partition(f"\n{field}:")[2].split()[0])

    def row_files(self) -> list[Path]:
        return list(self.folder.rglob("rows-*"))

    def read_files(self) -> float:
        """Some systems drop idle pages from the page cache, though they have memory to spare."""
        buffer = bytearray(1 << 20)
        for path in self.row_files():
            with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return 0.0

    def file_bytes(self) -> int:
        total = 0
        for path in self.row_files():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total


def steps(*kinds: str) -> Iterator[Result]:
    """The table has "rows", or takes "any" id."""
    for kind in kinds:
        yield from beside_memory("disk", kind, "cpu")


def beside_memory(storage: str, kind: str, device: str) -> Iterator[Result]:
    batches = _batches(kind)
    with _filled("memory", kind, device) as memory, _filled(storage, kind, device) as cached:
        _check_equal(memory, cached, batches)
        cases = [("hit", batches[:_HOT_BATCHES], 1.3, False), ("Zipf", batches, 5, False)]
        if storage == "disk":
            cases.append(("Zipf", batches, 5, True))
        for name, own, limit, is_read_first in cases:
            turns = {"memory": _turn(memory, own), storage: _turn(cached, own)}
            turns[storage](2.0)
            before = cached.reads()
            reading = {"reading": lambda _: cached.read_files()} if is_read_first else {}
            times = take_turns({**reading, storage: turns[storage], **turns}, turns=9, seconds=1.0)
            hits, misses, pages = cached.reads() - before
            work = f"{name} steps, {storage}, {kind}, {100 * misses / (hits + misses):.1f}% misses"
            if storage == "disk" and misses:
                work += f", {100 * pages / misses:.0f}% of them not in the page cache"
            work += ", the files read before each turn" if is_read_first else ""
            yield times_as_long(work, times[storage], times["memory"], limit)


def sustained() -> Iterator[Result]:
    """Zipf steps without a pause, and then uniform ones, which dirty rows fastest."""
    uniform = np.random.default_rng(0).integers(ROWS, size=(256, WIDE.bags, WIDE.bag_size))
    with _filled("disk", "rows") as disk:
        for name, batches in (("Zipf", _batches("rows")), ("uniform", uniform)):
            turn = _turn(disk, batches)
            largest = 0
            times = []
            names = ("row_file_written_bytes_total", "row_file_compacted_bytes_total")
            before = [disk.metric(name) for name in names]
            end = time.monotonic() + (PACE.seconds or 30.0)
            while time.monotonic() < end:
                times.append(turn(0.1))
                largest = max(largest, disk.file_bytes())
            written, compacted = (disk.metric(n) - b for n, b in zip(names, before, strict=True))
            note = (
                f"{statistics.mean(times):.1f} ms a step, {written / TABLE_BYTES:.1f} tables "
                f"written, {100 * compacted / written:.0f}% of that by compaction"
            )
            work = f"row files at their largest, {name}"
            yield Figure(work, largest / TABLE_BYTES, "times the table", 3, note=note)
        rule = MemoryRule(_MEMORY_LIMIT, _BYTES_IN_FLIGHT, 2**62)
        most = _MEMORY_LIMIT + rule.allowance + OWN_BYTES + BYTES_A_TRAINER
        note = f"the table has {TABLE_BYTES >> 20} MiB, and its cache {CACHE_BYTES >> 20}"
        peak = disk.told("status", "VmHWM") >> 10
        yield Figure("peak resident memory", peak, "MiB", most >> 20, note=note)


def cold() -> Iterator[Result]:
    """Zipf steps, before each of which the row files are dropped from the page cache."""
    batches = _batches("rows")
    with _filled("disk", "rows") as disk:
        step = _step(disk, batches)
        first = len(repeat_for(3.0, step))
        times = []
        read_before = disk.metric("row_file_read_bytes_total")
        for number in range(first, first + 20):
            for path in disk.row_files():
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            times += repeat_for(0, step, number)
        rows = (disk.metric("row_file_read_bytes_total") - read_before) * ROWS / TABLE_BYTES
        note = f"{1e3 * sum(times) / rows:.0f} us for each of {rows / len(times):,.0f} rows read"
        yield Figure("a Zipf step, files not in memory", statistics.mean(times), "ms", note=note)


@contextlib.contextmanager
def _filled(storage: str, kind: str, device: str = "cpu") -> Iterator[_Shard]:
    flags = [NO_SNAPSHOTS, f"--device={device}"]
    if storage != "memory":
        limits = f"--memory-limit={_MEMORY_LIMIT}", f"--max-bytes-in-flight={_BYTES_IN_FLIGHT}"
        flags += [f"--row-cache={CACHE_BYTES}", *limits]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data_dir = folder if device == "cpu" else None
        cluster, client = stack.enter_context(local_shards(1, *flags, data_dir=data_dir))
        table = client.create_table(
            "items",
            rows=ROWS if kind == "rows" else None,
            dim=DIM,
            optimizer=embank.optim.Adagrad(lr=LR),
            storage=storage,
        )
        rows = np.random.default_rng(0).random((_WRITTEN_AT_ONCE, DIM), np.float32)
        for start in range(0, ROWS, _WRITTEN_AT_ONCE):
            ids = np.arange(start, min(start + _WRITTEN_AT_ONCE, ROWS))
            table.write(ids if kind == "rows" else hashed(ids), rows[: len(ids)])
        client.purge()  # Its snapshot removes the log of the writes.
        yield _Shard(table, client, cluster, folder)


def _batches(kind: str) -> Array:
    ids = draw_ids(np.random.default_rng(0), ROWS, (_ZIPF_BATCHES, WIDE.bags, WIDE.bag_size))
    return ids if kind == "rows" else hashed(ids)


def _step(shard: _Shard, batches: Array) -> Step:
    features = embank.Features({"items": shard.table})
    gradient = np.random.default_rng(1).standard_normal((WIDE.bags, DIM), np.float32)

    def step(number: int) -> Array:
        found = features.lookup(batches[None, number % len(batches)])
        shard.client.push(found.gradient(gradient))
        return found.values

    return step


def _turn(shard: _Shard, batches: Array) -> Callable[[float], float]:
    return timed(_step(shard, batches), statistics.mean)


def _check_equal(memory: _Shard, cached: _Shard, batches: Array) -> None:
    """Over enough steps to fill the cache, so that rows are spilled and read again."""
    steps = _step(memory, batches), _step(cached, batches)
    for number in range(64):
        np.testing.assert_array_equal(*(step(number) for step in steps))


PARTS = {"steps": Part(steps, ("rows", "any")), "sustained": Part(sustained), "cold": Part(cold)}

if __name__ == "__main__":
    main(PARTS, __doc__)
