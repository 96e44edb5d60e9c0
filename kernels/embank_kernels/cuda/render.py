"""A program as CUDA source: the struct `Arguments`, and `apply`, which a team runs on one row."""

import struct
from collections.abc import Iterator, Sequence

from embank_kernels.cuda.compile import TYPE_NAMES
from embank_kernels.dtypes import INT64, DType
from embank_kernels.program.graph import GRADIENT, REDUCTIONS, Kind, Level, Op, Program, Type

_FORMULAS = {
    Op.NEGATE: "-{}",
    Op.ABS: "fabs({})",
    Op.SIGN: "sign({})",
    Op.SQRT: "sqrt({})",
    Op.EXP: "exp({})",
    Op.LOG: "log({})",
    Op.ADD: "{} + {}",
    Op.SUBTRACT: "{} - {}",
    Op.MULTIPLY: "{} * {}",
    Op.DIVIDE: "{} / {}",
    Op.POWER: "pow({}, {})",
    Op.MINIMUM: "minimum({}, {})",
    Op.MAXIMUM: "maximum({}, {})",
    Op.LESS: "{} < {}",
    Op.LESS_EQUAL: "{} <= {}",
    Op.EQUAL: "{} == {}",
    Op.NOT: "!{}",
    Op.AND: "{} && {}",
    Op.OR: "{} || {}",
    Op.WHERE: "{} ? {} : {}",
}
TYPES = {Type.TRUTH: "bool", Type.WIDE: "double", Type.REAL: "Real"}


class Renderer:
    """Computes each node as rarely as its level allows: once a row, or in the loops over packs.

    `Arguments` holds an `Operand` for each array and then the scalars. In an `update` the gradient
    is not an array: `apply` takes a function from a column to its pack. It then stores nothing, and
    returns false, if any new value is not finite. `piecewise` takes the programs that are large.
    """

    def __init__(self, program: Program, dtypes: Sequence[DType], update: bool) -> None:
        self._program = program
        self._dtypes = dtypes
        self._update = update
        self._names = [TYPE_NAMES[dtype] for dtype in dtypes]
        kinds = program.operands
        self._wide = [store for store in program.stores if kinds[store[0]] is Kind.ELEMENT]
        self._narrow = [store for store in program.stores if kinds[store[0]] is not Kind.ELEMENT]

    def lines(self) -> Iterator[str]:
        program = self._program
        yield "struct Arguments {"
        for number, name in enumerate(self._names):
            if not self._is_gradient(number):
                yield f"Operand<{name}> operand{number};"
        yield from (f"double scalar{number};" for number in range(program.scalars))
        yield "};"
        if self._update:
            yield "template <class Summed> __device__ inline bool apply("
            yield "const Arguments& given, i64 row, i64 columns, Summed summed) {"
        else:
            yield "__device__ inline bool apply(const Arguments& given, i64 row, i64 columns) {"
        yield from self._row_values()
        if self._update:
            yield from self._guard()
        yield from self._stores()
        yield "return true;\n}"

    def _row_values(self) -> Iterator[str]:
        """Define the nodes that are the same for all of a row's elements."""
        program = self._program
        for number in program.needed(node for _, node in program.stores):
            if program.nodes[number].op in REDUCTIONS:
                yield from self._reduction(number)
            elif program.traits[number].level is not Level.ELEMENT:
                yield self._definition(number)

    def _reduction(self, number: int) -> Iterator[str]:
        op, (arg,), _ = self._program.nodes[number]
        combine, neutral = ("maximum", "-infinity()") if op is Op.ROW_MAX else ("plus", "0")
        yield f"Real v{number} = {neutral};"
        yield from self._loop([arg], [f"v{number} = {combine}(v{number}, Real(v{arg}));"])
        yield f"v{number} = team_reduce<Real, {combine}<Real>>(v{number});"
        if op is Op.ROW_MEAN:
            yield f"v{number} /= Real(columns);"

    def _guard(self) -> Iterator[str]:
        """The new values are computed twice, which costs less than keeping a wide row's."""
        yield "bool storable = true;"
        yield from self._checks(self._narrow)
        yield from self._loop([node for _, node in self._wide], self._checks(self._wide))
        yield "if (team_any(!storable)) return false;"

    def _checks(self, stores: Sequence[tuple[int, int]]) -> list[str]:
        return [
            f"storable &= fabs(v{node}) < 0x1p63;"
            if self._dtypes[operand] == INT64
            else f"storable &= stays_finite<{self._names[operand]}>(v{node});"
            for operand, node in stores
        ]

    def _stores(self) -> Iterator[str]:
        yield from self._loop(
            [node for _, node in self._wide],
            [f"narrow(new{operand}.at[i], v{node});" for operand, node in self._wide],
            before=[f"Pack<{self._names[operand]}> new{operand};" for operand, _ in self._wide],
            after=[f"store(given.operand{n}.at(row, column), new{n});" for n, _ in self._wide],
        )
        if self._narrow:
            yield "team_wait();"  # Every thread has read the old values.
        for operand, node in self._narrow:
            yield f"if (threadIdx.x == 0) narrow(*given.operand{operand}.at(row), v{node});"

    def _loop(
        self,
        roots: Sequence[int],
        body: Sequence[str],
        before: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> Iterator[str]:
        """Run `body` on each element, with the roots computed."""
        numbers = self._program.elements_needed(roots)
        nodes = (self._program.nodes[number] for number in numbers)
        operands = sorted({int(node.value) for node in nodes if node.op is Op.OPERAND})
        body = [*map(self._definition, numbers), *body]
        yield from self._each_element(operands, body, before, after)

    def _each_element(
        self,
        operands: Sequence[int],
        body: Sequence[str],
        before: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> Iterator[str]:
        """`before` and `after` run once for each pack."""
        yield "EACH_PACK(column, columns) {"
        for operand in operands:
            array = f"load(given.operand{operand}.at(row, column))"
            yield f"const auto old{operand} = "
            yield "summed(column);" if self._is_gradient(operand) else f"{array};"
        yield from before
        yield "EACH_ELEMENT(i) {"
        yield from body
        yield "}"
        yield from after
        if self._update:
            yield "if (!WIDE) break;"
        yield "}"

    def _definition(self, number: int) -> str:
        kind = TYPES[self._program.traits[number].type]
        return f"const {kind} v{number} = {self._formula(number)};"

    def _formula(self, number: int) -> str:
        traits = self._program.traits
        node = self._program.nodes[number]
        trait = traits[number]
        args = [
            f"v{arg}" if traits[arg].type is Type.TRUTH else f"{TYPES[trait.works_in]}(v{arg})"
            for arg in node.args
        ]
        if node.op is Op.OPERAND and trait.level is Level.ELEMENT:
            value = f"widen(old{int(node.value)}.at[i])"
        elif node.op is Op.OPERAND:
            value = f"widen(*given.operand{int(node.value)}.at(row))"
        elif node.op is Op.SCALAR:
            value = f"given.scalar{int(node.value)}"
        elif node.op is Op.CONSTANT:
            value = f"__longlong_as_double(i64(0x{struct.pack('>d', node.value).hex()}ULL))"
        elif node.op is Op.STORED:
            value = f"widen(stored_as<{self._names[int(node.value)]}>({args[0]}))"
        else:
            value = _FORMULAS[node.op].format(*args)
        return value

    def _is_gradient(self, operand: int) -> bool:
        return self._update and operand == GRADIENT
