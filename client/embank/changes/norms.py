"""The norms of many tables' gradients, in a fixed number of kernel calls."""

from collections.abc import Sequence

import numpy as np

from embank.changes.combining import combined
from embank.changes.gradient import BatchGradient, TableGradient
from embank.sharding.table_list import TableLists
from embank.sharding.table_ref import TableRef
from embank_kernels.cpu.batched import blocks, deduplicating
from embank_kernels.dtypes import BOOL, FLOAT64, INT64
from embank_kernels.errors import InvalidArgument

Gradients = Sequence[TableGradient | BatchGradient]


def norms_of(lists: TableLists, gradients: Gradients) -> dict[TableRef, float]:
    """The Euclidean norm of each table's summed gradient. It is not finite if that is not."""
    if not gradients:
        return {}
    try:
        batch = combined(lists, gradients)
    except InvalidArgument:  # It takes only what could be pushed. After an overflow, go slowly.
        return {table: _norm(total) for table, total in totals_of(gradients).items()}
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


def _norm(gradient: TableGradient) -> float:
    _, rows = gradient.rows()
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(rows.astype(FLOAT64)))
