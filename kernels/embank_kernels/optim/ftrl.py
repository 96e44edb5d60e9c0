"""FTRL-Proximal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, sign, sqrt, where
from embank_kernels.optim.optimizer import Optimizer, State


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """Follow the regularised leader (FTRL-Proximal).

        z     += grad - (sqrt(n + grad ** 2) - sqrt(n)) / lr * weight
        n     += grad ** 2
        weight = 0 if abs(z) <= l1 else -(z - sign(z) * l1) / ((beta + sqrt(n)) / lr + l2)

    A weight is computed afresh from `z` and `n`, so most of a row's first value is lost in its
    first update: start from `init.Constant(0)`, as the paper does.

    McMahan et al., 2013: "Ad Click Prediction: a View from the Trenches", Algorithm 1.

    Args:
        lr: The learning rate, which is the paper's alpha.
        beta: Added to `sqrt(n)`, to keep the first steps small.
        l1: The strength of the L1 penalty, which makes weights exactly zero.
        l2: The strength of the L2 penalty.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite, or `lr` is 0.

    Example:
        An element stays exactly zero while its summed gradient is within `l1`.

        >>> import embank
        >>> optimizer = embank.optim.Ftrl(lr=1.0, l1=1.0)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[3.0, -0.5]])
        ...     print(table.read([7]).round(3))
        [[-0.5  0. ]]
    """

    lr: float = 0.1
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    def requirements(self) -> Mapping[str, Any]:
        return {
            "lr > 0": self.lr > 0,
            "beta >= 0": self.beta >= 0,
            "l1 >= 0": self.l1 >= 0,
            "l2 >= 0": self.l2 >= 0,
        }

    def init(self) -> Mapping[str, float]:
        return {"z": 0.0, "n": 0.0}

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        n = state["n"] + grad**2
        sigma = (sqrt(n) - sqrt(state["n"])) / self.lr
        z = state["z"] + grad - sigma * weight
        leader = (sign(z) * self.l1 - z) / ((self.beta + sqrt(n)) / self.lr + self.l2)
        return where(abs(z) <= self.l1, 0, leader), {"z": z, "n": n}
