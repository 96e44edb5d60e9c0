"""Fused kernels against the interpreter on random graphs, and each operation against NumPy."""

import numpy as np
import pytest

from embank_kernels import InvalidArgument, expr
from embank_kernels.dtypes import FLOATS, compute_type
from embank_kernels.program.graph import Kind, Level, Node, Op, Program, Type
from embank_kernels.program.interpret import interpret

KINDS = (Kind.ELEMENT, Kind.ELEMENT, Kind.ELEMENT, Kind.ROW, Kind.COUNTER)
SCALARS = 2
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-40]
# These round alike everywhere. Others would differ in a last bit, which a comparison can magnify.
EXACT = {
    **dict.fromkeys([Op.NEGATE, Op.ABS, Op.SIGN, Op.SQRT, Op.STORED], "n"),
    **dict.fromkeys([Op.ROW_SUM, Op.ROW_MEAN, Op.ROW_MAX], "n"),
    **dict.fromkeys([Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.MINIMUM, Op.MAXIMUM], "nn"),
    **dict.fromkeys([Op.LESS, Op.LESS_EQUAL, Op.EQUAL], "nn"),
    Op.NOT: "t",
    Op.AND: "tt",
    Op.OR: "tt",
    Op.WHERE: "tnn",
}


def random_program(rng):
    """Operand 2 is given an exponential, a logarithm or a power; all else is exact."""
    nodes = [Node(Op.OPERAND, value=number) for number in range(len(KINDS))]
    nodes += [Node(Op.SCALAR, value=number) for number in range(SCALARS)]
    nodes += [Node(Op.CONSTANT, value=0.3), Node(Op.LESS, (0, 1)), Node(Op.CONSTANT, value=0.0)]
    zero, hidden = len(nodes) - 1, set()

    def add(op, *args, value=0):
        nodes.append(Node(op, args, value))
        return len(nodes) - 1

    def pick(wanted, highest=Level.ELEMENT):
        traits = Program(KINDS, SCALARS, tuple(nodes), ()).traits
        fit = [
            number
            for number, trait in enumerate(traits)
            if (trait.type is Type.TRUTH) == (wanted == "t")
            if trait.level <= highest and number not in hidden
        ]
        return fit[int(len(fit) * rng.random() ** 0.5)]  # Later nodes more often, for depth.

    for op in rng.choice(list(EXACT), 30):
        args = [pick(wanted) for wanted in EXACT[op]]
        if op in (Op.ROW_SUM, Op.ROW_MEAN):
            args = [add(Op.SIGN, *args)]  # These add exactly in any order.
        made = add(op, *args, value=int(rng.integers(4)) if op is Op.STORED else 0)
        if op in (Op.MINIMUM, Op.MAXIMUM, Op.ROW_MAX):
            hidden.add(made)  # Either zero is right as the larger of 0 and -0; adding 0 gives 0.
            add(Op.ADD, made, zero)
    stores = [(0, pick("n")), (1, pick("n")), (3, pick("n", Level.ROW))]
    stores.append((4, add(Op.ADD, 4, add(Op.SIGN, pick("n", Level.ROW)))))
    last = rng.choice([Op.EXP, Op.LOG, Op.POWER])
    stores.append((2, add(last, *(pick("n") for _ in range(1 + (last is Op.POWER))))))
    return Program(KINDS, SCALARS, tuple(nodes), tuple(stores))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_gives_the_same_result_fused_and_interpreted(device, seed):
    rng = np.random.default_rng(seed)
    program, dtype = random_program(rng), list(FLOATS.values())[seed % 4]
    rows = 5
    columns = rng.choice([1, 3, 16, 37, 300])
    real = compute_type(dtype)
    values = rng.standard_normal((3, rows, columns))
    values[:, 0] = rng.choice(SPECIAL, (3, columns))
    operands = [values[0].astype(dtype), values[1].astype(real), values[2].astype(real)]
    operands += [rng.standard_normal((rows, 1)).astype(real), rng.integers(0, 2**40, (rows, 1))]
    scalars = rng.standard_normal(SCALARS)

    on_device = device.upload([operand.copy() for operand in operands])
    device.run(program, on_device, scalars)
    interpret(program, operands, scalars)

    for number, (got, want) in enumerate(zip(device.download(on_device), operands, strict=True)):
        tolerance = {"rtol": 8 * np.finfo(real).eps, "atol": 1e-37} if number == 2 else {"rtol": 0}
        np.testing.assert_allclose(got.astype(float), want.astype(float), **tolerance)


