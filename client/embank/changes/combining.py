"""The gradients of one push as one checked batch, with one span for each table."""

import itertools
from collections.abc import Sequence

import numpy as np

from embank.changes.gradient import BatchGradient, TableGradient
from embank.sharding.table_list import TableList, TableLists
from embank.sharding.table_ref import TableRef
from embank_kernels.cpu.batched import joining
from embank_kernels.dtypes import INT64, UINT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import RowFormat
from embank_protos.codecs.batches import check_terms


def combined(
    lists: TableLists, gradients: Sequence[TableGradient | BatchGradient]
) -> BatchGradient:
    """Check the gradients, of which there is at least one, and join them into one batch.

    Their entries keep their order, which decides the rounding of a row's sum.
    """
    batches: list[BatchGradient] = []
    for kind, run in itertools.groupby(gradients, type):
        if kind is BatchGradient:
            batches += [current(lists, batch) for batch in run]  # type: ignore[arg-type]
        else:
            batches.append(_batch_of(lists, list(run)))  # type: ignore[arg-type]
    for batch in batches:
        tables = batch.tables
        if tables.first_frozen is not None:
            frozen = InvalidArgument("it is frozen, since it was made with optimizer=None")
            raise about(tables.label(tables.first_frozen), frozen)
        if not batch.is_finite:
            check_terms(batch.terms, tables.formats, tables.label)
    if len(batches) == 1 and batches[0].tables.are_distinct:
        return batches[0]
    return _joined(lists, batches)


def current(lists: TableLists, batch: BatchGradient) -> BatchGradient:
    """The batch for the tables as they are now. It follows a load, and refuses a rename."""
    tables = lists.of(batch.tables.refs)
    if tables is batch.tables:
        return batch
    for span, row in enumerate(batch.tables.formats.rows):
        tables.refs[span].check_not_replaced(batch.tables.ids[span])
        _check_suits(tables, span, row)
    has_moved = any(map(TableRef.has_moved_from, tables.refs, batch.tables.ids))
    return batch._replace(tables=tables, route=None, seen={} if has_moved else batch.seen)


def _check_suits(tables: TableList, span: int, made_for: RowFormat) -> None:
    try:
        tables.refs[span].check_suits(made_for.dim, made_for.real)
    except Error as error:
        raise about(tables.label(span), error) from None


def _batch_of(lists: TableLists, gradients: list[TableGradient]) -> BatchGradient:
    """A span for each term."""
    owners = [gradient for gradient in gradients for _ in gradient.terms]
    terms = [term for gradient in gradients for term in gradient.terms]
    tables = lists.of(tuple([gradient.table for gradient in owners]))
    for span, (term, spec) in enumerate(zip(terms, tables.specs, strict=True)):
        if (made_for := owners[span].made_for) and made_for != tables.ids[span]:
            tables.refs[span].check_not_replaced(made_for)
            owners[span] = owners[span]._replace(seen=owners[span].seen_here)
        if term.values.shape[1] != spec.dim or term.values.dtype != spec.compute_type:
            _check_suits(tables, span, RowFormat(term.values.dtype, term.values.shape[1]))
            raise about(tables.label(span), InvalidArgument("a load replaced it during the push"))
    # The lookup's route can be reused if the terms are exactly its spans, in the same order.
    route = owners[0].source[0] if owners[0].source else None
    if route:
        are_its_spans = [own.source == (route, span) for span, own in enumerate(owners)]
        if route.tables is not tables or not all(are_its_spans):
            route = None
    shards = set[int]().union(*[gradient.seen for gradient in owners])
    seen = {shard: np.array([own.seen.get(shard, -1) for own in owners], INT64) for shard in shards}
    batch = joining.terms_of(terms, tables.formats, route.spans if route else None)
    return BatchGradient(tables, batch, seen, route)


def _joined(lists: TableLists, batches: list[BatchGradient]) -> BatchGradient:
    """Merge the spans of each table into one."""
    refs = tuple(dict.fromkeys(itertools.chain(*[batch.tables.refs for batch in batches])))
    tables = lists.of(refs)
    spans = dict(zip(refs, itertools.count()))
    sources = []
    seen = dict[int, Array]()
    for batch in batches:
        if batch.tables.generation is not tables.generation:  # Formats must agree with the blocks.
            return _joined(lists, [current(lists, batch) for batch in batches])
        targets = np.array([spans[ref] for ref in batch.tables.refs], INT64)
        sources.append((batch.terms, targets))
        for shard, counts in batch.seen.items():
            if shard not in seen:
                seen[shard] = np.full(len(refs), -1, INT64)
            # Staleness counts from the oldest lookup. Read as unsigned, the -1 of a span without a
            # count never wins.
            np.minimum.at(seen[shard].view(UINT64), targets, counts.view(UINT64))
    return BatchGradient(tables, joining.join(sources, tables.formats), seen)
