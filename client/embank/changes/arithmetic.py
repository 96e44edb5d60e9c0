"""Measuring, scaling and clamping gradients that wait for a push. None is changed in place."""

from collections.abc import Mapping, Sequence
from itertools import repeat

import numpy as np

from embank.changes.combining import combined
from embank.changes.gradient import BatchGradient, TableGradient
from embank.sharding.table_list import TableLists
from embank.sharding.table_ref import TableRef
from embank_kernels.cpu.batched import blocks, deduplicating
from embank_kernels.cpu.scans import all_finite
from embank_kernels.dtypes import BOOL, FLOAT64, INT64
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import row_term

Gradients = Sequence[TableGradient | BatchGradient]

MOST_TERMS = 64  # Beyond this they are summed, so that memory follows the rows touched.


def norms_of(lists: TableLists, gradients: Gradients) -> dict[TableRef, float]:
    """The Euclidean norm of each table's summed gradient. It is not finite if that is not."""
    if not gradients:
        return {}
    try:
        batch = combined(lists, gradients)
    except InvalidArgument:  # A gradient is not finite, so measure table by table.
        return {table: norm_of(total, 2) for table, total in totals_of(gradients).items()}
    tables = batch.tables
    count = len(tables.refs)
    form = deduplicating.deduplicate(batch.terms.spans, np.full(count, deduplicating.ALWAYS, INT64))
    assert form
    rows = deduplicating.travelling_terms(batch.terms, tables.formats, form)
    norms = blocks.norms(rows.spans, rows.blocks, tables.formats, np.ones(count, BOOL))
    return dict(zip(tables.refs, norms.tolist(), strict=True))


def totals_of(gradients: Gradients) -> dict[TableRef, TableGradient]:
    """One gradient for each table."""
    totals: dict[TableRef, TableGradient] = {}
    for gradient in gradients:
        for part in gradient.by_table() if isinstance(gradient, BatchGradient) else [gradient]:
            known = totals.get(part.table)
            totals[part.table] = part if known is None else known.plus(part)
    return totals


def norm_of(gradient: TableGradient, order: float) -> float:
    """The norm of the summed rows, taken as one vector."""
    with np.errstate(all="ignore"):
        values = gradient.rows()[1].astype(FLOAT64).reshape(-1)
        return float(np.linalg.norm(values, order)) if values.size else 0.0


def clamped(gradient: TableGradient, low: float, high: float) -> TableGradient:
    """The summed rows, each element within the bounds."""
    with np.errstate(all="ignore"):
        ids, rows = gradient.rows()
        return gradient._replace(terms=(row_term(ids, rows.clip(low, high)),), source=None)


def scaled(gradient: TableGradient, factor: float) -> TableGradient:
    if factor == 1:
        return gradient
    with np.errstate(all="ignore"):
        terms = tuple(term._replace(values=term.values * factor) for term in gradient.terms)
    return gradient._replace(terms=terms)


def scaled_batch(gradient: BatchGradient, factors: Mapping[TableRef, float]) -> BatchGradient:
    """A copy with each table's spans multiplied by its factor, which defaults to 1."""
    tables = gradient.tables
    terms = gradient.terms
    if not factors:
        return gradient
    by_span = np.fromiter(map(factors.get, tables.refs, repeat(1.0)), FLOAT64)
    if (by_span == 1).all():
        return gradient
    copy = terms.blocks._replace(values=terms.blocks.values.copy())
    blocks.scale(terms.spans, copy, tables.formats, by_span)
    return gradient._replace(terms=terms._replace(blocks=copy), is_finite=False)


def is_finite(gradient: TableGradient) -> bool:
    floats = (array for term in gradient.terms for array in (term.values, term.weights))
    return all(array is None or all_finite(array) for array in floats)


def not_finite_tables(gradient: BatchGradient) -> frozenset[TableRef]:
    tables = gradient.tables
    faulty = None if gradient.is_finite else blocks.faulty_spans(gradient.terms, tables.formats)
    if faulty is None:
        return frozenset()
    return frozenset(map(tables.refs.__getitem__, np.flatnonzero(faulty).tolist()))
