"""A table's changes since a cursor, gathered from its shards.

Making a `Changes` starts a round on each shard, and fetches the ids that were removed before it. So
it is settled before any row is given whether the answer is full. Rows then come page by page, each
as it is when it is read, and an id that comes with a row is taken off the removed ones.

Invariant: whatever happens to an id after its shard's round began, the next answer has it. So it
does no harm that a page is newer than the round.
"""

import collections
from collections.abc import Iterator, Mapping

import numpy as np

from embank.sharding.following import following_loads
from embank.tables import bulk
from embank.tables.cursors import TableCursor, parse_cursor
from embank.tables.open_table import OpenTable
from embank_kernels.dtypes import BOOL, INT64, Array
from embank_kernels.errors import InvalidArgument, about
from embank_protos.codecs.cursors import Cursor, decode_cursor, encode_cursor
from embank_protos.v1 import shard_pb2 as pb


class Changes(Iterator[tuple[Array, Array]]):
    """What `Table.changes` returns: an iterator of `(ids, values)`, in no order.

    The arrays are shaped `(n,)` and `(n, dim)`. An id that comes twice has its newer row last.
    After an error or a `break`, iterating again goes on where it stopped. It is not thread-safe.
    """

    def __init__(self, table: OpenTable, since: str | None) -> None:
        self._table = table
        try:
            wanted = None if since is None else parse_cursor("since", since)
        except InvalidArgument as error:
            raise about(table.spec.label, error) from None
        with bulk.explaining_old_shards("changes"):
            following_loads([table.ref], lambda: self._begin(wanted))

    @property
    def full(self) -> bool:
        """Whether it gives every row, so that the consumer must drop all others that it has."""
        return self._full

    @property
    def deleted(self) -> Array:
        """The ids that were deleted or evicted, ascending, without those that it gave.

        It is empty if the answer is `full`.

        Raises:
            InvalidArgument: The rows have not all been read.
        """
        self._check_ended("deleted")
        ids: Array = self._removed[~self._came_back]
        return ids

    @property
    def cursor(self) -> str:
        """What to pass as `since` next time. Keep it once the rows and `deleted` are applied.

        Raises:
            InvalidArgument: The rows have not all been read.
        """
        self._check_ended("cursor")
        return self._cursor.text()

    def __repr__(self) -> str:
        return f"<embank changes of {self._spec.label}, full={self._full}>"

    def __next__(self) -> tuple[Array, Array]:
        while self._pending:
            shard, start = self._pending[0]
            query = self._query(pb.QUERY_KIND_CHANGED, self._since[shard], self._page_rows, start)
            _, result, payload = self._ask({shard: query})[0]
            ids, values, _ = bulk.scanned_chunk(result.rows, payload, self._spec, with_state=False)
            assert values is not None
            page = ids.copy(), values.copy()
            if len(self._removed):
                places = self._removed.searchsorted(ids)
                self._came_back[places[self._removed.take(places, mode="clip") == ids]] = True
            if result.next:
                self._pending[0] = shard, result.next
            else:
                self._pending.popleft()
            if len(ids):
                return page
        raise StopIteration

    def _begin(self, wanted: TableCursor | None) -> None:
        """Start a round on each shard, and fetch the removed ids.

        Only this is retried after a load, so one answer never mixes two tables.
        """
        ref = self._table.ref
        self._id = ref.id  # Before all else: see `TableRef.update`.
        self._spec = ref.spec
        self._page_rows = bulk.rows_in_a_piece(self._table.session, ref)
        holders = ref.shards
        since = unknown = dict.fromkeys(holders, Cursor())
        if wanted and wanted.table == self._id and len(wanted.parts) == len(holders):
            since = dict(zip(holders, wanted.parts, strict=True))
        rounds = self._ask({s: self._query(pb.QUERY_KIND_ROUND, since[s]) for s in holders})
        now = {shard: decode_cursor(result.cursor) for shard, result, _ in rounds}
        is_tracked = all(page.result.tracked for page in rounds)
        removed = self._fetch_removed(since, now) if is_tracked else None
        self._full = removed is None
        self._since = unknown if removed is None else since
        self._removed = np.empty(0, INT64) if removed is None else removed
        self._came_back = np.zeros(len(self._removed), BOOL)
        self._cursor = TableCursor(self._id, tuple(now.values()))
        self._pending = collections.deque((shard, 0) for shard in holders)

    def _fetch_removed(self, since: dict[int, Cursor], now: dict[int, Cursor]) -> Array | None:
        """The sorted, distinct ids removed between the cursors. `None` if a shard forgot some."""
        parts = [np.empty(0, INT64)]
        reached = dict(since)
        most = self._table.session.cluster.max_call_bytes // (2 * INT64.itemsize)
        while queries := {
            shard: self._query(pb.QUERY_KIND_REMOVED, cursor, min(left, most))
            for shard, cursor in reached.items()
            if (left := now[shard].removed - cursor.removed) > 0
        }:
            for shard, result, payload in self._ask(queries):
                if not result.tracked:
                    return None
                ids = payload.take("the answer's ids", result.ids, (INT64,), (None,))
                if not len(ids):
                    raise InvalidArgument(f"shard {shard} gave none of the ids that it has removed")
                parts.append(ids)
                reached[shard] = reached[shard]._replace(removed=reached[shard].removed + len(ids))
        return np.unique(np.concatenate(parts))

    def _query(self, kind: pb.QueryKind, since: Cursor, count: int = 0, start: int = 0) -> pb.Query:
        cursor = encode_cursor(since)
        return pb.Query(table=self._id, kind=kind, since=cursor, start=start, count=count)

    def _ask(self, queries: Mapping[int, pb.Query]) -> list[bulk.Page]:
        self._table.ref.check_not_moved(self._id)
        return bulk.ask_each(self._table.session, queries)

    def _check_ended(self, name: str) -> None:
        if self._pending:
            raise InvalidArgument(
                f"{self._spec.label}: `{name}` is known only once all changed rows have been read; "
                "iterate to the end first"
            )
