"""Carrying one source's rows to the targets, in rounds, with many tables in each request.

A round first sends the ids that were removed before it began, and then the rows that changed, each
as it is when it is read.

Invariant: whatever happens to an id after a round began, the next round has it, and a removal
before any row. An id has one source, and its pump sends one change at a time, so nothing overtakes.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from embank.changes.delivery import ChangeSequence, Delivery
from embank.resharding.side import Side
from embank.rpc.call import LOOKUP
from embank.rpc.workers import Workers
from embank.sharding.scatter_gather import checked_results
from embank.sharding.split import Split
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank_kernels.dtypes import FLOAT64, INT64, Array
from embank_kernels.errors import NotFound, ResourceExhausted, Unavailable
from embank_protos.codecs.chunks import encode_chunk
from embank_protos.codecs.cursors import Cursor, decode_cursor, encode_cursor
from embank_protos.codecs.usage import decode_waiting, encode_waiting
from embank_protos.v1 import move_pb2, table_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter

_PAGE_BYTES = 8 << 20
_TABLES_AT_ONCE = 256
_LEAST_ROWS = 32  # The least `count` of a query.
_CHANGED = pb.QUERY_KIND_CHANGED
_BYTES_BESIDE_A_ROW = INT64.itemsize + FLOAT64.itemsize


@dataclass(eq=False)
class MovingTable:
    info: table_pb2.TableInfo  # As the targets are to create it.
    source: TableRef
    target: TableRef
    expected_rows: list[int]  # By source, in its next round. It only sizes the pages.
    cursors: dict[int, Cursor] = field(default_factory=dict)  # By source, of its last round.
    # By source and target: how many admission counts were sent.
    waiting: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)
    # Its copy must be discarded: it is gone, or what has changed is not known.
    is_spoilt: bool = False

    @property
    def bytes_a_row(self) -> int:
        return self.source.spec.row_bytes + _BYTES_BESIDE_A_ROW


_Queries = dict[MovingTable, pb.Query]
_Answer = tuple[MovingTable, pb.Result, PayloadReader]


class _Parcel(dict[int, tuple[pb.ChangeRequest, PayloadWriter]]):
    """A `Receive` for each target that gets anything."""

    def parts(
        self, table: MovingTable, ids: Array
    ) -> Iterator[tuple[int, move_pb2.Receive.Part, PayloadWriter, Array | slice]]:
        """For each target that owns any of the ids: its number, its part, and its entries."""
        if not len(ids):
            return
        for part in Split(table.target, ids).parts():
            request, payload = self.setdefault(part.shard, (pb.ChangeRequest(), PayloadWriter()))
            message = request.receive.parts.add(table=table.target.id)
            yield part.shard, message, payload, part.selection


class Pump:
    """Copies from one source to all targets. One thread at a time may use it."""

    def __init__(
        self,
        sources: Side,
        shard: int,
        targets: Side,
        clock_gaps: Sequence[float],
        senders: Workers,
        on_sent: Callable[[int], None],
    ) -> None:
        """`clock_gaps` convert the source's times to each target's.

        `on_sent` gets the bytes of each parcel, and may raise to stop the copy.
        """
        self._sources = sources
        self._shard = shard
        self._sequence = ChangeSequence(targets.cluster)
        self._clock_gaps = clock_gaps
        self._senders = senders
        self._sending: Future[None] | None = None
        self._on_sent = on_sent
        most = min(sources.cluster.max_call_bytes, targets.cluster.max_call_bytes)
        self._page_bytes = min(_PAGE_BYTES, most // 4)

    def copy_round(self, tables: Sequence[MovingTable]) -> None:
        """Copy what has changed since the last round. A table's first round copies all rows."""
        cursors = self._start_round([table for table in tables if self._holds(table)])
        self._copy_removals(cursors)
        self._copy_rows(list(cursors))
        self._wait_until_sent()
        for table, cursor in cursors.items():
            table.cursors[self._shard] = cursor

    def copy_admission_counts(self, tables: Sequence[MovingTable]) -> None:
        queries = {
            table: self._query(table, pb.QUERY_KIND_WAITING)
            for table in tables
            if self._holds(table) and table.source.spec.counts_pushes
        }
        while queries:
            parcel = _Parcel()
            for table, result, reader in self._ask(queries):
                waiting = decode_waiting(result.waiting, reader)
                for target, part, payload, entries in parcel.parts(table, waiting.ids):
                    own = waiting.take(entries)
                    encode_waiting(part.waiting, payload, own)
                    table.waiting[self._shard, target] += len(own.ids)
                _go_on(queries, table, result)
            self._send(parcel)
        self._wait_until_sent()

    def _holds(self, table: MovingTable) -> bool:
        return self._shard in table.source.shards

    def _start_round(self, tables: list[MovingTable]) -> dict[MovingTable, Cursor]:
        """Start a round of each table's tracker, and return the new cursors."""
        queries = {table: self._query(table, pb.QUERY_KIND_ROUND) for table in tables}
        cursors = {}
        while queries:
            for table, result, _ in self._ask(queries):
                del queries[table]
                cursor = decode_cursor(result.cursor)
                since = table.cursors.get(self._shard)
                if since and since.tracker != cursor.tracker:
                    raise self._has_lost_track(table)
                if not cursor.tracker:
                    raise ResourceExhausted(
                        f"{self._sources.label(self._shard)} has no memory left to track the "
                        f"changes of {table.source.spec.label}; raise its --memory-limit"
                    )
                if since and not result.tracked:  # More rows were removed than it remembers.
                    table.is_spoilt = True
                else:
                    cursors[table] = cursor
        return cursors

    def _copy_removals(self, cursors: dict[MovingTable, Cursor]) -> None:
        queries = {
            table: self._query(table, pb.QUERY_KIND_REMOVED)
            for table, cursor in cursors.items()
            if table.cursors.get(self._shard, cursor).removed < cursor.removed
        }
        while queries:
            parcel = _Parcel()
            for table, result, reader in self._ask(queries):
                if not result.tracked:
                    table.is_spoilt = True
                    del queries[table]
                    continue
                ids = reader.take("the answer's ids", result.ids, (INT64,), (None,))
                for _, part, payload, entries in parcel.parts(table, ids):
                    payload.add(part.removed, ids[entries])
                queries[table].since.removed += len(ids)
                if queries[table].since.removed >= cursors[table].removed:
                    del queries[table]
            self._send(parcel)

    def _copy_rows(self, tables: list[MovingTable]) -> None:
        queries = {table: self._query(table, _CHANGED) for table in tables}
        copied = dict.fromkeys(tables, 0)
        while queries:
            parcel = _Parcel()
            for table, result, reader in self._ask(queries):
                if self._shard in table.cursors and not result.tracked:
                    raise self._has_lost_track(table)
                copied[table] += self._add_rows(parcel, table, result, reader)
                _go_on(queries, table, result)
            self._send(parcel)
        for table, rows in copied.items():
            table.expected_rows[self._shard] = rows + 1

    def _add_rows(
        self, parcel: _Parcel, table: MovingTable, result: pb.Result, reader: PayloadReader
    ) -> int:
        spec = table.source.spec
        chunk = bulk.scanned_chunk(result.rows, reader, spec, with_state=True)
        times = None
        if spec.evicts:
            times = reader.take("update_times", result.update_times, (FLOAT64,), chunk.ids.shape)
        for target, part, payload, entries in parcel.parts(table, chunk.ids):
            encode_chunk(part.rows, payload, chunk.take(entries))
            if times is not None:
                payload.add(part.update_times, times[entries] + self._clock_gaps[target])
        return len(chunk.ids)

    def _query(self, table: MovingTable, kind: pb.QueryKind) -> pb.Query:
        return pb.Query(
            table=table.source.id,
            kind=kind,
            since=encode_cursor(table.cursors.get(self._shard, Cursor())),
            with_state=True,
            with_times=table.source.spec.evicts,
        )

    def _ask(self, queries: _Queries) -> list[_Answer]:
        """Send as many of the queries as fit in one page, and return their answers.

        Queries of spoilt tables are removed from `queries` first.
        """
        for table in [table for table in queries if table.is_spoilt]:
            del queries[table]
        if not (tables := self._next_page(queries)):
            return []
        request = pb.LookupRequest(queries=[queries[table] for table in tables])
        try:
            replies = self._sources.cluster.call(LOOKUP, {self._shard: (request, PayloadWriter())})
        except NotFound:
            if not self._spoil_the_gone(tables):
                raise
            return []
        reply = replies[self._shard]
        results = checked_results(self._shard, reply, len(tables))
        return [(table, each, reply.payload) for table, each in zip(tables, results, strict=True)]

    def _next_page(self, queries: _Queries) -> list[MovingTable]:
        """Choose the tables of the next request, and set the `count` of their queries.

        A table's count starts at what its last round had, and doubles with each further page.
        """
        tables: list[MovingTable] = []
        room = self._page_bytes
        for table, query in itertools.islice(queries.items(), _TABLES_AT_ONCE):
            row_bytes = table.bytes_a_row if query.kind == _CHANGED else _BYTES_BESIDE_A_ROW
            wanted = 2 * query.count or table.expected_rows[self._shard]
            count = min(max(wanted, _LEAST_ROWS), max(1, self._page_bytes // row_bytes))
            room -= 0 if query.kind == pb.QUERY_KIND_ROUND else count * row_bytes
            if tables and room < 0:
                break
            query.count = count
            tables.append(table)
        return tables

    def _spoil_the_gone(self, tables: list[MovingTable]) -> bool:
        """Returns whether any has been dropped, loaded anew or renamed."""
        infos = self._sources.look_at_tables()[self._shard].tables
        ready = {info.id for info in infos if info.stage == table_pb2.STAGE_READY}
        gone = [table for table in tables if table.source.id not in ready]
        for table in gone:
            table.is_spoilt = True
        return bool(gone)

    def _send(self, parcel: _Parcel) -> None:
        """In the background, so that the next page is read meanwhile."""

        def deliver() -> None:
            Delivery(self._sequence, parcel).send()
            self._on_sent(sum(payload.size for _, payload in parcel.values()))

        self._wait_until_sent()
        self._sending = self._senders.add(deliver)

    def _wait_until_sent(self) -> None:
        if sending := self._sending:
            sending.result()

    def _has_lost_track(self, table: MovingTable) -> Unavailable:
        return Unavailable(
            f"{self._sources.label(self._shard)} no longer knows what has changed in "
            f"{table.source.spec.label}: it has restarted, failed over or needed the memory"
        )


def _go_on(queries: _Queries, table: MovingTable, result: pb.Result) -> None:
    """Advance the table's query to its next page, or remove it after the last."""
    if result.next:
        queries[table].start = result.next
    else:
        del queries[table]
