"""Programs that are compiled in pieces: the bits of one function, from code of linear size."""

import dataclasses
import importlib
import re

import numpy as np
import pytest

from embank_kernels import expr
from embank_kernels.cpu import piecewise, update
from embank_kernels.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, compute_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import row_term
from embank_kernels.jit import compile
from embank_kernels.program import pieces
from embank_kernels.program.graph import GRADIENT, WEIGHT, Kind, Node, Op, Program
from embank_kernels.types import Term
from tests.kernels.device_cases import uploaded_groups

ROWS = 5
KINDS = (Kind.ELEMENT, Kind.ELEMENT, Kind.ELEMENT, Kind.ROW, Kind.COUNTER)
SCALARS = np.array([0.3, 1.7])


class Graph:
    """Its first nodes read the operands, and have their numbers."""

    def __init__(self, kinds):
        self.kinds = kinds
        self.nodes = [Node(Op.OPERAND, (), number) for number in range(len(kinds))]

    def __call__(self, op, *args, value=0):
        self.nodes.append(Node(op, args, value))
        return len(self.nodes) - 1

    def storing(self, stores):
        return Program(self.kinds, len(SCALARS), tuple(self.nodes), tuple(stores.items()))


def every_operation(seed):
    """Each operation on elements and on one other level, joined at random. All stays finite."""
    rng, g = np.random.default_rng(seed), Graph(KINDS)
    one, two = g(Op.CONSTANT, value=1), g(Op.CONSTANT, value=2)

    def positive(x):
        return g(Op.ADD, g(Op.ABS, x), one)

    def choice(a, b):
        either = g(Op.OR, g(Op.LESS, a, b), g(Op.EQUAL, a, one))
        holds = g(Op.AND, either, g(Op.NOT, g(Op.LESS_EQUAL, two, b)))
        return g(Op.WHERE, holds, a, g(Op.NEGATE, b))

    steps = [
        choice,
        lambda a, b: g(Op.EXP, g(Op.MINIMUM, a, one)),
        lambda a, b: g(Op.LOG, positive(g(Op.MULTIPLY, a, b))),
        lambda a, b: g(Op.POWER, positive(a), g(Op.MINIMUM, b, one)),
        lambda a, b: g(Op.POWER, positive(a), g(Op.DIVIDE, one, two)),
        lambda a, b: g(Op.DIVIDE, g(Op.MAXIMUM, a, b), g(Op.SQRT, positive(b))),
        lambda a, b: g(Op.SUBTRACT, g(Op.STORED, a, value=WEIGHT), g(Op.SIGN, b)),
    ]
    scalars = [g(Op.SCALAR, value=0), g(Op.SCALAR, value=1)]
    rows, elements = [3, 4], [WEIGHT, GRADIENT, 2]
    for place, step in enumerate(rng.permutation(steps)):
        level = scalars if place % 3 == 0 else rows
        level.append(step(level[-1], int(rng.choice(level + scalars))))
        elements.append(step(elements[-1], int(rng.choice(elements + rows + scalars))))
        reduction = (Op.ROW_SUM, Op.ROW_MEAN, Op.ROW_MAX)[place % 3]
        reduced = g(reduction, scalars[-1] if place == 3 else elements[-1])
        rows.append(g(Op.ADD, g(Op.LOG, positive(reduced)), rows[-1]))
        again = g(Op.OPERAND, value=place % 3)
        elements.append(g(Op.ADD, g(Op.DIVIDE, elements[-1], positive(rows[-1])), again))
    return g.storing({WEIGHT: elements[-1], 2: WEIGHT, 3: rows[-1], 4: g(Op.ADD, 4, one)})


def operands_for(dtype, dim):
    rng, real = np.random.default_rng(0), compute_type(dtype)
    weight, gradient, slot = rng.normal(size=(3, ROWS, dim))
    row = rng.normal(size=(ROWS, 1)).astype(real)
    counter = np.arange(ROWS, dtype=INT64)[:, None]
    return [weight.astype(dtype), gradient.astype(real), slot.astype(real), row, counter]


def updated(device, program, operands):
    run = device.compile_update(program, [a.dtype for a in operands], operands[0].shape[1])
    term = row_term(np.arange(ROWS), operands[GRADIENT])
    with device.call():
        arrays = device.upload([a.copy() for n, a in enumerate(operands) if n != GRADIENT])
        groups = uploaded_groups(device, term)
        skipped = run(arrays, SCALARS, groups.ids, groups, Term(*device.upload(term)))
    assert int(skipped) == 0
    return device.download(arrays)


