"""What our autograd nodes need in order to behave as PyTorch's own.

PyTorch frees what a node saved once `backward()` has run it, so a kept loss holds no memory.
A lookup is no tensor, and cannot be saved that way, so `keep` and `take` do the same for it.
"""

from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from embank.lookups.features import FeatureLookup
from embank.lookups.query import Lookup
from embank.torch.internals import retains_graph

Result = TypeVar("Result", Lookup, FeatureLookup)


def without_values(lookup: Result) -> Result:
    """A copy for the backward pass, which needs only the shape of the values."""
    hollow = object.__new__(type(lookup))  # `copy.copy` takes several times as long.
    vars(hollow).update(vars(lookup))
    values = lookup.values
    strides = (0,) * values.ndim
    hollow.values = np.ndarray(values.shape, values.dtype, bytes(values.itemsize), strides=strides)
    return hollow


def keep(ctx: Any, kept: object) -> None:
    """In a node's `forward`."""
    ctx.kept = kept


def take(ctx: Any) -> Any:
    """In a node's `backward`, once: what it kept. It is let go unless the graph is retained."""
    _ = ctx.saved_tensors  # There are none, but this raises PyTorch's error in a second pass.
    kept = ctx.kept
    if not retains_graph():
        ctx.kept = None
    return kept


def first_order(grad: Tensor, of: str, *inputs: Tensor | None) -> Tensor:
    """A gradient that was computed outside autograd, from `inputs`. Differentiating it raises.

    `once_differentiable` is not enough. It lets the gradient pass as a constant if `grad_output`
    is one, and `autograd.grad` does not reach its error, so a Hessian would silently be zero.
    """
    if not torch.is_grad_enabled():  # It is enabled only by `create_graph`.
        return grad
    guarded: Tensor = _FirstOrder.apply(of, grad, *inputs)  # type: ignore[no-untyped-call]
    return guarded


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, of: str, grad: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.of = of
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> NoReturn:
        raise RuntimeError(f"embank cannot differentiate twice through {ctx.of}")
