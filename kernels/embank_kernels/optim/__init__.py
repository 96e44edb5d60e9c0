"""Optimizers. Each is one rule in the expression language, compiled where it runs."""

from embank_kernels.optim.clip import ClipByGlobalNorm, ClipByNorm, ClipByValue
from embank_kernels.optim.optimizer import Optimizer, PerRow
from embank_kernels.optim.rprop import Rprop
from embank_kernels.optim.sgd import SGD

__all__ = [
    "SGD",
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "Optimizer",
    "PerRow",
    "Rprop",
]
