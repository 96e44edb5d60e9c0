"""Sync tables that move in step, and so share one barrier.

A model's tables get their gradients in the same pushes, so their barriers always stand alike. Such
tables form a *cohort*: they share one `SyncSteps`, which holds each rank's gradients as one batch.
A push then costs the same Python for any number of tables.

Sharing is no part of the shard's state. It is never stored, and no result depends on it. Whatever
treats a member unlike the others first calls `separate`, and the next push that finds the tables
alike again, with nothing held, joins them anew.

Invariant: a table's `steps`, read at its `span_in_steps`, is what it would be if it shared nothing.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from embank_kernels.dtypes import INT64, Array
from embank_server.tables.sync_steps import SyncSteps
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList, key_of


class Cohort(NamedTuple):
    """A cohort, and where its tables are in one push."""

    steps: SyncSteps
    key: bytes  # of its `TableList`
    spans: Array  # For each of its tables, that table's span in the push.


class _Known(NamedTuple):
    """The cohorts that a list of tables had at its last push."""

    version: int
    cohorts: list[Cohort]
    may_merge: bool  # Some could not be merged at the time, because they held gradients.


class Cohorts:
    """Used by one change at a time. `exclusive` keeps waiting calls out while barriers move."""

    def __init__(
        self, table: Callable[[int], Table], exclusive: AbstractContextManager[object]
    ) -> None:
        self._table = table
        self._exclusive = exclusive
        self.version = 0  # Rises whenever a table gets another barrier.
        self._known: WeakKeyDictionary[TableList, _Known] = WeakKeyDictionary()

    def of_push(self, tables: TableList, steps: Array) -> list[Cohort]:
        """The cohorts of the spans that have a step. Call without the exclusive lock."""
        known = self._known.get(tables)
        if known is None or not self._still_fits(known, steps):
            with self._exclusive:
                known = self._known[tables] = self._regroup(tables, steps)
        return known.cohorts

    def separate(self, table: Table) -> None:
        """Give the table, and each other member, a barrier of its own. Needs the exclusive lock."""
        self.version += 1
        shared = table.steps
        if shared is None or not shared.cohort:
            return
        for span, member in enumerate(map(self._table, shared.cohort)):
            member.steps = shared.part(span)
            member.span_in_steps = 0
        shared.held = {}
        shared.announce()

    def _still_fits(self, known: _Known, steps: Array) -> bool:
        """Whether the cached cohorts cover just the spans with a step, and none could be merged."""
        if known.version != self.version:
            return False
        covered = 0
        for cohort in known.cohorts:
            own = steps[cohort.spans]
            if own[0] < 0 or (own != own[0]).any():
                return False
            covered += len(own)
        if known.may_merge and not any(cohort.steps.held for cohort in known.cohorts):
            return False
        return covered == np.count_nonzero(steps >= 0)

    def _regroup(self, tables: TableList, steps: Array) -> _Known:
        alike: dict[Hashable, dict[Table, int]] = {}
        for span, (table, step) in enumerate(zip(tables.tables, steps.tolist(), strict=True)):
            if step >= 0:
                assert table.steps
                standing = table.steps if table.steps.held else table.steps.standing()
                alike.setdefault((standing, table.mode, step), {})[table] = span
        cohorts = [cohort for spans in alike.values() for cohort in self._form(spans)]
        may_merge = len(cohorts) > 1 and any(cohort.steps.held for cohort in cohorts)
        return _Known(self.version, cohorts, may_merge)

    def _form(self, spans: dict[Table, int]) -> list[Cohort]:
        """Join these tables in one cohort. They stay apart if that would mix held gradients."""
        first = next(iter(spans))
        assert first.steps
        if set(first.steps.cohort or [first.id]) != {table.id for table in spans}:
            for table in spans:
                self.separate(table)
            if first.steps.held:
                return [self._as_met(table, spans) for table in spans]
            shared = first.steps.part(0)
            shared.cohort = tuple(table.id for table in spans) if len(spans) > 1 else ()
            for span, table in enumerate(spans):
                assert table.steps
                table.steps.announce()
                table.steps = shared
                table.span_in_steps = span
        return [self._as_met(first, spans)]

    def _as_met(self, member: Table, spans: dict[Table, int]) -> Cohort:
        assert member.steps
        ids = member.steps.cohort or (member.id,)
        own = np.array([spans[self._table(id)] for id in ids], INT64)
        return Cohort(member.steps, key_of(ids), own)
