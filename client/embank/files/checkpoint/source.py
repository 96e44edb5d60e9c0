"""What a save asks the shards about one table."""

import sys
from collections.abc import Iterator

from embank.files.checkpoint.manifest import Tracking
from embank.files.checkpoint.reading import AgedChunk
from embank.session import Session
from embank.sharding.following import following_loads
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.cursors import TableCursor
from embank.tables.usage import UsageReader
from embank_kernels.dtypes import INT64, Array
from embank_protos.codecs.cursors import Cursor, decode_cursor, encode_cursor
from embank_protos.codecs.usage import Waiting
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2

_REMOVED_AT_ONCE = 1 << 16  # The most that a shard gives in one answer.


class Untracked(Exception):
    """A shard cannot tell what has changed since a cursor."""


class Source:
    def __init__(self, session: Session, info: table_pb2.TableInfo) -> None:
        self._session = session
        # It never follows a load, so the rows match this spec.
        self.table = TableRef.fixed(info, session.shards)
        spec = self.spec = self.table.spec
        has_usage = spec.evicts or spec.counts_pushes
        self._usage = UsageReader(session, self.table) if has_usage else None

    def waiting(self) -> Iterator[Waiting]:
        if self._usage and self.spec.counts_pushes:
            yield from self._usage.waiting()

    def start_round(self) -> Tracking:
        """Start a round of the trackers. A delta on this save will have all later changes."""
        table = self.table
        queries = dict.fromkeys(table.shards, pb.Query(table=table.id, kind=pb.QUERY_KIND_ROUND))
        with bulk.explaining_old_shards("`track` and `since`"):
            pages = following_loads([table], lambda: bulk.ask_each(self._session, queries))
        cursor = TableCursor(table.id, tuple(decode_cursor(page.result.cursor) for page in pages))
        clocks = list(self._usage.clocks.values()) if self._usage and self.spec.evicts else []
        return Tracking(cursor, clocks)

    def all_rows(self, shard: int) -> Iterator[AgedChunk]:
        return self._rows(shard, pb.Query(kind=pb.QUERY_KIND_SCAN))

    def changed_rows(self, shard: int, since: Cursor) -> Iterator[AgedChunk]:
        """The rows changed since the cursor. It may raise `Untracked` after yielding some."""
        return self._rows(shard, pb.Query(kind=pb.QUERY_KIND_CHANGED, since=encode_cursor(since)))

    def removed_ids(self, shard: int, since: Cursor) -> Iterator[Array]:
        """The ids removed from the cursor up to now, with repeats. It may raise `Untracked`."""
        most = min(_REMOVED_AT_ONCE, self._session.cluster.max_call_bytes // (2 * INT64.itemsize))
        query = pb.Query(
            table=self.table.id, kind=pb.QUERY_KIND_REMOVED, since=encode_cursor(since), count=most
        )
        while True:
            _, result, payload = bulk.ask_each(self._session, {shard: query})[0]
            if not result.tracked:
                raise Untracked
            ids = payload.take("the answer's ids", result.ids, (INT64,), (None,))
            if len(ids):
                yield ids
            if len(ids) < most:
                return
            query.since.removed += len(ids)

    def _rows(self, shard: int, query: pb.Query) -> Iterator[AgedChunk]:
        query.with_state = True
        query.with_times = self.spec.evicts
        for page in bulk.pages(self._session, self.table, query, sys.maxsize, [shard]):
            if query.kind == pb.QUERY_KIND_CHANGED and not page.result.tracked:
                raise Untracked
            chunk = bulk.scanned_chunk(page.result.rows, page.payload, self.spec, with_state=True)
            if rows := len(chunk.ids):
                ages = self._usage.ages(page, rows) if self._usage and self.spec.evicts else None
                yield chunk, ages
