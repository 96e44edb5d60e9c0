"""Optimizers. Each is one rule in the expression language, compiled where it runs.

`optimizer` has the base class and traces an instance to a `Rule`, the form that shards take.
"""

from embank_kernels.optim.adagrad import Adagrad
from embank_kernels.optim.adam import Adam
from embank_kernels.optim.clip import ClipByGlobalNorm, ClipByNorm, ClipByValue
from embank_kernels.optim.ftrl import Ftrl
from embank_kernels.optim.optimizer import Optimizer, PerRow
from embank_kernels.optim.rmsprop import RMSprop
from embank_kernels.optim.rowwise_adagrad import RowwiseAdagrad
from embank_kernels.optim.rprop import Rprop
from embank_kernels.optim.sgd import SGD
from embank_kernels.optim.soft_rprop import SoftRprop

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
