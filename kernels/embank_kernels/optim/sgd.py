"""Stochastic gradient descent."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from embank_kernels.expr.symbols import Expr, where
from embank_kernels.optim.optimizer import Optimizer, PerRow, State


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent with momentum, as in PyTorch.

        buffer  = momentum * buffer + (1 - dampening) * grad     (the first time, grad)
        weight -= lr * (grad + momentum * buffer if nesterov else buffer)

    Polyak, 1964: "Some Methods of Speeding Up the Convergence of Iteration Methods". Sutskever et
    al., 2013: "On the Importance of Initialization and Momentum in Deep Learning".

    Args:
        lr: The learning rate.
        momentum: The decay rate of the buffer. A table made with 0 has no buffer and takes no
            memory for one, so to raise it later, start from a small value.
        dampening: The share of each gradient that is kept out of the buffer.
        nesterov: Whether to use Nesterov momentum, which needs `momentum > 0` and `dampening == 0`.
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is not finite, `lr`, `momentum` or `weight_decay` is
            negative, or `nesterov` lacks what it needs.

    Example:
        With momentum, the second of two equal gradients moves a row further than the first.

        >>> import embank
        >>> optimizer = embank.optim.SGD(lr=0.5, momentum=0.5)
        >>> zeros = embank.init.Constant(0)
        >>> with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        ...     table = client.create_table("t", dim=2, optimizer=optimizer, init=zeros)
        ...     table.push([7], [[4.0, -2.0]])
        ...     table.push([7], [[4.0, -2.0]])
        ...     print(table.read([7]).round(3))
        [[-5.   2.5]]
    """

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    _: KW_ONLY
    nesterov: bool = False

    def requirements(self) -> Mapping[str, Any]:
        required = {"lr >= 0": self.lr >= 0, "momentum >= 0": self.momentum >= 0}
        if self.nesterov:
            undamped = (self.momentum > 0) & (self.dampening == 0)
            required["momentum > 0 and dampening == 0 with nesterov"] = undamped
        return required

    def init(self) -> Mapping[str, float | PerRow]:
        if not self.momentum:
            return {}
        if self.dampening:  # The first gradient is not dampened, so steps must be counted.
            return {"momentum_buffer": 0.0, "step": PerRow(0)}
        return {"momentum_buffer": 0.0}

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        if not state:
            return weight - self.lr * grad, {}
        # While a schedule holds the momentum at 0, the state is left unchanged, as in PyTorch.
        on = self.momentum != 0
        old = state["momentum_buffer"]
        added = grad
        new = {}
        if "step" in state:
            new["step"] = state["step"] + on
            added = where(state["step"] == 0, 1, 1 - self.dampening) * grad
        buffer = self.momentum * old + added
        new["momentum_buffer"] = where(on, buffer, old)
        move = grad + self.momentum * buffer if self.nesterov else where(on, buffer, grad)
        return weight - self.lr * move, new
