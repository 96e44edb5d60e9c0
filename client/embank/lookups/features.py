"""Pooled lookups of many features at once, at a cost that does not grow with their number.

A `FeaturePlan` groups the features into spans, once. Each lookup then checks and copies the ids in
one kernel, sends one batch to each shard, and writes all the features' columns in another kernel.
Its result keeps the route, which the push reuses.

Invariant: a step makes the same number of Python calls for any number of features.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from embank.changes.gradient import BatchGradient, FeatureGradient
from embank.lookups.feature_batch import (
    FeatureBatch,
    OutdatedPlan,
    as_feature_batch,
    copied_arguments,
)
from embank.lookups.feature_plan import Feature, FeaturePlan
from embank.lookups.pooling import PoolingMode
from embank.lookups.query import checked_table
from embank.rpc.call import LOOKUP
from embank.rpc.deadline import Deadline
from embank.session import Session
from embank.sharding.batch_query import BatchQuery
from embank.sharding.following import following_successors
from embank.sharding.out_of_memory import explains_out_of_memory, out_of_memory
from embank.sharding.route import Route
from embank.sharding.scatter_gather import LookupRequests
from embank.sharding.table_ref import Replaced, TableRef
from embank.tables.handle import Handle
from embank_kernels.bags import check_mode
from embank_kernels.checks import as_floats
from embank_kernels.cpu.batched import joining, outputs
from embank_kernels.cpu.batched.blocks import empty_blocks, lay_out
from embank_kernels.cpu.batched.deduplicating import ALWAYS
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import Terms

T = TypeVar("T")
_Arguments = tuple[ArrayLike, ArrayLike | None, ArrayLike | None]  # Those of `Features.lookup`.


class Features:
    """Named features, each a batch of bags pooled from one table, looked up together.

    A lookup takes the ids of all the features in one array, and gives one array. Tables may differ
    in width, type, optimizer and kind, and features may share one. It is thread-safe, and can
    be pickled as its tables can.

    Args:
        tables: Each feature's `Table`, by the feature's name. Their order is that of the input and
            of the result's columns. All must have been opened by one client.
        mode: How a bag's rows are pooled: "sum", "mean" or "max". A mapping gives one for every
            feature.
        padding_idx: An id that is left out of the bags. A negative one counts from the end of a
            table with `rows`. A mapping gives one for some of the features.

    Raises:
        InvalidArgument: There is no feature, a mapping names an unknown one or lacks a mode, or a
            value is wrong. The message names the feature.
    """

    def __init__(
        self,
        tables: Mapping[str, Handle],
        *,
        mode: PoolingMode | Mapping[str, PoolingMode] = "sum",
        padding_idx: int | Mapping[str, int | None] | None = None,
    ) -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise InvalidArgument(f"tables is {tables!r}, but must map features to tables")
        modes: Mapping[str, PoolingMode] = _by_feature("mode", mode, tables)
        paddings = _by_feature("padding_idx", padding_idx, tables)
        self._features: list[Feature] = []
        for name, table in tables.items():
            try:
                opened = checked_table(table)
                if name not in modes:
                    raise InvalidArgument("mode lacks it, but must have one for every feature")
                check_mode(modes[name], weighted=False)
                if not self._features:
                    self._session = opened.session
                self._session.check_own(opened.ref)
            except Error as error:
                raise about(f"feature {name!r}", error) from None
            self._features.append(Feature(name, opened.ref, modes[name], paddings.get(name)))
        self._tables = dict(tables)
        self._plan = FeaturePlan(self._session, self._features)

    def __reduce__(self) -> tuple[Any, ...]:
        # The plan holds addresses in this process's memory, so it is worked out again.
        modes = {feature.name: feature.mode for feature in self._features}
        paddings = {feature.name: feature.padding_idx for feature in self._features}
        return functools.partial(Features, mode=modes, padding_idx=paddings), (self._tables,)

    def __repr__(self) -> str:
        return f"<Features: {len(self._features)}, with {self._plan.width} columns>"

    @property
    def columns(self) -> dict[str, slice]:
        """Each feature's columns in a result, in order."""
        return dict(self._current_plan().columns)

    def lookup(
        self,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        timeout: float | None = None,
    ) -> "FeatureLookup":
        """Pool every feature's bags, in one round trip. It sees every push that has returned.

        Args:
            ids: Integers. With `lengths` they are flat: all of the first feature's bags, and then
                the next feature's. Without, they are `(features, batch)` for bags of one id, or
                `(features, batch, length)`.
            lengths: How many ids each bag has, shaped `(features, batch)`, or laid flat.
            weights: A factor for each id, shaped as `ids`. It must be 1 in a feature whose mode is
                not "sum".
            timeout: The most seconds that this call may take, as in `client.lookup`.

        Returns:
            The result, whose `values` are `(batch, the sum of the features' dims)`.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
                shape or value. The message names the feature.
            NotFound: A table has been dropped.
            Unavailable: A shard gave no answer, or `timeout` has passed.
        """
        if timeout is not None:
            return Deadline.after(timeout).run(lambda: self.lookup(ids, lengths, weights))
        arguments = ids, lengths, weights
        try:
            return self._run(*self._checked(arguments), arguments)
        except MemoryError as error:
            raise out_of_memory(error) from None

    @explains_out_of_memory
    def lookup_async(
        self,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        timeout: float | None = None,
    ) -> "Future[FeatureLookup]":
        """As `lookup`, in the background. The arguments are checked and copied before it returns.

        If eight lookups are pending, it waits for one to finish, as `client.lookup_async` does.

        Args:
            ids: As in `lookup`.
            lengths: As in `lookup`.
            weights: As in `lookup`.
            timeout: As in `lookup`. It counts from now, and also ends the wait for other lookups.

        Returns:
            A future of the result, or of the shards' error or that of `timeout`.

        Raises:
            InvalidArgument: As in `lookup`.
        """
        deadline = None if timeout is None else Deadline.after(timeout)
        copies = copied_arguments(ids, lengths, weights)
        plan, batch = self._checked(copies)
        run = explains_out_of_memory(lambda: self._run(plan, batch, copies))
        return self._session.in_background(run, deadline)

    async def lookup_aio(
        self,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        timeout: float | None = None,
    ) -> "FeatureLookup":
        """As `lookup`, for asyncio, in the way of `client.lookup_aio`.

        It copies the arguments before it first waits.

        Args:
            ids: As in `lookup`.
            lengths: As in `lookup`.
            weights: As in `lookup`.
            timeout: As in `lookup`. Time spent waiting for other lookups counts.

        Returns:
            What `lookup` returns.

        Raises:
            Error: As in `lookup`.
        """
        deadline = Deadline.after(math.inf if timeout is None else timeout)
        # Checking them is left to the lookup's thread, since it may compile a kernel.
        copies = copied_arguments(ids, lengths, weights)
        return await self._session.timed_lookups.result(lambda: self.lookup(*copies), deadline)

    def _current_plan(self) -> FeaturePlan:
        plan = self._plan
        if plan.generation is not TableRef.generation:
            plan = self._plan = FeaturePlan(self._session, self._features)
        return plan

    def _checked(self, arguments: _Arguments) -> tuple[FeaturePlan, FeatureBatch]:
        plan = self._plan
        if plan.generation is not TableRef.generation:  # Inlined, since every step comes here.
            plan = self._current_plan()
        try:
            return plan, as_feature_batch(plan, *arguments)
        except OutdatedPlan:
            self._plan = FeaturePlan(self._session, self._features)
        return self._checked(arguments)

    def _run(
        self, plan: FeaturePlan, batch: FeatureBatch, arguments: _Arguments
    ) -> "FeatureLookup":
        try:
            query = _ask(self._session, plan, batch, as_rows=False)
        # A rename has put another table in place, which may need another plan: it may be frozen.
        except Replaced:
            return self.lookup(*arguments)
        shape = (batch.size, plan.width)
        is_one_block = len(plan.features) == 1
        values = query.new_output(shape, plan.dtype, is_one_block)
        winners = query.finish(plan.outputs(values, len(plan.features)), plan.dtype)
        return FeatureLookup(_Backward(self._session, plan, batch, query, winners), values)


