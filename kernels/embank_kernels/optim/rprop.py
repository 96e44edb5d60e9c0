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
    """Resilient backpropagation, as PyTorch computes it.

    Each element has its own step size, and only the sign of its gradient counts.

        factor    = etas[1] if grad * prev > 0 else etas[0] if grad * prev < 0 else 1
        step_size = clip(step_size * factor, *step_sizes)
        prev      = 0 if grad * prev < 0 else grad
        weight   -= sign(prev) * step_size

    This is a full-batch method. For mini-batches use `SoftRprop`.

    Riedmiller and Braun, 1993: "A Direct Adaptive Method for Faster Backpropagation Learning: The
    RPROP Algorithm".

    Args:
        lr: The first step size, and nothing more. Schedule `step_sizes` instead.
        etas: The factors for a step size when the gradient's sign flips, and when it holds.
        step_sizes: The smallest and the largest step size.
        backtrack: Whether a flip also undoes the move before it, as in the paper.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite, `step_sizes` decreases, or
            `0 < etas[0] < 1 < etas[1]` does not hold.

    Example:
        The first element's sign holds, so its step grows to 0.12. The second's flips, so it rests.

        >>> import embank
        >>> optimizer = embank.optim.Rprop(lr=0.1)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[4.0, 4.0]])
        ...     table.push([7], [[4.0, -4.0]])
        ...     print(table.read([7]).round(3))
        [[-0.22 -0.1 ]]
    """

    lr: float = 0.01
    etas: tuple[float, float] = (0.5, 1.2)
    step_sizes: tuple[float, float] = (1e-6, 50.0)
    _: KW_ONLY
    backtrack: bool = False

    @staticmethod
    def minibatch(lr: float = 0.01, **options: Any) -> "Rprop":
        """Make an Rprop whose step sizes suit about ten batches an epoch.

        `SoftRprop` works at any batch size, and takes one more slot.

        Args:
            lr: The first and largest step size. The smallest is `0.3 * lr`. Both bounds follow `lr`
                when a schedule changes it.
            **options: Any other argument of `Rprop` except `step_sizes`.

        Returns:
            The optimizer.

        Raises:
            InvalidArgument: As for `Rprop`.

        Example:
            >>> Rprop.minibatch(lr=1.0).step_sizes
            (0.3, 1.0)
        """
        return _MinibatchRprop(lr, **options)

    def requirements(self) -> Mapping[str, Any]:
        shrink, grow = self.etas
        low, high = self._bounds()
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
