"""A lookup in autograd's graph.

It is two nodes, one for the table and one for the weights or the query, so that asking
`torch.autograd.grad` for the one collects nothing for the other.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.lookups.query import Lookup
from embank.torch.arrays import as_tensor, gradient_to_host, to_host
from embank.torch.collector import Collector
from embank.torch.graph import first_order, keep, take, without_values
from embank.torch.guards import not_compiled

WEIGHTS_OR_QUERY = (
    "a lookup's weights or query; look the rows up with Embedding, and pool them in PyTorch"
)


def tracked(
    lookup: Lookup, device: torch.device, collector: Collector | None, source: object
) -> Tensor:
    """The values. `source` is the weights or the query. A frozen table has no `collector`."""
    if collector and torch.is_grad_enabled():
        # Ids have no gradient, and autograd skips a node unless one of its inputs has.
        leaf = torch.empty(0, requires_grad=True)
        values: Tensor = _ToTable.apply(leaf, lookup, device, collector)  # type: ignore[no-untyped-call]
    else:
        values = _values(lookup, device)
    return with_input_gradient(values, source, lookup)


def with_input_gradient(values: Tensor, source: object, lookup: Lookup) -> Tensor:
    """The lookup's `values`, whose gradient also reaches `source` if that requires one.

    `source` is what the lookup was given as its weights or its query.
    """
    if isinstance(source, Tensor) and source.requires_grad and torch.is_grad_enabled():
        values = _ToSource.apply(values, source, lookup)  # type: ignore[no-untyped-call]
    return values


def _values(lookup: Lookup, device: torch.device) -> Tensor:
    return as_tensor(lookup.values).to(device)


class _ToTable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, lookup: Lookup, device: torch.device, collector: Collector
    ) -> Tensor:
        keep(ctx, (without_values(lookup), collector))
        return _values(lookup, device)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, ...]:
        lookup, collector = take(ctx)
        with np.errstate(all="ignore"):  # Under a GradScaler, overflow is routine.
            collector.add(lookup.gradient(gradient_to_host(grad_output)))
        return None, None, None, None


class _ToSource(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, source: Tensor, lookup: Lookup) -> Tensor:
        keep(ctx, (without_values(lookup), source))
        return values.clone()  # An input that is returned as it is could not be changed in place.

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        lookup, source = take(ctx)
        with np.errstate(all="ignore"):
            grad = as_tensor(lookup.input_gradient(to_host(grad_output)))
        grad = grad.to(source.device, source.dtype)
        return grad_output, first_order(grad, WEIGHTS_OR_QUERY, grad_output, source), None
