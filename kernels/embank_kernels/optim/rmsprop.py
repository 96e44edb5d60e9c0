"""RMSprop."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, sqrt
from embank_kernels.optim.optimizer import Optimizer, State


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """A gradient divided by its running magnitude, as in PyTorch.

        square_avg = alpha * square_avg + (1 - alpha) * grad ** 2
        buffer     = momentum * buffer + grad / (sqrt(square_avg) + eps)
        weight    -= lr * buffer

    Tieleman and Hinton, 2012: "Neural Networks for Machine Learning", lecture 6.5.

    Args:
        lr: The learning rate.
        alpha: The decay rate of the running averages.
        eps: Added to the denominator, to keep it from 0.
        momentum: The decay rate of the buffer. A table made with 0 has no buffer and takes no
            memory for one, so to raise it later, start from a small value.
        centered: Whether to subtract the square of the gradient's running mean, `grad_avg`, from
            `square_avg` before the root (Graves, 2013). It takes one more slot.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite.

    Example:
        A row's first push moves each element by `lr / sqrt(1 - alpha)`.

        >>> import embank
        >>> optimizer = embank.optim.RMSprop(lr=0.1, alpha=0.75)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[4.0, -2.0]])
        ...     print(table.read([7]).round(3))
        [[-0.2  0.2]]
    """

    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0
    centered: bool = False

    def requirements(self) -> Mapping[str, Any]:
        return {
            "lr >= 0": self.lr >= 0,
            "alpha >= 0": self.alpha >= 0,
            "eps >= 0": self.eps >= 0,
            "momentum >= 0": self.momentum >= 0,
        }

    def init(self) -> Mapping[str, float]:
        slots = {"square_avg": 0.0}
        if self.momentum:
            slots["momentum_buffer"] = 0.0
        if self.centered:
            slots["grad_avg"] = 0.0
        return slots

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        square = self.alpha * state["square_avg"] + (1 - self.alpha) * grad * grad
        new = {"square_avg": square}
        if self.centered:
            new["grad_avg"] = state["grad_avg"] + (1 - self.alpha) * (grad - state["grad_avg"])
            square = square - new["grad_avg"] ** 2
        move = grad / (sqrt(square) + self.eps)
        if "momentum_buffer" in state:
            move = new["momentum_buffer"] = self.momentum * state["momentum_buffer"] + move
        return weight - self.lr * move, new
