"""What tables are compared with: PyTorch's optimizers, and published formulas in its form."""

import numpy as np
import torch


class _Formula(torch.optim.Optimizer):
    def __init__(self, params, weight_decay=0.0, maximize=False, **options):
        super().__init__(params, {})
        self._weight_decay = weight_decay
        self._sign = -1 if maximize else 1
        self._options = options

    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            if w.grad is not None:
                g = self._sign * w.grad + self._weight_decay * w
                w.copy_(self.formula(w, g, self.state[w], **self._options))


class RowwiseAdagrad(_Formula):
    def formula(self, w, g, state, lr=0.01, eps=1e-10):
        state["sum"] = state.get("sum", 0) + g.square().mean()
        return w - lr * g / (state["sum"].sqrt() + eps)


class Ftrl(_Formula):
    def formula(self, w, g, state, lr=0.1, beta=1.0, l1=0.0, l2=0.0):
        z, n = (state.get(name, torch.zeros_like(w)) for name in "zn")
        sigma = ((n + g * g).sqrt() - n.sqrt()) / lr
        z, n = state["z"], state["n"] = z + g - sigma * w, n + g * g
        return -torch.nn.functional.softshrink(z, l1) / ((beta + n.sqrt()) / lr + l2)


class Signum(_Formula):
    def formula(self, w, g, state, lr=0.01, beta=0.9):
        state["momentum"] = beta * state.get("momentum", 0) + (1 - beta) * g
        return w - lr * state["momentum"].sign()


def optimizer_class(name):
    formulas = {kind.__name__: kind for kind in _Formula.__subclasses__()}
    return formulas.get(name) or getattr(torch.optim, name)


class RowByRow:
    """A table in which each row is its own parameter, with no gradient unless it is pushed."""

    def __init__(self, values, name, **options):
        self.rows = [torch.tensor(row, requires_grad=True) for row in values]
        self.optimizer = optimizer_class(name)(self.rows, **options)

    def backward(self, ids, values):
        """Set the gradients, and return the rows that have one."""
        self.optimizer.zero_grad()
        for row, value in zip(ids, values, strict=True):
            self.rows[row].backward(torch.tensor(value, dtype=self.rows[row].dtype))
        return [row for row in self.rows if row.grad is not None]

    def push(self, ids, values):
        self.backward(ids, values)
        self.optimizer.step()

    def read(self):
        return np.stack([row.detach().numpy() for row in self.rows])

    def write(self, values):
        for row, value in zip(self.rows, values, strict=True):
            row.detach().numpy()[:] = value

    def slot(self, name, ids):
        return np.stack([self.optimizer.state[self.rows[row]][name].numpy() for row in ids])


# Every built-in rule and variant, with steps far above the rounding of bfloat16.
OPTIMIZERS = {
    "SGD": ("SGD", {"lr": 0.05}),
    "SGD dampened": ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3}),
    "SGD nesterov": ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    "Adagrad": ("Adagrad", {"lr": 0.1}),
    "Adagrad decaying": (
        "Adagrad",
        {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1},
    ),
    "RowwiseAdagrad": ("RowwiseAdagrad", {"lr": 0.1, "eps": 0.1}),
    "Adam": ("Adam", {"lr": 0.05}),
    "AdamW amsgrad": (
        "Adam",
        {"lr": 0.05, "betas": (0.8, 0.5), "eps": 0.1, "weight_decay": 0.5}
        | {"amsgrad": True, "decoupled_weight_decay": True},
    ),
    "RMSprop": ("RMSprop", {}),
    "RMSprop centered": (
        "RMSprop",
        {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "centered": True},
    ),
    "Ftrl": ("Ftrl", {"lr": 0.5, "beta": 0.5, "l1": 0.7, "l2": 0.3}),
    "Rprop": ("Rprop", {"lr": 0.05, "step_sizes": (0.02, 0.07)}),
}


def exact_gradient(rng, *shape):
    """Eighths, which add exactly in any order."""
    return (rng.integers(-16, 17, shape) / 8).astype(np.float32)
