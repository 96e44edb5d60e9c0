"""A table whose rows count the pushes of `ONES` that were applied to them, downward."""

import numpy as np

import embank

IDS, ONES = np.arange(12), np.ones((12, 1))
COUNTER = {
    "rows": 12,
    "dim": 1,
    "optimizer": embank.optim.SGD(1.0),
    "init": embank.init.Constant(0),
}
