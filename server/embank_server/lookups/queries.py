"""Lookups: each query decoded and checked, and then all of them run against one state."""

from collections.abc import Callable
from typing import Any

from embank_kernels.device import Device
from embank_kernels.dtypes import UINT8, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.codecs.gradients import decode_bags
from embank_protos.limits import MAX_QUERIES, check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter
from embank_server.state.state import State
from embank_server.tables.table import Table


def _rows(device: Device, rows: Array, at: Array, offsets: Array, _: Array) -> tuple[Array, ...]:
    return (device.gather(rows, at),)


def _sum(device: Device, rows: Array, at: Array, offsets: Array, weights: Array) -> tuple[Array]:
    return (device.pool(rows, at, offsets, weights),)


def _max(device: Device, rows: Array, at: Array, offsets: Array, _: Array) -> tuple[Array, ...]:
    return device.pool_max(rows, at, offsets)


def _dot(device: Device, rows: Array, at: Array, offsets: Array, queries: Array) -> tuple[Array]:
    return (device.dot(rows, at, offsets, queries),)


def _attention(
    device: Device, rows: Array, at: Array, offsets: Array, queries: Array
) -> tuple[Array, ...]:
    scores = device.dot(rows, at, offsets, queries)
    weights, log_sum_exp = device.softmax(scores.reshape(-1, 1), offsets)
    return device.pool(rows, at, offsets, weights.reshape(-1)), log_sum_exp.reshape(-1)


# The queries that are a kernel over served rows, with the fields of `Result` that each fills.
_KERNELS: dict[int, tuple[Callable[..., tuple[Array, ...]], tuple[str, ...]]] = {
    pb.QUERY_KIND_ROWS: (_rows, ("values",)),
    pb.QUERY_KIND_SUM: (_sum, ("values",)),
    pb.QUERY_KIND_MAX: (_max, ("values", "winners")),
    pb.QUERY_KIND_DOT: (_dot, ("values",)),
    pb.QUERY_KIND_ATTENTION: (_attention, ("values", "log_sum_exp")),
}
_OTHERS = (pb.QUERY_KIND_CONTAINS, pb.QUERY_KIND_STATE, pb.QUERY_KIND_SCAN)
_PUSHED_AS_ASKED = (pb.QUERY_KIND_ROWS, pb.QUERY_KIND_SUM, pb.QUERY_KIND_MAX, pb.QUERY_KIND_DOT)


class _Query:
    def __init__(self, table: Table, message: pb.Query, reader: PayloadReader) -> None:
        self.table, self.message, self.kind = table, message, message.kind
        spec, kind = table.spec, message.kind
        if kind not in _KERNELS and kind not in _OTHERS:
            raise InvalidArgument(f"the query's kind is {kind}, which this shard does not know")
        if kind == pb.QUERY_KIND_SCAN:
            if not message.count:
                raise InvalidArgument("count is 0, but a scan must cover at least one place")
            self.size = min(message.count, table.index.capacity) * (spec.row_bytes + 8)
            return
        self.ids, self.offsets = decode_bags(message.bags, reader, spec)
        table.check_owned(self.ids)
        bags, real = len(self.offsets) - 1, (spec.compute_type,)
        self.factors: Array | None = None  # The weights or the queries.
        if kind in (pb.QUERY_KIND_DOT, pb.QUERY_KIND_ATTENTION):
            self.factors = reader.take("queries", message.queries, real, (bags, spec.dim))
        if message.HasField("weights"):
            if kind != pb.QUERY_KIND_SUM:
                raise InvalidArgument("weights go with QUERY_KIND_SUM only")
            self.factors = reader.take("weights", message.weights, real, self.ids.shape)
        self.size = self._result_bytes(bags, spec.compute_type.itemsize)

    def _result_bytes(self, bags: int, item: int) -> int:
        spec = self.table.spec
        if self.kind == pb.QUERY_KIND_ROWS:
            return len(self.ids) * spec.dim * spec.dtype.itemsize
        if self.kind == pb.QUERY_KIND_STATE:
            return len(self.ids) * spec.row_bytes
        if self.kind in (pb.QUERY_KIND_DOT, pb.QUERY_KIND_CONTAINS):
            return len(self.ids) * item
        return bags * spec.dim * (item + 4 * (self.kind == pb.QUERY_KIND_MAX))


class PreparedLookup:
    """Making one checks the request. `size` is about the memory that it will take."""

    def __init__(self, state: State, request: pb.LookupRequest, payload: memoryview) -> None:
        if len(request.queries) > MAX_QUERIES:
            raise InvalidArgument(
                f"there are {len(request.queries)} queries, but {MAX_QUERIES} may be"
            )
        self._state, self._queries = state, []
        reader = PayloadReader(payload, state.config.max_call_bytes)
        for message in request.queries:
            table = state.table(message.table)
            try:
                self._queries.append(_Query(table, message, reader))
            except Error as error:
                raise about(table.spec.label, error) from None
        self.size = sum(query.size for query in self._queries)
        check_call_bytes("the results", self.size, state.config.max_call_bytes)
        for query in self._queries:  # Their rows may have to be copied: see `Table.rows_for`.
            if query.table.spec.rows is None and query.kind in _KERNELS:
                self.size += len(query.ids) * query.table.spec.dim * query.table.spec.dtype.itemsize

    def run(self, response: pb.LookupResponse, payload: PayloadWriter) -> None:
        with self._state.lock.shared, self._state.device.call():
            kernels = []
            for query in self._queries:
                result = response.results.add(updates=query.table.updates)
                if query.kind in _KERNELS:
                    kernels.append((query, result))
                else:
                    _run_other(query, result, payload)
            _run_kernels(self._state, kernels, payload)

    def foresee_push(self) -> None:
        """For when the answer has left."""
        self._state.group_cache.expect(
            (query.table.id, query.ids, query.offsets)
            for query in self._queries
            if query.kind in _PUSHED_AS_ASKED and query.table.spec.rule
        )


def _run_kernels(
    state: State, queries: list[tuple[_Query, pb.Result]], payload: PayloadWriter
) -> None:
    device, sources, needed = state.device, [], list[Array | None]()
    for query, _ in queries:
        rows, positions = query.table.rows_for(query.ids, state.config.max_call_bytes)
        query.table.counts.ids_looked_up += len(positions)
        sources.append(rows)
        needed += (positions, query.offsets, query.factors)
    arrays, outputs, fields = device.upload(needed), list[Array](), list[Any]()
    for number, (query, result) in enumerate(queries):
        kernel, names = _KERNELS[query.kind]
        outputs += kernel(device, sources[number], *arrays[3 * number : 3 * number + 3])
        fields += [getattr(result, name) for name in names]
    for field, output in zip(fields, device.download(outputs), strict=True):
        payload.add(field, output)


def _run_other(query: _Query, result: pb.Result, payload: PayloadWriter) -> None:
    table, message = query.table, query.message
    if query.kind == pb.QUERY_KIND_CONTAINS:
        payload.add(result.values, (table.index.find(query.ids) >= 0).view(UINT8))
    elif query.kind == pb.QUERY_KIND_STATE:
        slots = table.read(query.ids, slots=True).slots
        encode_chunk(result.rows, payload, Chunk(query.ids, None, slots))
    else:
        stop = min(message.start + message.count, table.index.capacity)
        ids, positions = table.index.stored(min(message.start, stop), stop)
        chunk = table.storage.read(ids, positions, message.with_state, message.with_state)
        encode_chunk(result.rows, payload, chunk)
        result.next = stop if stop < table.index.capacity else 0
