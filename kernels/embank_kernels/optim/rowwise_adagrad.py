"""Adagrad with one sum a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, row_mean, sqrt
from embank_kernels.optim.optimizer import Optimizer, PerRow, State


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """Adagrad whose state is one number a row, for half the memory.

        sum    += mean(grad ** 2)
        weight -= lr / (sqrt(sum) + eps) * grad

    Dense parameters have no rows, and cannot use it.

    Mudigere et al., 2022: "Software-Hardware Co-design for Fast and Scalable Training of Deep
    Learning Recommendation Models".

    Args:
        lr: The learning rate.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite.

    Example:
        Both elements are divided by one number, the root of `(49 + 1) / 2`.

        >>> import embank
        >>> optimizer = embank.optim.RowwiseAdagrad(lr=0.5)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[7.0, -1.0]])
        ...     print(table.read([7]).round(3))
        [[-0.7  0.1]]
    """

    lr: float = 0.01
    eps: float = 1e-10

    def requirements(self) -> Mapping[str, Any]:
        return {"lr >= 0": self.lr >= 0, "eps >= 0": self.eps >= 0}

    def init(self) -> Mapping[str, PerRow]:
        return {"sum": PerRow(0.0)}

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        total = state["sum"] + row_mean(grad**2)
        return weight - self.lr / (sqrt(total) + self.eps) * grad, {"sum": total}
