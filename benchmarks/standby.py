"""What a standby costs a step, how long trainers wait for a new leader, and a run at full load.

The members have the default flags. Their arbiter is etcd if `.ci/install-programs` installed it,
and otherwise a file. `--turns` is the number of faults, and `--seconds` the length of the run.
"""

import contextlib
import io
import os
import shutil
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import embank
from benchmarks import trainer_process
from benchmarks.command import Part, main
from benchmarks.embank_steps import NO_SNAPSHOTS, Step, checked_step, local_shards
from benchmarks.timing import PACE, Figure, Result, Timing, cpu_seconds, repeat_for, take_turns
from benchmarks.workloads import WORKLOADS
from embank.cli.promote import promote
from embank.cli.scrape import scrape
from embank.local.process import ShardProcess
from embank.local.roles import wait_until_in_sync
from embank.local.shards import LocalShards

_ETCD = Path(__file__).parent.parent / ".programs" / "bin" / "etcd"
_IDS = np.arange(1024)
_ONES = np.ones((len(_IDS), 16), np.float32)
_TRAINERS = 2
_LOAD = ("wide", "wide", "crowd", "small")  # A trainer for each.

# Given a turn's number, the leader and the standby. Returns whether the leader must be restarted.
Fault = Callable[[int, ShardProcess, ShardProcess], bool]


def cost(*names: str) -> Iterator[Result]:
    """Against a shard with a data folder. Trainer, leader and standby share the machine."""
    for name in names:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            alone = stack.enter_context(local_shards(1, NO_SNAPSHOTS, data_dir=folder))
            leader, standby = stack.enter_context(_pair(NO_SNAPSHOTS))
            client = stack.enter_context(embank.connect(leader.address))
            lone_cpu = _Cpu(alone.cluster.pids[0])
            leader_cpu = _Cpu(leader.pid)
            standby_cpu = _Cpu(standby.pid)
            workload = WORKLOADS[name]
            turns = {
                "alone": _turn(checked_step(alone.client, workload, "Rprop"), lone_cpu),
                "paired": _turn(checked_step(client, workload, "Rprop"), leader_cpu, standby_cpu),
            }
            times = take_turns(turns, turns=15, seconds=0.2)
            if _count((leader, standby), "embank_standby_drops_total"):
                raise RuntimeError("the standby was dropped")
        yield _added(f"a standby, added to a step, {name}", times["paired"], times["alone"])
        work = f"a standby, added to the leader's CPU time, {name}"
        yield _added(work, leader_cpu.timing(), lone_cpu.timing())
        yield Figure(f"the standby's own CPU time, {name}", standby_cpu.timing().median, "ms")


class _Cpu:
    """A process's milliseconds for a step, in each turn."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.turns: list[float] = []

    def timing(self) -> Timing:
        return Timing(self.turns[1:])  # The first turn warms up.


def _turn(step: Step, *processes: _Cpu) -> Callable[[float], float]:
    def turn(seconds: float) -> float:
        starts = [cpu_seconds(process.pid) for process in processes]
        times = repeat_for(seconds, step)
        for process, start in zip(processes, starts, strict=True):
            process.turns.append((cpu_seconds(process.pid) - start) / len(times) * 1e3)
        return statistics.median(times)

    return turn


def _added(work: str, ours: Timing, base: Timing) -> Figure:
    ratios = [own / other for own, other in zip(ours.turns, base.turns, strict=True)]
    note = f"{ours.median:.2f} ms against {base.median:.2f}"
    return Figure(work, 100 * (statistics.median(ratios) - 1), "%", 35, note=note)


def failover() -> Iterator[Result]:
    """Half of the leaders are killed. The others fall silent, as when a machine is lost."""
    signals = (signal.SIGKILL, signal.SIGSTOP)

    def fail(turn: int, leader: ShardProcess, _: ShardProcess) -> bool:
        os.kill(leader.pid, signals[turn % 2])
        return True

    yield _pauses("a failover", fail, PACE.turns or 100, limit=2.5)


def hand_over() -> Iterator[Result]:
    """By turns through SIGTERM and `embank promote`."""

    def ask(turn: int, leader: ShardProcess, standby: ShardProcess) -> bool:
        if turn % 2:
            with contextlib.redirect_stdout(io.StringIO()):
                promote(standby.address)
            return False
        leader.terminate()
        return True

    yield _pauses("a hand-over", ask, PACE.turns or 100, limit=0.5)


def _pauses(work: str, fault: Fault, turns: int, limit: float) -> Figure:
    """Each fault counts with the longest step of any trainer, up to the old leader's return."""
    pauses = []
    with _pair() as members, _counting([member.address for member in members]) as trainers:
        for turn in range(turns):
            leader, standby = (
                members if wait_until_in_sync(members) is members[0] else members[::-1]
            )
            time.sleep(turn % 10 / 100)  # Heartbeats come every 0.1 s.
            needs_restart = fault(turn, leader, standby)
            while not _count([standby], "embank_leader"):
                time.sleep(0.05)
            trainers.wait_for_steps()
            if needs_restart:
                os.kill(leader.pid, signal.SIGKILL)
                leader.restart()
                leader.read_report(wait=True)
            wait_until_in_sync(members)
            pauses.append(trainers.take_longest_step())
    note = f"median {statistics.median(pauses):.2f}, longest {max(pauses):.2f}, of {turns}"
    worst = float(np.percentile(pauses, 99))
    return Figure(f"the pause of {work}, 99th percentile", worst, "s", limit, note=note)


