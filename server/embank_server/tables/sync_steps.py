"""The barrier of a Sync table: who has pushed, who has left, and the gradients held meanwhile.

Each rank pushes one gradient for each step. The shard holds them until every rank has pushed or
left, and then takes them in rank order for one update, so the result does not depend on the order
of arrival. A rank that runs out of batches leaves, and the others go on without it. When all have
left, the round ends: every rank is a member again, and steps restart at 0.

Each shard runs its own barrier. A trainer that dies during a push may so have filled a step on some
shards only. Its successor takes the rank over and resumes at the first step that some shard lacks.
A shard that has that step already keeps the earlier gradient.

Invariant: `held[rank]` is never empty, and has that rank's gradients for `step`, `step + 1` and so
on, without a gap. A push is deposited only for `next_step(rank)`, so no rank counts twice in a
step.

Tables that are pushed together share one barrier: see `embank_server.state.cohorts`.

Nothing here blocks or locks. The caller holds the shard's lock, and waits on `progress` without it.
"""

import collections
import functools
import threading
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched.blocks import NO_WINNERS
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.cpu.batched.grouping import row_spans
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.errors import PermissionDenied
from embank_kernels.types import Blocks, RowFormat, Spans, Terms
from embank_protos.codecs.status import ModeChanged

_MOST_RANKS_NAMED = 16


class Held(NamedTuple):
    """One rank's gradient for one step, on the host: each table's distinct ids and their rows."""

    ids: Array
    first_ids: Array  # int64 (tables + 1,)
    blocks: Blocks
    formats: Formats

    @classmethod
    def of_terms(cls, terms: Terms, formats: Formats) -> "Held":
        """Each id is a bag of its own, so the offsets need not be kept."""
        return cls(terms.spans.ids, terms.spans.first_entries, terms.blocks, formats)

    @classmethod
    def of_rows(cls, ids: Array, rows: Array) -> "Held":
        """One table's gradient. The arrays are shared, not copied."""
        blocks = Blocks(rows.reshape(-1).view(UINT8), NO_WINNERS, np.array([[0], [-1]], INT64))
        formats = _formats_of_one(RowFormat(rows.dtype, rows.shape[1]))
        return cls(ids, np.array([0, len(ids)], INT64), blocks, formats)

    def terms(self, offsets: Array | None = None) -> Terms:
        """The gradient in bag form. `offsets`, if given, counts from 0 to the ids or beyond."""
        if offsets is None:
            return Terms(row_spans(self.ids, self.first_ids), self.blocks)
        own = offsets[: len(self.ids) + 1]
        return Terms(Spans(self.ids, own, self.first_ids, self.first_ids), self.blocks)

    def rows_of(self, span: int) -> tuple[Array, Array]:
        """One table's ids and rows, as views."""
        start, stop = self.first_ids[span : span + 2].tolist()
        row = self.formats.rows[span]
        first_byte = int(self.blocks.places[0, span])
        rows: Array = np.ndarray((stop - start, row.dim), row.real, self.blocks.values, first_byte)
        return self.ids[start:stop], rows

    def table_bytes(self) -> Array:
        sizes: Array = np.diff(self.first_ids) * (INT64.itemsize + self.formats.real_bytes)
        return sizes


@functools.lru_cache(maxsize=256)
def _formats_of_one(row: RowFormat) -> Formats:
    return Formats([row])


