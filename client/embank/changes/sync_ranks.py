"""This client's rank in the steps of its `Sync` tables.

Under `Sync`, each shard applies a step once every member rank has pushed a gradient for it. A rank
that leaves is not waited for until all have left, which ends the round. Shards do not talk to each
other, so the client keeps them aligned: before its first push to a table, and after leaving or
abandoning a push, it joins on every shard and learns its round and step on each.

Shards can disagree after a failure, and joining repairs that:

- If rounds differ, a leave was cut short. It is finished on the shards that are behind.
- If steps differ and the trainer has restarted, it resumes at the lowest. Shards that have that
  step already drop the repeat.
- If steps differ because this trainer abandoned a push, the shards that lack it get an empty
  gradient in its place.

Invariant: a push carries the same step number to every shard.

A rank is taken over from its former trainer, which is then fenced, only on a client's first join of
a table. Otherwise a fenced trainer could take it back. Call the methods that send or change
anything under the lock of `ChangeQueue`.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from embank.changes.delivery import ChangeSequence, Delivery, to_each
from embank.rpc.settings import Settings
from embank.sharding.table_ref import TableRef
from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.gradients import encode_empty_term
from embank_protos.codecs.modes import Sync, decode_mode, updates_differ
from embank_protos.codecs.status import ModeChanged
from embank_protos.v1 import shard_pb2 as pb


@dataclass
class _Place:
    round: int
    step: int


class SyncRanks:
    def __init__(self, settings: Settings) -> None:
        self.trainer = secrets.randbits(64)
        self._rank = settings.rank
        self._is_from_a_pickle = settings.is_from_a_pickle
        # These three go by `TableRef.identity`, since ranks and steps move with their table.
        self._places: dict[int, _Place] = {}  # While this rank is a member.
        self._ever_joined: set[int] = set()  # Tables on which the rank has been taken over.
        self._members: dict[int, TableRef] = {}  # Tables to leave on a clean close.
        self._modes: dict[int, Sync] = {}  # By lineage, the last mode that this rank was valid in.

    def take_rank(self, rank: int) -> None:
        assert self._rank is None
        self._rank = rank

    def rank(self, table: TableRef) -> int:
        mode = table.mode
        label = table.spec.label
        if not isinstance(mode, Sync):
            raise InvalidArgument(f"{label}: its update mode is {mode}, but only Sync has ranks")
        if self._is_from_a_pickle:
            raise InvalidArgument(
                f"{label} is Sync({mode.trainers}), but came from a pickle, which has no rank; to "
                "train in this process, call embank.connect(rank=...) here and open it by its name"
            )
        if self._rank is None:
            raise InvalidArgument(
                f"{label} is Sync({mode.trainers}), so this client needs a rank: "
                "pass connect(rank=...) or set $RANK"
            )
        if self._rank >= mode.trainers:
            problem = (
                f"{label}: rank is {self._rank}, "
                f"but Sync({mode.trainers}) has ranks 0 to {mode.trainers - 1}"
            )
            if former := self._modes.get(table.lineage):
                problem += (
                    f". Its update mode was changed from Sync({former.trainers}) while this rank "
                    "used it, as by an evaluator's create_table(update=...); to go on, set it back "
                    f"with update=Sync({former.trainers})"
                )
            raise InvalidArgument(problem)
        self._modes[table.lineage] = mode
        return self._rank

    def steps(self, sequence: ChangeSequence, tables: list[TableRef]) -> list[int]:
        """The step that the next push fills in each. After leaving, this waits for a new round."""
        places = self._places
        for table in [table for table in tables if table.identity not in places]:
            self._place(sequence, table)
        return [places[table.identity].step for table in tables]

    def advance(self, identities: list[int]) -> None:
        for identity in identities:
            self._places[identity].step += 1

    def forget(self, identity: int) -> None:
        """Have the next push ask the shards where this rank stands."""
        self._places.pop(identity, None)

    def leave(
        self, sequence: ChangeSequence, table: TableRef, timeout: float | None = None
    ) -> None:
        place = self._place(sequence, table)
        self.forget(table.identity)
        self._send_leave(sequence, table, table.shards, place.round, timeout)
        self._members.pop(table.identity, None)

    def tables_to_leave(self) -> list[TableRef]:
        return [
            table
            for id, table in self._members.items()
            if table.identity == id and not table.dropped
        ]

    def _place(self, sequence: ChangeSequence, table: TableRef) -> _Place:
        if table.identity not in self._places:
            self._places[table.identity] = self._join(sequence, table)
            self._members[table.identity] = table
        return self._places[table.identity]

    def _join(self, sequence: ChangeSequence, table: TableRef) -> _Place:
        first_join = table.identity not in self._ever_joined
        places = self._send_join(sequence, table, wait=False)
        latest = max(place.round for place in places.values())
        if behind := [shard for shard, place in places.items() if place.round < latest]:
            self._send_leave(sequence, table, behind, latest - 1, None)
        if behind or any(place.waiting for place in places.values()):
            places = self._send_join(sequence, table, wait=True)
        steps = {shard: place.step for shard, place in places.items()}
        if first_join:
            return _Place(latest, min(steps.values()))
        # Steps differ if this trainer abandoned a push that some shards have. They would drop the
        # next gradient as a repeat, so bring the other shards up to their step.
        while lagging := {s: step for s, step in steps.items() if step < max(steps.values())}:
            self._send_empty_gradients(sequence, table, lagging)
            steps |= {shard: step + 1 for shard, step in lagging.items()}
        return _Place(latest, max(steps.values()))

    def _send_empty_gradients(
        self, sequence: ChangeSequence, table: TableRef, steps: dict[int, int]
    ) -> None:
        push = pb.Push(rank=self.rank(table), trainer=self.trainer)
        requests = to_each(steps, pb.ChangeRequest(push=push))
        for shard, (request, payload) in requests.items():
            gradient = request.push.gradients.add(table=table.id, step=steps[shard])
            encode_empty_term(gradient, payload, table.spec)
        Delivery(sequence, requests).send()

    def _send_join(
        self, sequence: ChangeSequence, table: TableRef, wait: bool
    ) -> dict[int, pb.Place]:
        join = pb.JoinSteps(
            table=table.id,
            rank=self.rank(table),
            trainer=self.trainer,
            take_over=table.identity not in self._ever_joined,
            wait=wait,
        )
        requests = to_each(table.shards, pb.ChangeRequest(join_steps=join))
        responses = Delivery(sequence, requests).send()
        for shard, response in responses.items():
            if updates_differ(table.mode, mode := decode_mode(response.place.mode)):
                raise ModeChanged(
                    f"{table.spec.label}: its update mode was changed from {table.mode} to {mode} "
                    f"on shard {shard}"
                )
        self._ever_joined.add(table.identity)
        return {shard: response.place for shard, response in responses.items()}

    def _send_leave(
        self,
        sequence: ChangeSequence,
        table: TableRef,
        shards: Iterable[int],
        round: int,
        timeout: float | None,
    ) -> None:
        leave = pb.Leave(table=table.id, rank=self.rank(table), trainer=self.trainer, round=round)
        Delivery(sequence, to_each(shards, pb.ChangeRequest(leave=leave))).send(timeout)
