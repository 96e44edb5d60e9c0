"""Adagrad."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, Operand, sqrt
from embank_kernels.optim.optimizer import Optimizer, PerRow, State


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adaptive subgradient descent, as in PyTorch.

        sum    += grad ** 2
        weight -= lr / (1 + (step - 1) * lr_decay) * grad / (sqrt(sum) + eps)

    `step` counts a row's own updates from 1.

    Duchi, Hazan and Singer, 2011: "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization".

    Args:
        lr: The learning rate. For embeddings, try 0.1 first.
        lr_decay: How fast the rate falls with `step`. A table made with 0 keeps no `step`, so to
            raise it later, start from a small value.
        initial_accumulator_value: The first value of `sum`.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite.

    Example:
        The first push moves each element by `0.5 * 3 / 3`, and the second by `0.5 * 4 / 5`.

        >>> import embank
        >>> optimizer = embank.optim.Adagrad(lr=0.5)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[3.0, -3.0]])
        ...     table.push([7], [[4.0, -4.0]])
        ...     print(table.read([7]).round(3))
        [[-0.9  0.9]]
    """

    lr: float = 0.01
    lr_decay: float = 0.0
    _: KW_ONLY
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def requirements(self) -> Mapping[str, Any]:
        return {
            "lr >= 0": self.lr >= 0,
            "lr_decay >= 0": self.lr_decay >= 0,
            "initial_accumulator_value >= 0": self.initial_accumulator_value >= 0,
            "eps >= 0": self.eps >= 0,
        }

    def init(self) -> Mapping[str, float | PerRow]:
        slots: dict[str, float | PerRow] = {"sum": self.initial_accumulator_value}
        if self.lr_decay:
            slots["step"] = PerRow(0)
        return slots

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        new = {"sum": state["sum"] + grad**2}
        lr: Operand = self.lr
        if "step" in state:
            new["step"] = state["step"] + 1
            lr = self.lr / (1 + state["step"] * self.lr_decay)
        return weight - lr * grad / (sqrt(new["sum"]) + self.eps), new
