"""The rows, sums and maxima of many tables, in a few kernel calls."""

from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched import caching, counting, grouping, joining, locating
from embank_kernels.cpu.batched.blocks import lay_out
from embank_kernels.cpu.batched.packing import LOOKUP_LINES, Line
from embank_kernels.dtypes import INT32, INT64, UINT8, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.records import Field
from embank_kernels.types import Blocks, SpanKind, Spans
from embank_protos.codecs import batches
from embank_protos.codecs.batches import DecodedBatch
from embank_protos.codecs.gradients import decode_bags
from embank_protos.limits import check_call_bytes
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter, describe_array
from embank_server.state.state import State
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList, key_of


class _Pooled:
    """Making one checks the ids. `size` is that of the results."""

    def __init__(self, state: State, tables: TableList, batch: DecodedBatch) -> None:
        tables.check_ids(batch.spans)
        self._state = state
        self.tables = tables
        self._batch = batch
        self.spans = batch.spans
        self._is_counted = False
        self.is_plain = batch.weights is None and not batch.layout.winner_count
        self.size = batch.layout.value_bytes + batch.layout.winner_count * INT32.itemsize

    def find(self) -> caching.Misses | None:
        """Find each row's address, under the shared lock, before `run`.

        The first call returns the rows that row caches lack, if there are any. A caller that
        releases the lock to bring those in must call it again.
        """
        records = self.tables.records
        spans = self.spans
        is_first = not self._is_counted
        found = self._found = locating.find_rows(records, spans.ids, spans.first_entries, is_first)
        self._is_counted = True
        if not (is_first and self.tables.any_cached and len(found.unknown)):
            return None
        bounds = found.unknown.searchsorted(spans.first_entries)
        misses = caching.find_misses(records, spans.ids[found.unknown], bounds)
        return misses if len(misses.positions) else None

    def uncount(self) -> None:
        """Take its ids out of the metrics again, since the request will be run anew."""
        if self._is_counted:
            sizes = np.diff(self.spans.first_entries)
            counting.add_to_field(self.tables.records, Field.IDS_LOOKED_UP, -sizes)

    def _read(self) -> tuple[Blocks, Array]:
        """Under the shared lock: the results, and how many updates each table has had."""
        spans, kinds, weights, layout = self._batch
        found = self._found
        if len(found.unknown):
            _kept_alive = self._place_unknown(found)  # `found.addresses` now points into it.
        rows = Spans(found.addresses, *spans[1:])
        return self.tables.read(rows, kinds, weights, layout), found.updates

    def _place_unknown(self, found: locating.Found) -> Array:
        """Put the rows that the device lacks on it, and point to them.

        They are the first values of ids that are not stored, and the rows that a cache lacks.
        """
        tables = self.tables
        spans = self.spans
        device = self._state.device
        bounds = found.unknown.searchsorted(spans.first_entries)
        ids, first_ids, places = grouping.distinct(spans.ids[found.unknown], bounds)
        layout = lay_out(tables.formats, tables.as_rows, first_ids, first_ids)
        if layout.value_bytes > self._state.config.max_call_bytes:
            # What a cache holds must not decide whether a lookup is refused.
            sizes = np.diff(first_ids) * tables.formats.stored_bytes * ~tables.cached
            what = f"{tables.label(sizes.argmax())}: the rows of a lookup's unknown ids"
            size = int(sizes.sum()) if tables.any_cached else layout.value_bytes
            check_call_bytes(what, size, self._state.config.max_call_bytes)
        self._state.memory.calls.take(layout.value_bytes)
        values = np.empty(layout.value_bytes, UINT8)
        starts = layout.places[0]
        targets = (starts + address_of(values)).reshape(-1, 1)
        if tables.any_cached:
            targets[tables.cached] = 0
            for span in np.flatnonzero(tables.cached & (np.diff(first_ids) > 0)).tolist():
                own = ids[first_ids[span] : first_ids[span + 1]]
                self._read_past_cache(tables.tables[span], own, values[starts[span] :])
        locating.fill_rows(tables.records, ids, first_ids, Field.UNKNOWN_FILL, targets)
        (on_device,) = device.upload([values])
        base = device.address_of(on_device)
        locating.point_to_rows(tables.records, found, bounds, places, starts, base)
        return on_device  # type: ignore[no-any-return]

    def _read_past_cache(self, table: Table, ids: Array, target: Array) -> None:
        assert table.cache
        step = table.cache.piece_rows
        self._state.memory.calls.take_briefly(2 * table.cache.bytes_to_read(min(len(ids), step)))
        for start in range(0, len(ids), step):
            rows = table.read(ids[start : start + step], slots=False).values
            assert rows is not None
            target[: rows.nbytes] = rows.reshape(-1).view(UINT8)
            target = target[rows.nbytes :]


