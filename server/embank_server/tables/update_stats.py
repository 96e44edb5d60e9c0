"""Statistics of recent updates, from a sample of their rows."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from embank_kernels.backends import HOST
from embank_kernels.dtypes import Array
from embank_kernels.optim.rprop import Rprop
from embank_kernels.optim.rule import Hyperparameter
from embank_kernels.records import STALENESS_BOUNDS, Field
from embank_kernels.types import Groups, Term
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec
from embank_server.tables.histogram import Histogram
from embank_server.tables.index import Index

Hyperparameters: TypeAlias = Mapping[str, Hyperparameter]

# All of these are sampled, so that short runs have exact figures. They count over a table's life,
# or a restart or a move of hundreds of tables would be followed by as many slow steps.
FIRST_UPDATES = 32
_RECENT_SAMPLES = 8
_RECENT_UPDATES = 256  # Samples can be far apart, and old ones would hide a change.
_SAMPLE_ELEMENTS = 8192
_FEWEST_ROWS = 4
_SHARE_OF_TIME = 0.005
_MOST_SECONDS_CHARGED = 0.005  # A sample that took longer was held up by something else.
_BOUND_TOLERANCE = 1e-6  # A rule holds its bounds in float32.
_STEP_SIZE_BUCKETS = (1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0)
_MINIBATCH_BOUNDS = Rprop.minibatch(lr=1.0).step_sizes


class Sums(NamedTuple):
    """Over the elements of sampled rows. The last three are 0 unless the rule has them."""

    elements: int
    gradient_squares: float
    move_squares: float
    flips: int = 0
    at_min: int = 0
    at_max: int = 0


class Sampled(Protocol):
    """What sampling reads of a table."""

    index: Index
    hyperparameters: dict[str, Hyperparameter]

    def read(self, ids: Array, slots: bool, for_update: bool = False) -> Chunk: ...


class _Turns:
    """Spaces the samples of all tables, so that together they take `_SHARE_OF_TIME`."""

    def __init__(self) -> None:
        self._last = 0.0

    def after(self, seconds_spent: float) -> float:
        """When the table that has just spent so long on a sample may take its next."""
        pause = min(seconds_spent, _MOST_SECONDS_CHARGED) / _SHARE_OF_TIME
        self._last = max(self._last, time.perf_counter()) + pause
        return self._last


_turns = _Turns()


class UpdateStats:
    """One table's samples. One change at a time writes them, and scrapes read without a lock."""

    def __init__(self, spec: TableSpec, record: Array) -> None:
        self._most_rows = max(_FEWEST_ROWS, _SAMPLE_ELEMENTS // spec.dim)
        self._record = record
        self._taken = 0
        self._recent: dict[int, Sums] = {}  # By the number of their update.
        # SoftRprop has step sizes too, but keeps no previous gradient whose sign could flip.
        self.counts_flips = _is_rprop(spec)
        has_steps = self.counts_flips or _is_soft_rprop(spec)
        self.step_sizes = Histogram(_STEP_SIZE_BUCKETS) if has_steps else None

    def before(
        self, table: Sampled, groups: Groups, term: Term, started: float
    ) -> Callable[[], None] | None:
        """Read some rows that an update is about to change, and return what to call after it.

        Lookups may go on during both, but no other change may come between them.
        """
        if not len(chosen := self._choose(len(groups.ids))):
            return None
        ids = groups.ids[chosen]
        slots = self.step_sizes is not None
        gradient = HOST.sum_rows(_subset(groups, chosen), term)
        old = table.read(ids, slots, for_update=True)
        spent = time.perf_counter() - started

        def after() -> None:
            resumed = time.perf_counter()
            admitted = np.flatnonzero(table.index.find(ids) >= 0)
            if not len(admitted):
                return
            new = table.read(ids[admitted], slots, for_update=True)
            with np.errstate(all="ignore"):
                sums = self._measure(
                    gradient[admitted], old.take(admitted), new, table.hyperparameters
                )
            self._keep(sums)
            self._taken += 1
            if self._record[Field.UPDATES] >= FIRST_UPDATES:
                due = _turns.after(spent + time.perf_counter() - resumed)
                self._record[Field.SAMPLE_DUE] = due * 1e9

        return after

    def staleness(self) -> Histogram:
        """How many updates old the gradients' lookups were."""
        total, *counts = self._record[Field.STALENESS_SUM : Field.SEED].tolist()
        return Histogram(STALENESS_BOUNDS, counts, total)

    def recent(self) -> Sums | None:
        """The last few samples together, or `None` before the first."""
        samples = self._recent.values()
        return Sums._make(map(sum, zip(*samples, strict=True))) if samples else None

    def step_size_bounds(self, values: Hyperparameters) -> tuple[float, float] | None:
        """`None` unless the rule is Rprop or SoftRprop."""
        return None if self.step_sizes is None else _bounds(values)

    def _keep(self, sums: Sums) -> None:
        """The samples are replaced, never changed, since a scrape may be reading them."""
        now = int(self._record[Field.UPDATES])
        samples = [*self._recent.items(), (now, sums)][-_RECENT_SAMPLES:]
        self._recent = {
            update: kept for update, kept in samples if now - _RECENT_UPDATES < update <= now
        }

    def _choose(self, groups: int) -> Array:
        """Evenly spaced groups, from a start that moves so that a repeated batch is seen whole."""
        stride = max(1, -(-groups // self._most_rows))
        return np.arange(self._taken % stride, groups, stride)

    def _measure(self, gradient: Array, old: Chunk, new: Chunk, values: Hyperparameters) -> Sums:
        assert old.values is not None
        assert new.values is not None
        move = new.values.astype(np.float64) - old.values.astype(np.float64)
        # A sum that overflowed is counted as a skipped row, and would hide all the others here.
        finite = gradient[np.isfinite(gradient)].astype(np.float64)
        sums = Sums(gradient.size, float(np.square(finite).sum()), float(np.square(move).sum()))
        if self.step_sizes is None:
            return sums
        steps, (low, high) = np.sort(new.slots["step_size"], None), _bounds(values)
        self.step_sizes.observe_sorted(steps)
        at_min = int(np.count_nonzero(steps <= low * (1 + _BOUND_TOLERANCE)))
        at_max = int(np.count_nonzero(steps >= high * (1 - _BOUND_TOLERANCE)))
        elements_per_step = gradient.size // steps.size  # A row may share one step size.
        return sums._replace(
            flips=_count_flips(gradient, old, new, values) if self.counts_flips else 0,
            at_min=at_min * elements_per_step,
            at_max=at_max * elements_per_step,
        )


def _count_flips(gradient: Array, old: Chunk, new: Chunk, values: Hyperparameters) -> int:
    """A flip clears `prev`. So does a gradient of zero, once weight decay has been added."""
    pushed = gradient != 0
    if values.get("weight_decay"):
        pushed |= old.values != 0
    return int(np.count_nonzero(pushed & (old.slots["prev"] != 0) & (new.slots["prev"] == 0)))


def _bounds(hyperparameters: Hyperparameters) -> tuple[float, float]:
    """A user's rule may be called Rprop too, and have other fields."""
    given = hyperparameters.get("step_sizes")
    lr = hyperparameters.get("lr")
    if isinstance(given, tuple) and len(given) == 2:
        return given[0], given[1]
    if isinstance(lr, float):
        return _MINIBATCH_BOUNDS[0] * lr, _MINIBATCH_BOUNDS[1] * lr
    return 0.0, np.inf


def _is_rprop(spec: TableSpec) -> bool:
    shapes = [spec.slots[name].shape for name in ("prev", "step_size") if name in spec.slots]
    return spec.rule is not None and spec.rule.name == "Rprop" and shapes == [(spec.dim,)] * 2


def _is_soft_rprop(spec: TableSpec) -> bool:
    if spec.rule is None or spec.rule.name != "SoftRprop":
        return False
    return "step_size" in spec.slots and "step_sizes" in spec.rule.hyperparameters


def _subset(groups: Groups, chosen: Array) -> Groups:
    if len(chosen) == len(groups.ids):
        return groups
    firsts = groups.starts[chosen]
    sizes = groups.starts[chosen + 1] - firsts
    starts = np.concatenate(([0], sizes.cumsum()))
    members = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], sizes)
    return Groups(groups.ids[chosen], starts, groups.entries[members], groups.bags[members])
