"""Running any mix of queries in one message a shard."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from embank.changes.gradient import seen_by_span
from embank.lookups.query import Lookup, PreparedQuery, SingleQuery, SpanQuery, SpanResult
from embank.rpc.call import LOOKUP
from embank.session import Session
from embank.sharding.batch_query import BatchQuery
from embank.sharding.following import following_successors
from embank.sharding.out_of_memory import out_of_memory
from embank.sharding.route import Route
from embank.sharding.scatter_gather import (
    LookupRequests,
    add_queries,
    results_of,
)
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched import joining
from embank_kernels.cpu.batched.outputs import Outputs
from embank_kernels.dtypes import BOOL, INT64, Array
from embank_kernels.types import SpanKind


def round_trip(session: Session, queries: Iterable[PreparedQuery]) -> Callable[[], list[Lookup]]:
    """Checks the queries now, and runs them when called."""
    checked = list(queries)
    session.table_lists.of(tuple([query.table.ref for query in checked]))
    return lambda: run_queries(session, checked)


def run_queries(session: Session, queries: Sequence[PreparedQuery]) -> list[Lookup]:
    spanning = [query for query in queries if isinstance(query, SpanQuery)]
    single = [query for query in queries if isinstance(query, SingleQuery)]

    def attempt() -> list[Lookup]:
        requests = LookupRequests()
        batch = _batch_of(session, spanning) if spanning else None
        if batch:
            batch.add_to(requests)
        # Read before the requests read them, so that a rename in between errs towards refusing.
        table_ids = iter([query.table.ref.id for query in single] if single else ())
        parts = add_queries(requests, [query.shard_query() for query in single])
        replies = session.cluster.call(LOOKUP, requests)
        if batch:
            batch.receive(replies)
        span_results = _span_results(batch, spanning) if batch else iter(())
        answers = iter(results_of(parts, replies) if single else ())
        return [
            query.finish(next(span_results))
            if isinstance(query, SpanQuery)
            else query.finish(next(answers), next(table_ids))  # type: ignore[attr-defined]
            for query in queries
        ]

    try:
        return following_successors((query.table.ref for query in queries), attempt)
    except MemoryError as error:
        raise out_of_memory(error) from None


def _batch_of(session: Session, queries: list[SpanQuery]) -> BatchQuery:
    tables = session.table_lists.of(tuple([query.table.ref for query in queries]))
    spans = joining.spans_of([query.ids for query in queries], [query.offsets for query in queries])
    weights = joining.weights_of([query.weights for query in queries], spans.first_entries)
    kinds = np.array([query.kind for query in queries], INT64)
    return BatchQuery(Route.shortest(tables, spans), kinds, weights)


def _span_results(batch: BatchQuery, queries: list[SpanQuery]) -> Iterator[SpanResult]:
    route = batch.route
    arrays = _new_arrays(batch)
    outputs = Outputs(
        spans=np.arange(len(queries)),
        means=np.array([query.is_mean for query in queries], BOOL),
        first_bags=route.spans.first_bags,
        starts=np.array([address_of(array) for array in arrays], INT64),
        strides=np.array([array.shape[1] * array.itemsize for array in arrays], INT64),
        base=0,
    )
    all_winners = batch.finish(outputs, None)
    seen = seen_by_span(batch.seen, len(queries))
    for span, (values, at) in enumerate(zip(arrays, batch.layout.places[1].tolist(), strict=True)):
        winners = None if at < 0 else all_winners[at : at + values.size].reshape(values.shape)
        yield SpanResult(values, winners, seen[span], (route, span), route.tables.ids[span])


def _new_arrays(batch: BatchQuery) -> list[Array]:
    """One for each span, in the shape and type of its block."""
    rows = batch.route.tables.formats.rows
    first_bags = batch.route.spans.first_bags.tolist()
    are_rows = (batch.kinds == SpanKind.ROWS).tolist()
    is_all = len(rows) == 1
    arrays = []
    for span, row in enumerate(rows):
        bags = first_bags[span + 1] - first_bags[span]
        width = row.stored_width if are_rows[span] else row.dim
        dtype = row.dtype if are_rows[span] else row.real
        arrays.append(batch.new_output((bags, width), dtype, is_all))
    return arrays
