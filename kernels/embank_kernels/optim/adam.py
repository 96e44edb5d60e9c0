"""Adam, with its AMSGrad and AdamW variants."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, maximum, sqrt
from embank_kernels.optim.optimizer import Optimizer, PerRow, State


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adaptive moment estimation, as in PyTorch.

        exp_avg    = betas[0] * exp_avg    + (1 - betas[0]) * grad
        exp_avg_sq = betas[1] * exp_avg_sq + (1 - betas[1]) * grad ** 2
        m, v       = exp_avg / (1 - betas[0] ** step), exp_avg_sq / (1 - betas[1] ** step)
        weight    -= lr * m / (sqrt(v) + eps)

    `step` counts a row's own updates from 1.

    Kingma and Ba, 2015: "Adam: A Method for Stochastic Optimization".

    Args:
        lr: The learning rate.
        betas: The decay rates of the gradient's running mean and of its running square.
        eps: Added to the denominator, to keep it from 0.
        amsgrad: Whether to use the largest `exp_avg_sq` so far (Reddi et al., 2018), which takes
            one more slot.
        decoupled_weight_decay: Whether to multiply the weight by `1 - lr * weight_decay` and leave
            the gradient alone. That is AdamW (Loshchilov and Hutter, 2019).
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated,
            unless it is decoupled.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite, or a beta is not below 1.

    Example:
        A row's first push moves each element by `lr`, whatever the size of its gradient.

        >>> import embank
        >>> optimizer = embank.optim.Adam(lr=0.1)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[4.0, -2.0]])
        ...     print(table.read([7]).round(3))
        [[-0.1  0.1]]
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    amsgrad: bool = False
    decoupled_weight_decay: bool = False

    def requirements(self) -> Mapping[str, Any]:
        return {
            "lr >= 0": self.lr >= 0,
            "0 <= betas[0] < 1": (self.betas[0] >= 0) & (self.betas[0] < 1),
            "0 <= betas[1] < 1": (self.betas[1] >= 0) & (self.betas[1] < 1),
            "eps >= 0": self.eps >= 0,
        }

    def init(self) -> Mapping[str, float | PerRow]:
        slots: dict[str, float | PerRow] = {"step": PerRow(0), "exp_avg": 0.0, "exp_avg_sq": 0.0}
        if self.amsgrad:
            slots["max_exp_avg_sq"] = 0.0
        return slots

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        beta1, beta2 = self.betas
        step = state["step"] + 1
        mean = state["exp_avg"] + (1 - beta1) * (grad - state["exp_avg"])
        square = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
        if self.decoupled_weight_decay:
            weight = weight * (1 - self.lr * self.weight_decay)
        scale = sqrt(square) / sqrt(1 - beta2**step) + self.eps
        return weight - self.lr / (1 - beta1**step) * mean / scale, new

    def _decays_gradient(self) -> bool:
        return not self.decoupled_weight_decay
