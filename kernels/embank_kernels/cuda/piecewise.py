"""A large program as CUDA source in pieces. `program/pieces.py` gives the scheme.

Each thread has a `Frame`, and a piece works on one element. The operations and the order of every
sum are those of `Renderer`, and so are the bits.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from embank_kernels.cuda.render import TYPES, Renderer
from embank_kernels.dtypes import DType
from embank_kernels.program.graph import REDUCTIONS, Kind, Level, Op, Program
from embank_kernels.program.pieces import Pieces, cost_exceeds

# Less than on the CPU: NVRTC is slower, and compiles each node for every element of a pack.
_MOST_FOR_ONE_FUNCTION = 160

# These expand to hundreds of instructions, so all pieces share one copy of each.
_SHARED_FUNCTIONS = """
template <class T> __device__ __noinline__ T shared_exp(T x) { return exp(x); }
template <class T> __device__ __noinline__ T shared_log(T x) { return log(x); }
template <class T> __device__ __noinline__ T shared_pow(T x, T y) { return pow(x, y); }
"""


def render(program: Program, dtypes: Sequence[DType], update: bool) -> str:
    """The source of `Arguments` and `apply`, as `Renderer` describes them."""
    kind = _PiecewiseRenderer if cost_exceeds(program, _MOST_FOR_ONE_FUNCTION) else Renderer
    return "\n".join(kind(program, dtypes, update).lines())


class _PiecewiseRenderer(Renderer):
    def __init__(self, program: Program, dtypes: Sequence[DType], update: bool) -> None:
        super().__init__(program, dtypes, update)
        self._plan = plan = Pieces(program)
        self._stages = {number: stage for stage, number in enumerate(plan.reductions)}
        self._kept = set(plan.kept) - self._stages.keys()
        self._scalars = sorted({int(n.value) for n in program.nodes if n.op is Op.SCALAR})

    def lines(self) -> Iterator[str]:
        plan = self._plan
        yield _SHARED_FUNCTIONS
        yield from self._frame()
        for place, piece in enumerate(plan.pieces):
            yield f"__device__ __noinline__ void piece{place}(Frame& frame, int stage) {{"
            yield from self._piece(piece.nodes)
            yield "}"
        yield from self._dispatcher()
        ops = [self._program.nodes[number].op for number in plan.reductions]
        yield _table("is_max", [op is Op.ROW_MAX for op in ops])
        yield _table("is_mean", [op is Op.ROW_MEAN for op in ops])
        yield from super().lines()

    def _frame(self) -> Iterator[str]:
        yield f"struct Frame {{\nReal element, reduced[{len(self._stages) + 1}];"
        yield from (f"double scalar{number};" for number in self._scalars)
        for number in (*self._plan.operands.values(), *sorted(self._kept)):
            yield f"{self._type(number)} v{number};"
        yield "};"

    def _piece(self, numbers: Sequence[int]) -> Iterator[str]:
        known: set[int] = set()
        for number in numbers:
            op, args, _ = self._program.nodes[number]
            yield from self._fetched(args, known)
            if op in REDUCTIONS:
                yield f"if (stage == {self._stages[number]}) {{"
                yield f"frame.element = Real(v{args[0]});\nreturn;\n}}"
                continue
            known.add(number)
            yield self._shared_definition(number)
            if number in self._kept:
                yield f"frame.v{number} = v{number};"

    def _shared_definition(self, number: int) -> str:
        op, args, _ = self._program.nodes[number]
        has_literal = not self._plan.literals.isdisjoint(args)
        prefix = "shared_" if op in (Op.EXP, Op.LOG, Op.POWER) and not has_literal else ""
        return f"const {self._type(number)} v{number} = {prefix}{self._formula(number)};"

    def _fetched(self, numbers: Iterable[int], known: set[int]) -> Iterator[str]:
        """Define those that are not `known` yet, and add them to it."""
        for number in numbers:
            if number in known:
                continue
            known.add(number)
            op, args, value = self._program.nodes[number]
            if number in self._plan.literals:
                yield from self._fetched(args, known)
                yield self._definition(number)
                continue
            if op is Op.SCALAR:
                field = f"scalar{int(value)}"
            elif op is Op.OPERAND:
                field = f"v{self._plan.operands[int(value)]}"
            elif op in REDUCTIONS:
                field = f"reduced[{self._stages[number]}]"
            else:
                field = f"v{number}"
            yield f"const {self._type(number)} v{number} = frame.{field};"

    def _dispatcher(self) -> Iterator[str]:
        """List `2 * stage` has a stage's row pieces, and the next one its element pieces."""
        plan = self._plan
        lists = [pieces for stage in plan.stages for pieces in stage]
        lists[0] = plan.at(Level.SCALAR) + lists[0]
        yield _table("list_starts", [0, *itertools.accumulate(map(len, lists))])
        yield _table("list_items", [piece for pieces in lists for piece in pieces])
        yield "__device__ __noinline__ void run_pieces(Frame& frame, int list) {"
        yield "for (int at = list_starts[list]; at < list_starts[list + 1]; ++at)"
        yield "switch (list_items[at]) {"
        for place in range(len(plan.pieces)):
            yield f"case {place}: piece{place}(frame, list / 2); break;"
        yield "}\n}"

    def _row_values(self) -> Iterator[str]:
        program = self._program
        last = len(self._stages)
        yield "Frame frame = {};"
        yield from (f"frame.scalar{n} = given.scalar{n};" for n in self._scalars)
        yield from self._staged_operands(per_element=False)
        yield f'_Pragma("unroll 1") for (int stage = 0; stage < {last}; ++stage) {{'
        yield "run_pieces(frame, 2 * stage);"
        yield "Real total = is_max[stage] ? -infinity() : 0;"
        add = "total = is_max[stage] ? maximum(total, frame.element) : total + frame.element;"
        yield from self._each_element(self._wide_operands(), [*self._run("stage"), add])
        yield "if (is_max[stage]) total = team_reduce<Real, maximum<Real>>(total);"
        yield "else total = team_sum(total);"
        yield "frame.reduced[stage] = is_mean[stage] ? total / Real(columns) : total;\n}"
        yield f"run_pieces(frame, {2 * last});"
        roots = [node for _, node in program.stores]
        yield from self._fetched([n for n in roots if not self._is_element(n)], set())

    def _loop(
        self,
        roots: Sequence[int],
        body: Sequence[str],
        before: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> Iterator[str]:
        results = self._fetched(filter(self._is_element, roots), set())
        body = [*self._run(str(len(self._stages))), *results, *body]
        yield from self._each_element(self._wide_operands(), body, before, after)

    def _run(self, stage: str) -> Iterator[str]:
        yield from self._staged_operands(per_element=True)
        yield f"run_pieces(frame, 2 * {stage} + 1);"

    def _staged_operands(self, per_element: bool) -> Iterator[str]:
        for number in self._plan.operands.values():
            if self._is_element(number) == per_element:
                yield f"frame.v{number} = {self._formula(number)};"

    def _wide_operands(self) -> list[int]:
        return [n for n in self._plan.operands if self._program.operands[n] is Kind.ELEMENT]

    def _is_element(self, number: int) -> bool:
        return self._program.traits[number].level is Level.ELEMENT

    def _type(self, number: int) -> str:
        return TYPES[self._program.traits[number].type]


def _table(name: str, numbers: Sequence[int]) -> str:
    """With one item more, since C++ has no empty array."""
    return f"__device__ const int {name}[] = {{{''.join(f'{n:d}, ' for n in numbers)}0}};"
