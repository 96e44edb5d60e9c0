"""A large program cut into small functions, so that the time to compile it is linear in its size.

Rendered as one function, a program repeats each node in the loop of every reduction that depends on
it, and a compiler's time grows faster than a function does. So a large one is cut into *pieces*:
short runs of nodes of one level, each compiled once. Values pass between pieces through a *frame*.

A row is computed in *stages*, one for each reduction and a last one for the stores. A stage runs
its row pieces, and then its element pieces for each block of columns. A reduction counts among the
element nodes: in its own stage it hands its argument to the loop, and ends the work on that block.

Invariant: a stage computes, in order, all that it needs. Its pieces may also compute nodes whose
inputs are not ready yet. Nothing reads those values, and a later stage computes them again.
"""

from typing import NamedTuple

from embank_kernels.program.graph import LEAVES, REDUCTIONS, Level, Op, Program

# The time to compile a node, in units of an addition.
_COSTS = {
    **dict.fromkeys((Op.SIGN, Op.MINIMUM, Op.MAXIMUM, Op.STORED), 3),
    **dict.fromkeys((Op.EXP, Op.LOG, Op.POWER, *REDUCTIONS), 8),
}
_MOST_FOR_A_PIECE = 48
_LARGEST_LITERAL = 8  # nodes


class Piece(NamedTuple):
    level: Level
    nodes: list[int]


class Stage(NamedTuple):
    """The pieces to run, by their numbers."""

    row: list[int]
    element: list[int]


def cost_exceeds(program: Program, limit: int) -> bool:
    """Whether, as one function, the program has more to compile than so many additions."""
    roots = [node for _, node in program.stores]
    needed = program.needed(roots)
    cost = sum(_cost(program, n) for n in needed if program.traits[n].level is not Level.ELEMENT)
    loops = [program.nodes[n].args for n in needed if program.nodes[n].op in REDUCTIONS]
    for loop in (roots, *loops):
        cost += sum(_cost(program, number) for number in program.elements_needed(loop))
        if cost > limit:
            return True
    return False


class Pieces:
    """How one program is cut.

    Attributes:
        pieces: Every node that is needed is in one of them, but for leaves and `literals`.
        literals: Constants and short formulas of them. Each piece computes them for itself, since
            compilers treat a known exponent specially, and the bits must be those of one function.
        operands: For each operand that is read, a node that reads it.
        reductions: The node of each stage but the last.
        kept: The nodes, other than operands, whose values lie in the frame.
        stages: In the order in which they run.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        nodes = program.nodes
        roots = [node for _, node in program.stores]
        needed = program.needed(roots)
        self.literals = _literals(program, needed)
        self.operands = {int(nodes[n].value): n for n in needed if nodes[n].op is Op.OPERAND}
        self.reductions = [number for number in needed if nodes[number].op in REDUCTIONS]
        computed = [n for n in needed if nodes[n].op not in LEAVES and n not in self.literals]
        self.pieces = _cut(program, computed)
        self._homes = {n: place for place, piece in enumerate(self.pieces) for n in piece.nodes}
        crossing = {
            arg
            for number in computed
            for arg in nodes[number].args
            if self._homes.get(arg) != self._homes[number]
        }
        self.kept = sorted({*crossing, *roots, *self.reductions} & self._homes.keys())
        self.stages = self._stages(computed, roots)

    def at(self, level: Level) -> list[int]:
        """The numbers of the pieces of one level."""
        return [place for place, piece in enumerate(self.pieces) if piece.level is level]

    def _stages(self, computed: list[int], roots: list[int]) -> list[Stage]:
        nodes = self._program.nodes
        traits = self._program.traits
        wanted: dict[int, int] = {}  # For each element node, a bit for each piece that it needs.

        def needs(numbers: tuple[int, ...] | list[int], bits: int = 0) -> int:
            for number in numbers:
                bits |= wanted.get(number, 0)
            return bits

        stages = []
        row: set[int] = set()
        for number in computed:
            home = self._homes[number]
            if nodes[number].op in REDUCTIONS:
                stages.append(Stage(sorted(row), _set_bits(needs(nodes[number].args, 1 << home))))
                row = set()
            elif traits[number].level is Level.ELEMENT:
                wanted[number] = needs(nodes[number].args, 1 << home)
            elif traits[number].level is Level.ROW:
                row.add(home)
        return [*stages, Stage(sorted(row), _set_bits(needs(roots)))]


def _cost(program: Program, number: int) -> int:
    return _COSTS.get(program.nodes[number].op, 1)


def _literals(program: Program, needed: list[int]) -> set[int]:
    sizes: dict[int, int] = {}
    for number in needed:
        op, args, _ = program.nodes[number]
        if op in (Op.OPERAND, Op.SCALAR) or op in REDUCTIONS:
            continue
        size = 1 + sum(sizes.get(arg, _LARGEST_LITERAL) for arg in args)
        if size <= _LARGEST_LITERAL:
            sizes[number] = size
    return set(sizes)


def _cut(program: Program, computed: list[int]) -> list[Piece]:
    pieces: list[Piece] = []
    latest: dict[Level, Piece] = {}
    room = dict.fromkeys(Level, 0)
    for number in computed:
        is_reduction = program.nodes[number].op in REDUCTIONS
        level = Level.ELEMENT if is_reduction else program.traits[number].level
        if room[level] <= 0:
            latest[level] = Piece(level, [])
            pieces.append(latest[level])
            room[level] = _MOST_FOR_A_PIECE
        latest[level].nodes.append(number)
        room[level] -= 2 if is_reduction else _cost(program, number)
    return pieces


def _set_bits(bits: int) -> list[int]:
    return [place for place in range(bits.bit_length()) if bits >> place & 1]
