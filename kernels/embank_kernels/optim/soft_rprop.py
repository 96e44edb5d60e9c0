"""An Rprop for any batch size."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, clip, exp, log, maximum, row_mean, sqrt
from embank_kernels.optim.optimizer import Optimizer, PerRow, State

# A floor under the divisor. An added epsilon would make every update depend on the loss's scale.
_SMALLEST_SUM = 1e-30


@dataclass(frozen=True)
class SoftRprop(Optimizer):
    """Rprop for mini-batches: Adagrad's update, with a learning rate that each element adapts.

    Rprop grows or shrinks a step size by a fixed factor, however small the two gradients that it
    compares, so noise drives it to a bound. Here the factor depends on how strongly the gradient
    agrees with a moving average of earlier ones. With `step` the number of the row's updates:

        sum      += grad ** 2
        agreement = clip(grad * prev / (sum / step), -1, 1)
        step_size = clip(step_size * eta ** agreement, *step_sizes)
        weight   -= step_size * grad / sqrt(sum)
        prev      = beta * prev + (1 - beta) * grad

    The result does not depend on the scale of the loss. Start from small values, such as
    `init.Normal(std=0.1)`, and shuffle each epoch.

    Args:
        lr: The first step size, and nothing more. Schedule `step_sizes` instead.
        eta: The most by which one update multiplies or divides a step size. 1 gives Adagrad.
        beta: The decay of the gradient's moving average.
        step_sizes: The smallest and the largest step size.
        rowwise: Whether a row shares one `sum` and one `step_size`, which halves a table's memory.
            `grad ** 2` and `grad * prev` are then means over the row. Dense parameters have no
            rows, and cannot use it.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is negative or not finite, `eta` is below 1, `beta` is not
            below 1, or `step_sizes` decreases.

    Example:
        Adagrad would give -0.18 and -0.02. Agreement lengthens a step, and a flip shortens it.

        >>> import embank
        >>> optimizer = embank.optim.SoftRprop(lr=0.1)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[3.0, 3.0]])
        ...     table.push([7], [[4.0, -4.0]])
        ...     print(table.read([7]).round(3))
        [[-0.181 -0.021]]
    """

    lr: float = 0.1
    eta: float = 1.2
    beta: float = 0.9
    step_sizes: tuple[float, float] = (1e-6, 50.0)
    _: KW_ONLY
    rowwise: bool = False

    def requirements(self) -> Mapping[str, Any]:
        low, high = self.step_sizes
        return {
            "lr >= 0": self.lr >= 0,
            "eta >= 1": self.eta >= 1,
            "0 <= beta < 1": (self.beta >= 0) & (self.beta < 1),
            "0 <= step_sizes[0] <= step_sizes[1]": (low >= 0) & (low <= high),
        }

    def init(self) -> Mapping[str, float | PerRow]:
        return {
            "prev": 0.0,
            "sum": PerRow(0.0) if self.rowwise else 0.0,
            "step_size": PerRow(self.lr) if self.rowwise else self.lr,
            "step": PerRow(0),
        }

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        square = grad**2
        product = grad * state["prev"]
        if self.rowwise:
            square = row_mean(square)
            product = row_mean(product)
        step = state["step"] + 1
        total = state["sum"] + square
        divisor = maximum(total, _SMALLEST_SUM)
        agreement = clip(product / divisor * step, -1, 1)
        step_size = clip(state["step_size"] * exp(log(self.eta) * agreement), *self.step_sizes)
        prev = self.beta * state["prev"] + (1 - self.beta) * grad
        slots = {"prev": prev, "sum": total, "step_size": step_size, "step": step}
        return weight - step_size / sqrt(divisor) * grad, slots
