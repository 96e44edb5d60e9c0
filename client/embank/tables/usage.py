"""Reading and restoring a table's usage: the ages of its rows, and its admission counts.

Each shard stamps rows by a clock of its own. So both classes begin by reading all the clocks at one
moment, and an age is the time from a row's last update to that moment. Ages then compare across
shards, and do not depend on how long the rows take to move.
"""

import sys
from collections.abc import Iterator

from embank.session import Session
from embank.sharding.following import following_loads
from embank.sharding.split import Split
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank_kernels.dtypes import FLOAT64, Array
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.codecs.usage import Waiting, decode_waiting, encode_waiting
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter


class UsageReader:
    def __init__(self, session: Session, table: TableRef) -> None:
        self._session = session
        self._table = table
        query = pb.Query(table=table.id, kind=pb.QUERY_KIND_SCAN, count=1, with_times=True)
        queries = dict.fromkeys(table.shards, query)
        pages = following_loads([table], lambda: bulk.ask_each(session, queries))
        self.clocks = {page.shard: page.result.clock for page in pages}

    def ages(self, page: bulk.Page, rows: int) -> Array:
        """The ages of the rows of a page `with_times`. One updated meanwhile has a negative age."""
        times = page.payload.take("update_times", page.result.update_times, (FLOAT64,), (rows,))
        ages: Array = self.clocks[page.shard] - times
        return ages

    def waiting(self) -> Iterator[Waiting]:
        query = pb.Query(kind=pb.QUERY_KIND_WAITING)
        for _, result, payload in bulk.pages(self._session, self._table, query, sys.maxsize):
            waiting = decode_waiting(result.waiting, payload)
            if len(waiting.ids):
                yield waiting


class UsageWriter:
    """Restores the ages and admission counts of a table that is being loaded."""

    def __init__(self, session: Session, table: TableRef) -> None:
        self._session = session
        self._table = table
        self._step = bulk.rows_in_a_piece(session, table)
        responses = session.change_each(self._request(), table.shards)
        self._clocks = {shard: response.clock for shard, response in responses.items()}

    def write_rows(self, chunk: Chunk, ages: Array) -> None:
        """Write rows with all their slots. A shard at its `max_rows` keeps the youngest."""
        for start in range(0, len(ages), self._step):
            piece = slice(start, start + self._step)
            requests = {}
            for part in Split(self._table, chunk.ids[piece]).parts():
                request, payload = requests[part.shard] = self._request(), PayloadWriter()
                message = request.restore.timed_rows
                encode_chunk(message.rows, payload, chunk.take(piece).take(part.selection))
                times = self._clocks[part.shard] - part.of_entries(ages[piece])
                payload.add(message.update_times, times)
            self._session.change(requests)

    def write_waiting(self, waiting: Waiting) -> None:
        for start in range(0, len(waiting.ids), self._step):
            piece = waiting.take(slice(start, start + self._step))
            requests = {}
            for part in Split(self._table, piece.ids).parts():
                request, payload = requests[part.shard] = self._request(), PayloadWriter()
                encode_waiting(request.restore.waiting, payload, piece.take(part.selection))
            self._session.change(requests)

    def _request(self) -> pb.ChangeRequest:
        return pb.ChangeRequest(restore=pb.Restore(table=self._table.id))
