"""What stands for a table in `param_groups`, so that clipping and a `GradScaler` reach it.

Its `.grad` is a `GradTensor` on the table's collected gradient. Nothing is computed until an
operation on that asks for it.
"""

import math
import warnings

import torch
from torch import Tensor

from embank.changes.arithmetic import clamped, is_finite, norm_of, scaled, totals_of
from embank.changes.gradient import Gradient, TableGradient
from embank.sharding.table_ref import TableRef
from embank.torch.collector_set import CollectorSet
from embank.torch.grad_tensor import Collected, GradTensor, grad_tensor
from embank.torch.param_groups import trainers_of
from embank.torch.ranks import group_size
from embank_kernels.errors import InvalidArgument


class Proxy(Tensor):
    """A table's placeholder in `param_groups`, from `proxy_of`. Its value means nothing."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Operations give plain tensors.
    _collected: "_Live"
    _grad_tensor: GradTensor | None = None

    @property
    def grad(self) -> GradTensor:
        # A GradScaler on a GPU copies its scale to the CPU without synchronising, so a gradient
        # there could be unscaled by a value that has not arrived.
        on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if self._grad_tensor is None or self._grad_tensor.like.is_cuda != on_gpu:
            dtype = getattr(torch, self._collected.table.spec.compute_type.name)
            with torch.inference_mode(False):
                like = torch.zeros(1, dtype=dtype, device="cuda" if on_gpu else "cpu")
                self._grad_tensor = grad_tensor(self._collected, like)
        return self._grad_tensor

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        own = self._collected
        if isinstance(value, GradTensor):
            given = value.collected
            if isinstance(given, _Copy | _Live) and given.table is own.table:
                if isinstance(given, _Copy):
                    own.replace(given.gradient)
                return
        elif value is None:
            if own.copy().gradient is not None:
                warnings.warn(
                    f"setting .grad to None does not discard the gradient of {own.label}; call "
                    "zero_grad() on the optimizer or the module, or grad.zero_()",
                    stacklevel=2,
                )
            return
        elif not value.any():
            own.zero()
            return
        raise InvalidArgument(
            f"the gradient of {own.label} can be set to zeros, or to a scaled or clamped copy of "
            "itself, but to no other tensor; push other gradients with table.push"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        # PyTorch's `set_state_dict` looks it up among the model's parameters, and shows only this.
        return (
            f"<{self._collected.label}, which is no parameter of the model; restore "
            "embank.torch.Optimizer with its own load_state_dict, not with set_state_dict>"
        )


def proxy_of(collectors: CollectorSet, table: TableRef) -> Proxy:
    with torch.inference_mode(False):  # It outlives whatever mode it is made in.
        proxy = torch.zeros(1, dtype=torch.float64, device="cpu").as_subclass(Proxy)
        proxy.requires_grad_()
    proxy._collected = _Live(collectors, table)  # noqa: SLF001
    return proxy


class _Copy(Collected):
    """A detached copy of one table's gradient, as `grad.clone()` gives."""

    def __init__(self, table: TableRef, gradient: TableGradient | None) -> None:
        self.table = table
        self.gradient = gradient

    @property
    def label(self) -> str:
        return self.table.spec.label

    def norm(self, order: float) -> float:
        return 0.0 if self.gradient is None else norm_of(self.gradient, order)

    def is_finite(self) -> bool:
        return self.gradient is None or is_finite(self.gradient)

    def scale(self, factor: float) -> None:
        if self.gradient is not None:
            self.gradient = scaled(self.gradient, factor)

    def clamp(self, low: float, high: float) -> None:
        if self.gradient is not None:
            self.gradient = clamped(self.gradient, low, high)

    def zero(self) -> None:
        self.gradient = None

    def copy(self) -> "_Copy":
        return _Copy(self.table, self.gradient)


class _Live(Collected):
    """What is collected for one of an optimizer's tables."""

    def __init__(self, collectors: CollectorSet, table: TableRef) -> None:
        self.table = table
        self._all = collectors
        self._own = CollectorSet([collectors.by_table[table]])
        self._pending = collectors.pending
        self._has_warned = False

    @property
    def label(self) -> str:
        return self.table.spec.label

    def norm(self, order: float) -> float:
        self._warn_of_other_ranks()
        return self._all.norm(self.table) if order == 2 else self.copy().norm(order)

    def is_finite(self) -> bool:
        factor = self._pending.factors.get(self.table, 1)
        return self.table not in self._pending.not_finite and math.isfinite(factor)

    def scale(self, factor: float) -> None:
        if factor != 1:
            with self._pending.lock:
                factors = self._pending.factors
                factors[self.table] = factors.get(self.table, 1) * factor

    def clamp(self, low: float, high: float) -> None:
        self._warn_of_other_ranks()
        with self._pending.lock:
            copy = self.copy()
            copy.clamp(low, high)
            self.replace(copy.gradient)

    def zero(self) -> None:
        self._own.clear()

    def copy(self) -> _Copy:
        gradients, _ = self._own.totals(1.0)
        return _Copy(self.table, totals_of(gradients).get(self.table))

    def replace(self, gradient: TableGradient | None) -> None:
        with self._pending.lock:
            self._own.clear()
            if gradient is not None:
                self._own.by_table[self.table].add(Gradient(gradient))

    def _warn_of_other_ranks(self) -> None:
        """Warn once that only this rank's gradient is measured.

        Only the shards see the ranks' sum, and a collective would hang if one rank asked alone.
        """
        if self._has_warned:
            return
        ranks = max(group_size() or 1, trainers_of(self.table))
        if ranks > 1:
            self._has_warned = True
            warnings.warn(
                f"this measures or clips only this rank's gradient of {self.label}, and not the "
                f"mean of the {ranks} ranks'. Clip dense parameters in a call of their own, or "
                "each rank scales them differently and their copies drift apart. "
                "embank.torch.convert clips by one norm for all ranks",
                stacklevel=1,
            )
