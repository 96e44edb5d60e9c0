"""A large program as vector code in pieces. `program/pieces.py` gives the scheme.

Each piece is a function of its own. The kernel has one loop for all the reductions and one for the
stores, and reads from tables which pieces each stage calls. The operations, the lanes and the order
of every sum are those of `Renderer`, and so are the bits.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from embank_kernels.cpu.render import LANES, Load, Renderer, evaluate
from embank_kernels.dtypes import BOOL, FLOAT64, INT64, UINT8, DType
from embank_kernels.errors import InvalidArgument
from embank_kernels.jit import functions
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.values import Number, Value, select
from embank_kernels.program.graph import REDUCTIONS, Kind, Level, Op, Program, Type
from embank_kernels.program.interpret import real_type
from embank_kernels.program.pieces import Piece, Pieces, cost_exceeds

_MOST_FOR_ONE_FUNCTION = 500  # About a second. No built-in rule costs more than 70.
_MOST_FRAME_BYTES = 1 << 20  # It lies on the stack. A table's rule needs an eighth of this at most.


def renderer_for(
    k: Builder, program: Program, dtypes: Sequence[DType], scalars: Pointer
) -> "Renderer | PiecewiseRenderer":
    kind = PiecewiseRenderer if cost_exceeds(program, _MOST_FOR_ONE_FUNCTION) else Renderer
    return kind(k, program, dtypes, scalars)


class _Layout:
    """Where values lie in the frame. It starts with the block that a reduction is to take in."""

    def __init__(self, program: Program, dtypes: Sequence[DType]) -> None:
        self.program = program
        self.dtypes = dtypes
        self.plan = Pieces(program)
        self.real = real_type(dtypes)
        self.offsets: dict[int, int] = {}
        self.size = LANES * self.real.itemsize
        numbers = [*self.plan.operands.values(), *self.plan.kept]
        for number in sorted(numbers, key=self._bytes, reverse=True):  # So all are aligned.
            self.offsets[number] = self.size
            self.size += self._bytes(number)
        if self.size > _MOST_FRAME_BYTES:
            raise InvalidArgument(
                f"the expression has {len(program.nodes)} operations, whose values take "
                f"{self.size} bytes where {_MOST_FRAME_BYTES} are allowed; evaluate it in parts"
            )

    def dtype(self, number: int) -> DType:
        types = {Type.TRUTH: UINT8, Type.WIDE: FLOAT64, Type.REAL: self.real}
        return types[self.program.traits[number].type]

    def is_element(self, number: int) -> bool:
        return self.program.traits[number].level is Level.ELEMENT

    def _bytes(self, number: int) -> int:
        return self.dtype(number).itemsize * (LANES if self.is_element(number) else 1)


class _Frame:
    """The values of nodes, at one place in the code."""

    def __init__(
        self, k: Builder, layout: _Layout, memory: Pointer, scalars: Pointer, lanes: int
    ) -> None:
        self._k = k
        self._layout = layout
        self._memory = memory
        self._scalars = scalars
        self._lanes = lanes
        self._known: dict[int, Value] = {}

    def value(self, number: int) -> Value:
        if number in self._known:
            return self._known[number]
        layout = self._layout
        node = layout.program.nodes[number]
        if node.op is Op.SCALAR or number in layout.plan.literals:
            return self.compute(number)
        if node.op is Op.OPERAND:
            number = layout.plan.operands[int(node.value)]
        value = self._place(number).load(0, self._lanes if layout.is_element(number) else 1)
        return value > 0 if value.dtype == UINT8 else value

    def compute(self, number: int) -> Value:
        layout = self._layout
        args = [self.value(arg) for arg in layout.program.nodes[number].args]
        value = evaluate(self._k, layout.program, layout.dtypes, self._scalars, number, args)
        self._known[number] = value
        return value

    def keep(self, number: int, value: Value) -> None:
        self._place(number)[0] = value.to(UINT8) if value.dtype == BOOL else value

    def _place(self, number: int) -> Pointer:
        return (self._memory + self._layout.offsets[number]).view(self._layout.dtype(number))


class _Lists:
    """A constant list of integers for each stage."""

    def __init__(self, k: Builder, lists: Sequence[Sequence[int]]) -> None:
        self._k = k
        self._starts = k.integers([0, *itertools.accumulate(map(len, lists))])
        self._items = k.integers([item for items in lists for item in items])

    def of(self, stage: Number) -> Iterator[Value]:
        for place in self._k.range(self._starts[stage], self._starts[stage + 1]):
            yield self._items[place]


class PiecewiseRenderer:
    """As `Renderer`."""

    def __init__(
        self, k: Builder, program: Program, dtypes: Sequence[DType], scalars: Pointer
    ) -> None:
        self._k = k
        self._program = program
        self._scalars = scalars
        self._layout = layout = _Layout(program, dtypes)
        self._plan = plan = layout.plan
        self._memory = k.scratch(UINT8, layout.size)
        self._functions: dict[tuple[Level, int], Pointer] = {}
        self._row_pieces = self._lists(Level.ROW, [stage.row for stage in plan.stages])
        self._element_pieces = self._lists(Level.ELEMENT, [stage.element for stage in plan.stages])
        k.clear(self._memory, k.constant(layout.size, INT64))
        for place in k.range(len(plan.at(Level.SCALAR))):
            self._call(Level.SCALAR, 1, place, 0)

    def row(
        self, width: Value | int, load: Load, step: int = LANES
    ) -> Iterator[tuple[int, Number, Value]]:
        """As `Renderer.row`. Blocks have `LANES` columns, whatever `step` is."""
        k = self._k
        program = self._program
        last = len(self._plan.reductions)
        for operand, number in self._plan.operands.items():
            if program.operands[operand] is not Kind.ELEMENT:
                self._frame().keep(number, load(operand, 0, 1))
        if last:
            for stage in k.range(last):
                self._run_row(stage)
                self._reduce(stage, width, load)
        self._run_row(last)
        wide = [store for store in program.stores if program.operands[store[0]] is Kind.ELEMENT]
        for column, lanes in k.blocks(width, LANES):
            self._run_block(last, width, load, column, lanes)
            for operand, node in wide:
                yield operand, column, self._frame(lanes).value(node).spread(lanes)
        for operand, node in program.stores:
            if program.operands[operand] is not Kind.ELEMENT:
                yield operand, 0, self._frame().value(node)

    def _reduce(self, stage: Value, width: Value | int, load: Load) -> None:
        k = self._k
        real = self._layout.real
        reductions = self._plan.reductions
        ops = [self._program.nodes[number].op for number in reductions]
        is_max = k.integers([op is Op.ROW_MAX for op in ops])[stage] > 0
        is_mean = k.integers([op is Op.ROW_MEAN for op in ops])[stage] > 0

        def combine(a: Value, b: Value) -> Value:
            return select(is_max, functions.maximum(a, b), a + b)

        neutral = select(is_max, k.constant(-math.inf, real), 0.0)
        whole, rest = k.variable(neutral.spread(LANES)), k.variable(neutral)
        for column, lanes in k.blocks(width, LANES):
            self._run_block(stage, width, load, column, lanes)
            block = self._memory.view(real).load(0, lanes)
            if lanes == LANES:
                whole.value = combine(whole.value, block)
            else:
                rest.value = combine(rest.value, block.reduce(combine))
        total = combine(whole.value.reduce(combine), rest.value)
        mean = total / (width.to(real) if isinstance(width, Value) else width)
        offset = k.integers([self._layout.offsets[number] for number in reductions])[stage]
        (self._memory + offset).view(real)[0] = select(is_mean, mean, total)

    def _run_row(self, stage: Number) -> None:
        for place in self._row_pieces.of(stage):
            self._call(Level.ROW, 1, place, stage)

    def _run_block(
        self, stage: Number, width: Value | int, load: Load, column: Number, lanes: int
    ) -> None:
        # A short block is padded with its last column. Pieces are then compiled for one number of
        # lanes, or for two if the width is unknown, and never for an odd one.
        padded = lanes if isinstance(width, Value) else min(LANES, 1 << (width - 1).bit_length())
        for operand, number in self._plan.operands.items():
            if self._program.operands[operand] is Kind.ELEMENT:
                values = load(operand, column, lanes)
                self._frame().keep(number, values.take([min(n, lanes - 1) for n in range(padded)]))
        for place in self._element_pieces.of(stage):
            self._call(Level.ELEMENT, padded, place, stage)

    def _lists(self, level: Level, lists: Sequence[Sequence[int]]) -> _Lists:
        """With the pieces numbered among those of their level."""
        places = {piece: place for place, piece in enumerate(self._plan.at(level))}
        return _Lists(self._k, [[places[piece] for piece in pieces] for pieces in lists])

    def _call(self, level: Level, lanes: int, place: Value, stage: Number) -> None:
        if (level, lanes) not in self._functions:
            pieces = [self._plan.pieces[number] for number in self._plan.at(level)]
            self._functions[level, lanes] = self._k.functions(
                [self._function(piece, lanes) for piece in pieces]
            )
        self._k.call(self._functions[level, lanes][place], self._memory, self._scalars, stage)

    def _function(self, piece: Piece, lanes: int) -> Builder:
        layout = self._layout
        k = Builder(self._k.converts_float16)
        memory = k.array(UINT8)
        scalars = k.array(FLOAT64)
        stage = k.integer()
        frame = _Frame(k, layout, memory, scalars, lanes)
        for number in piece.nodes:
            op, args, _ = self._program.nodes[number]
            if op in REDUCTIONS:
                block = frame.value(args[0]).to(layout.real).spread(lanes)
                with k.when(stage.equals(self._plan.reductions.index(number))):
                    memory.view(layout.real)[0] = block
                    k.finish()
            elif number in layout.offsets:
                frame.keep(number, frame.compute(number))
            else:
                frame.compute(number)
        return k

    def _frame(self, lanes: int = 1) -> _Frame:
        return _Frame(self._k, self._layout, self._memory, self._scalars, lanes)
