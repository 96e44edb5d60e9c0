"""Timing in turns, and the results that benchmarks report."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one call: the median of each turn."""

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


Result = Comparison | Figure


def in_turns(
    contenders: Mapping[str, Callable[[int], object]], turns: int = 7, seconds: float = 0.25
) -> dict[str, Timing]:
    """Time each contender for `seconds` a turn, one after another, so that all meet the same noise.

    A contender is called with a count that rises, to rotate through its batches.
    """
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    counts = dict.fromkeys(contenders, 0)
    for _ in range(turns + 1):
        for name, call in contenders.items():
            times: list[float] = []
            end = time.perf_counter() + seconds
            while not times or time.perf_counter() < end:
                start = time.perf_counter()
                call(counts[name])
                times.append(time.perf_counter() - start)
                counts[name] += 1
            medians[name].append(statistics.median(times) * 1e3)
    return {name: Timing(turn[1:]) for name, turn in medians.items()}  # The first turn warms up.
