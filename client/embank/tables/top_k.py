"""A table's best rows for each query: every shard gives its own best, and those are merged."""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from embank.rpc.call import LOOKUP, Reply
from embank.sharding.following import following_successors
from embank.sharding.scatter_gather import LookupRequests, checked_results
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.open_table import OpenTable
from embank_kernels.checks import (
    as_array,
    as_count,
    as_floats,
    as_ids,
    check_finite,
    first_where,
)
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.nearest import Metric, scores_of
from embank_protos.codecs.gradients import encode_bags, shorten
from embank_protos.codecs.top_k import METRICS
from embank_protos.placement import shards_of
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb

_PADDING = -1
_MOST_K = 2**40
_CALL_BYTES = 4 << 20  # A shard has memory for such a call even with its tables at the limit.
_BYTES_AN_EXCLUSION = 16


class _Search(NamedTuple):
    queries: Array
    k: int
    metric: Metric
    excluded: Array
    offsets: Array  # Query `q` leaves out `excluded[offsets[q]:offsets[q + 1]]`.

    def part(self, start: int, stop: int) -> "_Search":
        offsets = self.offsets[start : stop + 1]
        excluded = self.excluded[offsets[0] : offsets[-1]]
        queries = self.queries[start:stop]
        return _Search(queries, self.k, self.metric, excluded, offsets - offsets[0])


class _Ranking(NamedTuple):
    """Each array is `(queries, n)`."""

    ids: Array
    scores: Array
    is_padding: Array


def top_k(
    table: OpenTable,
    queries: ArrayLike,
    k: int,
    metric: Metric,
    exclude: Iterable[ArrayLike] | ArrayLike | None,
) -> tuple[Array, Array]:
    """See `Table.top_k`."""
    table.ref.check_alive()
    try:
        vectors = as_array("queries", queries)
        search = _checked(table.ref, vectors, k, metric, exclude)
    except Error as error:
        raise about(table.spec.label, error) from None
    ids, scores = following_successors([table.ref], lambda: _run(table, search))
    return (ids[0], scores[0]) if vectors.shape == (table.spec.dim,) else (ids, scores)


def _checked(table: TableRef, queries: Array, k: int, metric: Metric, exclude: object) -> _Search:
    spec = table.spec
    if not isinstance(metric, str) or metric not in METRICS:
        raise InvalidArgument(f'metric is {metric!r}, but must be "dot", "cosine" or "l2"')
    if queries.shape == (spec.dim,):
        queries = queries[None]
        exclude = None if exclude is None else [exclude]
    elif queries.shape[1:] != (spec.dim,) and queries.shape != (0,):
        raise InvalidArgument(
            f"queries has shape {queries.shape}, but must have shape (queries, {spec.dim}), "
            f"or ({spec.dim},) for one"
        )
    queries = as_floats("queries", queries, spec.compute_type, (len(queries), spec.dim))
    check_finite("queries", queries)
    excluded = np.empty(0, INT64)
    offsets = np.zeros(len(queries) + 1, INT64)
    if exclude is not None and (bags := _exclusions(table, exclude, len(queries))):
        excluded = np.concatenate(bags)
        offsets[1:] = np.cumsum([len(bag) for bag in bags])
    return _Search(queries, as_count("k", k, 1, _MOST_K), metric, excluded, offsets)


def _exclusions(table: TableRef, exclude: object, queries: int) -> list[Array]:
    exclude = _as_lines(exclude)
    is_scalar = getattr(exclude, "ndim", None) == 0
    if is_scalar or not isinstance(exclude, Iterable) or isinstance(exclude, str | Set | Mapping):
        raise InvalidArgument(
            f"exclude is {reprlib.repr(exclude)}, but must be a sequence of ids for each query"
        )
    given = list(as_array("exclude", exclude) if getattr(exclude, "ndim", 1) > 1 else exclude)
    if len(given) != queries:
        raise InvalidArgument(
            f"exclude has length {len(given)}, but must have a sequence of ids for each of the "
            f"{queries} queries"
        )
    return [_excluded_ids(table, f"exclude[{number}]", ids) for number, ids in enumerate(given)]


def _as_lines(exclude: Any) -> object:
    """Convert masked, sparse, Arrow and nested arrays to a list with one line for each query."""
    if isinstance(exclude, np.ma.MaskedArray) and exclude.ndim == 2:
        return list(exclude)
    if hasattr(exclude, "tocsr") and exclude.ndim == 2:  # SciPy's, with a column for each id.
        marked = (exclude != 0).tocsr()
        return [marked.indices[start:stop] for start, stop in itertools.pairwise(marked.indptr)]
    if hasattr(exclude, "to_pylist"):
        return exclude.to_pylist()
    return exclude.unbind() if getattr(exclude, "is_nested", False) is True else exclude


