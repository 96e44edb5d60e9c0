"""Which of an optimizer's fields are hyperparameters, and which values they take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from embank_kernels import InvalidArgument, expr, optim
from embank_kernels.optim.optimizer import trace


@dataclass(frozen=True)
class Mixed(optim.Optimizer):
    lr: float = 1
    betas: tuple = (0.9, 0.99)
    floor: float | None = None
    kind: Literal["float32", "half"] = "half"
    squash: Callable[[float], float] = expr.sign

    def update(self, weight, grad, state):
        return weight - self.lr * self.betas[0] * self.squash(grad), {}


def test_floats_are_hyperparameters_however_they_are_written():
    values = trace(Mixed(betas=[0, 0.5])).hyperparameters
    assert values == {"lr": 1.0, "betas": (0.0, 0.5), "weight_decay": 0.0}
    assert trace(Mixed(floor=2)).hyperparameters["floor"] == 2.0


def test_a_numpy_truth_value_is_a_flag():
    assert trace(optim.SGD(maximize=np.True_)).settings == trace(optim.SGD(maximize=True)).settings


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(maximize="False"), "True or False"),
        (lambda: optim.Adam(amsgrad="no"), "True or False"),
        (lambda: optim.Adam(betas=np.array(0.5)), "2 numbers"),
        (lambda: optim.SGD(lr=10**400), "finite"),
        (lambda: trace(type("NoSlots", (Mixed,), {"init": lambda _: None})()), "dict of slots"),
    ],
)
def test_a_wrong_field_is_refused(make, message):
    with pytest.raises(InvalidArgument, match=message):
        make()
