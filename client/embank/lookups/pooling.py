"""Lookups of pooled bags and of plain rows."""

from typing import Any

import numpy as np

from embank.changes.gradient import Gradient
from embank.lookups.query import Lookup, Query, check_table
from embank.sharding.scatter_gather import (
    ShardQuery,
    ShardResult,
    bag_sums,
    entry_values,
    seen_updates,
)
from embank.sharding.split import Layout
from embank.tables.handle import Handle
from embank_kernels.backends import HOST
from embank_kernels.bags import as_batch, check_mode, entry_weights
from embank_kernels.dtypes import INT32, INT64, Array, DType
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.gradient import pooling_term, row_term
from embank_kernels.offsets import even_offsets
from embank_kernels.types import NO_ENTRY
from embank_protos.v1 import shard_pb2 as pb


class Bags(Query):
    """Rows pooled in bags, with the arguments of `Table.embedding_bag`."""

    def __init__(
        self,
        table: Handle,
        ids: Any,
        offsets: Any = None,
        *,
        mode: str = "mean",
        per_sample_weights: Any = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        check_table(table)
        spec, shards = table._spec, table._session.shards
        try:
            check_mode(mode, per_sample_weights is not None)
            batch = as_batch(HOST, ids, offsets, spec.rows, padding_idx, include_last_offset, True)
            self._weights = entry_weights(HOST, batch, per_sample_weights, spec.compute_type)
        except Error as error:
            raise about(spec.label, error) from None
        self._table, self._batch, self._mode = table, batch, mode
        self._layout = Layout(batch.ids, batch.offsets, shards)
        self._pools_here = self._layout.rows_are_fewer(spec.dim, shards)

    def _ask(self) -> ShardQuery:
        if self._pools_here:
            return ShardQuery(self._table._ref, pb.QUERY_KIND_ROWS, self._layout.row_parts())
        kind = pb.QUERY_KIND_MAX if self._mode == "max" else pb.QUERY_KIND_SUM
        return ShardQuery(self._table._ref, kind, self._layout.parts(), self._weights)

    def _finish(self, answers: list[ShardResult]) -> Lookup:
        values, winners = self._pool(answers) if self._pools_here else self._merge(answers)
        values = HOST.cast(values, self._table._spec.dtype)
        return _Pooled(self, values, seen_updates(answers), winners)

    def _pool(self, answers: list[ShardResult]) -> tuple[Array, Array | None]:
        spec, offsets, (unique, places) = (
            self._table._spec,
            self._batch.offsets,
            self._layout.distinct(),
        )
        whole = answers[0].part.entries is None
        rows = (
            answers[0].values
            if whole
            else entry_values(answers, (len(unique), spec.dim), spec.dtype)
        )
        if rows.shape != (len(unique), spec.dim):
            raise TypeError(f"a shard's answer has shape {rows.shape}")
        if self._mode == "max":
            return HOST.pool_max(rows, places, offsets)
        return HOST.pool(rows, places, offsets, self._weights, self._mode == "mean"), None

    def _merge(self, answers: list[ShardResult]) -> tuple[Array, Array | None]:
        spec = self._table._spec
        shape, real = (self._batch.bags, spec.dim), spec.compute_type
        if self._mode == "max":
            return _merge_maxima(answers, shape, real)
        values = bag_sums(answers, shape, real)
        if self._mode == "mean":
            values /= np.maximum(np.diff(self._batch.offsets), 1).astype(real)[:, None]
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
        self, query: Bags, values: Array, seen: dict[int, int], winners: Array | None
    ) -> None:
        super().__init__(query._table, values, seen)
        self._query, self._winners = query, winners

    def gradient(self, grad_output: Any) -> Gradient:
        query, grad = self._query, self._checked(grad_output)
        term = pooling_term(query._batch, grad, query._mode, query._weights, self._winners)
        return Gradient(self._table._ref, [term], self._seen, query._layout)

    def input_gradient(self, grad_output: Any) -> Array:
        query = self._query
        if query._weights is None:
            return super().input_gradient(grad_output)
        (products,) = self._table._dots(query._layout, self._checked(grad_output))
        return query._batch.per_id(products)


class Rows(Query):
    """The rows of these ids, shaped `ids.shape + (dim,)`; or a whole parameter, without ids."""

    def __init__(self, table: Handle, ids: Any = None) -> None:
        if not isinstance(table, Handle):
            raise InvalidArgument(f"table is {table!r}, but must be a Table or a Parameter")
        spec = table._spec
        if (spec.parameter_shape is None) == (ids is None):
            needs = "needs ids" if ids is None else "takes no ids"
            raise InvalidArgument(f"Rows of {spec.label} {needs}")
        if spec.parameter_shape is None:
            given = table._checked_ids(ids, copy=True)
            self._shape, flat = (*given.shape, spec.dim), given.reshape(-1)
        else:
            self._shape, flat = spec.parameter_shape, np.arange(spec.rows or 0, dtype=INT64)
        shards = table._session.shards
        self._table, self._layout = table, Layout(flat, even_offsets(len(flat), 1), shards)
        self._distinct = ids is not None and self._layout.rows_are_fewer(spec.dim, shards)

    def _ask(self) -> ShardQuery:
        parts = self._layout.row_parts() if self._distinct else self._layout.parts()
        return ShardQuery(self._table._ref, pb.QUERY_KIND_ROWS, parts)

    def _finish(self, answers: list[ShardResult]) -> Lookup:
        spec, layout = self._table._spec, self._layout
        ids, places = layout.distinct() if self._distinct else (layout.ids, None)
        rows = entry_values(answers, (len(ids), spec.dim), spec.dtype)
        values = rows if places is None else HOST.gather(rows, places)
        return _Gathered(self, values.reshape(self._shape), seen_updates(answers))


class _Gathered(Lookup):
    def __init__(self, query: Rows, values: Array, seen: dict[int, int]) -> None:
        super().__init__(query._table, values, seen)
        self._layout = query._layout

    def gradient(self, grad_output: Any) -> Gradient:
        rows = self._checked(grad_output).reshape(-1, self._spec.dim)
        term = row_term(self._layout.ids, rows)
        return Gradient(self._table._ref, [term], self._seen, self._layout)