class PooledBatch(_Pooled):
    """A request's `batch`."""

    def __init__(self, state: State, message: pb.Batch, reader: PayloadReader) -> None:
        lines = batches.decode_lines(message, reader, LOOKUP_LINES)
        tables = state.table_list(lines[Line.TABLE].tobytes())
        most_bytes = state.config.max_call_bytes
        batch = batches.decode_batch(
            message, reader, lines, tables.formats, tables.label, most_bytes
        )
        super().__init__(state, tables, batch)

    def run(self, response: pb.LookupResponse, payload: PayloadWriter) -> None:
        blocks, updates = self._read()
        batches.encode_blocks(response.batch.blocks, payload, blocks)
        response.batch.updates = updates.tobytes()


class PooledQueries(_Pooled):
    """Those of a request's `queries` whose kinds a batch has too, run as one."""

    def __init__(
        self, state: State, queries: Sequence[tuple[int, pb.Query]], reader: PayloadReader
    ) -> None:
        """Each query comes with its number in the request."""
        self._numbers = [number for number, _ in queries]
        tables = state.table_list(key_of([query.table for _, query in queries]))
        ids = []
        offsets = []
        weights = list[Array | None]()
        for (_, query), table in zip(queries, tables.tables, strict=True):
            try:
                own_ids, own_offsets = decode_bags(query.bags, reader, table.spec)
                weights.append(_weights(query, reader, table.spec, own_ids))
            except Error as error:
                raise about(table.spec.label, error) from None
            ids.append(own_ids if own_ids.base is None else own_ids.copy())  # It may be cached.
            offsets.append(own_offsets)
        spans = joining.spans_of(ids, offsets)
        kinds = np.array([query.kind for _, query in queries], INT64)
        layout = lay_out(tables.formats, kinds, spans.first_bags, spans.first_entries)
        batch = DecodedBatch(spans, kinds, joining.weights_of(weights, spans.first_entries), layout)
        super().__init__(state, tables, batch)

    def run(self, response: pb.LookupResponse, payload: PayloadWriter) -> None:
        blocks, updates = self._read()
        values_start = payload.add_bytes(blocks.values)
        bags, entries = (np.diff(firsts).tolist() for firsts in self.spans[2:])
        for span, (values_at, winners_at) in enumerate(blocks.places.T.tolist()):
            result = response.results[self._numbers[span]]
            row = self.tables.formats.rows[span]
            result.updates = updates[span]
            if self._batch.kinds[span] == SpanKind.ROWS:
                dtype = row.dtype
                shape = (entries[span], row.stored_width)
            else:
                dtype = row.real
                shape = (bags[span], row.dim)
            describe_array(result.values, dtype, shape, values_start + values_at)
            if winners_at >= 0:
                # An array in a payload starts at a multiple of 8, and winners lie end to end.
                own = blocks.winners[winners_at : winners_at + bags[span] * row.dim]
                payload.add(result.winners, own.reshape(shape))


def _weights(query: pb.Query, reader: PayloadReader, spec: TableSpec, ids: Array) -> Array | None:
    if not query.HasField("weights"):
        return None
    if query.kind != pb.QUERY_KIND_SUM:
        raise InvalidArgument("weights go with QUERY_KIND_SUM only")
    return reader.take("weights", query.weights, (spec.compute_type,), ids.shape)
