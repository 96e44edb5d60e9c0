"""Lookups of pooled bags and of plain rows."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from embank.changes.gradient import Gradient, TableGradient
from embank.lookups.query import Lookup, PreparedQuery, Query, checked_table
from embank.sharding.scatter_gather import (
    ShardQuery,
    ShardResult,
    bag_sums,
    entry_values,
    seen_updates,
)
from embank.sharding.split import Layout
from embank.tables.handle import Handle, open_table_of
from embank.tables.open_table import OpenTable
from embank_kernels.backends import HOST
from embank_kernels.bags import as_batch, check_mode, entry_weights
from embank_kernels.dtypes import INT32, INT64, Array, DType
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.gradient import pooling_term, row_term
from embank_kernels.offsets import even_offsets
from embank_kernels.types import NO_ENTRY
from embank_protos.v1 import shard_pb2 as pb

PoolingMode: TypeAlias = Literal["sum", "mean", "max"]


class Bags(Query):
    """A query for `client.lookup`: rows pooled in bags, as by `Table.embedding_bag`.

    Making one checks the arguments and copies the arrays, and sends nothing.

    Args:
        table: The `Table` to look in.
        ids: Integers, 1-D with `offsets`, or 2-D with one bag in each line.
        offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        per_sample_weights: A factor for each id, shaped as `ids`. It needs `mode="sum"`.
        padding_idx: An id that is left out of the bags. A negative one counts from the end of a
            table with `rows`.
        include_last_offset: Whether `offsets` has one more element, the number of ids.

    Raises:
        InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
            shape or value.
    """

    def __init__(
        self,
        table: Handle,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: PoolingMode = "mean",
        per_sample_weights: ArrayLike | None = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        self._prepared = PreparedBags(
            checked_table(table),
            ids,
            offsets,
            mode,
            per_sample_weights,
            padding_idx,
            include_last_offset,
        )


class PreparedBags(PreparedQuery):
    def __init__(
        self,
        table: OpenTable,
        ids: ArrayLike,
        offsets: ArrayLike | None,
        mode: PoolingMode,
        per_sample_weights: ArrayLike | None,
        padding_idx: int | None,
        include_last_offset: bool,
    ) -> None:
        spec, shards = table.spec, table.session.shards
        try:
            check_mode(mode, per_sample_weights is not None)
            batch = as_batch(HOST, ids, offsets, spec.rows, padding_idx, include_last_offset, True)
            self.weights = entry_weights(HOST, batch, per_sample_weights, spec.compute_type)
        except Error as error:
            raise about(spec.label, error) from None
        self.table, self.batch, self.mode = table, batch, mode
        self.layout = Layout(batch.ids, batch.offsets, shards)
        self._pools_here = self.layout.rows_are_fewer(spec.dim, shards)

    def shard_query(self) -> ShardQuery:
        if self._pools_here:
            return ShardQuery(self.table.ref, pb.QUERY_KIND_ROWS, self.layout.row_parts())
        kind = pb.QUERY_KIND_MAX if self.mode == "max" else pb.QUERY_KIND_SUM
        return ShardQuery(self.table.ref, kind, self.layout.parts(), self.weights)

    def finish(self, answers: list[ShardResult]) -> Lookup:
        values, winners = self._pool(answers) if self._pools_here else self._merge(answers)
        values = HOST.cast(values, self.table.spec.dtype)
        return _Pooled(self, values, seen_updates(answers), winners)

    def _pool(self, answers: list[ShardResult]) -> tuple[Array, Array | None]:
        spec, offsets, (unique, places) = (
            self.table.spec,
            self.batch.offsets,
            self.layout.distinct(),
        )
        whole = answers[0].part.entries is None
        rows = (
            answers[0].values
            if whole
            else entry_values(answers, (len(unique), spec.dim), spec.dtype)
        )
        if rows.shape != (len(unique), spec.dim):
            raise TypeError(f"a shard's answer has shape {rows.shape}")
        if self.mode == "max":
            return HOST.pool_max(rows, places, offsets)
        return HOST.pool(rows, places, offsets, self.weights, self.mode == "mean"), None

    def _merge(self, answers: list[ShardResult]) -> tuple[Array, Array | None]:
        spec = self.table.spec
        shape, real = (self.batch.bags, spec.dim), spec.compute_type
        if self.mode == "max":
            return _merge_maxima(answers, shape, real)
        values = bag_sums(answers, shape, real)
        if self.mode == "mean":
            values /= np.maximum(np.diff(self.batch.offsets), 1).astype(real)[:, None]
        return values, None


def _merge_maxima(
    answers: list[ShardResult], shape: tuple[int, int], real: DType
) -> tuple[Array, Array]:
    best, winners = np.zeros(shape, real), np.full(shape, NO_ENTRY, INT32)
    for answer in answers:
        values, entries = answer.values, answer.array(answer.result.winners)
        if answer.part.entries is None:
            return values.copy(), entries.copy()
        bags, entries = answer.part.bag_numbers, answer.part.entries[entries]
        old, old_entries = best[bags], winners[bags]
        wins = (old_entries < 0) | (values > old) | ((values == old) & (entries < old_entries))
        best[bags], winners[bags] = (
            np.where(wins, values, old),
            np.where(wins, entries, old_entries),
        )
    return best, winners


class _Pooled(Lookup):
    def __init__(
        self, query: PreparedBags, values: Array, seen: dict[int, int], winners: Array | None
    ) -> None:
        super().__init__(query.table, values, seen)
        self._query, self._winners = query, winners

    def gradient(self, grad_output: ArrayLike) -> Gradient:
        query, grad = self._query, self._checked(grad_output)
        term = pooling_term(query.batch, grad, query.mode, query.weights, self._winners)
        return Gradient(TableGradient(self._table.ref, (term,), self._seen, query.layout))

    def input_gradient(self, grad_output: ArrayLike) -> Array:
        query = self._query
        if query.weights is None:
            return super().input_gradient(grad_output)
        (products,) = self._table.dots(query.layout, self._checked(grad_output))
        return query.batch.per_id(products)


class Rows(Query):
    """A query for `client.lookup`: a table's rows, or a whole parameter.

    The result is shaped `ids.shape + (dim,)`, or as the parameter. Making one checks the arguments
    and copies the arrays, and sends nothing.

    Args:
        table: A `Table` or a `Parameter`.
        ids: Integers of any shape for a table. `None` for a parameter.

    Raises:
        InvalidArgument: An id is outside a table with `rows`, a table has no `ids`, or a parameter
            has them.
    """

    def __init__(self, table: Handle, ids: ArrayLike | None = None) -> None:
        if not isinstance(table, Handle):
            raise InvalidArgument(f"table is {table!r}, but must be a Table or a Parameter")
        self._prepared = PreparedRows(open_table_of(table), ids)


class PreparedRows(PreparedQuery):
    def __init__(self, table: OpenTable, ids: ArrayLike | None) -> None:
        spec = table.spec
        if (spec.parameter_shape is None) == (ids is None):
            needs = "needs ids" if ids is None else "takes no ids"
            raise InvalidArgument(f"Rows of {spec.label} {needs}")
        if spec.parameter_shape is None:
            assert ids is not None
            given = table.checked_ids(ids, copy=True)
            self._shape, flat = (*given.shape, spec.dim), given.reshape(-1)
        else:
            self._shape, flat = spec.parameter_shape, np.arange(spec.rows or 0, dtype=INT64)
        shards = table.session.shards
        self.table, self.layout = table, Layout(flat, even_offsets(len(flat), 1), shards)
        self._distinct = ids is not None and self.layout.rows_are_fewer(spec.dim, shards)

    def shard_query(self) -> ShardQuery:
        parts = self.layout.row_parts() if self._distinct else self.layout.parts()
        return ShardQuery(self.table.ref, pb.QUERY_KIND_ROWS, parts)

    def finish(self, answers: list[ShardResult]) -> Lookup:
        spec, layout = self.table.spec, self.layout
        ids, places = layout.distinct() if self._distinct else (layout.ids, None)
        rows = entry_values(answers, (len(ids), spec.dim), spec.dtype)
        values = rows if places is None else HOST.gather(rows, places)
        return _Gathered(self, values.reshape(self._shape), seen_updates(answers))


class _Gathered(Lookup):
    def __init__(self, query: PreparedRows, values: Array, seen: dict[int, int]) -> None:
        super().__init__(query.table, values, seen)
        self._layout = query.layout

    def gradient(self, grad_output: ArrayLike) -> Gradient:
        rows = self._checked(grad_output).reshape(-1, self._spec.dim)
        term = row_term(self._layout.ids, rows)
        return Gradient(TableGradient(self._table.ref, (term,), self._seen, self._layout))