def _by_feature(
    name: str, given: T | Mapping[str, T], features: Mapping[str, object]
) -> Mapping[str, T]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(features, given)
    if unknown := [key for key in given if key not in features]:
        raise InvalidArgument(f"{name} names {unknown[0]!r}, which is not one of the features")
    return given


def _ask(session: Session, plan: FeaturePlan, batch: FeatureBatch, as_rows: bool) -> BatchQuery:
    """Look the batch up. With `as_rows`, every span fetches its distinct rows, unpooled."""

    def attempt() -> BatchQuery:
        tables = plan.tables
        if tables.generation is not TableRef.generation:
            tables = plan.tables_now(session)
        if as_rows:
            route = Route(tables, batch.spans, np.full(len(plan.kinds), ALWAYS, INT64))
        else:
            route = Route.shortest(tables, batch.spans)
        query = BatchQuery(route, plan.kinds, batch.weights)
        requests = LookupRequests()
        query.add_to(requests)
        query.receive(session.cluster.call(LOOKUP, requests))
        return query

    return following_successors(plan.tables.refs, attempt)


class _Backward:
    """What a lookup keeps for its gradients."""

    def __init__(
        self,
        session: Session,
        plan: FeaturePlan,
        batch: FeatureBatch,
        query: BatchQuery,
        winners: Array,
    ) -> None:
        self.plan = plan
        self.batch = batch
        self._session = session
        self._winners = winners
        self._route = query.route
        self._layout = query.layout
        self._seen = query.seen

    def table_gradient(self, grad: Array) -> tuple[BatchGradient, ...]:
        plan = self.plan
        spans = self.batch.spans
        weights = self.batch.weights
        count = len(plan.trained_tables.refs)
        if not count:
            return ()
        route: Route | None = self._route
        tables = self._route.tables
        layout = self._layout
        seen = self._seen
        # Frozen tables have the last spans. Leave them out, and with them the lookup's route.
        if count < len(plan.kinds):
            tables = plan.trained_tables
            spans = joining.first_spans(spans, count)
            route = None
            layout = lay_out(tables.formats, plan.kinds[:count], *spans[2:])
            seen = {shard: counts[:count] for shard, counts in seen.items()}
            weights = None if weights is None else weights[: len(spans.ids)]
        blocks = empty_blocks(layout, self._winners[: layout.winner_count])
        source = plan.outputs(grad, plan.trained_features)
        is_finite = outputs.spread(tables.formats, spans, source, grad.dtype, blocks)
        is_finite = is_finite and weights is None  # The push checks weights, in each table's type.
        gradient = BatchGradient(tables, Terms(spans, blocks, weights), seen, route, is_finite)
        return (gradient,)

    def weights_gradient(self, grad: Array) -> Array:
        plan = self.plan
        batch = self.batch
        formats = plan.tables.formats
        queries = empty_blocks(self._layout)
        outputs.spread(
            formats, batch.spans, plan.outputs(grad, len(plan.features)), grad.dtype, queries
        )
        query = _ask(self._session, plan, batch, as_rows=True)
        assert query.route.form
        products = outputs.dots(formats, batch.spans, query.route.form, query.arrived, queries)
        weighted = batch.weighted_entries(plan)
        result = np.zeros(batch.shape, plan.dtype)
        result.reshape(-1)[batch.sources[weighted]] = products[weighted]
        return result


