"""The tables that one request names, with all that a step needs of them worked out once."""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from embank_kernels.checks import outside_table
from embank_kernels.cpu.batched import caching, locating
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.device import Device, Reader, Updates
from embank_kernels.dtypes import BOOL, INT64, UINT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.records import Field
from embank_kernels.types import RowFormat, SpanGroups, SpanKind, Spans, Terms
from embank_server.tables.table import Table


def key_of(ids: Sequence[int]) -> bytes:
    """What a list of tables is remembered by: their ids, as a batch holds them."""
    return np.array(ids, UINT64).tobytes()


def _update_lines(
    run: Updates, records: Array, active: Array, positions: Array, groups: SpanGroups, terms: Terms
) -> Array:
    """Run an update with cache lines in the place of positions, and mark those lines dirty."""
    lines = caching.lines_to_update(records, active, positions, groups.first_groups)
    return run(active, lines, groups, terms)


class TableList:
    """The table of each span of a batch. It stays valid for as long as those tables exist."""

    def __init__(self, tables: Sequence[Table], device: Device) -> None:
        self.tables = tuple(tables)
        self._device = device
        self.key = key_of([table.id for table in tables])
        self.records = np.array([table.record_address for table in tables], INT64)
        self.formats = Formats([RowFormat(table.spec.dtype, table.spec.dim) for table in tables])
        self.everywhere = np.ones(len(tables), BOOL)
        self.as_rows = np.full(len(tables), SpanKind.ROWS, INT64)
        self.any_may_grow = any(table.spec.rows is None for table in tables)
        self.cached = np.array([table.cache is not None for table in tables], BOOL)
        self.any_cached = bool(self.cached.any())
        self.are_plain = all(table.index.is_plain for table in tables)
        self.most_bytes_a_row = max((int(t.record[Field.BYTES_A_ROW]) for t in tables), default=0)
        # The spans before the first frozen table, which a push may bring as they were looked up.
        frozen = (span for span, table in enumerate(tables) if table.spec.rule is None)
        self.trainable = next(frozen, len(tables))
        counts = collections.Counter(tables)
        self._repeated = next((table for table in counts if counts[table] > 1), None)

    def label(self, span: int) -> str:
        return self.tables[span].spec.label

    @functools.cached_property
    def read(self) -> Reader:
        return self._device.reader(self.formats.rows)

    def check_pushable(self) -> None:
        if self.trainable < len(self.tables):
            frozen = InvalidArgument("it is frozen, since it was made with optimizer=None")
            raise about(self.label(self.trainable), frozen)
        if self._repeated:
            twice = InvalidArgument("the push has two gradients for it, but may have one")
            raise about(self._repeated.spec.label, twice)

    @functools.cached_property
    def update(self) -> Updates:
        """The kernel call that updates the tables. `check_pushable` must have passed."""
        updates = [table.update for table in self.tables if table.update]
        run = self._device.updates(updates, self.records)
        return functools.partial(_update_lines, run, self.records) if self.any_cached else run

    @functools.cached_property
    def _first_placed(self) -> Table | None:
        return next((table for table in self.tables if table.placement), None)

    def check_protocol(self, protocol: int) -> None:
        """As `Table.check_protocol`, for all the tables."""
        if self._first_placed:
            self._first_placed.check_protocol(protocol)

    def check_ids(self, spans: Spans) -> None:
        """Refuse an id that is outside its table, or that is another shard's."""
        span = locating.first_misplaced(self.records, spans.ids, spans.first_entries)
        if span < 0:
            return
        table = self.tables[span]
        ids = spans.ids[slice(*spans.first_entries[span : span + 2])]
        try:
            if table.spec.rows and (ids.min() < 0 or ids.max() >= table.spec.rows):
                raise outside_table(ids, table.spec.rows)
            table.check_owned(ids)
        except Error as error:
            raise about(table.spec.label, error) from None
        raise AssertionError("a kernel found a fault that the checks do not")
