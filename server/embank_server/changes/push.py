"""A push: gradients for several tables, applied or deposited together."""

import contextlib
from typing import NamedTuple

from embank_kernels.backends import HOST
from embank_kernels.errors import Error, InvalidArgument, about
from embank_protos.codecs.gradients import decode_term
from embank_protos.codecs.modes import Async
from embank_protos.codecs.status import ModeChanged
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader
from embank_server.changes.apply import (
    Pending,
    apply_updates,
    finished_steps,
    make_room,
    may_not_fit,
)
from embank_server.changes.base import Change, StillWanted
from embank_server.tables.sync_steps import Held
from embank_server.tables.table import Counts


class _Part(NamedTuple):
    message: pb.Gradient
    update: Pending
    held: Held | None  # For a step of a Sync table.


class Push(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        reader = PayloadReader(payload, self.state.config.max_call_bytes)
        self._parts: dict[int, _Part] = {}
        for message in self.request.push.gradients:
            table = self.state.table(message.table)
            try:
                if table.spec.rule is None:
                    raise InvalidArgument("it is frozen, since it was made with optimizer=None")
                if table.id in self._parts:
                    raise InvalidArgument("the push has two gradients for it, but may have one")
                term = decode_term(message, reader, table.spec)
                table.check_owned(term.ids)
            except Error as error:
                raise about(table.spec.label, error) from None
            groups, held = self.state.group_cache.group(table.id, term.ids, term.offsets), None
            if message.HasField("step"):
                size = len(groups.ids) * table.spec.dim * term.values.itemsize
                what = f"{table.spec.label}: the gradient, as rows held for its step,"
                check_call_bytes(what, size, self.state.config.max_call_bytes)
                held = Held(groups.ids.copy(), HOST.sum_rows(groups, term))
            self._parts[table.id] = _Part(message, Pending(table, groups, term), held)

    def check(self) -> None:
        needs, coming, held_bytes = [], [], 0
        for part in self._parts.values():
            table = self.state.table(part.message.table)
            try:
                self._check_mode(part)
            except Error as error:
                raise about(table.spec.label, error) from None
            ids, rank = part.update.groups.ids, self.request.push.rank
            if table.steps is None:
                needs.append((table, [] if _is_stale(part) else [ids]))
            elif part.held and part.message.step == table.steps.next_step(rank):
                if table.steps.waits_only_for(rank):
                    needs.append((table, [*table.steps.held_ids(), ids]))
                else:
                    held_bytes += part.held.bytes
                    if table.spec.rows is None:
                        coming.append((table, [*table.steps.held_ids(), ids]))
        # A held gradient whose rows cannot fit would have every push that ends its step refused.
        if coming and may_not_fit(self.state.memory, needs + coming, held_bytes):
            needs += coming
        make_room(self.state.memory, needs, held_bytes)

    def apply(self, now: float) -> None:
        updates, rank = [], self.request.push.rank
        for part in self._parts.values():
            table = part.update.table
            if table.steps is None:
                if part.message.HasField("seen_updates"):
                    table.stats.observe_staleness(_age(part))
                if _is_stale(part):
                    table.counts.pushes_stale += 1
                else:
                    updates.append(part.update)
            elif part.held and part.message.step == table.steps.next_step(rank):
                table.steps.deposit(rank, part.held, now)
                updates += finished_steps(table, now)
            else:
                table.counts.pushes_repeated += 1
        self._parts = {}  # They hold the payload, and the answer may be long in coming.
        apply_updates(self.state.device, updates, now)

    def refused(self) -> None:
        for counts in self._counts():
            counts.pushes_rejected += 1

    def repeated(self) -> None:
        for counts in self._counts():
            counts.pushes_repeated += 1

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        for message in self.request.push.gradients:
            if message.HasField("step"):
                self._wait_for(message.table, message.step, still_wanted)

    def _wait_for(self, table: int, step: int, still_wanted: StillWanted) -> None:
        self.wait_for_steps(
            table,
            lambda steps: steps.holds(self.request.push.rank, step),
            lambda steps: f"{steps.missing_text()} did not push step {steps.step}",
            still_wanted,
            since_step_opened=True,
        )

    def _check_mode(self, part: _Part) -> None:
        table, push = part.update.table, self.request.push
        if (table.steps is None) != (part.held is None):
            has = "no step" if part.held is None else "a step"
            raise ModeChanged(f"its update mode is {table.mode}, but the gradient has {has}")
        if table.steps is None:
            return
        table.steps.check_owner(push.rank, push.trainer)
        if push.rank in table.steps.left:
            raise ModeChanged(f"rank {push.rank} has left, and must join again")
        if part.message.step > (expected := table.steps.next_step(push.rank)):
            raise InvalidArgument(
                f"step is {part.message.step}, but rank {push.rank} has not pushed step {expected}"
            )

    def _counts(self) -> list[Counts]:
        ids = {message.table for message in self.request.push.gradients}
        return [table.counts for table in self.state.all_tables() if table.id in ids]


def _age(part: _Part) -> int:
    return max(0, part.update.table.updates - part.message.seen_updates)


def _is_stale(part: _Part) -> bool:
    mode = part.update.table.mode
    if not isinstance(mode, Async) or mode.max_staleness is None:
        return False
    return part.message.HasField("seen_updates") and _age(part) > mode.max_staleness
