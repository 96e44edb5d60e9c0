"""Ending a step of Sync tables: one update from the gradients that their ranks have pushed.

The ranks' gradients are copied into one batch, and grouped by id. That takes more memory than the
gradients themselves, so a large step goes in pieces: runs of whole tables, or one table's ids split
by a hash. A row's gradients all fall in one piece, in the order of their ranks, and a table places
all its ids at once. So the result has the same bits however the step is cut.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from embank_kernels.cpu.batched import blocks, counting, grouping, joining
from embank_kernels.device import Device
from embank_kernels.dtypes import BOOL, INT64, UINT8, UINT64, Array
from embank_kernels.offsets import even_offsets, running_totals
from embank_kernels.records import Field
from embank_kernels.types import SpanGroups, Terms
from embank_protos.codecs.modes import Sync
from embank_server.changes.apply import Pending, Update, samples_of
from embank_server.changes.room import Need, distinct_ids, make_room
from embank_server.state import working_bytes
from embank_server.state.state import State
from embank_server.tables.sync_steps import Held
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList

Take = Callable[[int], None]  # Counts so many bytes of work, or raises.
_Source = tuple[Terms, Array]  # As `joining.join` takes them.

_PIECE_BYTES = 32 << 20
_MOST_PIECES = 64  # Of one table. Each reads a byte for every held row.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(48)
_HASHING_BYTES = 24  # For each row of one rank, while its ids are given their pieces.


def step_update(tables: TableList, gradients: Sequence[Held], take: Take, most: int) -> Update:
    """The update that ends a step, from the ranks' gradients in order.

    It goes in pieces if it would take over `most` bytes at once.
    """
    sizes = _work_bytes(tables, _held_rows(gradients))
    if len(gradients) == 1 or sizes.sum() <= most:
        rows = len(gradients[0].ids)
        take(int(sizes.sum()) if len(gradients) > 1 else rows * working_bytes.CHANGE_ENTRY)
        return _whole_tables(tables, gradients, tables.everywhere)
    return _InPieces(tables, gradients, take, min(most, _PIECE_BYTES))


def release(tables: TableList, gradients: Sequence[Held]) -> None:
    """Stop counting the memory of gradients that were held."""
    for held in gradients:
        counting.add_to_field(tables.records, Field.HELD_BYTES, -held.table_bytes())


def make_room_for_steps(state: State, table: Table) -> None:
    """In `check`: take all that `finish_steps` will need, or refuse."""
    assert table.steps
    parts = table.steps.held_ids(table.span_in_steps)
    if parts:
        rows = np.array([sum(map(len, parts))])
        size = int(_work_bytes(TableList([table], state.device), rows)[0])
        # Pieces are uneven, and a single gradient is never cut.
        piece = 2 * max(_PIECE_BYTES, size // _MOST_PIECES)
        one_rank = max(map(len, parts)) * working_bytes.CHANGE_ENTRY
        state.memory.calls.take(min(size, piece + one_rank + int(rows[0])))
    make_room(state.memory, [(table, parts)], exclusive=state.lock.exclusive)


def finish_steps(device: Device, table: Table, now: float, complete_only: bool = True) -> None:
    """End the steps that can end, of a table that shares no barrier and has room for them."""
    assert table.steps
    while gradients := table.steps.take_step(now, complete_only):
        tables = TableList([table], device)
        release(tables, gradients)
        update = step_update(tables, gradients, lambda _: None, _PIECE_BYTES)
        update.sample_before()
        update.apply(device, now)
        update.sample_after()


def _held_rows(gradients: Sequence[Held]) -> Array:
    """For each table."""
    rows: Array = np.diff(np.sum([held.first_ids for held in gradients], axis=0))
    return rows


def _work_bytes(tables: TableList, rows: Array) -> Array:
    """For each table, to sum so many held rows at once. A mean copies them a second time."""
    copies = 2 if _takes_mean(tables) else 1
    sizes: Array = rows * (copies * tables.formats.real_bytes + working_bytes.CHANGE_ENTRY)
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
    """One source for each rank."""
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
        self, tables: TableList, gradients: Sequence[Held], take: Take, piece_bytes: int
    ) -> None:
        self._tables = tables
        self._gradients = gradients
        self._piece_bytes = piece_bytes
        self._sizes = _work_bytes(tables, _held_rows(gradients))
        self._ids = {
            span: distinct_ids([held.rows_of(span)[0] for held in gradients], take)
            for span, table in enumerate(tables.tables)
            if table.spec.rows is None
        }
        # For each table that is cut, and each rank, the piece of each row.
        self._pieces: dict[int, list[Array]] = {}
        largest = piece_bytes
        take(max(len(held.ids) for held in gradients) * _HASHING_BYTES)
        for span in np.flatnonzero(self._sizes > piece_bytes).tolist():
            largest = max(largest, self._cut(span, take))
        take(largest)

    def by_hand(self) -> list[Need]:
        return [(self._tables.tables[span], [ids]) for span, ids in self._ids.items()]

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
        for span in self._pieces:
            self._apply_cut_table(span, now)

    def sample_after(self) -> None:
        """Each piece takes its own samples."""

    def _count_of_pieces(self, span: int) -> int:
        return min(_MOST_PIECES, -(-int(self._sizes[span]) // self._piece_bytes))

    def _cut(self, span: int, take: Take) -> int:
        """Give each of a table's held rows a piece. Returns the bytes that the largest takes."""
        count = self._count_of_pieces(span)
        all_ids = [held.rows_of(span)[0] for held in self._gradients]
        take(sum(map(len, all_ids)))
        pieces = self._pieces[span] = [
            ((ids.view(UINT64) * _SPREAD >> _HASH_SHIFT) % np.uint64(count)).astype(UINT8)
            for ids in all_ids
        ]
        rows = np.sum([np.bincount(own, minlength=count) for own in pieces], axis=0)
        # The rows are picked out before they are joined.
        picked = rows.max() * self._tables.formats.real_bytes[span]
        return int(_work_bytes(self._tables, rows.max())[span] + picked)

    def _runs(self) -> Iterator[Array]:
        """Masks of tables that are not cut, each with at most a piece's bytes."""
        active = np.zeros(len(self._sizes), BOOL)
        total = 0
        for span, size in enumerate(self._sizes.tolist()):
            if span in self._pieces:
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
        if span in self._ids:
            table.place(self._ids[span], now, admit_all=False)
        rows = np.zeros(len(active), INT64)
        skipped = np.zeros_like(rows)
        for piece in range(self._count_of_pieces(span)):
            terms, groups = _reduced(tables, self._sources(span, piece))
            if span in self._ids:
                positions = table.index.find(groups.ids)
            else:
                positions = table.place(groups.ids, now, admit_all=False)
            samples = samples_of(tables, terms, groups, active) if piece == 0 else []
            skipped += tables.update(active, positions, groups, terms)
            for after in samples:
                after()
            rows[span] += np.count_nonzero(positions >= 0)
            del terms, groups
        counting.count_updates(tables.records, active, running_totals(rows), skipped)

    def _sources(self, span: int, piece: int) -> list[_Source]:
        sources = []
        for held, pieces in zip(self._gradients, self._pieces[span], strict=True):
            ids, rows = held.rows_of(span)
            chosen = np.flatnonzero(pieces == piece)
            sources.append((Held.of_rows(ids[chosen], rows[chosen]).terms(), np.array([span])))
        return sources
