"""Rprop for a model's own parameters, on the fused kernel."""

import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _use_grad_for_differentiable
from torch.optim.rprop import rprop

from embank import optim
from embank.torch.arrays import KERNEL_DEVICES, as_array, kernels_on
from embank_kernels import rprop_
from embank_kernels.optim.optimizer import trace

Loss = TypeVar("Loss")

# In half precision PyTorch rounds after each operation, which one fused pass cannot repeat.
_FUSED_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Rprop(torch.optim.Rprop):
    """`torch.optim.Rprop` with the same arguments, results and `state_dict`, in one fused pass.

    PyTorch's own code steps what the kernel does not take: half precision, devices other than the
    CPU and CUDA, tensor subclasses, and groups that are `capturable` or `differentiable`.

    Args:
        params: The parameters to optimize, or groups of them.
        lr: Every element's first step size.
        etas: The factors that shrink a step size when its gradient changes sign, and grow it when
            the sign stays.
        step_sizes: The smallest and the largest step size.
        **options: PyTorch's `foreach`, `maximize`, `capturable` and `differentiable`.

    Raises:
        InvalidArgument: `lr`, `etas` or `step_sizes` is out of range.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        **options: Any,
    ) -> None:
        first = lr.squeeze() if isinstance(lr, Tensor) else lr
        trace(optim.Rprop(first, etas, _finite(step_sizes)))  # type: ignore[arg-type]
        super().__init__(params, lr, etas, step_sizes, **options)

    @_use_grad_for_differentiable
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Update every parameter that has a gradient.

        Args:
            closure: Evaluates the model again, before the step, and returns the loss.

        Returns:
            What `closure` returned, or `None`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            # PyTorch fills five parallel lists: the parameters that have a gradient, and their
            # grad, prev, step_size and step.
            columns: list[list[Tensor]] = [[], [], [], [], []]
            has_complex = self._init_group(group, *columns)  # type: ignore[no-untyped-call]
            others = []
            for tensors in zip(*columns, strict=True):
                if _is_fused(group, tensors[0]):
                    _fused_step(group, *tensors)
                else:
                    others.append(tensors)
            if others:
                _pytorch_step(group, others, has_complex)
        return loss


def _finite(step_sizes: Any) -> Any:
    """PyTorch takes infinity for no upper bound, but hyperparameters are finite."""
    match step_sizes:
        case (low, math.inf):
            return low, sys.float_info.max
    return step_sizes


def _is_fused(group: dict[str, Any], weight: Tensor) -> bool:
    return (
        type(weight) in (Tensor, torch.nn.Parameter)
        and weight.dtype in _FUSED_TYPES
        and not (weight.is_conj() or weight.is_neg())  # The kernel would get a copy of these.
        and weight.device.type in KERNEL_DEVICES
        and not (group["capturable"] or group["differentiable"])
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _fused_step(
    group: dict[str, Any], weight: Tensor, grad: Tensor, prev: Tensor, size: Tensor, step: Tensor
) -> None:
    with kernels_on(weight.device):
        rprop_(
            as_array(weight),
            as_array(grad),
            as_array(prev),
            as_array(size),
            group["etas"],
            _finite(group["step_sizes"]),
            maximize=group["maximize"],
        )
    step += 1
    # So that autograd refuses a backward pass through the old value, as after any in-place change.
    torch.autograd.graph.increment_version(weight)


def _pytorch_step(group: dict[str, Any], rows: list[tuple[Tensor, ...]], has_complex: bool) -> None:
    weights, grads, prevs, sizes, steps = map(list, zip(*rows, strict=True))
    shrink, grow = group["etas"]
    low, high = group["step_sizes"]
    options = {
        name: group[name] for name in ("foreach", "capturable", "maximize", "differentiable")
    }
    rprop(
        weights,
        grads,
        prevs,
        sizes,
        steps,
        step_size_min=low,
        step_size_max=high,
        etaminus=shrink,
        etaplus=grow,
        has_complex=has_complex,
        **options,
    )
