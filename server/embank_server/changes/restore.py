"""Loading a table's usage from a checkpoint: rows with their update times, and admission counts."""

import contextlib

from embank_kernels.checks import check_finite
from embank_kernels.dtypes import FLOAT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_protos.codecs.chunks import Chunk, check_values, decode_chunk, quantized_if_due
from embank_protos.codecs.usage import Waiting, check_waiting, decode_waiting
from embank_protos.v1 import arrays_pb2, table_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader
from embank_server.changes.base import Change
from embank_server.changes.room import grow_tables, hold_rows, make_room
from embank_server.changes.rows import last_of_each
from embank_server.state import working_bytes
from embank_server.state.claims import StillWanted
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.table import Table

_LOADING = (table_pb2.STAGE_LOADING,)


class Restore(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        message = self.request.restore
        table = self._table = self.state.table(message.table, _LOADING)
        table.check_protocol(self.request.protocol)
        timed = message.timed_rows
        ids = timed.rows.ids if message.HasField("timed_rows") else message.waiting.ids
        entries = working_bytes.elements(ids, payload)
        self.state.memory.calls.take(entries * working_bytes.CHANGE_ENTRY + 3 * len(payload))
        reader = PayloadReader(payload, self.state.config.max_call_bytes)
        self._rows: tuple[Chunk, Array | None] | None = None
        self._waiting: Waiting | None = None
        try:
            if not isinstance(table.index, HashIndex):
                raise InvalidArgument("it has `rows`, so it neither admits nor evicts")
            if not table.is_held:
                raise InvalidArgument("this shard holds no part of it")
            self._index = table.index
            if message.HasField("timed_rows"):
                if not table.spec.evicts:
                    raise InvalidArgument(
                        "it has neither max_rows nor expire_after, so it keeps no times"
                    )
                self._rows = read_whole_rows(table, timed.rows, timed.update_times, reader)
            elif message.HasField("waiting"):
                self._waiting = read_waiting(table, message.waiting, reader)
        except Error as error:
            raise about(table.spec.label, error) from None

    def check(self) -> None:
        state = self.state
        table = state.table(self._table.id, _LOADING)
        if self._rows:
            needs = [(table, [self._rows[0].ids])]
            make_room(state.memory, needs, admit_all=True, exclusive=state.lock.exclusive)
            hold_rows(state, needs, are_replaced=True)
        elif self._waiting:
            room = self._index.room_for_waiting(self._waiting.ids)
            grow_tables(state.memory, [(table, room)], state.lock.exclusive)

    def apply(self, now: float) -> None:
        if self._rows:
            self._table.restore_rows(*self._rows, now, may_overfill=False)
        elif self._waiting:
            self._index.restore_waiting(self._waiting)
        self._table.writes += 1

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        response.clock = self.state.now()


def read_whole_rows(
    table: Table, rows: arrays_pb2.Rows, update_times: arrays_pb2.Array, reader: PayloadReader
) -> tuple[Chunk, Array | None]:
    """Decode and check whole rows, with their times if the table evicts. The last of an id wins."""
    spec = table.spec
    chunk = decode_chunk(rows, reader, spec)
    if chunk.values is None or len(chunk.slots) < len(spec.slots):
        raise InvalidArgument(f"restored rows need values, and the slots {list(spec.slots)}")
    times = None
    if spec.evicts:
        times = reader.take("update_times", update_times, (FLOAT64,), chunk.ids.shape)
        check_finite("update_times", times)
    table.check_ids(chunk.ids)
    check_values(chunk, spec)
    last = last_of_each(chunk.ids)
    return quantized_if_due(chunk.take(last), spec), None if times is None else times[last]


def read_waiting(table: Table, message: arrays_pb2.Waiting, reader: PayloadReader) -> Waiting:
    """Decode and check admission counts. The last of a repeated id wins."""
    waiting = decode_waiting(message, reader)
    check_waiting(waiting, table.spec)
    table.check_owned(waiting.ids)
    return waiting.take(last_of_each(waiting.ids))
