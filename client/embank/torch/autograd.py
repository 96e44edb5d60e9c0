"""A lookup in autograd's graph.

It is two nodes, one for the table and one for the weights or the query, so that asking
`torch.autograd.grad` for the one collects nothing for the other.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from embank.lookups.query import Lookup
from embank.torch.arrays import as_tensor, to_host
from embank.torch.collector import Collector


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
        ctx.lookup = lookup
        ctx.collector = collector
        return _values(lookup, device)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, ...]:
        with np.errstate(all="ignore"):  # Under a GradScaler, overflow is routine.
            ctx.collector.add(ctx.lookup.gradient(to_host(grad_output)))
        return None, None, None, None


class _ToSource(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, source: Tensor, lookup: Lookup) -> Tensor:
        ctx.lookup = lookup
        ctx.device = source.device
        ctx.dtype = source.dtype
        return values.clone()  # An input that is returned as it is could not be changed in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        with np.errstate(all="ignore"):
            grad = as_tensor(ctx.lookup.input_gradient(to_host(grad_output)))
        return grad_output, grad.to(ctx.device, ctx.dtype), None
