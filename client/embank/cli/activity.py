"""What happened between two looks at a cluster: rates, latencies and step sizes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from embank.cli.observer import Observation


@dataclass
class Buckets:
    """A histogram's rate, up to each bound."""

    cumulative: dict[float, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total(self) -> float:
        return self.cumulative.get(math.inf, 0.0)

    def shares(self) -> list[float]:
        """Of each bucket, in order. Empty if nothing was observed."""
        counts = [0.0, *(count for _, count in sorted(self.cumulative.items()))]
        return [(b - a) / self.total for a, b in itertools.pairwise(counts)] if self.total else []

    def quantile(self, share: float) -> float | None:
        """Interpolated within its bucket, as Prometheus does."""
        wanted = share * self.total
        points = [(0.0, 0.0), *sorted(self.cumulative.items())]
        for (low, below), (high, up_to) in itertools.pairwise(points):
            if below < wanted <= up_to:
                within = (wanted - below) / (up_to - below)
                return low if high == math.inf else low + (high - low) * within
        return None


@dataclass
class TableActivity:
    """Lists have a value for each shard, under the metric's name less `embank_`."""

    rates: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    gauges: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    step_sizes: Buckets = field(default_factory=Buckets)


class Activity:
    def __init__(self, before: Sequence[Observation], now: Sequence[Observation]) -> None:
        self.tables: dict[str, TableActivity] = defaultdict(TableActivity)
        self.calls: dict[tuple[str, str], Buckets] = defaultdict(Buckets)  # By address and method.
        earlier = {shard.address: shard for shard in before}
        for shard in now:
            if shard.address in earlier:
                self._add(earlier[shard.address], shard)
            else:  # It has just been named by another process, and has no rates yet.
                self._add(Observation(shard.address, -math.inf), shard)

    def _add(self, before: Observation, now: Observation) -> None:
        old = {
            (sample.name, *sample.labels.items()): sample.value
            for sample in (before.metrics.samples if before.metrics else ())
        }
        for sample in now.metrics.samples if now.metrics else ():
            name = sample.name.removeprefix("embank_")
            labels = sample.labels
            last = old.get((sample.name, *labels.items()), 0.0 if old else sample.value)
            # A counter that fell has started again: its shard restarted, or its table is new.
            rise = sample.value - last if sample.value >= last else sample.value
            rate = rise / (now.time - before.time)
            if name == "rpc_duration_seconds_bucket":
                self.calls[now.address, labels["method"]].cumulative[float(labels["le"])] += rate
            elif not now.speaks:
                continue  # A follower applies the same updates to the same rows.
            elif name == "rprop_step_size_bucket":
                self.tables[labels["table"]].step_sizes.cumulative[float(labels["le"])] += rate
            elif "table" in labels and name.endswith("_total"):
                self.tables[labels["table"]].rates[name].append(rate)
            elif "table" in labels:
                self.tables[labels["table"]].gauges[name].append(sample.value)
