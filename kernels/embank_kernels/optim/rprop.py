"""Rprop, and its recipe for mini-batches."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from embank_kernels.checks import as_finite
from embank_kernels.expr.symbols import Expr, clip, sign, where
from embank_kernels.optim.optimizer import Optimizer, State

_MINIBATCH_FLOOR = 0.3


@dataclass(frozen=True)
class Rprop(Optimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as PyTorch computes it.

    Each element has its own step size, which is multiplied by `etas[1]` while the gradient keeps
    its sign and by `etas[0]` when the sign flips, within the bounds `step_sizes`. Only the sign of
    the gradient counts. `lr` is the first step size and nothing more. With `backtrack`, a flip also
    undoes the move before it, as in the paper.

    This is a full-batch method. For mini-batches use `Rprop.minibatch`.

    >>> Rprop(weight_decay=0.1).step_sizes
    (1e-06, 50.0)
    """

    lr: float = 0.01
    etas: tuple[float, float] = (0.5, 1.2)
    step_sizes: tuple[float, float] = (1e-6, 50.0)
    _: KW_ONLY
    backtrack: bool = False

    @staticmethod
    def minibatch(lr: float = 0.01, **options: Any) -> "Rprop":
        """Rprop with steps held between `0.3 * lr` and `lr`, for about ten batches an epoch.

        The bounds follow `lr` when a schedule changes it.
        """
        return _MinibatchRprop(lr, **options)

    def requirements(self) -> Mapping[str, Any]:
        (shrink, grow), (low, high) = self.etas, self._bounds()
        return {
            "lr >= 0": self.lr >= 0,
            "0 < etas[0] < 1 < etas[1]": (shrink > 0) & (shrink < 1) & (grow > 1),
            "0 <= step_sizes[0] <= step_sizes[1]": (low >= 0) & (low <= high),
        }

    def init(self) -> Mapping[str, float]:
        return {"prev": 0.0, "step_size": self.lr}

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        shrink, grow = self.etas
        agreement = grad * state["prev"]
        flipped = agreement < 0
        factor = where(agreement > 0, grow, where(flipped, shrink, 1))
        step_size = clip(state["step_size"] * factor, *self._bounds())
        grad = where(flipped, 0, grad)  # A flip skips this move and the next comparison.
        move = sign(grad) * step_size
        if self.backtrack:
            move = where(flipped, -sign(state["prev"]) * state["step_size"], move)
        return weight - move, {"prev": grad, "step_size": step_size}

    def _bounds(self) -> tuple[float, float]:
        return self.step_sizes


@dataclass(frozen=True)
class _MinibatchRprop(Rprop):
    step_sizes: tuple[float, float] = field(init=False)

    def __post_init__(self) -> None:
        as_finite("lr", self.lr)
        super().__post_init__()
        object.__setattr__(self, "step_sizes", self._bounds())

    def _bounds(self) -> tuple[float, float]:
        return _MINIBATCH_FLOOR * self.lr, self.lr
