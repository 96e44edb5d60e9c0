"""What the target of a move is sent of its tables: rows, removed ids and admission counts."""

import contextlib
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.usage import Waiting
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.wire.payload import PayloadReader
from embank_server.changes.base import Change
from embank_server.changes.restore import read_waiting, read_whole_rows
from embank_server.changes.room import grow_tables, hold_rows
from embank_server.state import working_bytes
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.index import Capacity
from embank_server.tables.table import Table

_LOADING = (table_pb2.STAGE_LOADING,)


class _Part(NamedTuple):
    """What is received for one table. Exactly one field is set, and its ids are distinct."""

    rows: tuple[Chunk, Array | None] | None = None  # With their update times.
    removed: Array | None = None
    waiting: Waiting | None = None


class Receive(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        messages = self.request.receive.parts
        entries = sum(
            working_bytes.elements(ids, payload)
            for each in messages
            for ids in (each.rows.ids, each.removed, each.waiting.ids)
        )
        self.state.memory.calls.take(entries * working_bytes.CHANGE_ENTRY + 3 * len(payload))
        reader = PayloadReader(payload, min(self.state.config.max_call_bytes, len(payload)))
        self._bytes = len(payload)
        self._parts: dict[Table, _Part] = {}
        for message in messages:
            table = self.state.table(message.table, _LOADING)
            try:
                if table in self._parts or not table.is_held:
                    raise InvalidArgument("a shard takes one part of a table that it holds")
                self._parts[table] = _read(table, message, reader)
            except Error as error:
                raise about(table.spec.label, error) from None

    def check(self) -> None:
        state = self.state
        if state.move.stored.phase != pb.MOVE_PHASE_RECEIVING:
            raise InvalidArgument("the shard is not receiving a move")
        rooms = []
        for table, part in self._parts.items():
            if state.table(table.id, _LOADING) is not table:
                raise InvalidArgument(f"{table.spec.label} was discarded meanwhile")
            rooms.append((table, _room_for(table, part)))
        grow_tables(state.memory, rooms, state.lock.exclusive)
        needs = [(table, [part.rows[0].ids]) for table, part in self._parts.items() if part.rows]
        hold_rows(state, needs, are_replaced=True)

    def apply(self, now: float) -> None:
        for table, (rows, removed, waiting) in self._parts.items():
            if rows:
                table.restore_rows(*rows, now, may_overfill=True)
            elif removed is not None:
                table.remove(removed)
            elif waiting and isinstance(table.index, HashIndex):
                table.index.restore_waiting(waiting)
        self.state.move.counts.received_bytes += self._bytes


def _read(table: Table, message: pb.Receive.Part, reader: PayloadReader) -> _Part:
    if message.HasField("rows"):
        return _Part(rows=read_whole_rows(table, message.rows, message.update_times, reader))
    if message.HasField("waiting"):
        return _Part(waiting=read_waiting(table, message.waiting, reader))
    ids = reader.take("removed", message.removed, (INT64,), (None,))
    table.check_ids(ids)
    return _Part(removed=np.sort(distinct(ids)[0]))


def _room_for(table: Table, part: _Part) -> Capacity:
    index = table.index
    if isinstance(index, HashIndex) and part.rows:
        return index.room_for_new(int((index.find(part.rows[0].ids) < 0).sum()))
    if isinstance(index, HashIndex) and part.waiting:
        return index.room_for_waiting(part.waiting.ids)
    return index.room
