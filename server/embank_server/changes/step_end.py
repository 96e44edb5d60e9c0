"""Ending a step of Sync tables: one update from the gradients that their ranks have pushed.

The ranks' gradients are copied into one batch, and grouped by id. That takes more memory than the
gradients themselves, so a large step goes in pieces: runs of whole tables, or one table's ids split
by a hash. A row's gradients all fall in one piece, in the order of their ranks, and a table places
its ids before any piece. So the result has the same bits however the step is cut.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from embank_kernels.cpu.batched import blocks, counting, grouping, joining
from embank_kernels.device import Device
from embank_kernels.dtypes import BOOL, INT64, Array
from embank_kernels.offsets import even_offsets, running_totals
from embank_kernels.records import Field
from embank_kernels.types import SpanGroups, Terms
from embank_protos.codecs.modes import Sync
from embank_server.changes.apply import Pending, Update, samples_of
from embank_server.changes.id_pieces import IDS_AT_ONCE, IdPieces, distinct_ids
from embank_server.changes.room import Need, hold_rows, make_room
from embank_server.state.call_memory import CallMemory
from embank_server.state.state import State
from embank_server.state.working_bytes import CHANGE_ENTRY
from embank_server.tables.sync_steps import Held
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList

_Source = tuple[Terms, Array]  # As `joining.join` takes them.
_PIECE_BYTES = 32 << 20


def step_update(
    tables: TableList, gradients: Sequence[Held], calls: CallMemory, most_bytes: int
) -> Update:
    """The update that ends a step, from the ranks' gradients in order.

    It goes in pieces if it would take over `most_bytes` at once.
    """
    in_pieces = _plan(tables, gradients, calls, most_bytes)
    return in_pieces or _whole_tables(tables, gradients, tables.everywhere)


def release(tables: TableList, gradients: Sequence[Held]) -> None:
    """Stop counting the memory of gradients that were held."""
    for held in gradients:
        counting.add_to_field(tables.records, Field.HELD_BYTES, -held.table_bytes())


def make_room_for_steps(state: State, table: Table) -> None:
    """In `check`: take all that `finish_steps` will need, or refuse."""
    assert table.steps
    calls = state.memory.calls
    tables = TableList([table], state.device)
    queues = table.steps.held.values()
    for step in itertools.zip_longest(*queues):
        gradients = [Held.of_rows(*held.rows_of(table.span_in_steps)) for held in step if held]
        _plan(tables, gradients, calls, _PIECE_BYTES)
    parts = table.steps.held_ids(table.span_in_steps)
    make_room(state.memory, [(table, parts)], exclusive=state.lock.exclusive)
    hold_rows(state, [(table, parts)])


def finish_steps(state: State, table: Table, now: float, complete_only: bool = True) -> None:
    """End the steps that can end, of a table that shares no barrier and has room for them."""
    assert table.steps
    while gradients := table.steps.take_step(now, complete_only):
        tables = TableList([table], state.device)
        with state.memory.calls.already_counted():
            update = step_update(tables, gradients, state.memory.calls, _PIECE_BYTES)
        update.sample_before()
        update.apply(state.device, now)
        update.sample_after()
        release(tables, gradients)


def _plan(
    tables: TableList, gradients: Sequence[Held], calls: CallMemory, most_bytes: int
) -> "_InPieces | None":
    """Count the memory that ending the step takes. `None` if it is to be summed whole."""
    if len(gradients) == 1:  # There is nothing to sum.
        calls.take(len(gradients[0].ids) * CHANGE_ENTRY)
    elif (size := int(_work_bytes(tables, _held_rows(gradients)).sum())) <= most_bytes:
        calls.take(size)
    else:
        return _InPieces(tables, gradients, calls, min(most_bytes, _PIECE_BYTES))
    return None


def _held_rows(gradients: Sequence[Held]) -> Array:
    """How many rows these gradients have for each table."""
    rows: Array = np.diff(np.sum([held.first_ids for held in gradients], axis=0))
    return rows


def _work_bytes(tables: TableList, rows: Array | int) -> Array:
    """The memory to sum so many held rows of each table at once. A mean copies them twice."""
    copies = 2 if _takes_mean(tables) else 1
    sizes: Array = rows * (copies * tables.formats.real_bytes + CHANGE_ENTRY)
    return sizes


def _takes_mean(tables: TableList) -> bool:
    mode = tables.tables[0].mode
    assert isinstance(mode, Sync)
    return mode.reduce == "mean"


def _whole_tables(tables: TableList, gradients: Sequence[Held], active: Array) -> Pending:
    if len(gradients) == 1:
        terms = gradients[0].terms()
        return Pending(tables, terms, grouping.singletons(terms.spans), active)
    targets = np.where(active, np.arange(len(active)), -1)
    offsets = even_offsets(max(len(held.ids) for held in gradients), 1)
    sources = [(held.terms(offsets), targets) for held in gradients]
    return Pending(tables, *_reduced(tables, sources), active)


def _reduced(tables: TableList, sources: Sequence[_Source]) -> tuple[Terms, SpanGroups]:
    """Join the ranks' gradients, one source each, and group them by id. A mean is taken here."""
    formats = tables.formats
    terms = joining.join(sources, formats)
    groups = grouping.group(terms.spans, False)
    if not _takes_mean(tables):
        return terms, groups
    terms = grouping.summed(terms, groups, formats, np.arange(len(tables.tables)))
    blocks.divide(terms.spans, terms.blocks, formats, len(sources))
    return terms, grouping.singletons(terms.spans)


