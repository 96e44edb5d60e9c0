"""Loading a table's usage from a checkpoint: rows with their update times, and admission counts."""

import contextlib

import numpy as np

from embank_kernels.checks import check_finite
from embank_kernels.dtypes import FLOAT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.records import Field
from embank_protos.codecs.chunks import Chunk, check_values, decode_chunk
from embank_protos.codecs.usage import Waiting, check_waiting, decode_waiting
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.wire.payload import PayloadReader
from embank_server.changes.base import Change, StillWanted
from embank_server.changes.room import adding_rows, make_room
from embank_server.changes.rows import last_of_each
from embank_server.state import working_bytes
from embank_server.tables.hash_index import HashIndex

_LOADING = (table_pb2.STAGE_LOADING,)


class Restore(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        message = self.request.restore
        table = self._table = self.state.table(message.table, _LOADING)
        table.check_protocol(self.request.protocol)
        ids = message.timed_rows.rows.ids if message.HasField("timed_rows") else message.waiting.ids
        entries = working_bytes.elements(ids, payload)
        self.state.memory.calls.take(entries * working_bytes.CHANGE_ENTRY + 3 * len(payload))
        reader = PayloadReader(payload, self.state.config.max_call_bytes)
        self._rows: tuple[Chunk, Array] | None = None
        self._waiting: Waiting | None = None
        try:
            if not isinstance(table.index, HashIndex):
                raise InvalidArgument("it has `rows`, so it neither admits nor evicts")
            if not table.is_held:
                raise InvalidArgument("this shard holds no part of it")
            self._index = table.index
            if message.HasField("timed_rows"):
                self._rows = self._read_rows(message.timed_rows, reader)
            elif message.HasField("waiting"):
                waiting = decode_waiting(message.waiting, reader)
                check_waiting(waiting, table.spec)
                table.check_owned(waiting.ids)
                self._waiting = waiting.take(last_of_each(waiting.ids))
        except Error as error:
            raise about(table.spec.label, error) from None

    def check(self) -> None:
        state = self.state
        table = state.table(self._table.id, _LOADING)
        if self._rows:
            needs = [(table, [self._rows[0].ids])]
            make_room(state.memory, needs, admit_all=True, exclusive=state.lock.exclusive)
        elif self._waiting:
            room = self._index.room_for_waiting(self._waiting.ids)
            size = table.bytes_at(room) - table.bytes_at(table.index.room)
            with state.memory.reserve(size, adding_rows(table)), state.lock.exclusive:
                table.grow(room)

    def apply(self, now: float) -> None:
        table = self._table
        if self._rows:
            chunk, times = self._rows
            watcher = table.watcher or (lambda _: None)
            placed = self._index.restore_rows(chunk.ids, np.minimum(times, now), watcher)
            table.record[Field.ROWS_EVICTED] += placed.evicted
            kept = np.flatnonzero(placed.positions >= 0) if placed.evicted else slice(None)
            table.storage.write(placed.positions[kept], chunk.take(kept))
            table.note_changed(placed.positions)
        elif self._waiting:
            self._index.restore_waiting(self._waiting)
        table.writes += 1

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        response.clock = self.state.now()

    def _read_rows(self, message: pb.TimedRows, reader: PayloadReader) -> tuple[Chunk, Array]:
        spec = self._table.spec
        if not spec.evicts:
            raise InvalidArgument("it has neither max_rows nor expire_after, so it keeps no times")
        chunk = decode_chunk(message.rows, reader, spec)
        if chunk.values is None or len(chunk.slots) < len(spec.slots):
            raise InvalidArgument(f"restored rows need values, and the slots {list(spec.slots)}")
        times = reader.take("update_times", message.update_times, (FLOAT64,), chunk.ids.shape)
        check_finite("update_times", times)
        self._table.check_owned(chunk.ids)
        check_values(chunk, spec)
        last = last_of_each(chunk.ids)
        return chunk.take(last), times[last]
