"""Timing in turns, and the results that benchmarks report."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one call, in each turn."""

    turns: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.turns)


@dataclass(frozen=True)
class Comparison:
    """embank beside a peer. `target` is the least ratio of the peer's time to embank's."""

    work: str
    peer_name: str
    ours: Timing
    peer: Timing
    target: float | None = None
    floor: Timing | None = None

    @property
    def ratios(self) -> list[float]:
        return [peer / ours for ours, peer in zip(self.ours.turns, self.peer.turns, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.ratio >= self.target


@dataclass(frozen=True)
class Figure:
    """A measured cost. `limit` is the most that it may be."""

    work: str
    value: float
    unit: str
    limit: float | None = None
    note: str = field(default="", kw_only=True)

    @property
    def met(self) -> bool | None:
        return None if self.limit is None else self.value <= self.limit


@dataclass(frozen=True)
class Skipped:
    work: str
    reason: str


Result = Comparison | Figure | Skipped


@dataclass
class Pace:
    """The command line's `--turns` and `--seconds`. Where given, they replace every part's own."""

    turns: int | None = None
    seconds: float | None = None


PACE = Pace()


@dataclass(frozen=True)
class Staged:
    """A call whose input is made anew each time. `in_turns` times only `run`."""

    prepare: Callable[[int], Any]
    run: Callable[[Any], Any]

    def __call__(self, number: int) -> Any:
        return self.run(self.prepare(number))


def times_as_long(work: str, ours: Timing, base: Timing, limit: float | None = None) -> Figure:
    """The median over the turns of one time divided by another."""
    ratios = [own / other for own, other in zip(ours.turns, base.turns, strict=True)]
    note = f"{min(ratios):.2f} to {max(ratios):.2f}, {ours.median:.3f} ms against {base.median:.3f}"
    return Figure(work, statistics.median(ratios), "times as long", limit, note=note)


def take_turns(
    contenders: Mapping[str, Callable[[float], float]], turns: int, seconds: float
) -> dict[str, Timing]:
    """Give each contender `seconds` a turn, one after another, so that all meet the same noise.

    A contender runs for the seconds that it is given, and returns its milliseconds for one call.
    """
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range((PACE.turns or turns) + 1):
        for name, turn in contenders.items():
            figures[name].append(turn(PACE.seconds or seconds))
    return {name: Timing(own[1:]) for name, own in figures.items()}  # The first turn warms up.


def in_turns(
    contenders: Mapping[str, Callable[[int], object]], turns: int = 7, seconds: float = 0.25
) -> dict[str, Timing]:
    """Time calls in turns. Each is given a count that rises, to rotate through its batches."""
    return take_turns({name: timed(call) for name, call in contenders.items()}, turns, seconds)


def repeat_for(seconds: float, call: Callable[[int], object], first: int = 0) -> list[float]:
    """The milliseconds of each call, with counts from `first` on. There is at least one."""
    staged = call if isinstance(call, Staged) else Staged(int, call)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        given = staged.prepare(first + len(times))
        start = time.perf_counter()
        staged.run(given)
        times.append((time.perf_counter() - start) * 1e3)
    return times


def cpu_seconds(pid: int) -> float:
    """Of a whole process. /proc and the metrics would round it to 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def timed(
    call: Callable[[int], object], average: Callable[[list[float]], float] = statistics.median
) -> Callable[[float], float]:
    """A contender for `take_turns`."""
    count = 0

    def turn(seconds: float) -> float:
        nonlocal count
        times = repeat_for(seconds, call, count)
        count += len(times)
        return average(times)

    return turn
