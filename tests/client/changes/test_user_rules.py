"""Rules that the shards have never seen."""

import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import embank
from embank import expr, optim
from embank.init import Constant
from embank_protos.codecs import specs
from embank_protos.codecs.rules import encode_rule
from tests.harness.needs import REPOSITORY
from tests.harness.reference_optimizers import RowByRow, exact_gradient

IDS = np.arange(10)


@dataclass(frozen=True)
class Signum(optim.Optimizer):
    lr: float = 0.01
    beta: float = 0.9

    def init(self):
        return {"momentum": 0.0}

    def update(self, weight, grad, state):
        momentum = self.beta * state["momentum"] + (1 - self.beta) * grad
        return weight - self.lr * expr.sign(momentum), {"momentum": momentum}


def test_signum_follows_its_formula_and_trains(client):
    table = client.create_table("items", rows=10, dim=8, optimizer=Signum(lr=0.05, beta=0.5))
    model = RowByRow(table.read(IDS), "Signum", lr=0.05, beta=0.5)
    target = np.random.default_rng(0).uniform(-1, 1, (10, 8)).astype(np.float32)
    for _ in range(40):
        table.push(IDS, table.read(IDS) - target)
        model.push(IDS, model.read() - target)
    np.testing.assert_array_equal(table.read(IDS), model.read())
    assert abs(table.read(IDS) - target).max() < 0.1


STRANGER = """
import sys
import embank
with embank.connect(sys.argv[1:]) as client:
    table = client.table("items")
    table.push([0], [[3, -4]])
    table.set_hyperparameters(lr=2)
    table.push([1], [[3, -4]])
"""


def test_a_process_without_the_class_pushes_clips_and_schedules(client, cluster):
    optimizer = Signum(lr=1, beta=0.5, grad_clip=optim.ClipByNorm(1))
    table = client.create_table("items", rows=2, dim=2, optimizer=optimizer, init=Constant(0))
    subprocess.run([sys.executable, "-c", STRANGER, *cluster.addresses], check=True)
    np.testing.assert_array_equal(table.read([0, 1]), [[-1, 1], [-2, 2]])
    np.testing.assert_allclose(table.state([0, 1])["momentum"], [[0.3, -0.4]] * 2, rtol=1e-5)


@dataclass(frozen=True)
class Statistics(optim.Optimizer):
    def init(self):
        return {"count": optim.PerRow(2**24), "peak": optim.PerRow(-9.0)}

    def update(self, weight, grad, state):
        peak = expr.maximum(state["peak"], expr.row_max(grad))
        return weight - (grad - expr.row_mean(grad)), {"count": state["count"] + 1, "peak": peak}


def test_slots_with_one_value_a_row_and_a_counter_past_what_float32_holds(client):
    table = client.create_table("items", rows=10, dim=32, optimizer=Statistics(), init=Constant(0))
    gradients = exact_gradient(np.random.default_rng(0), 3, 10, 32) - 3
    for gradient in gradients:
        table.push(IDS, gradient)
    state, total = table.state(IDS), gradients.sum(0)
    np.testing.assert_array_equal(state["count"], np.full(10, 2**24 + 3), strict=True)
    np.testing.assert_array_equal(state["peak"], gradients.max((0, 2)), strict=True)
    np.testing.assert_array_equal(table.read(IDS), total.mean(1, keepdims=True) - total)


@dataclass(frozen=True)
class Large(optim.Optimizer):
    operations: int = 0
    slots: int = 0

    def init(self):
        return {f"slot {number}": 0.0 for number in range(self.slots)}

    def update(self, weight, grad, state):
        for _ in range(self.operations):
            weight = weight + grad
        return weight, {name: slot + grad for name, slot in state.items()}


def test_a_rule_near_the_limits_runs(client):
    table = client.create_table("items", rows=1, dim=3, optimizer=Large(950, 16), init=Constant(0))
    table.push([0], [[1, 2, 3]])
    np.testing.assert_array_equal(table.read(0), [950, 1900, 2850])
    np.testing.assert_array_equal(list(table.state(0).values()), [[1, 2, 3]] * 16)


@pytest.mark.parametrize(
    ("rule", "message"), [(Large(1000), "nodes.* 1000"), (Large(0, 17), "17 slots.* 16")]
)
def test_a_rule_past_the_limits_is_refused_and_makes_no_table(client, rule, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        client.create_table("items", rows=1, dim=3, optimizer=rule)
    assert client.tables() == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rule: setattr(rule.nodes[-1], "op", 999), "unknown operation 999"),
        (lambda rule: rule.nodes[-1].args.__setitem__(0, len(rule.nodes) - 1), "cycle"),
        (lambda rule: rule.slots.pop(), "operand or slot"),
        (lambda rule: rule.nodes.extend([rule.nodes[0]] * 1000), "limit is 1000"),
    ],
)
def test_shards_refuse_a_malformed_graph_from_another_client(client, monkeypatch, damage, message):
    def damaged(rule):
        encoded = encode_rule(rule)
        damage(encoded)
        return encoded

    monkeypatch.setattr(specs, "encode_rule", damaged)
    with pytest.raises(embank.InvalidArgument, match=message):
        client.create_table("items", rows=1, dim=3, optimizer=Signum())
    assert client.tables() == []


def test_the_manuals_examples_run(client):
    manual = (REPOSITORY / "docs" / "optimizers.md").read_text()
    table = client.create_table("items", rows=1, dim=2, optimizer=optim.SGD())
    names = {"__name__": __name__, "client": client, "table": table, "np": np}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    rule = names["NormalizedSGD"]()
    table = client.create_table("own", rows=1, dim=2, optimizer=rule, init=Constant(0))
    table.push([0], [[3, 4]])
    np.testing.assert_allclose(table.read(0), [-0.006, -0.008], rtol=1e-6)
