"""A lookup of many features in autograd's graph: one node for the tables, one for the weights.

The result is one tensor, or one for each feature. A feature whose tensor the loss does not use gets
no gradient, which differs from one of zeros: zeros would still move its rows under momentum or
weight decay, and advance their step counts.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.changes.gradient import BatchGradient, Gradient, TableGradient, parts_of
from embank.lookups.feature_plan import FeaturePlan
from embank.lookups.features import FeatureLookup
from embank.torch.arrays import as_tensor, gradient_to_host, to_host
from embank.torch.autograd import WEIGHTS_OR_QUERY
from embank.torch.collector_set import CollectorSet
from embank.torch.feature_input import WeightSource
from embank.torch.graph import first_order, keep, take, without_values
from embank.torch.guards import not_compiled
from embank_kernels.dtypes import Array
from embank_kernels.types import Term


class Columns:
    """The width and type of each feature's tensor, worked out once for a plan."""

    def __init__(self, plan: FeaturePlan) -> None:
        self.plan = plan
        numbers = plan.order.numbers.tolist()
        spans = plan.order.spans.tolist()
        specs = [plan.tables.specs[span] for _, span in sorted(zip(numbers, spans, strict=True))]
        self.dims = [spec.dim for spec in specs]
        self.dtypes: list[torch.dtype] = [getattr(torch, spec.read_type.name) for spec in specs]
        self.dtype = functools.reduce(torch.promote_types, self.dtypes)  # As `torch.cat` gives.
        self.is_mixed = len(set(self.dtypes)) > 1
        self.trained = numbers[: plan.trained_features]
        self.frozen = numbers[plan.trained_features :]


class Pooled(NamedTuple):
    """A finished lookup, and the tensors that are wanted of it."""

    found: FeatureLookup
    columns: Columns
    device: torch.device
    is_split: bool  # A tensor for each feature, or else one for all.

    def tensors(self) -> tuple[Tensor, ...]:
        columns = self.columns
        whole = as_tensor(self.found.values).to(self.device, columns.dtype)
        if not self.is_split:
            return (whole,)
        # Copies, since the views that one node returns cannot be changed in place.
        parts: Any = torch.split_with_sizes_copy(whole, columns.dims, dim=1)  # type: ignore[func-returns-value]
        return tuple(map(Tensor.to, parts, columns.dtypes) if columns.is_mixed else parts)

    def for_backward(self) -> "Pooled":
        """A copy that does not hold the values."""
        return self._replace(found=without_values(self.found))

    def joined(self, grads: Sequence[Tensor | None]) -> Array:
        """The gradient of `found.values`, with zeros for the features that have none."""
        return gradient_to_host(self.joined_tensor(grads))

    def joined_tensor(self, grads: Sequence[Tensor | None]) -> Tensor:
        columns = self.columns
        size = len(self.found.values)
        if not self.is_split:
            assert grads[0] is not None
            return grads[0]
        given = [
            torch.zeros(size, dim, dtype=columns.dtype, device=self.device)
            if grad is None
            else grad
            for grad, dim in zip(grads, columns.dims, strict=True)
        ]
        if columns.is_mixed:
            given = [grad.to(columns.dtype) for grad in given]
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat(given, dim=1)


def tracked_features(
    pooled: Pooled, collectors: CollectorSet | None, sources: list[WeightSource]
) -> Sequence[Tensor]:
    """The tensors. A frozen module has no `collectors`."""
    if not torch.is_grad_enabled():
        return pooled.tensors()
    if collectors and pooled.columns.trained:
        # Ids have no gradient, and autograd skips a node unless one of its inputs has.
        leaf = torch.empty(0, requires_grad=True)
        tensors = list(_ToTables.apply(leaf, pooled, collectors))  # type: ignore[no-untyped-call]
    else:
        tensors = list(pooled.tensors())
    return with_weight_gradients(tensors, pooled, sources)


def with_weight_gradients(
    tensors: Sequence[Tensor], pooled: Pooled, sources: list[WeightSource]
) -> list[Tensor]:
    """The tensors of `pooled`, whose gradients also reach the weights in `sources`."""
    tensors = list(tensors)
    if sources and torch.is_grad_enabled():
        numbers = [source.feature for source in sources if source.feature is not None]
        if not (pooled.is_split and numbers):
            numbers = list(range(len(tensors)))
        inputs = [tensors[number] for number in numbers] + [source.tensor for source in sources]
        weighted = _ToWeights.apply(pooled, sources, numbers, *inputs)  # type: ignore[no-untyped-call]
        for number, tensor in zip(numbers, weighted, strict=True):
            tensors[number] = tensor
    return tensors


