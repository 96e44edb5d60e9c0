"""Running the rules of a list of tables on their gradients."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from embank_kernels.cpu.batched import blocks, counting, grouping, joining, locating
from embank_kernels.device import Device
from embank_kernels.dtypes import Array
from embank_kernels.offsets import running_totals
from embank_kernels.records import MOST_OPERANDS, Field
from embank_kernels.types import SpanGroups, Terms
from embank_protos.codecs.modes import Sync
from embank_server.changes.room import Need
from embank_server.tables.sync_steps import Held
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList


class Pending:
    """One update of each `active` table. No other change may come between making and applying it.

    Making one changes nothing, so lookups may go on meanwhile. Then the caller makes room for
    `by_hand()` and `needs.bytes`, and calls `sample_before`, `apply` and `sample_after`.
    """

    def __init__(self, tables: TableList, terms: Terms, groups: SpanGroups, active: Array) -> None:
        self.tables, self._terms, self._groups, self._active = tables, terms, groups, active
        self.needs = locating.find_needs(tables.records, groups.ids, groups.first_groups, active)
        self._run = tables.update  # It may compile, which `apply` must not wait for.
        self._samples: list[Callable[[], None]] = []

    def by_hand(self) -> list[Need]:
        """The tables whose ids are placed one table at a time."""
        return [
            (self.tables.tables[span], [self._groups.ids[self._own(span)]])
            for span in self.needs.by_hand.tolist()
        ]

    def sample_before(self) -> None:
        tables, started = self.tables, time.perf_counter()
        for span in counting.due_for_a_sample(tables.records, self._active, int(started * 1e9)):
            table, groups = tables.tables[span], grouping.groups_of(self._groups, span)
            term = blocks.term_of(self._terms, tables.formats, span)
            if after := table.stats.before(table, groups, term, started):
                self._samples.append(after)
            started = time.perf_counter()

    def apply(self, device: Device, now: float) -> None:
        """Under the exclusive lock."""
        tables, groups, positions = self.tables, self._groups, self.needs.positions
        for span in self.needs.by_hand.tolist():
            table, own = tables.tables[span], self._own(span)
            positions[own] = table.place(groups.ids[own], now, admit_all=False)
            table.record[Field.ROWS_UPDATED] -= np.count_nonzero(positions[own] < 0)
        if tables.any_may_grow and self.needs.new.any():
            self._add_rows(device)
        skipped = self._run(self._active, positions, groups, self._terms)
        counting.count_updates(tables.records, self._active, groups.first_groups, skipped)

    def sample_after(self) -> None:
        for after in self._samples:
            after()

    def _own(self, span: int) -> slice:
        return slice(*self._groups.first_groups[span : span + 2].tolist())

    def _add_rows(self, device: Device) -> None:
        """A table's new rows are consecutive, so each of its arrays gets one piece."""
        records, groups, new = self.tables.records, self._groups, self.needs.new
        first_new = counting.read_fields(records, Field.COUNT)
        ids = locating.add_ids(records, groups.ids, groups.first_groups, self.needs)
        row_bytes = counting.read_fields(records, Field.OPERAND_BYTES, MOST_OPERANDS)
        targets = counting.read_fields(records, Field.OPERANDS, MOST_OPERANDS)
        targets += first_new * row_bytes
        bounds = running_totals(new)
        device.write_pieces(
            targets,
            new[:, None] * row_bytes,
            lambda places: locating.fill_rows(records, ids, bounds, Field.FILLS, places),
        )


def step_update(tables: TableList, gradients: Sequence[Held]) -> Pending:
    """The update that ends a step of a cohort, from its ranks' gradients in order."""
    mode, formats = tables.tables[0].mode, tables.formats
    assert isinstance(mode, Sync)
    spans = np.arange(len(tables.tables))
    terms = gradients[0].terms
    if len(gradients) > 1:
        terms = joining.join([(held.terms, spans) for held in gradients], formats)
        if mode.reduce == "mean":
            terms = grouping.summed(terms, grouping.group(terms.spans, False), formats, spans)
            blocks.divide(terms.spans, terms.blocks, formats, len(gradients))
            return Pending(tables, terms, grouping.singletons(terms.spans), tables.everywhere)
    groups = (
        grouping.group(terms.spans, False)
        if len(gradients) > 1
        else grouping.singletons(terms.spans)
    )
    return Pending(tables, terms, groups, tables.everywhere)


def release(tables: TableList, gradients: Sequence[Held]) -> None:
    """Stop counting the memory of gradients that were held."""
    for held in gradients:
        counting.add_to_field(tables.records, Field.HELD_BYTES, -held.table_bytes())


def finish_steps(device: Device, table: Table, now: float, complete_only: bool = True) -> None:
    """End the steps that can end, of a table that shares no barrier and has room for them."""
    assert table.steps
    while gradients := table.steps.take_step(now, complete_only):
        tables = TableList([table], device)
        release(tables, gradients)
        update = step_update(tables, gradients)
        update.sample_before()
        update.apply(device, now)
        update.sample_after()
