"""Optimizers, and the base class for writing one."""

from embank_kernels.optim import (
    SGD,
    Adagrad,
    Adam,
    ClipByGlobalNorm,
    ClipByNorm,
    ClipByValue,
    Ftrl,
    Optimizer,
    PerRow,
    RMSprop,
    RowwiseAdagrad,
    Rprop,
    SoftRprop,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "ClipByGlobalNorm",
    "ClipByNorm",
    "ClipByValue",
    "Ftrl",
    "Optimizer",
    "PerRow",
    "RMSprop",
    "RowwiseAdagrad",
    "Rprop",
    "SoftRprop",
]