class _ToTables(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, pooled: Pooled, collectors: CollectorSet
    ) -> tuple[Tensor, ...]:
        keep(ctx, (pooled.for_backward(), collectors))
        ctx.set_materialize_grads(False)
        tensors = pooled.tensors()
        if pooled.is_split:
            ctx.mark_non_differentiable(*[tensors[number] for number in pooled.columns.frozen])
        return tensors

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        pooled, collectors = take(ctx)
        gradients = table_gradients(pooled, grads)
        if isinstance(gradients, BatchGradient):
            collectors.add(gradients)
        else:
            for part in gradients:
                collectors.by_table[part.table].add(Gradient(part))
        return None, None, None


def table_gradients(
    pooled: Pooled, grads: Sequence[Tensor | None]
) -> BatchGradient | list[TableGradient]:
    """One batch, or one for each feature that the loss used, if it did not use all."""
    used = trained = pooled.columns.trained
    if pooled.is_split:
        used = [number for number in used if grads[number] is not None]
    elif grads[0] is None:
        used = []
    if not used:
        return []
    with np.errstate(all="ignore"):  # Under a GradScaler, overflow is routine.
        (gradient,) = parts_of([pooled.found.gradient(pooled.joined(grads))])
    assert isinstance(gradient, BatchGradient)
    if len(used) == len(trained):
        return gradient
    return list(_of_features(gradient, pooled, set(used)))


def _of_features(
    gradient: BatchGradient, pooled: Pooled, used: set[int]
) -> Iterator[TableGradient]:
    """The gradients of only these features. Those that share a span lie there one after another."""
    size = len(pooled.found.values)
    spans = pooled.columns.plan.order.spans
    by_span = gradient.by_table()
    for place, number in enumerate(pooled.columns.trained):
        if number in used:
            whole = by_span[spans[place]]
            first = (place - int(spans.searchsorted(spans[place]))) * size
            yield whole._replace(terms=(_bags_of(whole.terms[0], first, first + size),))


def _bags_of(term: Term, first: int, last: int) -> Term:
    start, stop = int(term.offsets[first]), int(term.offsets[last])
    weights = None if term.weights is None else term.weights[start:stop]
    winners = None if term.winners is None else term.winners[first:last]
    if winners is not None:
        winners = np.where(winners < 0, winners, winners - start)
    offsets = term.offsets[first : last + 1] - start
    return Term(term.ids[start:stop], offsets, term.values[first:last], weights, winners)


class _ToWeights(torch.autograd.Function):
    """Its inputs are the result's tensors that have these `numbers`, and then the weights."""

    @staticmethod
    def forward(
        ctx: Any, pooled: Pooled, sources: list[WeightSource], numbers: list[int], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        keep(ctx, (pooled.for_backward(), sources))
        ctx.numbers = numbers
        ctx.set_materialize_grads(False)
        # An input that is returned as it is could not be changed in place.
        return tuple(map(Tensor.clone, inputs[: len(numbers)]))

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pooled, sources = take(ctx)
        every: list[Tensor | None] = [None] * (len(pooled.columns.dims) if pooled.is_split else 1)
        for number, grad in zip(ctx.numbers, grads, strict=True):
            every[number] = grad
        if all(grad is None for grad in grads):
            return (None,) * (3 + len(grads) + len(sources))
        with np.errstate(all="ignore"):
            flat = as_tensor(pooled.found.input_gradient(to_host(pooled.joined_tensor(every))))
        flat = first_order(flat, WEIGHTS_OR_QUERY, *grads, *[source.tensor for source in sources])
        results: list[Tensor | None] = []
        for source in sources:
            feature = source.feature if pooled.is_split else None
            is_unused = feature is not None and every[feature] is None
            results.append(None if is_unused else _gradient_of(source, flat))
        return None, None, None, *grads, *results


def _gradient_of(source: WeightSource, flat: Tensor) -> Tensor:
    """Its part of the gradient of all the weights."""
    tensor = source.tensor
    if source.picked is None:
        own = flat[source.start : source.start + tensor.numel()].view(tensor.shape)
    else:
        own = flat.new_zeros(tensor.shape).index_add_(0, as_tensor(source.picked), flat)
    return own.to(tensor.device, tensor.dtype)
