"""Tables of two columns whose rows count, downward, the pushes that they have had."""

import numpy as np

import embank
from embank.init import Constant

COUNTER = {"dim": 2, "optimizer": embank.optim.SGD(lr=1.0), "init": Constant(0)}


def push(table, ids):
    table.push(ids, np.ones((len(ids), 2)))


def stored(table):
    return sorted(id for ids, _ in table.scan() for id in ids.tolist())
