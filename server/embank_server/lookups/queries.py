"""The kinds of query that read one table at a time. `request.py` lists their classes."""

import abc
from typing import Any

import numpy as np

from embank_kernels.cpu.batched import counting
from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import FLOAT64, INT64, UINT8, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import first_values
from embank_kernels.records import Field
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.codecs.gradients import decode_bags
from embank_protos.codecs.usage import MOST_WAITING, encode_waiting
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter
from embank_server.state.state import State
from embank_server.state.working_bytes import LOOKUP_ENTRY
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.table import Table
from embank_server.tables.table_list import key_of


class Query(abc.ABC):
    """Making one checks the message, under no lock."""

    takes_the_lock = False  # Whether `run` takes long, and so takes the lock itself, briefly.

    def __init__(
        self, state: State, table: Table, message: pb.Query, reader: PayloadReader
    ) -> None:
        self.state = state
        self.table = table
        self.message = message

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The bytes of its result."""

    @property
    def working_bytes(self) -> int:
        """What it allocates beside its result, and beside `working_bytes.of_bags`."""
        return 0

    def warm(self) -> None:  # noqa: B027
        """Prefetch the rows that are behind the row cache. Under no lock, before `run`."""

    def uncount(self) -> None:  # noqa: B027
        """After `run`: take it out of the metrics again, since the request will be run anew."""

    def _bytes_to_read(self, rows: int) -> int:
        """The working memory to read so many rows that the row cache may lack."""
        return self.table.cache.bytes_to_read(rows) if self.table.cache else 0

    @abc.abstractmethod
    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        """Write the result. Unless it `takes_the_lock`, the caller has that and `Device.call`."""


class QueryOfIds(Query):
    """A query with `bags`, whose ids it checks."""

    def __init__(
        self, state: State, table: Table, message: pb.Query, reader: PayloadReader
    ) -> None:
        super().__init__(state, table, message, reader)
        self.ids, self.offsets = decode_bags(message.bags, reader, table.spec)
        table.check_owned(self.ids)
        if message.HasField("weights"):
            raise InvalidArgument("weights go with QUERY_KIND_SUM only")

    def _warm_ids(self) -> None:
        if self.table.cache:
            tables = self.state.table_list(key_of([self.message.table]))
            self.state.row_cache.warm(tables, self.ids, np.array([0, len(self.ids)], INT64))


class Contains(QueryOfIds):
    """Whether each id has a row."""

    @property
    def size(self) -> int:
        return len(self.ids)

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        payload.add(result.values, (self.table.index.find(self.ids) >= 0).view(UINT8))


class Slots(QueryOfIds):
    """The optimizer's state for some ids."""

    @property
    def size(self) -> int:
        return len(self.ids) * self.table.spec.row_bytes

    @property
    def working_bytes(self) -> int:
        """Stored rows and first values are made apart, and then merged."""
        merging = 0 if self.table.spec.rows else 2 * self.size
        return merging + self._bytes_to_read(len(self.ids))

    def warm(self) -> None:
        self._warm_ids()

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        slots = self.table.read(self.ids, slots=True).slots
        encode_chunk(result.rows, payload, Chunk(self.ids, None, slots))


class Dot(QueryOfIds):
    """Each row's product with its bag's query."""

    def __init__(
        self, state: State, table: Table, message: pb.Query, reader: PayloadReader
    ) -> None:
        super().__init__(state, table, message, reader)
        shape = (len(self.offsets) - 1, table.spec.dim)
        self.queries = reader.take("queries", message.queries, (table.spec.compute_type,), shape)

    @property
    def size(self) -> int:
        return len(self.ids) * self.queries.itemsize

    def warm(self) -> None:
        self._warm_ids()

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        device = self.state.device
        positions, offsets, queries, spare = self._on_device()
        scores = device.dot(self.table.storage.served, positions, offsets, queries, spare)
        payload.add(result.values, device.download([scores])[0])

    def uncount(self) -> None:
        self._count(-len(self.ids))

    def _count(self, ids: int) -> None:
        record: Array = np.array([self.table.record_address], INT64)
        counting.add_to_field(record, Field.IDS_LOOKED_UP, np.array([ids], INT64))

    def _find_rows(self) -> tuple[Array, Array | None]:
        """The `positions` and `spare` that `Device.dot` takes for the ids, on the host.

        `spare` has the rows that the device lacks: unknown ids, and misses of the row cache.
        """
        table = self.table
        spec = self.table.spec
        positions = table.storage.places(table.index.find(self.ids))
        if (spec.rows and not table.cache) or positions.min(initial=0) >= 0:
            return positions, None
        entries = np.flatnonzero(positions < 0)
        absent, places = distinct(self.ids[entries])
        positions[entries] = ~places
        size = len(absent) * spec.stored_width * spec.compute_type.itemsize
        calls = self.state.memory.calls
        if table.cache:  # What a cache holds must not decide whether --max-call-bytes is passed.
            calls.take(size + table.cache.bytes_to_read(len(absent)))
            return positions, table.read(absent, slots=False).values
        what = f"{spec.label}: the rows of a lookup's unknown ids"
        check_call_bytes(what, size, self.state.config.max_call_bytes)
        calls.take(size)
        return positions, first_values(spec.unknown_init, spec.seed, absent, spec.dim, spec.dtype)

    def _on_device(self) -> list[Any]:
        positions, spare = self._find_rows()
        self._count(len(self.ids))
        return self.state.device.upload([positions, self.offsets, self.queries, spare])


