"""A rule as long as the limits allow, on a real shard."""

from dataclasses import dataclass

import numpy as np

from embank import expr, optim
from embank.init import Constant

ROUNDS = 495


@dataclass(frozen=True)
class Chained(optim.Optimizer):
    def update(self, weight, grad, state):
        for _ in range(ROUNDS):
            grad = grad - expr.row_mean(grad)
        return weight - grad, {}


def test_a_chain_of_reductions_at_the_limit_trains(client):
    table = client.create_table("t", rows=2, dim=19, optimizer=Chained(), init=Constant(0))
    gradient = np.arange(38.0).reshape(2, 19)
    table.push([0, 1], gradient)
    assert np.array_equal(table.read([0, 1]), gradient.mean(axis=1, keepdims=True) - gradient)
