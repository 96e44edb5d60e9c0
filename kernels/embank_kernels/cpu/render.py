"""A program's nodes as vector code over one row, in one function. `piecewise` takes large ones."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from embank_kernels.dtypes import BOOL, FLOAT64, DType
from embank_kernels.jit import functions
from embank_kernels.jit.builder import Builder, Pointer, narrow, widen
from embank_kernels.jit.values import Number, Value, intrinsic, select
from embank_kernels.program.graph import REDUCTIONS, Kind, Level, Op, Program, Type
from embank_kernels.program.interpret import real_type

LANES = 16

_FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.NEGATE: operator.neg,
    Op.ABS: functools.partial(intrinsic, "fabs"),
    Op.SIGN: functions.sign,
    Op.SQRT: functools.partial(intrinsic, "sqrt"),
    Op.EXP: functions.exp,
    Op.LOG: functools.partial(intrinsic, "log"),
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.POWER: functools.partial(intrinsic, "pow"),
    Op.MINIMUM: functions.minimum,
    Op.MAXIMUM: functions.maximum,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.EQUAL: operator.eq,
    Op.NOT: operator.invert,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.WHERE: select,
}

# (operand, column, lanes) to those elements of the row in hand.
Load = Callable[[int, Number, int], Value]


class Renderer:
    """Computes each node as rarely as its level allows: once a call, a row or a block."""

    def __init__(
        self, k: Builder, program: Program, dtypes: Sequence[DType], scalars: Pointer
    ) -> None:
        self._k = k
        self._program = program
        self._dtypes = dtypes
        self._scalars = scalars
        self._real = real_type(dtypes)
        self._values: dict[int, Value] = {}
        self._needed = program.needed(node for _, node in program.stores)
        for number in self._at(Level.SCALAR, self._needed):
            self._compute(number)

    def row(
        self, width: Value | int, load: Load, step: int = LANES
    ) -> Iterator[tuple[int, Number, Value]]:
        """Yields (operand, column, new value), at the point in the code where it can be stored.

        `step` is the columns in a block. Reductions keep `LANES`, since their rounding follows it.
        """
        program = self._program
        for number in self._at(Level.ROW, self._needed):
            if program.nodes[number].op in REDUCTIONS:
                self._values[number] = self._reduce(number, width, load)
            else:
                self._compute(number, load)
        wide = [store for store in program.stores if program.operands[store[0]] is Kind.ELEMENT]
        for column, lanes in self._k.blocks(width, step):
            self._block([node for _, node in wide], load, column, lanes)
            for operand, node in wide:
                yield operand, column, self._values[node].spread(lanes)
        for operand, node in program.stores:
            if program.operands[operand] is not Kind.ELEMENT:
                yield operand, 0, self._values[node]

    def _at(self, level: Level, numbers: Sequence[int]) -> list[int]:
        return [number for number in numbers if self._program.traits[number].level is level]

    def _block(self, roots: Sequence[int], load: Load, column: Number, lanes: int) -> None:
        for number in self._program.elements_needed(roots):
            self._compute(number, load, column, lanes)

    def _reduce(self, number: int, width: Value | int, load: Load) -> Value:
        k = self._k
        node = self._program.nodes[number]
        is_max = node.op is Op.ROW_MAX
        combine, neutral = (functions.maximum, -math.inf) if is_max else (operator.add, 0.0)
        whole = k.variable(neutral, self._real, LANES)
        rest = k.variable(neutral, self._real)
        for column, lanes in k.blocks(width, LANES):
            self._block(node.args, load, column, lanes)
            block = self._values[node.args[0]].to(self._real).spread(lanes)
            if lanes == LANES:
                whole.value = combine(whole.value, block)
            else:
                rest.value = combine(rest.value, block.reduce(combine))
        total = combine(whole.value.reduce(combine), rest.value)
        if node.op is Op.ROW_MEAN:
            return total / (width.to(self._real) if isinstance(width, Value) else width)
        return total

    def _compute(
        self, number: int, load: Load | None = None, column: Number = 0, lanes: int = 1
    ) -> None:
        node = self._program.nodes[number]
        if node.op is Op.OPERAND:
            assert load is not None
            args = [load(int(node.value), column, lanes)]
        else:
            args = [self._values[arg] for arg in node.args]
        self._values[number] = evaluate(
            self._k, self._program, self._dtypes, self._scalars, number, args
        )


def evaluate(
    k: Builder,
    program: Program,
    dtypes: Sequence[DType],
    scalars: Pointer,
    number: int,
    args: Sequence[Value],
) -> Value:
    """A node that is no reduction. An operand's one argument is what was loaded from it."""
    node = program.nodes[number]
    dtype = FLOAT64 if program.traits[number].works_in is Type.WIDE else real_type(dtypes)
    args = [arg if arg.dtype == BOOL else arg.to(dtype) for arg in args]
    if node.op is Op.OPERAND:
        return args[0]
    if node.op is Op.SCALAR:
        return scalars[int(node.value)]
    if node.op is Op.CONSTANT:
        return k.constant(node.value, FLOAT64)
    if node.op is Op.STORED:
        stored = dtypes[int(node.value)]
        return widen(narrow(args[0], stored), stored).to(dtype)
    return _FUNCTIONS[node.op](*args)
