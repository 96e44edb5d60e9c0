"""Every device's rendered programs, sparse and dense, against the NumPy interpreter."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from embank_kernels import expr, optim
from embank_kernels.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, compute_type
from embank_kernels.expr.symbols import Expr, Numbering
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import GRADIENT, Kind, Op, Program
from embank_kernels.program.interpret import interpret
from embank_kernels.types import Term
from tests.kernels.device_cases import (
    assert_same,
    each_dtype,
    each_layout,
    random_bags,
    sums_by_id,
    uploaded_groups,
    whole_numbers,
)

ROWS = 12


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@dataclass(frozen=True)
class Reducing(optim.Optimizer):
    """Every kind of slot, and reductions that feed each other. Whole gradients keep it exact."""

    lr: float = 0.25

    def init(self):
        return {"total": 0.0, "peak": optim.PerRow(0.5), "count": optim.PerRow(2**24)}

    def update(self, weight, grad, state):
        peak = expr.row_max(grad - expr.row_sum(grad)) + state["peak"]
        move = self.lr * grad + expr.row_mean(grad) * expr.sign(peak)
        return weight - move, {
            "total": state["total"] + grad * peak,
            "peak": peak,
            "count": state["count"] + 1,
        }


class Table:
    """Rows and slots on the device, beside a model of them that the interpreter updates."""

    def __init__(self, device, optimizer, weight, served=None):
        rule, real = trace(optimizer), compute_type(weight.dtype)
        self.device, self.scalars = device, rule.scalars(rule.hyperparameters)
        self.program = rule.program.with_served_copy() if served else rule.program
        self.model = [weight.copy()]
        for _, kind, first in rule.slots:
            shape = weight.shape if kind is Kind.ELEMENT else (len(weight),)
            self.model.append(np.full(shape, first, INT64 if kind is Kind.COUNTER else real))
        self.model += [weight.astype(served)] if served else []
        self.arrays = device.upload([array.copy() for array in self.model])
        dtypes = [array.dtype for array in self.model]
        dtypes.insert(GRADIENT, real)
        self.update = device.compile_update(self.program, dtypes, weight.shape[1])

    def push(self, term, left_out=()):
        """Returns the number of rows that the device skipped."""
        device = self.device
        with device.call():
            groups = uploaded_groups(device, term)
            (ids,) = device.download([groups.ids])
            positions, *fields = device.upload([np.where(np.isin(ids, left_out), -1, ids), *term])
            skipped = self.update(self.arrays, self.scalars, positions, groups, Term(*fields))
        return int(skipped)

    def expect(self, term, unchanged=()):
        ids, sums = sums_by_id(term)
        changed = ~np.isin(ids, unchanged)
        rows = [array[ids[changed]].reshape(changed.sum(), -1) for array in self.model]
        interpret(self.program, [rows[0], sums[changed], *rows[1:]], self.scalars)
        for array, new in zip(self.model, rows, strict=True):
            array[ids[changed]] = new.reshape(-1, *array.shape[1:])
        for got, expected in zip(self.device.download(self.arrays), self.model, strict=True):
            assert_same(got, expected)


def random_term(rng, dim, real):
    ids, offsets = random_bags(rng, ROWS - 2, dim)
    return Term(ids, offsets, whole_numbers(rng, (len(offsets) - 1, dim), real))


def row_term(values):
    return Term(np.arange(len(values)), np.arange(len(values) + 1), values)


@each_layout
def test_an_update_runs_the_rule_on_the_pushed_rows_alone(device, rng, dtype, dim):
    table = Table(device, Reducing(), rng.standard_normal((ROWS, dim)).astype(dtype))
    for _ in range(3):
        term = random_term(rng, dim, compute_type(dtype))
        assert table.push(term) == 0
        table.expect(term)
    assert table.model[-1].max() > 2**24


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rprop_is_bit_equal_to_torch_down_to_denormals(device, rng, dtype):
    weight = rng.standard_normal((ROWS, 64)).astype(dtype)
    table, parameter = Table(device, optim.Rprop(), weight), torch.tensor(weight)
    reference = torch.optim.Rprop([parameter])
    scales = rng.choice([0, 1, 1, np.finfo(dtype).tiny / 8], (8, *weight.shape))
    for gradient in (rng.standard_normal(scales.shape) * scales).astype(dtype):
        table.push(row_term(gradient))
        parameter.grad = torch.tensor(gradient)
        reference.step()
    state = reference.state[parameter]
    expected = (parameter, state["prev"], state["step_size"])
    for got, tensor in zip(device.download(table.arrays), expected, strict=True):
        np.testing.assert_array_equal(got, tensor.numpy())


@pytest.mark.parametrize("served", ["float16", "bfloat16"])
def test_master_weights_gather_steps_too_small_for_the_served_rows(device, served):
    table = Table(device, optim.SGD(lr=2.0**-13), np.ones((ROWS, 8), np.float32), FLOATS[served])
    term = row_term(np.ones((ROWS, 8), np.float32))
    for _ in range(32):
        table.push(term)
        table.expect(term)
    assert (table.model[-1].astype(float) == 1 - 2.0**-8).all()


def test_an_update_takes_weights_winners_and_hot_ids(device, rng):
    table = Table(device, optim.SGD(lr=0.5), whole_numbers(rng, (ROWS, 8), np.float32))
    ids, offsets = np.minimum(rng.geometric(0.7, 9000), ROWS) - 1, np.arange(3001) * 3
    weights, values = (whole_numbers(rng, shape, np.float32) for shape in [(9000,), (3000, 8)])
    winners = (offsets[:-1, None] + rng.integers(0, 3, values.shape)).astype(np.int32)
    for extras in [(None, None), (weights, None), (None, winners), (weights, winners)]:
        term = Term(ids, offsets, values, *extras)
        table.push(term)
        table.expect(term)


@pytest.mark.parametrize("dim", [7, 64, 1031])
def test_a_row_that_would_not_be_finite_stays_whole_and_is_counted(device, rng, dim):
    table = Table(device, Reducing(), whole_numbers(rng, (ROWS, dim), np.float32))
    term = row_term(whole_numbers(rng, (ROWS, dim), np.float32))
    term.values[1, 0] = term.values[4, -1] = term.values[5, dim // 2] = -1e30  # `total` overflows.
    assert table.push(term, left_out=[5, 8]) == 2
    table.expect(term, unchanged=[1, 4, 5, 8])


@pytest.mark.parametrize("served", [None, FLOATS["float16"]], ids=["alone", "with a master"])
def test_a_row_that_overflows_half_precision_is_skipped(device, served):
    weight = np.full((3, 8), 65000, np.float32 if served else np.float16)
    table, term = Table(device, optim.SGD(lr=1.0), weight, served), row_term(np.ones((3, 8), "f"))
    term.values[1, 5] = -1000
    assert table.push(term) == 1
    table.expect(term, unchanged=[1])


def test_a_counter_that_would_overflow_skips_its_row(device, rng):
    table = Table(device, Reducing(), whole_numbers(rng, (ROWS, 64), np.float32))
    table.model[-1][3] = 2**63 - 1
    device.scatter(table.arrays[-1], *device.upload([np.arange(ROWS), table.model[-1]]))
    term = row_term(whole_numbers(rng, (ROWS, 64), np.float32))
    assert table.push(term) == 1
    table.expect(term, unchanged=[3])


def test_an_update_of_no_rows_changes_nothing(device, rng):
    table = Table(device, Reducing(), whole_numbers(rng, (ROWS, 64), np.float32))
    assert table.push(row_term(np.empty((0, 64), np.float32))) == 0
    assert_same(device.download(table.arrays[:1])[0], table.model[0])


def program_of(kinds, scalars, formula):
    """`formula(*operands, *scalars)` gives the new values by operand."""
    leaves = [Expr(Op.OPERAND, value=number) for number in range(len(kinds))]
    leaves += [Expr(Op.SCALAR, value=number) for number in range(scalars)]
    numbering = Numbering()
    stores = tuple((number, numbering.add(new)) for number, new in formula(*leaves).items())
    return Program(tuple(kinds), scalars, tuple(numbering.nodes), stores)


def run_both(device, program, arrays, scalars=(), view=lambda array: array):
    there, scalars = device.upload([array.copy() for array in arrays]), np.array(scalars, float)
    device.run(program, [view(array) for array in there], scalars)
    interpret(program, [view(array) for array in arrays], scalars)
    return zip(device.download(there), arrays, strict=True)


def exact_operations(a, b, s):
    chosen = expr.where(((a < b) & ~(a == s)) | (b <= -1), a, -b)
    rounded = Expr(Op.STORED, (a / 3,), 0) - a / 3
    extremes = [expr.minimum(a, b), expr.maximum(a, b), expr.sign(a), expr.sqrt(abs(a))]
    return [a * b + a, a / b - s / 3, chosen, rounded, *extremes, a * 0 + np.inf]


@each_dtype
@pytest.mark.parametrize("exact", [True, False])
def test_run_does_each_operation_as_numpy_does(device, rng, dtype, exact):
    def formula(a, b, *rest):
        inexact = [expr.exp(a), expr.log(a), a**b, rest[-1] ** 3.5 * a]
        return dict(enumerate(exact_operations(a, b, rest[-1]) if exact else inexact, 2))

    special = [0.5, -1, np.inf, -np.inf, np.nan, 1e-40, *rng.standard_normal(14)]
    arrays = [np.array(grid).astype(dtype) for grid in np.meshgrid(special, special)]
    arrays += [np.zeros((20, 20), compute_type(dtype)) for _ in range(9 if exact else 4)]
    program = program_of([Kind.ELEMENT] * len(arrays), 1, formula)
    for got, expected in run_both(device, program, arrays, [0.5]):
        if exact:
            assert_same(got, expected)
        else:
            rtol = 8 * np.finfo(compute_type(dtype)).eps
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, 1e-44)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.reshape(1, -1),
        lambda a: a.reshape(1, -1)[:, 1:-3],
        lambda a: a.reshape(-1, 1),
        lambda a: a.reshape(-1, 10)[:, :4],
        lambda a: a[1::2, 4:12],
        lambda a: a[::-1, ::-3],
        lambda a: a.T,
        lambda a: a[:0],
    ],
    ids=["whole", "flat", "offset", "column", "odd pitch", "window", "reversed", "turned", "empty"],
)
def test_run_takes_any_strides_and_loads_before_it_stores(device, rng, view):
    program = program_of([Kind.ELEMENT] * 2, 0, lambda a, b: {0: b, 1: a - b})
    arrays = list(rng.standard_normal((2, 35, 120)).astype(np.float32))
    for got, expected in run_both(device, program, arrays, view=view):
        assert_same(got, expected)


@pytest.mark.parametrize("columns", [1, 7, 64, 5000])
@pytest.mark.parametrize("reduces", [False, True])
def test_run_keeps_a_value_and_a_counter_for_each_row(device, rng, columns, reduces):
    def formula(a, value, count):
        added = expr.row_sum(a) + expr.row_max(a) if reduces else 1
        return {0: a * value + count, 1: value + added, 2: count + 1.75}

    program = program_of([Kind.ELEMENT, Kind.ROW, Kind.COUNTER], 0, formula)
    shapes = [((9, columns), FLOAT32), ((9, 1), FLOAT64), ((9, 1), INT64)]
    for got, expected in run_both(device, program, [whole_numbers(rng, *s) for s in shapes]):
        assert_same(got, expected)
