"""The queries that follow a table's changes. See FOLLOWING CHANGES in shard.proto."""

from embank_kernels.dtypes import FLOAT64, INT64
from embank_protos.codecs.cursors import decode_cursor, encode_cursor
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter
from embank_server.lookups.queries import Page, Query
from embank_server.state.working_bytes import LOOKUP_ENTRY
from embank_server.tables.tracker import SEARCHED_AT_ONCE

_PAGE_BYTES = 4 << 20  # Copied under one hold of the lock.
_MOST_IDS = 1 << 16
_MOST_SEARCHED = 1 << 24  # Positions, in one call.
_BYTES_A_SEARCHED = 10


class Round(Query):
    """Start a round, and say whether the tracker knows all that has happened since a cursor."""

    takes_the_lock = True

    @property
    def size(self) -> int:
        return 0

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        result.cursor.CopyFrom(encode_cursor(self.state.trackers.start_round(self.table)))
        with self.state.lock.shared:
            tracker = self.table.tracker
            result.tracked = bool(tracker and tracker.knows(decode_cursor(self.message.since)))


class RemovedIds(Page):
    """The ids that have been removed since a cursor."""

    @property
    def size(self) -> int:
        return min(self.message.count, _MOST_IDS) * INT64.itemsize

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        tracker = self.table.tracker
        since = decode_cursor(self.message.since)
        if tracker and tracker.knows(since):
            result.tracked = True
            payload.add(result.ids, tracker.removed(since, min(self.message.count, _MOST_IDS)))


class ChangedRows(Page):
    """The rows that have changed since a cursor.

    It searches for their positions without the lock, and then reads what those hold by now.
    """

    takes_the_lock = True

    @property
    def size(self) -> int:
        return self._most_rows * self._row_bytes

    @property
    def working_bytes(self) -> int:
        searched = min(SEARCHED_AT_ONCE, self.table.index.capacity)
        reading = self._bytes_to_read(self._most_rows)
        return self._most_rows * LOOKUP_ENTRY + searched * _BYTES_A_SEARCHED + reading

    @property
    def _row_bytes(self) -> int:
        spec = self.table.spec
        served_bytes = spec.stored_width * spec.dtype.itemsize
        row_bytes = spec.row_bytes if self.message.with_state else served_bytes
        time_bytes = FLOAT64.itemsize if self.message.with_times else 0
        return row_bytes + INT64.itemsize + time_bytes

    @property
    def _most_rows(self) -> int:
        fitting = min(_PAGE_BYTES // self._row_bytes, _MOST_IDS, self.table.index.capacity)
        return max(1, min(self.message.count, fitting))

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        state = self.state
        table = self.table
        start = self.message.start
        tracker = table.tracker
        since = decode_cursor(self.message.since)
        if not (tracker and tracker.gave(since)):  # The reader gets every row.
            if table.cache:
                table.cache.read_ahead_range(start, start + self._most_rows)
            with state.lock.shared, state.device.call():
                self._answer_range(result, payload, self._most_rows)
            return
        result.tracked = True
        stop = start + _MOST_SEARCHED
        changed, result.next = tracker.changed(since, start, stop, self._most_rows)
        if table.cache:
            table.cache.read_ahead(changed)
        with state.lock.shared, state.device.call():
            positions = changed[table.index.in_use(changed)]
            self._answer_rows(result, payload, table.index.ids_at(positions), positions)