class _Trainers:
    """Threads whose steps push to rows that count them."""

    def __init__(self) -> None:
        self.steps = [0] * _TRAINERS
        self._longest = [0.0] * _TRAINERS
        self.done = threading.Event()

    def train(self, number: int, table: embank.Table) -> None:
        try:
            while not self.done.wait(0.002):
                start = time.perf_counter()
                table.read(_IDS)
                table.push(_IDS, _ONES)
                self._longest[number] = max(self._longest[number], time.perf_counter() - start)
                self.steps[number] += 1
        finally:
            self.done.set()

    def wait_for_steps(self) -> None:
        """Until each has taken a whole step from now."""
        targets = np.add(self.steps, 2)
        while (self.steps < targets).any():
            if self.done.wait(0.005):
                raise RuntimeError("a trainer has failed")

    def take_longest_step(self) -> float:
        self.wait_for_steps()
        longest = self._longest
        self._longest = [0.0] * _TRAINERS
        return max(longest)


@contextlib.contextmanager
def _counting(addresses: Sequence[str]) -> Iterator[_Trainers]:
    trainers = _Trainers()
    counter = {"dim": 16, "optimizer": embank.optim.SGD(1.0), "init": embank.init.Constant(0)}
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(embank.connect(addresses)) for _ in range(_TRAINERS)]
        tables = [client.create_table("counter", **counter) for client in clients]
        with ThreadPoolExecutor(_TRAINERS) as pool:
            futures = [pool.submit(trainers.train, *each) for each in enumerate(tables)]
            try:
                trainers.take_longest_step()  # The first steps compile.
                yield trainers
            finally:
                trainers.done.set()
        for future in futures:
            future.result()
        np.testing.assert_array_equal(tables[0].read(_IDS), -sum(trainers.steps))


def full_load() -> Iterator[Result]:
    """More trainers than cores, at full speed, with snapshots as they fall due."""
    seconds = PACE.seconds or 600
    with contextlib.ExitStack() as stack:
        members = stack.enter_context(_pair())
        trainers = []
        for number, name in enumerate(_LOAD):
            flags = [] if name in _LOAD[:number] else ["--create"]
            started = trainer_process.started(members[0].address, name, *flags)
            trainers.append(stack.enter_context(started))
            trainers[-1].wait()
        for trainer in trainers:
            trainer.train_for(0, time.monotonic(), seconds)
        times = [ms for trainer in trainers for ms in trainer.wait()]
        note = (
            f"{len(times):,} steps, the longest {max(times):.0f} ms, "
            f"{_count(members[:1], 'embank_log_written_bytes_total') / 1e9:.1f} GB of log, "
            f"{_count(members, 'embank_snapshots_total'):.0f} snapshots"
        )
        failovers = _count(members, "embank_takeovers_total")
        drops = _count(members, "embank_standby_drops_total")
    yield Figure(f"{seconds:g} s at full load", failovers, "failovers", 0, note=note)
    yield Figure(f"{seconds:g} s at full load", drops, "drops of the standby", 0)


def _count(members: Sequence[ShardProcess], metric: str) -> float:
    totals = [scrape(member.metrics_url).total(metric) for member in members]
    if None in totals:
        raise RuntimeError(f"a member has no {metric}")
    return sum(totals)


@contextlib.contextmanager
def _pair(*flags: str) -> Iterator[list[ShardProcess]]:
    """A leader and its standby, in sync."""
    with _arbiter() as arbiter:
        options = ["--threads=1", *arbiter, *flags]
        with contextlib.closing(LocalShards(1, "cpu", None, options, standby=True)) as shards:
            try:
                yield shards.processes
            finally:  # This spares the snapshots of a clean stop.
                for member in shards.processes:
                    if not member.ending():
                        os.kill(member.pid, signal.SIGKILL)


@contextlib.contextmanager
def _arbiter() -> Iterator[list[str]]:
    if not shutil.which(_ETCD):
        yield []
        return
    from tests.harness.arbiters import Etcd

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Etcd(Path(folder))) as etcd:
        etcd.start()
        yield etcd.place().flags()


PARTS = {
    "cost": Part(cost, ("wide", "many", "small", "crowd")),
    "failover": Part(failover),
    "hand_over": Part(hand_over),
    "full_load": Part(full_load),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