def _excluded_ids(table: TableRef, name: str, given: object) -> Array:
    if isinstance(given, np.ma.MaskedArray) and given.ndim == 1:
        given = given.compressed()
    if isinstance(given, Set | Iterator):
        given = list(given)
    while True:
        spec = table.spec
        try:
            return _ids_in(spec, name, given)
        except InvalidArgument:
            if not table.has_other_rows_than(spec.rows):
                raise


def _ids_in(spec: TableSpec, name: str, given: object) -> Array:
    ids = as_ids(name, given, any_id=spec.rows is None)
    if ids.ndim != 1:
        raise InvalidArgument(
            f"{name} is {reprlib.repr(given)}, but must be a flat sequence of ids, such as [3, 17]"
        )
    if spec.rows is None:
        return ids
    if (outside := (ids < _PADDING) | (ids >= spec.rows)).any():
        raise InvalidArgument(
            f"{first_where(name, ids, outside)}, but the table has rows 0 to {spec.rows - 1}"
        )
    kept: Array = ids[ids != _PADDING]
    return kept


def _run(table: OpenTable, search: _Search) -> tuple[Array, Array]:
    table_id = table.ref.id  # Read once, and before its shards: one answer never mixes two tables.
    holders = table.ref.shards
    shape = (len(search.queries), search.k)
    ids = np.full(shape, _PADDING, INT64)
    scores = np.full(shape, np.inf if search.metric == "l2" else -np.inf, search.queries.dtype)
    for start, stop in _calls(table, search):
        part = search.part(start, stop)
        best = _merged(_ask(table, table_id, holders, part), part)
        width = best.ids.shape[1]
        np.copyto(ids[start:stop, :width], best.ids, where=~best.is_padding)
        np.copyto(scores[start:stop, :width], best.scores, where=~best.is_padding)
    return ids, scores


def _calls(table: OpenTable, search: _Search) -> Iterator[tuple[int, int]]:
    """Ranges of the queries, each small enough for one call."""
    most = min(_CALL_BYTES, table.session.cluster.max_call_bytes // 2)
    size = search.queries.itemsize
    results = min(search.k, table.spec.rows or search.k)
    each = table.spec.dim * size + results * (INT64.itemsize + size) + 2 * INT64.itemsize
    before = np.arange(len(search.offsets)) * min(each, most) + search.offsets * _BYTES_AN_EXCLUSION
    start = 0
    while start < len(search.queries):
        stop = max(int(np.searchsorted(before, before[start] + most, "right")) - 1, start + 1)
        yield start, stop
        start = stop


def _ask(
    table: OpenTable, table_id: int, holders: tuple[int, ...], search: _Search
) -> list[_Ranking]:
    requests = LookupRequests()
    owners = shards_of(search.excluded, len(holders))
    for number, shard in enumerate(holders):
        request, payload = requests[shard]
        query = request.queries.add(
            table=table_id, kind=pb.QUERY_KIND_TOP_K, count=search.k, metric=METRICS[search.metric]
        )
        own = np.flatnonzero(owners == number)
        bags = shorten(search.excluded[own], np.searchsorted(own, search.offsets))
        encode_bags(query.bags, payload, bags)
        payload.add(query.queries, search.queries)
    with bulk.explaining_old_shards("top_k"):
        replies = table.session.cluster.call(LOOKUP, requests)
    return [_ranking(shard, replies[shard], search) for shard in holders]


def _ranking(shard: int, reply: Reply, search: _Search) -> _Ranking:
    (result,) = checked_results(shard, reply, 1)
    take = reply.payload.take
    queries = len(search.queries)
    ids = take("the answer's ids", result.ids, (INT64,), (queries, None))
    scores = take("the answer's scores", result.values, (search.queries.dtype,), ids.shape)
    counts = take("the answer's counts", result.counts, (INT64,), (queries,))
    if ids.shape[1] > search.k:
        raise InvalidArgument(f"shard {shard} gave {ids.shape[1]} rows, but k is {search.k}")
    return _Ranking(ids, scores, np.arange(ids.shape[1]) >= counts[:, None])


def _merged(rankings: list[_Ranking], search: _Search) -> _Ranking:
    if len(rankings) == 1:
        return rankings[0]
    every = _Ranking(*(np.concatenate(arrays, axis=1) for arrays in zip(*rankings, strict=True)))
    merits = scores_of(every.scores, search.metric)
    best = np.lexsort((every.ids, -merits, every.is_padding))[:, : search.k]
    return _Ranking(*(np.take_along_axis(array, best, axis=1) for array in every))
