"""Lookups that score rows against a query: attention pooling, and softmax over candidates."""

import numpy as np
from numpy.typing import ArrayLike

from embank.changes.gradient import Gradient, TableGradient
from embank.lookups.query import Lookup, Query, SingleQuery, checked_table
from embank.sharding.out_of_memory import explains_out_of_memory
from embank.sharding.scatter_gather import (
    ShardQuery,
    ShardResult,
    add_bags,
    ask,
    bag_sums,
    bag_values,
    entry_values,
    seen_updates,
)
from embank.sharding.split import Part, Split
from embank.tables.handle import Handle
from embank.tables.open_table import OpenTable
from embank_kernels.backends import HOST
from embank_kernels.checks import as_finite, as_flag, as_floats
from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import Error, about
from embank_kernels.offsets import even_offsets
from embank_kernels.types import Term
from embank_protos.v1 import shard_pb2 as pb


class _Scored(SingleQuery):
    def __init__(
        self,
        table: OpenTable,
        query: ArrayLike,
        ids: ArrayLike,
        offsets: ArrayLike | None,
        scale: float,
        padding_idx: int | None,
    ) -> None:
        spec = table.spec
        try:
            self._scale = as_finite("scale", scale)
            batch = table.checked_bags(ids, offsets, padding_idx)
            queries = as_floats("query", query, spec.compute_type, (batch.bags, spec.dim))
        except Error as error:
            raise about(spec.label, error) from None
        self.table = table
        self.batch = batch
        self.scaled = self._times_scale(queries)
        self.split = Split(table.ref, batch.ids, batch.offsets)

    def query_gradient(self, of_scores: Array, table_id: int) -> Array:
        table = self.table
        weighted = ShardQuery(self.split, pb.QUERY_KIND_SUM, of_scores)
        (answers,) = ask(table.session, [weighted])
        table.ref.check_not_replaced(table_id)
        shape = (self.batch.bags, table.spec.dim)
        return self._times_scale(bag_sums(answers, shape, self.scaled.dtype))

    def _times_scale(self, array: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return array * self._scale

    def term(self, values: Array, weights: Array) -> Term:
        return Term(self.batch.ids, self.batch.offsets, values, weights)


class Attention(Query):
    """A query for `client.lookup`: rows pooled by attention, as by `Table.attention_bag`.

    Making one checks the arguments and copies the arrays, and sends nothing.

    Args:
        table: The `Table` to look in.
        query: One vector for each bag, shaped `(bags, dim)`.
        ids: Integers, 1-D with `offsets`, or 2-D with one bag in each line.
        offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.
        scale: The factor of the scores. `None` is `dim ** -0.5`.
        padding_idx: An id that is left out of the bags. A negative one counts from the end of a
            table with `rows`.

    Raises:
        InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
            shape or value.
    """

    @explains_out_of_memory
    def __init__(
        self,
        table: Handle,
        query: ArrayLike,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        scale: float | None = None,
        padding_idx: int | None = None,
    ) -> None:
        opened = checked_table(table)
        scale = opened.spec.dim**-0.5 if scale is None else scale
        self._prepared = PreparedAttention(opened, query, ids, offsets, scale, padding_idx)


class PreparedAttention(_Scored):
    def shard_query(self) -> ShardQuery:
        return ShardQuery(self.split, pb.QUERY_KIND_ATTENTION, queries=self.scaled)

    def finish(self, answers: list[ShardResult], table_id: int) -> Lookup:
        spec = self.table.spec
        shape = (self.batch.bags, spec.dim)
        parts_of = _weighted_parts if len(answers) > 1 else bag_values
        values = add_bags(parts_of(answers, shape, spec.compute_type), shape, spec.compute_type)
        return _Attended(self, HOST.cast(values, spec.read_type), seen_updates(answers), table_id)


def _weighted_parts(
    answers: list[ShardResult], shape: tuple[int, int], real: DType
) -> list[tuple[Part, Array]]:
    """Each shard's pooled rows, times its share of the bag: the softmax of the log-sum-exps."""
    bags = shape[0]
    log_sums = np.full((bags, len(answers)), -np.inf, real)
    for column, answer in enumerate(answers):
        own = answer.by_bag(answer.result.log_sum_exp, (bags,), real)
        log_sums[answer.part.bag_numbers, column] = own
    shares, _ = HOST.softmax(log_sums.reshape(-1, 1), even_offsets(bags, len(answers)))
    pieces = []
    for answer, of_bags in zip(answers, shares.reshape(log_sums.shape).T, strict=True):
        share = of_bags[answer.part.bag_numbers]
        values = answer.by_bag(answer.result.values, shape, real) * share[:, None]
        values[share == 0] = 0  # A shard whose scores are all minus infinity sends NaN.
        pieces.append((answer.part, values))
    return pieces


class _Attended(Lookup):
    def __init__(
        self, query: PreparedAttention, values: Array, seen: dict[int, int], table_id: int
    ) -> None:
        super().__init__(query.table, values, seen, table_id)
        self._query = query

    @explains_out_of_memory
    def gradient(self, grad_output: ArrayLike) -> Gradient:
        query = self._query
        grad = self._checked(grad_output)
        weights, of_scores = self._backward(grad)
        terms = (query.term(grad, weights), query.term(query.scaled, of_scores))
        return Gradient(TableGradient(self._table.ref, terms, self._seen, made_for=self._table_id))

    @explains_out_of_memory
    def input_gradient(self, grad_output: ArrayLike) -> Array:
        _, of_scores = self._backward(self._checked(grad_output))
        return self._query.query_gradient(of_scores, self._table_id)

    def _backward(self, grad: Array) -> tuple[Array, Array]:
        """Each entry's weight, and the gradient of its score."""
        query = self._query
        scores, of_weights = self._table.dots(query.split, query.scaled, grad)
        weights, _ = HOST.softmax(scores[:, None], query.batch.offsets)
        of_scores = HOST.softmax_backward(weights, of_weights[:, None], query.batch.offsets)
        return weights.reshape(-1), of_scores.reshape(-1)


class Candidates(Query):
    """A query for `client.lookup`: a softmax within each bag, as by `Table.candidate_softmax`.

    Making one checks the arguments and copies the arrays, and sends nothing.

    Args:
        table: The `Table` to look in.
        query: One vector for each bag, shaped `(bags, dim)`.
        ids: Integers, 1-D with `offsets`, or 2-D with one bag in each line.
        offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.
        log: Whether to return the log-softmax.
        scale: The factor of the scores.
        bias: Added to the scores, and shaped as `ids`. Minus infinity removes a candidate. It gets
            no gradient.

    Raises:
        InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
            shape or value.
    """

    @explains_out_of_memory
    def __init__(
        self,
        table: Handle,
        query: ArrayLike,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        log: bool = False,
        scale: float = 1.0,
        bias: ArrayLike | None = None,
    ) -> None:
        self._prepared = PreparedCandidates(
            checked_table(table), query, ids, offsets, log, scale, bias
        )


class PreparedCandidates(_Scored):
    """The shards send each candidate's score. A bag spans shards, so it is normalised here."""

    def __init__(
        self,
        table: OpenTable,
        query: ArrayLike,
        ids: ArrayLike,
        offsets: ArrayLike | None,
        log: bool,
        scale: float,
        bias: ArrayLike | None,
    ) -> None:
        super().__init__(table, query, ids, offsets, scale, None)
        spec = table.spec
        shape = self.batch.shape
        try:
            self.log = as_flag("log", log)
            self._bias = None
            if bias is not None:
                self._bias = as_floats("bias", bias, spec.compute_type, shape, copy=True)
        except Error as error:
            raise about(spec.label, error) from None

    def shard_query(self) -> ShardQuery:
        return ShardQuery(self.split, pb.QUERY_KIND_DOT, queries=self.scaled)

    def finish(self, answers: list[ShardResult], table_id: int) -> Lookup:
        scores = entry_values(answers, self.batch.ids.shape, self.scaled.dtype)
        if self._bias is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                scores += self._bias.reshape(-1)
        y, _ = HOST.softmax(scores[:, None], self.batch.offsets, log=self.log)
        return _Normalised(self, y, seen_updates(answers), table_id)


class _Normalised(Lookup):
    def __init__(
        self, query: PreparedCandidates, y: Array, seen: dict[int, int], table_id: int
    ) -> None:
        values = HOST.cast(y.copy(), query.table.spec.read_type).reshape(query.batch.shape)
        super().__init__(query.table, values, seen, table_id)
        self._query = query
        self._y = y

    @explains_out_of_memory
    def gradient(self, grad_output: ArrayLike) -> Gradient:
        query = self._query
        term = query.term(query.scaled, self._of_scores(grad_output))
        return Gradient(
            TableGradient(self._table.ref, (term,), self._seen, made_for=self._table_id)
        )

    @explains_out_of_memory
    def input_gradient(self, grad_output: ArrayLike) -> Array:
        return self._query.query_gradient(self._of_scores(grad_output), self._table_id)

    def _of_scores(self, grad_output: ArrayLike) -> Array:
        dy = self._checked(grad_output).reshape(-1, 1)
        query = self._query
        return HOST.softmax_backward(self._y, dy, query.batch.offsets, log=query.log).reshape(-1)