class SyncSteps:
    """A round is the steps from 0 until every rank has left."""

    def __init__(self, trainers: int) -> None:
        self.trainers = trainers
        self.round = self.step = 0
        self.opened = 0.0  # When the current step got its first gradient.
        # For each rank that has any, its gradients from the current step on. Only a restarted rank
        # has more than one: it does not wait for the step that its predecessor filled.
        self.held: dict[int, collections.deque[Held]] = {}
        self.left: set[int] = set()
        self.owners: dict[int, int] = {}  # For each rank, the trainer that holds it.
        self.cohort: tuple[int, ...] = ()  # The ids of the tables that share this, if several do.
        self.progress = threading.Event()  # Set, and replaced, when a step or a round ends.

    @property
    def open_steps(self) -> int:
        """How many steps, from the current one on, hold a gradient."""
        return max(map(len, self.held.values()), default=0)

    @property
    def is_complete(self) -> bool:
        """Whether the current step waits for no rank. The change that makes it so also ends it."""
        return len(self.held) + len(self.left) >= self.trainers and not self._missing()

    def check_rank(self, rank: int) -> None:
        if rank >= self.trainers:
            raise ModeChanged(
                f"rank is {rank}, but Sync({self.trainers}) has ranks 0 to {self.trainers - 1}; "
                "another client may have changed its update mode"
            )

    def check_owner(self, rank: int, trainer: int) -> None:
        self.check_rank(rank)
        if rank not in self.owners:
            raise ModeChanged(f"rank {rank} has not joined the table's steps")
        if self.owners[rank] != trainer:
            raise PermissionDenied(
                f"another client has taken rank {rank}; each trainer needs a rank of its own"
            )

    def next_step(self, rank: int) -> int:
        return self.step + len(self.held.get(rank, ()))

    def holds(self, rank: int, step: int) -> bool:
        return self.step <= step < self.next_step(rank)

    def round_of(self, rank: int) -> int:
        """The first round that the rank has not left."""
        return self.round + 1 if rank in self.left else self.round

    def waits_only_for(self, rank: int) -> bool:
        return len(self.held) + len(self.left) >= self.trainers - 1 and self._missing() == [rank]

    def held_ids(self, span: int) -> list[Array]:
        return [held.rows_of(span)[0] for queue in self.held.values() for held in queue]

    def completed_by(self, rank: int, held: Held) -> list[Held]:
        """What `take_step` will give once the one missing rank has deposited this."""
        first = {other: queue[0] for other, queue in self.held.items()} | {rank: held}
        return [first[other] for other in sorted(first)]

    def standing(self) -> Hashable:
        """A key that is equal for two empty barriers if the same pushes would change both alike."""
        members = frozenset(self.left), frozenset(self.owners.items())
        return self.trainers, self.round, self.step, members

    def part(self, span: int) -> "SyncSteps":
        """A copy of this barrier for one of its tables alone."""
        own = SyncSteps(self.trainers)
        own.round = self.round
        own.step = self.step
        own.opened = self.opened
        own.left, own.owners = self.left.copy(), self.owners.copy()
        for rank, queue in self.held.items():
            own.held[rank] = collections.deque(Held.of_rows(*held.rows_of(span)) for held in queue)
        return own

    def deposit(self, rank: int, held: Held, now: float) -> None:
        if not self.held:
            self.opened = now
        self.held.setdefault(rank, collections.deque()).append(held)

    def take_step(self, now: float, complete_only: bool = True) -> list[Held]:
        """End the current step if it is complete, and return its gradients in rank order."""
        if complete_only and not self.is_complete:
            return []
        gradients = [self.held[rank].popleft() for rank in sorted(self.held)]
        if gradients:
            self.held = {rank: queue for rank, queue in self.held.items() if queue}
            self.step += 1
            self.opened = now
            self.announce()
        return gradients

    def end_round_if_all_left(self) -> None:
        if len(self.left) == self.trainers:
            self.left.clear()
            self.round, self.step = self.round + 1, 0
            self.announce()

    def missing_text(self) -> str:
        """The ranks that the current step waits for."""
        return _ranks_text(self._missing())

    def awaited_trainers(self) -> list[int]:
        return [self.owners[rank] for rank in self._missing() if rank in self.owners]

    def members_text(self) -> str:
        return _ranks_text([rank for rank in range(self.trainers) if rank not in self.left])

    def announce(self) -> None:
        """Wake the calls that wait."""
        progress = self.progress
        self.progress = threading.Event()
        progress.set()

    def _missing(self) -> list[int]:
        return [r for r in range(self.trainers) if r not in self.held and r not in self.left]


def _ranks_text(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    text = f"{noun} {', '.join(map(str, ranks[:_MOST_RANKS_NAMED]))}"
    if len(ranks) > _MOST_RANKS_NAMED:
        text += f" and {len(ranks) - _MOST_RANKS_NAMED} more"
    return text