class FeatureLookup:
    """The result of `Features.lookup`, and its backward pass.

    `found[name]` is a view of one feature's columns, and iterating gives the features' names.

    Attributes:
        values: The pooled rows, `(batch, the sum of the features' dims)`. They are float32, or
            float64 if any table is. The caller owns the array.
    """

    def __init__(self, backward: _Backward, values: Array) -> None:
        self.values = values
        self._backward = backward

    def __repr__(self) -> str:
        count = len(self._backward.plan.features)
        return f"<FeatureLookup of {count} features, shape {self.values.shape}>"

    def __getitem__(self, name: str) -> Array:
        return self.values[:, self._backward.plan.columns[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._backward.plan.columns)

    def gradient(self, grad_output: ArrayLike) -> FeatureGradient:
        """Compute the gradient of every table that is not frozen. It is yet to be pushed.

        Args:
            grad_output: The gradient of the loss with respect to `values`, in the same shape.

        Returns:
            A gradient for `client.push`, which makes one update of each table, on the sum over its
            features.

        Raises:
            InvalidArgument: `grad_output` has a wrong shape or type.
        """
        try:
            return FeatureGradient(self._backward.table_gradient(self._checked(grad_output)))
        except MemoryError as error:
            raise out_of_memory(error) from None

    @explains_out_of_memory
    def input_gradient(self, grad_output: ArrayLike) -> Array:
        """Compute the gradient of the lookup's `weights`.

        This reads the shards' current rows, so call it before pushing.

        Args:
            grad_output: The gradient of the loss with respect to `values`, in the same shape.

        Returns:
            The gradient, shaped as `weights`. It is 0 at padding, and outside features that sum.

        Raises:
            InvalidArgument: The lookup had no weights, or `grad_output` has a wrong shape.
            NotFound: A table has been dropped, or a rename has replaced it.
        """
        if self._backward.batch.weights is None:
            raise InvalidArgument("this lookup has no weights to differentiate")
        return self._backward.weights_gradient(self._checked(grad_output))

    def _checked(self, grad_output: ArrayLike) -> Array:
        plan = self._backward.plan
        batch = self._backward.batch
        return as_floats("grad_output", grad_output, plan.dtype, (batch.size, plan.width))


def plan_of(found: FeatureLookup) -> FeaturePlan:
    """Unwrap a result: the plan that it was looked up with."""
    return found._backward.plan  # noqa: SLF001