def test_random_graphs_use_every_operation():
    used = set()
    for seed in range(60):
        program = random_program(np.random.default_rng(seed))
        needed = program.needed(node for _, node in program.stores)
        used |= {program.nodes[number].op for number in needed}
    assert used == set(Op)


class NumPy:
    """The functions of `expr`, as NumPy has them."""

    def __getattr__(self, name):
        if name.startswith("row_"):
            return lambda x: getattr(np, name.removeprefix("row_"))(x, axis=-1, keepdims=True)
        return getattr(np, name)


FORMULAS = {
    "arithmetic": lambda f, a, b: (a + b) * (a - b) / b + -a + (+b),
    "numbers first": lambda f, a, b: (1 + a) * (2 - b) + 3 / b + np.float32(0.5) * a,
    "powers": lambda f, a, b: a**2 + abs(a) ** 0.5 + abs(a) ** b + 2**b + a**3,
    "functions": lambda f, a, b: f.exp(a) + f.log(f.abs(b)) * f.sign(a) + f.sqrt(a * a),
    "bounds": lambda f, a, b: f.minimum(a, b) + 2 * f.maximum(a, 0) + 4 * f.clip(b, -0.5, 1),
    "comparisons": lambda f, a, b: (a < b) * 1 + (a <= b) * 2 + (a > b) * 4 + (a >= b) * 8,
    "equality": lambda f, a, b: (a == b) * 1 + (a != b) * 2,
    "logic": lambda f, a, b: f.where((a > 0) & ~(b > 0) | ((a > 1) ^ (b < -1)), a, 7),
    "a number as a condition": lambda f, a, b: f.where(a - b, a, 7),
    "reductions": lambda f, a, b: f.row_sum(a) + f.row_mean(a * b) * a - f.row_max(-abs(b)),
    "softmax": lambda f, a, b: f.exp(a - f.row_max(a)) / f.row_sum(f.exp(a - f.row_max(a))),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_operations_equal_numpys(device, name):
    a, b = np.random.default_rng(0).standard_normal((2, 4, 35))
    b[:, ::5] = a[:, ::5]
    arrays = device.upload([np.zeros_like(a), a, b])
    out, lazy_a, lazy_b = map(expr.lazy, arrays)
    expr.evaluate(out.assign(FORMULAS[name](expr, lazy_a, lazy_b)))
    want = FORMULAS[name](NumPy(), a, b)
    np.testing.assert_allclose(device.download(arrays)[0], want, rtol=1e-12, atol=1e-12)


LOAD = Node(Op.OPERAND)


@pytest.mark.parametrize(
    ("nodes", "stores", "message"),
    [
        ([LOAD, Node(Op.ADD, (0, 1))], [], "never a cycle"),
        ([LOAD, Node(Op.ADD, (0,))], [], "has 1 arguments, but takes 2"),
        ([Node(Op.OPERAND, value=5)], [], "is number 5, but there are only 5"),
        ([Node(Op.SCALAR, value=0.5)], [], "is number 0.5"),
        ([LOAD, Node(Op.NOT, (0,))], [], "must be a truth value"),
        ([LOAD, Node(Op.LESS, (0, 0))], [(0, 1)], "a store needs a number"),
        ([LOAD], [(0, 0), (0, 0)], "one operand twice"),
        ([LOAD], [(3, 0)], "holds one value a row"),
    ],
)
def test_a_malformed_graph_is_refused(nodes, stores, message):
    with pytest.raises(InvalidArgument, match=message):
        Program(KINDS, SCALARS, tuple(nodes), tuple(stores))
