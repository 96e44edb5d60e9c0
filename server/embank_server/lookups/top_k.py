"""The query for the best rows of a whole table, which lets changes in while it scans.

The scan goes up through the positions in *pieces* of a few milliseconds, each under the shared
lock. The device gives only the pairs of a query and a row that reach the query's floor, which is
the merit of its k-th best row so far. Those are ranked after the lock has been released, so its
time does not depend on `k`. Floors are low at first, so pieces begin small and grow. A piece that
gives too many pairs is dropped, and scored again in smaller ones.

Many queries are taken in *blocks* that fit the cache, with a scan for each.

Invariant: a row keeps its position while it is stored, so one that stays is offered to each query
exactly once. A removed id can come back at a later position. Its row is then newer than the scan,
and such rows enter only if the query does not hold their id already.
"""

import numpy as np

from embank_kernels.checks import check_finite
from embank_kernels.cpu.bits import Bits
from embank_kernels.cpu.leaders import Leaders
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.nearest import Probes, Scored, probes_of, scores_of
from embank_kernels.types import RowFormat
from embank_protos.codecs.top_k import decode_metric
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter
from embank_server.lookups.queries import QueryOfIds
from embank_server.state.state import State
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.index import DenseIndex
from embank_server.tables.table import Table

_MOST_PAIRS = 1 << 16  # That one piece may give.
_BYTES_A_PAIR = 96  # On the device and the host, with its id and time, and filtered copies.
_BLOCK_BYTES = 256 << 10
_FEWEST_IN_A_BLOCK, _MOST_IN_A_BLOCK = 48, 512
_FIRST_ROWS = 64
_PANEL_ROWS = 32  # Kernels score up to so many rows side by side.
_GROWTH = 4
# Reading a row costs as much as scoring it against so many queries, and comparing a score as much
# as so many bytes of a row.
_QUERIES_A_READ, _BYTES_A_COMPARISON = 12, 32


