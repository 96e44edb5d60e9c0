"""The operations of the expression language, and the validated graph that back ends render."""

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from embank_kernels.errors import InvalidArgument


class Op(enum.Enum):
    # Leaves. `Node.value` is the operand's number, the scalar's number or the constant.
    OPERAND = "operand"
    SCALAR = "scalar"
    CONSTANT = "constant"
    # Numbers to numbers. The sign of NaN is 0; minimum and maximum pass a NaN on.
    NEGATE = "negate"
    ABS = "abs"
    SIGN = "sign"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    POWER = "power"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    # The number as it reads back from operand `Node.value`, rounded to that operand's type.
    STORED = "stored"
    # Numbers to truths, truths to truths, and the choice between two numbers.
    LESS = "less"
    LESS_EQUAL = "less_equal"
    EQUAL = "equal"
    NOT = "not"
    AND = "and"
    OR = "or"
    WHERE = "where"
    # A row's elements to one number.
    ROW_SUM = "row_sum"
    ROW_MEAN = "row_mean"
    ROW_MAX = "row_max"

    __hash__ = object.__hash__  # Enum's own is Python code, and operations are hashed often.


LEAVES = frozenset({Op.OPERAND, Op.SCALAR, Op.CONSTANT})
COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL})
LOGIC = frozenset({Op.NOT, Op.AND, Op.OR})
REDUCTIONS = frozenset({Op.ROW_SUM, Op.ROW_MEAN, Op.ROW_MAX})
_UNARY = REDUCTIONS | {Op.NEGATE, Op.ABS, Op.SIGN, Op.SQRT, Op.EXP, Op.LOG, Op.STORED, Op.NOT}

# The first operands of an optimizer's program. Its slots follow.
WEIGHT = 0
GRADIENT = 1
FIRST_SLOT = 2


class Kind(enum.Enum):
    """What an operand holds."""

    ELEMENT = "element"  # a float for each element
    ROW = "row"  # a float for each row
    COUNTER = "counter"  # an int64 for each row; a store truncates


class Level(enum.IntEnum):
    """How often a node's value changes."""

    SCALAR = 0
    ROW = 1
    ELEMENT = 2


class Type(enum.Enum):
    TRUTH = "truth"
    # float64, for what follows from scalars and counters alone, as Python would compute it.
    WIDE = "wide"
    # The compute type. A wide number is rounded to it where the two meet.
    REAL = "real"


class Node(NamedTuple):
    op: Op
    args: tuple[int, ...] = ()  # earlier nodes, so a graph has no cycle
    value: float = 0


class Trait(NamedTuple):
    level: Level
    type: Type
    # The type that the node's numeric arguments are brought to before the operation.
    works_in: Type


@dataclass(frozen=True)
class Program:
    """Nodes over operands and run-time scalars, and the nodes stored back to operands.

    Every load sees the operands as they were before any store. Making a program validates it, and
    it holds no text, so a renderer may trust it.
    """

    operands: tuple[Kind, ...]
    scalars: int
    nodes: tuple[Node, ...]
    stores: tuple[tuple[int, int], ...]  # (operand, node)

    def __post_init__(self) -> None:
        traits = self.traits
        if len({operand for operand, _ in self.stores}) < len(self.stores):
            raise InvalidArgument("the graph stores to one operand twice")
        for operand, node in self.stores:
            _check_number("a store's operand", operand, len(self.operands))
            _check_number("a store's node", node, len(self.nodes))
            if traits[node].type is Type.TRUTH:
                raise InvalidArgument(f"node {node} is a truth value, but a store needs a number")
            if self.operands[operand] is not Kind.ELEMENT and traits[node].level is Level.ELEMENT:
                raise InvalidArgument(
                    f"operand {operand} holds one value a row, but is given one for each element; "
                    "reduce it with row_sum, row_mean or row_max"
                )

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.operands, self.scalars, self.nodes, self.stores))

    @functools.cached_property
    def traits(self) -> tuple[Trait, ...]:
        """Each node's level and type."""
        traits: list[Trait] = []
        for number, node in enumerate(self.nodes):
            self._check_node(number, node, traits)
            traits.append(self._trait(node, [traits[arg] for arg in node.args]))
        return tuple(traits)

    @functools.cached_property
    def reduces(self) -> bool:
        return any(node.op in REDUCTIONS for node in self.nodes)

    def needed(self, roots: Iterable[int]) -> list[int]:
        """The nodes that `roots` depend on, themselves included, in order."""
        needed = set(roots)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.nodes[number].args)
        return sorted(needed)

    def elements_needed(self, roots: Iterable[int]) -> list[int]:
        """As `needed`, only the nodes that a loop over a row computes, given all the others."""
        needed: set[int] = set()
        waiting = list(roots)
        while waiting:
            number = waiting.pop()
            if number not in needed and self.traits[number].level is Level.ELEMENT:
                needed.add(number)
                waiting += self.nodes[number].args
        return sorted(needed)

    def with_served_copy(self) -> "Program":
        """With one more operand, which is given what `WEIGHT` is: the rounded copy of a master."""
        store = (len(self.operands), dict(self.stores)[WEIGHT])
        return Program(
            (*self.operands, Kind.ELEMENT), self.scalars, self.nodes, (*self.stores, store)
        )

    def _check_node(self, number: int, node: Node, traits: list[Trait]) -> None:
        name = f"node {number} ({node.op.value})"
        count = _arity(node.op)
        if len(node.args) != count:
            raise InvalidArgument(f"{name} has {len(node.args)} arguments, but takes {count}")
        for place, arg in enumerate(node.args):
            if not 0 <= arg < number:
                raise InvalidArgument(
                    f"{name} uses node {arg}, but may use only earlier nodes, never a cycle"
                )
            takes_truth = node.op in LOGIC or (node.op is Op.WHERE and place == 0)
            if (traits[arg].type is Type.TRUTH) != takes_truth:
                wanted = "a truth value" if takes_truth else "a number"
                raise InvalidArgument(f"argument {place} of {name} must be {wanted}")
        if node.op in (Op.OPERAND, Op.STORED):
            _check_number(f"the operand or slot of {name}", node.value, len(self.operands))
        elif node.op is Op.SCALAR:
            _check_number(f"the scalar of {name}", node.value, self.scalars)
        if node.op is Op.STORED and self.operands[int(node.value)] is Kind.COUNTER:
            raise InvalidArgument(f"{name} names a counter, but takes a float operand")

    def _trait(self, node: Node, args: list[Trait]) -> Trait:
        if node.op is Op.OPERAND:
            kind = self.operands[int(node.value)]
            number = Type.WIDE if kind is Kind.COUNTER else Type.REAL
            return Trait(Level.ELEMENT if kind is Kind.ELEMENT else Level.ROW, number, number)
        if node.op in LEAVES:
            return Trait(Level.SCALAR, Type.WIDE, Type.WIDE)
        if node.op in REDUCTIONS:
            return Trait(Level.ROW, Type.REAL, Type.REAL)
        level = max(arg.level for arg in args)
        real = level is Level.ELEMENT or node.op is Op.STORED
        number = Type.REAL if real or any(arg.type is Type.REAL for arg in args) else Type.WIDE
        return Trait(level, Type.TRUTH if node.op in COMPARISONS | LOGIC else number, number)


def _arity(op: Op) -> int:
    if op in LEAVES:
        return 0
    if op in _UNARY:
        return 1
    return 3 if op is Op.WHERE else 2


def _check_number(what: str, value: float, count: int) -> None:
    if not (0 <= value < count and value == int(value)):
        raise InvalidArgument(f"{what} is number {value:g}, but there are only {count}")
