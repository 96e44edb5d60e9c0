"""FTRL-Proximal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, sign, sqrt, where
from embank_kernels.optim.optimizer import Optimizer, State


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """Follow the regularised leader: Algorithm 1 of McMahan et al., 2013, with `lr` for alpha.

        z     += grad - (sqrt(n + grad ** 2) - sqrt(n)) / lr * weight
        n     += grad ** 2
        weight = 0 if abs(z) <= l1 else -(z - sign(z) * l1) / ((beta + sqrt(n)) / lr + l2)

    `l1` makes weights exactly zero. A weight is computed afresh from `z` and `n`, so most of a
    row's first value is lost in its first update: start from `init.Constant(0)`, as the paper does.

    >>> Ftrl(l1=0.5).init()
    {'z': 0.0, 'n': 0.0}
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
