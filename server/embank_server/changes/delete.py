"""Deleting rows, with all else that a shard holds for their ids."""

import contextlib

import numpy as np

from embank_kernels.cpu.bits import Bits
from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, about
from embank_kernels.records import Field
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader
from embank_server.changes.base import Change
from embank_server.changes.rows import WRITABLE
from embank_server.state import working_bytes
from embank_server.state.claims import StillWanted
from embank_server.tables.sync_steps import Held

_SEARCH_BYTES = 24  # For each held id, to find whether it is deleted.


class Delete(Change):
    """It needs none of the tables' memory, so it works on a shard that is full."""

    _count: int | None = None  # The rows that were stored. A repeat does not know it.

    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        message = self.request.delete
        table = self._table = self.state.table(message.table, WRITABLE)
        table.check_protocol(self.request.protocol)
        entries = working_bytes.elements(message.ids, payload)
        self.state.memory.calls.take(entries * working_bytes.CHANGE_ENTRY)
        reader = PayloadReader(payload, self.state.config.max_call_bytes)
        try:
            ids = reader.take("ids", message.ids, INTEGERS, (None,)).astype(INT64, copy=False)
            table.check_ids(ids)
        except Error as error:
            raise about(table.spec.label, error) from None
        self._ids = np.sort(distinct(ids)[0])
        Bits()  # Compiles what `apply` may need, while lookups go on.

    def check(self) -> None:
        table = self.state.table(self.request.delete.table, WRITABLE)
        self._is_held_back = False  # Whether a Sync step holds a gradient for any of the ids.
        if not (table.steps and table.steps.held and len(self._ids)):
            return
        calls = self.state.memory.calls
        parts = table.steps.held_ids(table.span_in_steps)
        calls.take(max(map(len, parts)) * _SEARCH_BYTES)
        row_bytes = INT64.itemsize + table.spec.dim * table.spec.compute_type.itemsize
        copies = [len(ids) * row_bytes for ids in parts if not self._stays(ids).all()]
        if copies:
            self._is_held_back = True
            # Each copy frees its original, unless the other tables of a cohort lie in that too.
            calls.take(sum(copies) if table.steps.cohort else max(copies))

    def apply(self, now: float) -> None:
        if self._is_held_back:
            self._remove_held()
        self._count = self._table.delete(self._ids)
        self._table.writes += 1
        self.state.clients.keep_count(self.request.client, self.request.number, self._count)

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        if self._count is None:
            self._count = self.state.clients.count_of(self.request.client, self.request.number)
        response.deleted = self._count

    def _remove_held(self) -> None:
        """Take the ids out of held gradients. A rank still counts as having pushed its step."""
        table = self._table
        self.state.cohorts.separate(table)
        assert table.steps
        for queue in table.steps.held.values():
            for place in range(len(queue)):
                ids, rows = queue[place].rows_of(table.span_in_steps)
                if not (stays := self._stays(ids)).all():
                    # A copy, since a running snapshot may be writing the original.
                    kept = Held.of_rows(ids[stays], rows[stays])
                    freed = queue[place].table_bytes() - kept.table_bytes()
                    table.record[Field.HELD_BYTES] -= freed.item()
                    queue[place] = kept

    def _stays(self, ids: Array) -> Array:
        """Whether each of these ids is not among the deleted ones."""
        stays: Array = self._ids.take(self._ids.searchsorted(ids), mode="clip") != ids
        return stays