def evaluated(device, program, operands):
    arrays = device.upload([array.copy() for array in operands])
    device.run(program, arrays, SCALARS)
    return device.download(arrays)


@pytest.mark.parametrize(
    ("run", "dtype", "dim"),
    [
        (updated, FLOAT32, 1),
        (updated, FLOAT16, 7),
        (updated, FLOAT32, 301),
        (updated, FLOAT64, 32),
        (evaluated, FLOAT32, 37),
    ],
)
def test_pieces_give_the_bits_of_one_function(device, monkeypatch, run, dtype, dim):
    renderer = importlib.import_module(f"embank_kernels.{device.name.split(':')[0]}.piecewise")
    program, operands = every_operation(seed=dim), operands_for(dtype, dim)
    monkeypatch.setattr(renderer, "_MOST_FOR_ONE_FUNCTION", 10**9)
    whole = run(device, program, operands)
    monkeypatch.setattr(renderer, "_MOST_FOR_ONE_FUNCTION", 0)
    monkeypatch.setattr(pieces, "_MOST_FOR_A_PIECE", 3 if dim == 7 else 20)
    # With an unused node it is another program, which is compiled anew.
    twin = dataclasses.replace(program, nodes=(*program.nodes, Node(Op.CONSTANT)))
    for got, expected in zip(run(device, twin, operands), whole, strict=True):
        assert np.isfinite(expected).all()
        assert got.tobytes() == expected.tobytes()
    assert not np.array_equal(whole[WEIGHT], operands[WEIGHT])


def chained_means(count):
    """`x += row_mean(x) * -0.3`, again and again."""
    g = Graph(KINDS[:2])
    factor, x = g(Op.NEGATE, g(Op.SCALAR)), GRADIENT
    for _ in range(count):
        x = g(Op.ADD, x, g(Op.MULTIPLY, g(Op.ROW_MEAN, x), factor))
    return g.storing({WEIGHT: x})


def by_halves(columns):
    half = len(columns) // 2
    return by_halves(columns[:half] + columns[half:]) if half else columns[0]


def test_a_long_chain_of_reductions_sums_in_sixteen_lanes(device):
    operands = operands_for(FLOAT32, 52)[:2]
    x = operands[GRADIENT].T
    for _ in range(330):
        total = by_halves(x[:16] + x[16:32] + x[32:48]) + by_halves(x[48:])
        x = x + total / np.float32(52) * np.float32(-0.3)
    (weight,) = updated(device, chained_means(330), operands)
    np.testing.assert_allclose(weight, x.T, rtol=0, atol=0 if device.name == "cpu" else 1e-5)


def chain_of(op, count):
    g, x = Graph(KINDS[:2]), GRADIENT
    for _ in range(count):
        x = g(op, x)
    return g.storing({WEIGHT: x})


@pytest.mark.parametrize("shape", [chained_means, lambda count: chain_of(Op.EXP, 3 * count)])
def test_code_grows_with_the_rule_but_no_function_does(shape, monkeypatch):
    class NotCompiled(Exception):
        pass

    def refuse(source):
        raise NotCompiled(source)

    def lines_of_functions(count):
        with pytest.raises(NotCompiled) as caught:
            update._update(shape(count), (FLOAT32, FLOAT32), 47)
        functions = re.findall(r"^define .*?^}", str(caught.value), re.DOTALL | re.MULTILINE)
        return [function.count("\n") for function in functions]

    monkeypatch.setattr(compile, "_load", refuse)
    half, whole = lines_of_functions(160), lines_of_functions(320)
    assert sum(whole) <= 2 * sum(half)
    assert max(whole) < 1.1 * max(half)


def test_an_expression_too_large_for_the_stack_is_refused(monkeypatch):
    monkeypatch.setattr(piecewise, "_MOST_FRAME_BYTES", 1000)
    array = np.ones(3)
    x = expr.lazy(array)
    for _ in range(200):
        x = expr.log(x)
    with pytest.raises(InvalidArgument, match=r"has 201 operations, .* evaluate it in parts"):
        expr.evaluate(expr.lazy(array).assign(x))
    assert array.tolist() == [1, 1, 1]
