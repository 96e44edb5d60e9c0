"""A push: gradients for several tables, applied or deposited together.

A span for an `Async` table becomes an update at once, unless it is too stale. A span with a step is
summed by id and *deposited* in its `Sync` table's barrier. The push that completes a step also
applies it, and the answers of the other ranks wait for that.

Invariant: `check` takes all the memory and cache lines that `apply` needs. It also refuses a
deposit whose rows could not fit later, since every push that ends its step would then be refused.
"""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched import counting, grouping, joining
from embank_kernels.cpu.batched.blocks import is_plain
from embank_kernels.dtypes import BOOL, INT64, UINT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.records import Field
from embank_kernels.types import SpanGroups, Terms
from embank_protos.codecs.status import ModeChanged
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_server.changes.apply import Pending, Update
from embank_server.changes.base import Change
from embank_server.changes.push_forms import BatchForm, ListForm, Outline
from embank_server.changes.room import (
    Need,
    adding_rows,
    check_rows_can_be_held,
    hold_rows,
    make_room,
    may_not_fit,
)
from embank_server.changes.step_end import release, step_update
from embank_server.state.claims import StillWanted
from embank_server.state.cohorts import Cohort
from embank_server.state.move import HeldByAMove
from embank_server.state.state import State
from embank_server.tables.sync_steps import Held, SyncSteps
from embank_server.tables.table_list import TableList

_NO_SPANS = np.empty(0, np.int64)


class _Prepared(NamedTuple):
    tables: TableList
    terms: Terms
    groups: SpanGroups
    stepping: Array  # The spans that have a step.
    held: Held | None  # Their gradients.


class _Deposit(NamedTuple):
    """What a push brings one cohort of Sync tables."""

    steps: SyncSteps
    tables: TableList
    step: int
    held: Held | None  # `None` if the rank has filled that step before.


