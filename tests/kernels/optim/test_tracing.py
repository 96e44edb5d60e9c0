"""From an optimizer's class to its rule: what is fixed, what is not, and what is refused."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from embank_kernels import InvalidArgument, expr, optim
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import Kind

NOT_ARITHMETIC = {"params", "foreach", "fused", "capturable", "differentiable"}


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "RMSprop", "Rprop"])
def test_arguments_have_torchs_names_defaults_and_positions(name):
    ours = inspect.signature(getattr(optim, name)).parameters
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    wanted = [argument for argument in theirs if argument not in NOT_ARITHMETIC]
    assert {key: ours[key].default for key in wanted} == {k: theirs[k].default for k in wanted}
    positional = [key for key, value in ours.items() if value.kind is not value.KEYWORD_ONLY]
    assert positional == wanted[: len(positional)]


@dataclass(frozen=True)
class Mixed(optim.Optimizer):
    lr: float = 0.1
    bounds: tuple[float, float] = (-1.0, 1.0)
    signed: bool = False

    def init(self):
        return {"last": 0.0, "norm": optim.PerRow(0.0), "count": optim.PerRow(0)}

    def update(self, weight, grad, state):
        move = expr.sign(grad) if self.signed else expr.clip(grad, *self.bounds)
        new = {"last": grad, "norm": expr.row_sum(grad**2), "count": state["count"] + 1}
        return weight - self.lr * move, new


def test_floats_are_run_time_values_and_other_fields_are_fixed():
    rule = trace(Mixed())
    assert rule.hyperparameters == {"lr": 0.1, "bounds": (-1.0, 1.0), "weight_decay": 0.0}
    assert [slot.kind for slot in rule.slots] == [Kind.ELEMENT, Kind.ROW, Kind.COUNTER]
    assert trace(Mixed(lr=1, bounds=[0, 2], weight_decay=0.5)).program == rule.program
    assert trace(Mixed(signed=True)).program != rule.program


def with_update(update, slots=None):
    members = {"update": update, "init": lambda self: slots or {}}
    return type("Broken", (Mixed,), members)()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optim.Rprop, "must be an instance"),
        (optim.Optimizer(), "must define update"),
        (with_update(lambda self, w, g, s: w - g), "must return the new weight and a dict"),
        (with_update(lambda self, w, g, s: (w if g > 0 else -w, {})), r"expr\.where"),
        (with_update(lambda self, w, g, s: (w if self.lr else -w, {})), r"expr\.where"),
        (with_update(lambda self, w, g, s: (w - s["m"], {})), "reads slot 'm'"),
        (with_update(lambda self, w, g, s: (w, {}), {"m": 0.0}), r"init declares \['m'\]"),
        (with_update(lambda self, w, g, s: (w, {"m": g})), r"returns the slots \['m'\]"),
        (with_update(lambda self, w, g, s: (w, s), {"m": "0"}), "must map names to numbers"),
        (with_update(lambda self, w, g, s: (w, s), {"m": np.nan}), "finite"),
        (with_update(lambda self, w, g, s: (w, {"m": g}), {"m": optim.PerRow(0.0)}), "row_mean"),
        (
            with_update(lambda self, w, g, s: (w - expr.lazy([1.0]), {})),
            "keep the values in a slot",
        ),
    ],
)
def test_a_broken_rule_is_refused_when_traced(optimizer, message):
    with pytest.raises(InvalidArgument, match=message):
        trace(optimizer)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"lr": -1}),
        (optim.SGD, {"lr": "0.1"}),
        (optim.SGD, {"lr": np.inf}),
        (optim.SGD, {"nesterov": True}),
        (optim.SGD, {"weight_decay": -1}),
        (optim.SGD, {"grad_clip": 1.0}),
        (optim.Adagrad, {"lr_decay": -1}),
        (optim.Adagrad, {"initial_accumulator_value": -1}),
        (optim.RowwiseAdagrad, {"eps": -1}),
        (optim.Adam, {"betas": (0.9, 1)}),
        (optim.Adam, {"betas": (0.9,)}),
        (optim.RMSprop, {"alpha": -1}),
        (optim.RMSprop, {"momentum": -1}),
        (optim.Ftrl, {"lr": 0}),
        (optim.Ftrl, {"l1": -1}),
        (optim.Rprop, {"lr": -0.1}),
        (optim.Rprop, {"etas": (0, 1.2)}),
        (optim.Rprop, {"etas": (1, 1.2)}),
        (optim.Rprop, {"etas": (0.5, 1)}),
        (optim.Rprop, {"step_sizes": (-1, 1)}),
        (optim.Rprop, {"step_sizes": (2, 1)}),
        (optim.Rprop.minibatch, {"lr": -1}),
        (optim.ClipByValue, {"limit": 0}),
        (optim.ClipByNorm, {"limit": np.nan}),
    ],
)
def test_a_bad_argument_is_refused_by_name(kind, options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        kind(**options)
