"""A lookup: all its parts checked first, and then all but the long ones run against one state."""

from embank_kernels.cpu.batched import joining
from embank_kernels.cpu.batched.caching import Misses
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import SpanKind, Spans
from embank_protos.limits import MAX_QUERIES, check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter
from embank_server.lookups.pooled import PooledBatch, PooledQueries
from embank_server.lookups.queries import Attention, Contains, Dot, Query, Scan, Slots, WaitingIds
from embank_server.lookups.top_k import TopK
from embank_server.lookups.tracked import ChangedRows, RemovedIds, Round
from embank_server.state import working_bytes
from embank_server.state.call_memory import Crowded
from embank_server.state.state import State
from embank_server.tables.table_list import TableList, key_of

_POOLED_KINDS = frozenset[int](SpanKind)
KINDS: dict[int, type[Query]] = {
    pb.QUERY_KIND_DOT: Dot,
    pb.QUERY_KIND_ATTENTION: Attention,
    pb.QUERY_KIND_CONTAINS: Contains,
    pb.QUERY_KIND_STATE: Slots,
    pb.QUERY_KIND_SCAN: Scan,
    pb.QUERY_KIND_WAITING: WaitingIds,
    pb.QUERY_KIND_TOP_K: TopK,
    pb.QUERY_KIND_ROUND: Round,
    pb.QUERY_KIND_REMOVED: RemovedIds,
    pb.QUERY_KIND_CHANGED: ChangedRows,
}


class PreparedLookup:
    """Making one checks the request, and takes the memory that it will need."""

    def __init__(self, state: State, request: pb.LookupRequest, payload: memoryview) -> None:
        self._state = state
        self._count = len(request.queries)
        self._pooled: list[PooledBatch | PooledQueries] = []
        self._others: dict[int, Query] = {}  # By their number in the request.
        reader = PayloadReader(payload, state.config.max_call_bytes)
        calls = state.memory.calls
        if request.HasField("batch"):
            calls.take(working_bytes.of_batch(request.batch, payload, working_bytes.LOOKUP_ENTRY))
            self._pooled.append(PooledBatch(state, request.batch, reader))
        size = 0
        if self._count:
            self._read_queries(request, payload, reader)
            size = sum(query.size for query in self._others.values())
            check_call_bytes("the results", size, state.config.max_call_bytes)
            calls.take(sum(query.working_bytes for query in self._others.values()))
        for pooled in self._pooled:
            pooled.tables.check_protocol(request.protocol)
            size += pooled.size
        check_call_bytes("the results", size, state.config.max_call_bytes)
        calls.take(working_bytes.of_answer(size))

    def run(self, response: pb.LookupResponse, payload: PayloadWriter) -> None:
        for _ in range(self._count):
            response.results.add()
        if self._state.row_cache.tables:
            for query in self._others.values():
                query.warm()
        done: list[Query] = []
        try:
            while misses := self._run_briefly(response, payload, done):
                for tables, own in misses:
                    self._state.row_cache.bring_in(tables, own)
        except Crowded:
            for part in (*self._pooled, *done):
                part.uncount()
            raise
        for number, query in self._others.items():
            if query.takes_the_lock:
                query.run(response.results[number], payload)

    def _run_briefly(
        self, response: pb.LookupResponse, payload: PayloadWriter, done: list[Query]
    ) -> list[tuple[TableList, Misses]]:
        """Run all but the long queries under one hold of the lock, and add them to `done`.

        The first call may instead return the misses of row caches. The caller brings those in under
        no lock, and calls again.
        """
        with self._state.lock.shared, self._state.device.call():
            if misses := [(each.tables, own) for each in self._pooled if (own := each.find())]:
                return misses
            for pooled in self._pooled:
                pooled.run(response, payload)
            for number, query in self._others.items():
                response.results[number].updates = query.table.updates
                if not query.takes_the_lock:
                    query.run(response.results[number], payload)
                    done.append(query)
        return []

    def expected_push(self) -> tuple[Spans, bool] | None:
        """The bags that its push would most likely bring, and whether with weights or winners."""
        if self._pooled:
            pooled = self._pooled[0]
            trainable = pooled.tables.trainable
            spans = joining.first_spans(pooled.spans, trainable)
            return (spans, not pooled.is_plain) if trainable else None
        scored = [q for q in self._others.values() if type(q) is Dot and q.table.spec.rule]
        if not scored:
            return None
        return joining.spans_of([q.ids.copy() for q in scored], [q.offsets for q in scored]), True

    def _read_queries(
        self, request: pb.LookupRequest, payload: memoryview, reader: PayloadReader
    ) -> None:
        if self._count > MAX_QUERIES:
            raise InvalidArgument(f"there are {self._count} queries, but {MAX_QUERIES} may be")
        if not request.protocol:  # Before the ids are checked, whose error would mislead.
            named = self._state.table_list(key_of([query.table for query in request.queries]))
            named.check_protocol(request.protocol)
        self._state.memory.calls.take(
            sum(
                working_bytes.of_bags(query.bags, payload, working_bytes.LOOKUP_ENTRY)
                for query in request.queries
            )
        )
        pooled = []
        for number, message in enumerate(request.queries):
            if message.kind in _POOLED_KINDS:
                pooled.append((number, message))
                continue
            table = self._state.table(message.table)
            try:
                if message.kind not in KINDS:
                    raise InvalidArgument(
                        f"the query's kind is {message.kind}, which this shard does not know"
                    )
                self._others[number] = KINDS[message.kind](self._state, table, message, reader)
            except Error as error:
                raise about(table.spec.label, error) from None
        if pooled:
            self._pooled.append(PooledQueries(self._state, pooled, reader))