class TopK(QueryOfIds):
    """The `count` best rows for each query. Its bags are the ids to exclude."""

    takes_the_lock = True

    def __init__(
        self, state: State, table: Table, message: pb.Query, reader: PayloadReader
    ) -> None:
        super().__init__(state, table, message, reader)
        spec = table.spec
        if not message.count:
            raise InvalidArgument("count is 0, but must be at least 1: it is the k of top-k")
        self._metric = decode_metric(message.metric)
        shape = (len(self.offsets) - 1, spec.dim)
        self._queries = reader.take("queries", message.queries, (spec.compute_type,), shape)
        check_finite("queries", self._queries)
        self._format = RowFormat(spec.dtype, spec.dim)
        self._scorer = state.device.scorer(self._format, self._metric)
        self._hashed = table.index if isinstance(table.index, HashIndex) else None
        # Rows that come to lie beyond this are not scored, so the scan ends though the table grows.
        self._end = self._hashed.end if self._hashed else table.index.count
        self._k = min(message.count, self._end)
        fitting = max(_BLOCK_BYTES // self._format.real_bytes, _FEWEST_IN_A_BLOCK)
        self._block = min(fitting, _MOST_IN_A_BLOCK, len(self._queries))

    @property
    def size(self) -> int:
        return len(self._queries) * (self._result_bytes + INT64.itemsize)

    @property
    def working_bytes(self) -> int:
        probe_bytes = 4 * self._format.real_bytes  # With the copies that norms and uploads make.
        pairs = min(_MOST_PAIRS, self._block * self._end)
        for_block = self._block * (2 * self._result_bytes + probe_bytes)
        cache = self.table.cache
        reading = 2 * cache.bytes_to_read(min(cache.piece_rows, self._end)) if cache else 0
        return for_block + pairs * _BYTES_A_PAIR + self._scorer.working_bytes + reading

    @property
    def _result_bytes(self) -> int:
        return self._k * (INT64.itemsize + self._queries.itemsize)

    def run(self, result: pb.Result, payload: PayloadWriter) -> None:
        count = len(self._queries)
        ids = np.empty((count, self._k), INT64)
        scores = np.empty((count, self._k), self._queries.dtype)
        counts = np.zeros(count, INT64)
        for first in range(0, count, self._block) if ids.size else ():
            block = slice(first, first + self._block)
            leaders = self._leaders(self.offsets[first : block.stop + 1])
            self._scan(probes_of(self._queries[block], self._metric), leaders)
            leaders.sort()
            ids[block] = leaders.keys
            scores[block] = scores_of(leaders.merits, self._metric)
            counts[block] = leaders.counts
            del leaders  # Before the next block's are made.
        if not self._hashed:
            self._name_rows(ids.reshape(-1))
        self.table.searches.add(queries=count)
        payload.add(result.ids, ids)
        payload.add(result.values, scores)
        payload.add(result.counts, counts)

    def _leaders(self, offsets: Array) -> Leaders:
        """In a table with `rows`, positions rise with ids, and stand for them until the end."""
        barred = self.ids[offsets[0] : offsets[-1]]
        if not self._hashed:
            barred = self.table.index.find(barred)
        queries = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        barred = barred[np.lexsort((barred, queries))]
        return Leaders(self._k, self._queries.dtype, barred, offsets - offsets[0])

    def _name_rows(self, keys: Array) -> None:
        """Turn positions into ids, in place, and leave the padding."""
        assert isinstance(self.table.index, DenseIndex)
        for start in range(0, len(keys), _MOST_PAIRS):
            part = keys[start : start + _MOST_PAIRS]
            part[part >= 0] = self.table.index.ids_at(part[part >= 0])

    def _scan(self, probes: Probes, leaders: Leaders) -> None:
        state = self.state
        table = self.table
        queries = len(probes.vectors)
        row_work = (self._format.real_bytes + _BYTES_A_COMPARISON) * (queries + _QUERIES_A_READ)
        most_rows = max(self._scorer.brief_work // row_work // _PANEL_ROWS, 1) * _PANEL_ROWS
        if table.cache:
            most_rows = min(most_rows, table.cache.piece_rows)
        most_pairs = min(_MOST_PAIRS, queries * self._end)
        with state.device.call():
            probes = Probes(*state.device.upload(probes))
        began = 0.0
        refills = Bits()
        if self._hashed:
            with state.lock.shared:
                began = self._hashed.last_update
                self._hashed.holes.report_refills(refills)
        start = 0
        rows = _FIRST_ROWS
        while start < self._end:
            stop = min(start + min(rows, most_rows), self._end)
            floors = leaders.floors(keys_rise=not self._hashed)
            if table.cache:
                table.cache.read_ahead_range(start, stop)
            with state.scanning:
                state.memory.calls.check_wanted()
                with state.lock.shared, state.device.call():
                    state.table(table.id)  # It may have been dropped.
                    scored = self._score(start, stop, probes, floors, most_pairs)
                    offers = None if scored is None else self._offers(scored, began, refills)
            if scored is None or offers is None:
                # Too many pairs, so score fewer rows. `most_pairs // queries` rows always fit.
                rows = max((stop - start) // _GROWTH, most_pairs // queries)
                continue
            leaders.offer(*offers)
            table.searches.add(scores=(stop - start) * queries)
            rows = min(_GROWTH * (stop - start), self._rows_that_fit(stop - start, scored))
            start = stop

    def _score(
        self, start: int, stop: int, probes: Probes, floors: Array, most_pairs: int
    ) -> Scored | None:
        served, first = self.table.storage.served_range(start, stop)
        scored = self._scorer(served, start - first, stop - first, probes, floors, most_pairs)
        if scored is None or not first:
            return scored
        return scored._replace(positions=scored.positions + first)

    @staticmethod
    def _rows_that_fit(rows: int, scored: Scored) -> int:
        """The rows for a next piece that, at this one's rate, gives half of `_MOST_PAIRS`."""
        return max(rows * _MOST_PAIRS // (2 * len(scored.merits) + 1), _FIRST_ROWS)

    def _offers(
        self, scored: Scored, began: float, refills: Bits
    ) -> tuple[Array, Array, Array, Array]:
        """The arguments of `Leaders.offer`. Call under the lock, before positions are reused."""
        queries, positions, merits = scored
        is_newer = np.zeros(len(positions), INT64)
        if not self._hashed:
            return queries, positions, merits, is_newer
        if self.table.spec.evicts or self._hashed.holes.count:
            is_stored = self._hashed.in_use(positions)
            queries, positions, merits = (array[is_stored] for array in scored)
        if self.table.spec.evicts:
            is_newer = (self._hashed.update_times(positions) > began).astype(INT64)
        else:
            is_newer = refills.has(positions).astype(INT64)
        return queries, self._hashed.ids_at(positions), merits, is_newer
