"""Nested tensors of ids, as the flat tensors that lookups take."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from embank_kernels.errors import InvalidArgument


def is_nested(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_nested


def flat_ids(ids: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """For `Embedding`: dense ids, and what nests their rows, shaped `dense.shape + (dim,)`.

    Jagged rows share the ids' offsets, so they combine with other tensors of that structure.
    """
    if ids.layout != torch.jagged:
        parts = ids.unbind()

        def nest_strided(rows: Tensor) -> Tensor:
            pieces = zip(rows.split([part.numel() for part in parts]), parts, strict=True)  # type: ignore[no-untyped-call]
            shaped = [piece.reshape(*part.shape, rows.shape[-1]) for piece, part in pieces]
            return torch.nested.as_nested_tensor(shaped)

        return torch.cat([part.reshape(-1) for part in parts]), nest_strided

    jagged: Any = ids
    jagged_dim = next(dim for dim, size in enumerate(ids.shape) if not isinstance(size, int))
    # Attention reads these bounds, and padding takes its width from them.
    bounds = {name: getattr(ids, f"_maybe_{name}", None) for name in ("min_seqlen", "max_seqlen")}
    known = {name: bound for name, bound in bounds.items() if bound is not None}

    def nest(rows: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(
            rows, jagged.offsets(), jagged.lengths(), jagged_dim, **known
        )

    return ids.values(), nest


def flat_bags(
    ids: Tensor, offsets: object, weights: object, include_last_offset: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For `EmbeddingBag`: 1-D ids, offsets and weights. The weights keep their autograd history.

    The offsets have one more element if `include_last_offset`, so the module's setting holds.
    """
    if ids.layout != torch.jagged or ids.dim() != 2:
        raise InvalidArgument(
            f"ids is a nested tensor of {ids.dim()} dimensions with layout {ids.layout}, but bags "
            "need 2 dimensions and layout=torch.jagged"
        )
    if offsets is not None:
        raise InvalidArgument("ids is a nested tensor, which has its own offsets; pass no others")
    flat, bounds = _packed(ids)
    factors = None
    if weights is not None:
        if not is_nested(weights) or weights.layout != torch.jagged:
            raise InvalidArgument("ids is a jagged nested tensor, so the weights must be one too")
        factors, own_bounds = _packed(weights)
        if not torch.equal(own_bounds.to(bounds), bounds):
            raise InvalidArgument("the nested weights' lengths differ from those of the ids")
    return flat, bounds if include_last_offset else bounds[:-1], factors


def _packed(jagged: Any) -> tuple[Tensor, Tensor]:
    """Its values and offsets, without the gaps that `torch.nested.narrow` leaves."""
    values = jagged.values()
    offsets = jagged.offsets()
    lengths = jagged.lengths()
    if lengths is None:
        return values, offsets
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    shifts = (offsets[: len(lengths)] - bounds[:-1]).repeat_interleave(lengths)
    return values[torch.arange(len(shifts), device=shifts.device) + shifts], bounds