class Push(Change):
    def __init__(self, state: State, request: pb.ChangeRequest) -> None:
        super().__init__(state, request)
        self._message = request.push_batch if request.HasField("push_batch") else request.push
        self._outline: Outline | None = None
        self._prepared: _Prepared | None = None
        self._updates: list[Update] = []
        self._deposits: list[_Deposit] = []
        # One table of each cohort that it waits for, with the step, and the cohorts' version then.
        self._awaited: list[tuple[int, int]] = []
        self._cohort_version: int | None = None

    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        cleanup.callback(self._let_go)
        form = self._read(payload)
        tables = self.state.table_list(form.outline.key)
        tables.check_protocol(self.request.protocol)
        tables.check_pushable()
        self.state.memory.calls.take(form.working_bytes())
        terms = form.terms(tables)
        tables.check_ids(terms.spans)
        groups = self.state.group_cache.group(terms.spans, not is_plain(terms))
        if self.state.memory.rule.gpu_bytes:  # It sums wide rows before it updates them.
            sums = np.diff(groups.first_groups) @ tables.formats.real_bytes
            self.state.memory.calls.take(int(sums))
        if tables.any_cached:
            self.state.row_cache.warm(tables, groups.ids, groups.first_groups)
        stepping = _NO_SPANS
        held = None
        if form.outline.has_steps:
            (stepping,) = (form.outline.steps >= 0).nonzero()
            held = self._summed(tables, terms, groups, stepping)
        self._prepared = _Prepared(tables, terms, groups, stepping, held)

    def check_level(self) -> None:
        assert self._outline
        limits = self.state.move.limits_for(self._message.trainer)
        if not (self._outline.has_steps and limits):
            return
        is_limited = False
        for id, step in zip(self._table_ids(), self._outline.steps.tolist(), strict=True):
            table = self.state.tables.get(id)
            if step < 0 or table is None or table.steps is None:
                continue
            steps = table.steps
            limit = limits.get(id)
            is_open_elsewhere = limit and limit.round == steps.round and step < limit.step
            if is_open_elsewhere or step < steps.step + steps.open_steps:
                return
            is_limited |= limit is not None
        if is_limited:
            raise HeldByAMove("it begins no Sync step while its tables are about to move")

    def check(self) -> None:
        assert self._prepared
        assert self._outline
        tables, terms, groups, stepping, _ = self._prepared
        key, sizes, seen, steps, _ = self._outline
        self.state.check_ready(key)  # A table may have gone since.
        active = np.empty(len(sizes), BOOL)
        if (span := counting.choose_updates(tables.records, sizes, seen, steps, active)) >= 0:
            has = "no step" if steps[span] < 0 else "a step"
            message = f"its update mode is {tables.tables[span].mode}, but the gradient has {has}"
            raise about(tables.label(span), ModeChanged(message))
        if len(stepping) < len(sizes):
            self._updates.append(Pending(tables, terms, groups, active))
        if len(stepping):
            for cohort in self.state.cohorts.of_push(tables, steps):
                self._check_step(cohort, int(steps[cohort.spans[0]]))
        if tables.any_may_grow or self._deposits:
            self._make_room()
        if tables.any_cached:
            self._hold_rows()
        for update in self._updates:
            update.sample_before()

    def apply(self, now: float) -> None:
        assert self._prepared
        assert self._outline
        counting.count_ages(self._prepared.tables.records, self._outline.sizes, self._outline.seen)
        ended: list[tuple[TableList, list[Held]]] = []
        for steps, tables, step, held in self._deposits:
            if held is None:
                repeats = np.ones_like(tables.records)
                counting.add_to_field(tables.records, Field.PUSHES_REPEATED, repeats)
            else:
                steps.deposit(self._message.rank, held, now)
                if taken := steps.take_step(now):
                    ended.append((tables, [other for other in taken if other is not held]))
                else:
                    counting.add_to_field(tables.records, Field.HELD_BYTES, held.table_bytes())
            if steps.holds(self._message.rank, step):
                self._awaited.append((tables.tables[0].id, step))
        self._cohort_version = self.state.cohorts.version
        for update in self._updates:
            update.apply(self.state.device, now)
        for tables, gradients in ended:
            release(tables, gradients)

    def applied(self) -> None:
        for update in self._updates:
            update.sample_after()

    def refused(self) -> None:
        self._count(Field.PUSHES_REJECTED)

    def repeated(self, payload: memoryview) -> None:
        self._read(payload)
        self._count(Field.PUSHES_REPEATED)

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        for table, step in self._awaited:
            self._wait_for(table, step, still_wanted)
        is_repeat = self._cohort_version is None
        if is_repeat or (self._awaited and self._cohort_version != self.state.cohorts.version):
            assert self._outline  # No table can stand for others, so each is asked.
            for table, step in zip(self._table_ids(), self._outline.steps.tolist(), strict=True):
                if step >= 0:
                    self._wait_for(table, step, still_wanted)

    def _read(self, payload: memoryview) -> BatchForm | ListForm:
        message = self._message
        most_bytes = self.state.config.max_call_bytes
        form: BatchForm | ListForm
        if isinstance(message, pb.PushBatch):
            form = BatchForm(message, payload, most_bytes)
        else:
            form = ListForm(message, payload, most_bytes)
        self._outline = form.outline
        return form

    def _let_go(self) -> None:
        """Drop what refers to the payload, since the answer may wait long for a step."""
        self._prepared = None
        self._updates = []
        self._deposits = []

    def _summed(self, tables: TableList, terms: Terms, groups: SpanGroups, spans: Array) -> Held:
        """The gradients of these spans, summed by id, as a barrier holds them."""
        sizes = (np.diff(groups.first_groups) * tables.formats.real_bytes)[spans]
        what = f"{tables.label(spans[sizes.argmax()])}: the gradient, as rows held for its step,"
        check_call_bytes(what, int(sizes.max()), self.state.config.max_call_bytes)
        rows = np.diff(groups.first_groups)[spans]
        self.state.memory.calls.take(int(sizes.sum() + rows.sum() * INT64.itemsize))
        summed = grouping.summed(terms, groups, tables.formats, spans)
        return Held.of_terms(summed, tables.formats.take(spans))

    def _check_step(self, cohort: Cohort, step: int) -> None:
        """Check the rank's step in one cohort. Plan its deposit, and any update that follows."""
        steps = cohort.steps
        rank = self._message.rank
        tables = self.state.table_list(cohort.key)
        try:
            steps.check_owner(rank, self._message.trainer)
            if rank in steps.left:
                raise ModeChanged(f"rank {rank} has left, and must join again")
            if step > (expected := steps.next_step(rank)):
                raise InvalidArgument(
                    f"step is {step}, but rank {rank} has not pushed step {expected}"
                )
        except Error as error:
            raise about(tables.label(0), error) from None
        held = self._held_for(cohort, tables) if step == expected else None
        self._deposits.append(_Deposit(steps, tables, step, held))
        if held and steps.waits_only_for(rank):
            calls = self.state.memory.calls
            gradients = steps.completed_by(rank, held)
            self._updates.append(step_update(tables, gradients, calls, calls.usual_bytes()))

    def _held_for(self, cohort: Cohort, tables: TableList) -> Held:
        """The part of the push's summed gradients that belongs to one cohort."""
        assert self._prepared
        stepping = self._prepared.stepping
        held = self._prepared.held
        assert held
        if np.array_equal(cohort.spans, stepping):
            return held
        targets = np.full(len(stepping), -1)
        targets[stepping.searchsorted(cohort.spans)] = np.arange(len(cohort.spans))
        self.state.memory.calls.take(int(held.table_bytes()[targets >= 0].sum()))
        own = joining.join([(held.terms(), targets)], tables.formats)
        return Held.of_terms(own, tables.formats)

    def _make_room(self) -> None:
        """Grow the tables for new rows, and reserve the memory of deposits that will wait."""
        memory = self.state.memory
        needs: list[Need] = []
        size = 0
        purpose = "holding the gradient"
        for update in self._updates:
            needs += update.by_hand()
            growth, table = update.growth()
            if table:
                size += growth
                purpose = adding_rows(table)
        if size and memory.rule.gpu_bytes:  # Their first values are made on the host.
            memory.calls.take(size)
        waiting = [
            deposit
            for deposit in self._deposits
            if deposit.held and not deposit.steps.waits_only_for(self._message.rank)
        ]
        if waiting:
            held = sum(int(deposit.held.table_bytes().sum()) for deposit in waiting if deposit.held)
            memory.calls.reuse(held)  # It is reserved below, and must not be counted twice.
            size += held
        # A held gradient whose rows cannot fit, or cannot be placed, would have every push that
        # ends its step refused.
        coming = [need for deposit in waiting for need in self._rows_to_come(deposit, size)]
        if coming and may_not_fit(memory, needs + coming, size):
            needs += coming
        if needs:
            make_room(memory, needs, size, exclusive=self.state.lock.exclusive, purpose=purpose)
        if size:  # No table counts these before `apply`, and one may be created meanwhile.
            self._cleanup.enter_context(memory.reserve(size, purpose))

    def _hold_rows(self) -> None:
        """Bring the rows of updates into the row caches. Check that those of deposits would fit."""
        for steps, tables, _, held in self._deposits:
            if held and not steps.waits_only_for(self._message.rank):
                for span in np.flatnonzero(tables.cached).tolist():
                    parts = [*steps.held_ids(span), held.rows_of(span)[0]]
                    check_rows_can_be_held(self.state, tables.tables[span], parts)
        hold_rows(self.state, [need for update in self._updates for need in update.uncached()])

    def _rows_to_come(self, deposit: _Deposit, other_bytes: int) -> list[Need]:
        """The ids held for the tables that may grow, unless they clearly fit."""
        steps, tables, _, held = deposit
        assert held
        if not tables.any_may_grow:
            return []
        if tables.are_plain:
            all_held = [held, *(other for queue in steps.held.values() for other in queue)]
            most = sum(len(other.ids) for other in all_held) * tables.most_bytes_a_row
            memory = self.state.memory
            if memory.used + other_bytes + len(self._deposits) * most <= memory.limit:
                return []
        return [
            (table, [*steps.held_ids(span), held.rows_of(span)[0]])
            for span, table in enumerate(tables.tables)
            if table.spec.rows is None
        ]

    def _wait_for(self, table: int, step: int, still_wanted: StillWanted) -> None:
        self.wait_for_steps(
            table,
            lambda steps: steps.holds(self._message.rank, step),
            lambda steps: f"{steps.missing_text()} did not push step {steps.step}",
            still_wanted,
            since_step_opened=True,
        )

    def _table_ids(self) -> list[int]:
        return np.frombuffer(self._outline.key, UINT64).tolist() if self._outline else []

    def _count(self, field: Field) -> None:
        if outline := self._outline:
            pushed = itertools.compress(
                self._table_ids(), (outline.sizes > 0) | (outline.steps >= 0)
            )
            tables = [table for id in set(pushed) if (table := self.state.tables.get(id))]
            records = np.array([table.record_address for table in tables], np.int64)
            counting.add_to_field(records, field, np.ones_like(records))
