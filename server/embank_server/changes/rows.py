"""Changes that set or remove rows without running the rule."""

import contextlib

import numpy as np

from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, about
from embank_protos.codecs.chunks import check_values, decode_chunk, quantized_if_due
from embank_protos.v1 import table_pb2
from embank_protos.wire.payload import PayloadReader
from embank_server.changes.base import Change
from embank_server.changes.room import hold_rows, make_room
from embank_server.state import working_bytes

WRITABLE = (table_pb2.STAGE_READY, table_pb2.STAGE_FILLING, table_pb2.STAGE_LOADING)


def last_of_each(ids: Array) -> Array | slice:
    """The entries that count, where the last of a repeated id wins."""
    unique, places = distinct(ids)
    if len(unique) == len(ids):
        return slice(None)
    last = np.zeros_like(unique)
    np.maximum.at(last, places, np.arange(len(places)))
    return last


class Write(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        table = self._table = self.state.table(self.request.write.table, WRITABLE)
        table.check_protocol(self.request.protocol)
        self.state.memory.calls.take(working_bytes.of_rows(self.request.write.rows, payload))
        reader = PayloadReader(payload, self.state.config.max_call_bytes)
        try:
            chunk = decode_chunk(self.request.write.rows, reader, table.spec)
            table.check_ids(chunk.ids)
            check_values(chunk, table.spec)
        except Error as error:
            raise about(table.spec.label, error) from None
        self._chunk = quantized_if_due(chunk.take(last_of_each(chunk.ids)), table.spec)

    def check(self) -> None:
        table = self.state.table(self.request.write.table, WRITABLE)
        needs = [(table, [self._chunk.ids])]
        make_room(self.state.memory, needs, admit_all=True, exclusive=self.state.lock.exclusive)
        chunk = self._chunk
        are_whole = chunk.values is not None and len(chunk.slots) == len(table.spec.slots)
        hold_rows(self.state, needs, are_replaced=are_whole)

    def apply(self, now: float) -> None:
        positions = self._table.place(self._chunk.ids, now, admit_all=True)
        self._table.storage.write(positions, self._chunk)
        self._table.note_changed(positions)
        self._table.writes += 1


class Expire(Change):
    def check(self) -> None:
        self._table = self.state.table(self.request.expire.table)

    def apply(self, now: float) -> None:
        self._table.expire(now)
