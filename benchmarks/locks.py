"""For how long an Rprop step keeps other trainers' calls from running on a shard.

The GIL: the CPU time of the shard's Python threads, less their CPU time inside kernels, which
release it. This is an upper bound on the CPU time under the GIL. It still counts what gRPC and
NumPy do on those threads after releasing it, and part of the clocks' own time.

The locks: the wall time from acquiring to releasing `state.lock.exclusive`, which keeps out lookups
too, and `state.changing`, which keeps out only other changes and is held around the first.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from benchmarks.clocked_shard import PYTHON_THREADS, clocked, clocked_shard, totals
from benchmarks.command import Part, main
from benchmarks.embank_steps import checked_step
from benchmarks.timing import PACE, Figure, Result
from benchmarks.workloads import WORKLOADS
from embank_kernels.jit import entry
from embank_server.state.rwlock import ReadWriteLock
from embank_server.state.state import State

_LIMITS_MS = {"small": 0.4}


def held(*names: str) -> Iterator[Result]:
    """Each figure is the median over the turns of the mean for a step."""
    for name in names:
        with clocked_shard(_add_clocks) as shard:
            step = checked_step(shard.client, WORKLOADS[name], "Rprop")
            turns = [shard.ms_a_step(step, PACE.seconds or 0.25)[1] for _ in range(PACE.turns or 5)]
        ms = {clock: statistics.median(turn[clock] for turn in turns) for clock in turns[0]}
        gil = statistics.median(turn[PYTHON_THREADS] - turn["kernels"] for turn in turns)
        limit = _LIMITS_MS.get(name)
        note = f"{ms[PYTHON_THREADS]:.3f} ms in Python threads, {ms['kernels']:.3f} in kernels"
        yield Figure(f"the GIL at most, {name}", gil, "ms a step", limit, note=note)
        yield Figure(f"the exclusive lock, {name}", ms["exclusive"], "ms a step", limit)
        yield Figure(f"the lock that orders changes, {name}", ms["changing"], "ms a step", limit)


class _ClockedLock:
    def __init__(self, name: str, lock: AbstractContextManager[Any]) -> None:
        self._name = name
        self._lock = lock
        self._acquired = 0.0

    def __enter__(self) -> None:
        self._lock.__enter__()
        self._acquired = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        totals[self._name] += time.perf_counter() - self._acquired
        self._lock.__exit__(*error)


def _add_clocks() -> None:
    _clock_kernels()
    _clock_lock(ReadWriteLock, "exclusive")
    _clock_lock(State, "changing")


def _clock_kernels() -> None:
    make_kernel = entry.function

    def make_clocked(*description: Any) -> entry.Kernel:
        kernel = make_kernel(*description)
        brief_below = description[-1]
        without_the_gil = clocked("kernels", kernel, time.thread_time)

        def call(*arguments: Any) -> int:
            lengths = sum(len(array) for array in arguments if getattr(array, "ndim", 0))
            return (kernel if lengths < brief_below else without_the_gil)(*arguments)

        call.__self__ = kernel.__self__  # `entry.entry_point` reads the kernel's address there.
        return call

    entry.function = make_clocked


def _clock_lock(owner: type, name: str) -> None:
    """Clock the lock that each new `owner` keeps under this name."""
    construct = owner.__init__

    def construct_clocked(self: object, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        setattr(self, name, _ClockedLock(name, getattr(self, name)))

    owner.__init__ = construct_clocked


PARTS = {"held": Part(held, tuple(WORKLOADS))}

if __name__ == "__main__":
    main(PARTS, __doc__)
