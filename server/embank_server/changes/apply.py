"""Running the rules of a list of tables on their gradients."""

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from embank_kernels.cpu.batched import blocks, caching, counting, grouping, locating, stashing
from embank_kernels.device import Device
from embank_kernels.dtypes import Array
from embank_kernels.offsets import running_totals
from embank_kernels.records import MOST_OPERANDS, Field
from embank_kernels.types import SpanGroups, Terms
from embank_server.changes.room import Need
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList


class Update(Protocol):
    """One update of each of some tables. No other change may come between making and applying it.

    Making one changes nothing, so lookups may go on meanwhile. Then the caller makes room for
    `by_hand()` and `growth()`, holds the rows of `uncached()`, and calls `sample_before`, `apply`
    and `sample_after`.
    """

    def by_hand(self) -> list[Need]:
        """The tables whose ids Python must place, since a kernel cannot, each with those ids."""

    def uncached(self) -> list[Need]:
        """The tables whose caches may lack a line for one of their ids."""

    def growth(self) -> tuple[int, Table | None]:
        """The bytes by which the other tables will grow, and the one that gains most rows."""

    def sample_before(self) -> None: ...

    def apply(self, device: Device, now: float) -> None:
        """Place the ids and run the rules. Needs the exclusive lock."""

    def sample_after(self) -> None: ...


class Pending:
    """An `Update` of each `active` table, from gradients that are grouped already."""

    def __init__(self, tables: TableList, terms: Terms, groups: SpanGroups, active: Array) -> None:
        self.tables = tables
        self._terms = terms
        self._groups = groups
        self._active = active
        self._needs = locating.find_needs(tables.records, groups.ids, groups.first_groups, active)
        self._run = tables.update  # It may compile, which `apply` must not wait for.
        self._samples: list[Callable[[], None]] = []

    def by_hand(self) -> list[Need]:
        return [self._need(span) for span in self._needs.by_hand.tolist()]

    def uncached(self) -> list[Need]:
        tables = self.tables
        if not tables.any_cached:
            return []
        positions = self._needs.positions
        by_hand = self._needs.by_hand
        are_found = self._active.copy()
        are_found[by_hand] = False
        bounds = self._groups.first_groups
        spans = caching.spans_with_misses(tables.records, are_found, positions, bounds)
        return [self._need(span) for span in (*spans, *by_hand[tables.cached[by_hand]].tolist())]

    def growth(self) -> tuple[int, Table | None]:
        if not self._needs.bytes:
            return 0, None
        return self._needs.bytes, self.tables.tables[self._needs.new.argmax()]

    def sample_before(self) -> None:
        self._samples = samples_of(self.tables, self._terms, self._groups, self._active)

    def apply(self, device: Device, now: float) -> None:
        tables = self.tables
        groups = self._groups
        positions = self._needs.positions
        for span in self._needs.by_hand.tolist():
            table = tables.tables[span]
            own = self._own(span)
            positions[own] = table.place(groups.ids[own], now, admit_all=False)
            table.record[Field.ROWS_UPDATED] -= np.count_nonzero(positions[own] < 0)
        if self._needs.any_stash:
            self._stash_rows()
        if tables.any_may_grow and self._needs.new.any():
            self._add_rows(device)
        skipped = self._run(self._active, positions, groups, self._terms)
        counting.count_updates(
            tables.records, self._active, groups.first_groups, skipped, positions
        )

    def sample_after(self) -> None:
        for after in self._samples:
            after()

    def _need(self, span: int) -> Need:
        return self.tables.tables[span], [self._groups.ids[self._own(span)]]

    def _own(self, span: int) -> slice:
        return slice(*self._groups.first_groups[span : span + 2].tolist())

    def _stash_rows(self) -> None:
        """Copy the old rows that a running snapshot has yet to write."""
        tables = self.tables
        groups = self._groups
        positions = self._needs.positions
        overfull = stashing.stash_rows(
            tables.records, groups.ids, groups.first_groups, self._active, positions
        )
        for span in overfull:
            watcher = tables.tables[span].watcher
            assert watcher
            own = positions[self._own(span)]
            watcher(own[own >= 0])

    def _add_rows(self, device: Device) -> None:
        """A table's new rows are consecutive, so each of its arrays gets one piece."""
        records = self.tables.records
        groups = self._groups
        new = self._needs.new
        first_new = counting.read_fields(records, Field.COUNT)
        ids = locating.add_ids(records, groups.ids, groups.first_groups, self._needs)
        row_bytes = counting.read_fields(records, Field.OPERAND_BYTES, MOST_OPERANDS)
        targets = counting.read_fields(records, Field.OPERANDS, MOST_OPERANDS)
        targets += first_new * row_bytes
        bounds = running_totals(new)
        device.write_pieces(
            targets,
            new[:, None] * row_bytes,
            lambda places: locating.fill_rows(records, ids, bounds, Field.FILLS, places),
        )


def samples_of(
    tables: TableList, terms: Terms, groups: SpanGroups, active: Array
) -> list[Callable[[], None]]:
    """Read the rows that metrics want to sample, and return what to call after their update."""
    samples = []
    started = time.perf_counter()
    for span in counting.due_for_a_sample(tables.records, active, int(started * 1e9)):
        table = tables.tables[span]
        term = blocks.term_of(terms, tables.formats, span)
        if after := table.stats.before(table, grouping.groups_of(groups, span), term, started):
            samples.append(after)
        started = time.perf_counter()
    return samples