class Attention(Dot):
    """Each bag's rows, weighted by the softmax of their products with its query."""

    @property
    def size(self) -> int:
        return self.queries.nbytes

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        device = self.state.device
        rows = self.table.storage.served
        positions, offsets, queries, spare = self._on_device()
        scores = device.dot(rows, positions, offsets, queries, spare)
        weights, log_sum_exp = device.softmax(scores.reshape(-1, 1), offsets)
        pooled = device.pool(rows, positions, offsets, weights.reshape(-1), spare=spare)
        pooled, log_sum_exp = device.download([pooled, log_sum_exp.reshape(-1)])
        payload.add(result.values, pooled)
        payload.add(result.log_sum_exp, log_sum_exp)


class Page(Query):
    """A query that goes through a table `count` places at a time."""

    def __init__(
        self, state: State, table: Table, message: pb.Query, reader: PayloadReader
    ) -> None:
        super().__init__(state, table, message, reader)
        if not message.count:
            raise InvalidArgument("count is 0, but a scan must cover at least one place")

    def _answer_range(self, result: pb.Result, payload: PayloadWriter, count: int) -> None:
        """Answer with the rows among `count` positions from `start`. Under the shared lock."""
        index = self.table.index
        stop = min(self.message.start + count, index.capacity)
        ids, positions = index.stored(min(self.message.start, stop), stop)
        self._answer_rows(result, payload, ids, positions)
        result.next = stop if stop < index.capacity else 0

    def _answer_rows(
        self, result: pb.Result, payload: PayloadWriter, ids: Array, positions: Array
    ) -> None:
        """Under the shared lock: these stored rows, with what else the query asks for."""
        table = self.table
        message = self.message
        chunk = table.storage.read(ids, positions, message.with_state, message.with_state)
        encode_chunk(result.rows, payload, chunk)
        if message.with_times:
            result.clock = self.state.now()
            if isinstance(table.index, HashIndex) and table.spec.evicts and table.is_held:
                payload.add(result.update_times, table.index.update_times(positions))


class Scan(Page):
    """The stored rows in a range of positions."""

    @property
    def size(self) -> int:
        rows = min(self.message.count, self.table.index.capacity)
        time_bytes = FLOAT64.itemsize if self.message.with_times else 0
        return rows * (self.table.spec.row_bytes + INT64.itemsize + time_bytes)

    @property
    def working_bytes(self) -> int:
        rows = min(self.message.count, self.table.index.capacity)
        return rows * LOOKUP_ENTRY + self._bytes_to_read(rows)

    def warm(self) -> None:
        if self.table.cache:
            start = self.message.start
            self.table.cache.read_ahead_range(start, start + self.message.count)

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        self._answer_range(result, payload, self.message.count)


class WaitingIds(Page):
    """The admission counts of ids that have no row yet."""

    def __init__(
        self, state: State, table: Table, message: pb.Query, reader: PayloadReader
    ) -> None:
        super().__init__(state, table, message, reader)
        if not isinstance(table.index, HashIndex):
            raise InvalidArgument("it has `rows`, so no id waits for a row")
        self._index = table.index

    @property
    def size(self) -> int:
        return min(self.message.count, MOST_WAITING) * (INT64.itemsize + UINT8.itemsize)

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        waiting, result.next = self._index.waiting_below(self.message.start, self.message.count)
        encode_waiting(result.waiting, payload, waiting)
