"""Lookups of pooled bags and of plain rows."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from embank.changes.gradient import Gradient, TableGradient
from embank.lookups.query import Lookup, Query, SpanQuery, SpanResult, checked_table
from embank.sharding.out_of_memory import explains_out_of_memory, out_of_memory
from embank.sharding.split import Split
from embank.tables.handle import Handle, open_table_of
from embank.tables.open_table import OpenTable
from embank_kernels.backends import HOST
from embank_kernels.bags import check_mode, entry_weights
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.gradient import pooling_term, row_term
from embank_kernels.offsets import even_offsets
from embank_kernels.quantizing import as_read
from embank_kernels.types import SpanKind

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


class PreparedBags(SpanQuery):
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
        spec = table.spec
        try:
            check_mode(mode, per_sample_weights is not None)
            batch = table.checked_bags(ids, offsets, padding_idx, include_last_offset)
            self.weights = entry_weights(HOST, batch, per_sample_weights, spec.compute_type)
        except Error as error:
            raise about(spec.label, error) from None
        except MemoryError as error:
            raise out_of_memory(error) from None
        self.table = table
        self.batch = batch
        self.mode = mode
        self.ids, self.offsets = batch.ids, batch.offsets
        self.kind = SpanKind.MAX if mode == "max" else SpanKind.SUM
        self.is_mean = mode == "mean"

    def finish(self, result: SpanResult) -> Lookup:
        return _Pooled(self, result)


class _Pooled(Lookup):
    def __init__(self, query: PreparedBags, result: SpanResult) -> None:
        values = HOST.cast(result.values, query.table.spec.read_type)
        super().__init__(query.table, values, result.seen, result.table_id)
        self._query = query
        self._winners = result.winners
        self._source = result.source

    def gradient(self, grad_output: ArrayLike) -> Gradient:
        query = self._query
        grad = self._checked(grad_output)
        try:
            term = pooling_term(query.batch, grad, query.mode, query.weights, self._winners)
        except MemoryError as error:
            raise out_of_memory(error) from None
        table = self._table.ref
        return Gradient(TableGradient(table, (term,), self._seen, self._source, self._table_id))

    @explains_out_of_memory
    def input_gradient(self, grad_output: ArrayLike) -> Array:
        query = self._query
        if query.weights is None:
            return super().input_gradient(grad_output)
        split = Split(self._table.ref, query.ids, query.offsets)
        (products,) = self._table.dots(split, self._checked(grad_output))
        self._table.ref.check_not_replaced(self._table_id)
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
        try:
            self._prepared = PreparedRows(open_table_of(table), ids)
        except MemoryError as error:
            raise out_of_memory(error) from None


class PreparedRows(SpanQuery):
    def __init__(self, table: OpenTable, ids: ArrayLike | None) -> None:
        spec = table.spec
        if (spec.parameter_shape is None) == (ids is None):
            needs = "needs ids" if ids is None else "takes no ids"
            raise InvalidArgument(f"Rows of {spec.label} {needs}")
        if spec.parameter_shape is None:
            assert ids is not None
            given = table.checked_ids(ids, copy=True)
            self.shape = (*given.shape, spec.dim)
            self.ids = given.reshape(-1)
        else:
            self.shape = spec.parameter_shape
            self.ids = np.arange(spec.rows or 0, dtype=INT64)
        self.table = table
        self.spec = spec
        self.offsets = even_offsets(len(self.ids), 1)
        self.kind = SpanKind.ROWS

    def finish(self, result: SpanResult) -> Lookup:
        return _Gathered(self, result)


class _Gathered(Lookup):
    def __init__(self, query: PreparedRows, result: SpanResult) -> None:
        query.table.ref.check_suits(query.spec.dim, query.spec.compute_type)
        values = as_read(result.values).reshape(query.shape)
        super().__init__(query.table, values, result.seen, result.table_id)
        self._ids = query.ids
        self._source = result.source

    def gradient(self, grad_output: ArrayLike) -> Gradient:
        term = row_term(self._ids, self._checked(grad_output).reshape(-1, self._spec.dim))
        table = self._table.ref
        return Gradient(TableGradient(table, (term,), self._seen, self._source, self._table_id))