class _InPieces:
    """An `Update` that sums each piece only when it applies it."""

    def __init__(
        self, tables: TableList, gradients: Sequence[Held], calls: CallMemory, piece_bytes: int
    ) -> None:
        self._tables = tables
        self._gradients = gradients
        self._piece_bytes = piece_bytes
        self._sizes = _work_bytes(tables, _held_rows(gradients))
        self._cut: dict[int, IdPieces] = {}  # The tables that are larger than a piece.
        largest = max(piece_bytes, IDS_AT_ONCE * CHANGE_ENTRY)
        for span in np.flatnonzero(self._sizes > piece_bytes).tolist():
            wanted = -(-int(self._sizes[span]) // piece_bytes)
            pieces = self._cut[span] = IdPieces(self._ids_of(span), wanted, calls)
            # A piece's rows are picked out before they are joined.
            picked = pieces.largest * tables.formats.real_bytes[span]
            largest = max(largest, int(_work_bytes(tables, pieces.largest)[span] + picked))
        # Admission and eviction must see all of an update's ids at once.
        self._whole_ids = {
            span: distinct_ids(self._ids_of(span), calls)
            for span, table in enumerate(tables.tables)
            if not table.index.is_plain
        }
        calls.take(largest)

    def by_hand(self) -> list[Need]:
        return [
            (table, [self._whole_ids[span]] if span in self._whole_ids else self._ids_of(span))
            for span, table in enumerate(self._tables.tables)
            if table.spec.rows is None
        ]

    def uncached(self) -> list[Need]:
        tables = enumerate(self._tables.tables)
        return [(table, self._ids_of(span)) for span, table in tables if table.cache]

    def growth(self) -> tuple[int, Table | None]:
        return 0, None

    def sample_before(self) -> None:
        """Each piece takes its own samples."""

    def apply(self, device: Device, now: float) -> None:
        for active in self._runs():
            update = _whole_tables(self._tables, self._gradients, active)
            update.sample_before()
            update.apply(device, now)
            update.sample_after()
            del update
        for span in self._cut:
            self._apply_cut_table(span, now)

    def sample_after(self) -> None:
        """Each piece takes its own samples."""

    def _ids_of(self, span: int) -> list[Array]:
        return [held.rows_of(span)[0] for held in self._gradients]

    def _runs(self) -> Iterator[Array]:
        """Masks of tables that are not cut, each with at most a piece's bytes."""
        active = np.zeros(len(self._sizes), BOOL)
        total = 0
        for span, size in enumerate(self._sizes.tolist()):
            if span in self._cut:
                continue
            if total + size > self._piece_bytes:
                yield active
                active = np.zeros_like(active)
                total = 0
            active[span] = True
            total += size
        if active.any():
            yield active

    def _apply_cut_table(self, span: int, now: float) -> None:
        tables = self._tables
        table = tables.tables[span]
        active = np.arange(len(tables.tables)) == span
        self._place(span, now)
        rows = np.zeros(len(active), INT64)
        skipped = np.zeros_like(rows)
        for piece in range(self._cut[span].count):
            terms, groups = _reduced(tables, self._sources(span, piece))
            positions = table.index.find(groups.ids)
            samples = samples_of(tables, terms, groups, active) if piece == 0 else []
            skipped += tables.update(active, positions, groups, terms)
            table.note_changed(positions)
            for after in samples:
                after()
            rows[span] += np.count_nonzero(positions >= 0)
            del terms, groups
        counting.count_updates(tables.records, active, running_totals(rows), skipped)

    def _place(self, span: int, now: float) -> None:
        """New ids get their positions in order of first appearance, as in a step that is whole."""
        table = self._tables.tables[span]
        if span in self._whole_ids:
            table.place(self._whole_ids[span], now, admit_all=False)
            return
        for ids in self._ids_of(span):
            for start in range(0, len(ids), IDS_AT_ONCE):
                table.place(ids[start : start + IDS_AT_ONCE], now, admit_all=False)

    def _sources(self, span: int, piece: int) -> list[_Source]:
        sources = []
        for held, chosen in zip(self._gradients, self._cut[span].entries(piece), strict=True):
            ids, rows = held.rows_of(span)
            sources.append((Held.of_rows(ids[chosen], rows[chosen]).terms(), np.array([span])))
        return sources
