"""Expressions as Python objects, and their numbering into a graph."""

import numbers
from collections.abc import Callable, Container, Iterator
from typing import NoReturn, TypeAlias, Union

import numpy as np

from embank_kernels.errors import InvalidArgument
from embank_kernels.program.graph import COMPARISONS, LOGIC, Node, Op

Operand: TypeAlias = Union["Expr", float]

_TRUTHS = COMPARISONS | LOGIC
# `isinstance` is slow for an abstract class, so that comes last.
_NUMBERS = (float, int, np.bool_, numbers.Real)


def _arithmetic(op: Op, swap: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    def method(self: "Expr", other: Operand) -> "Expr":
        a, b = as_number(self), as_number(other)
        return Expr(op, (b, a) if swap else (a, b))

    return method


class Expr:
    """A value that a kernel will compute. Operators on it build a larger expression.

    Expressions come from `lazy`, and as the arguments of `Optimizer.update`. They combine with each
    other and with numbers:

    - `+ - * / **` and `abs` work element by element.
    - `< <= > >= == !=` give conditions, which `&`, `|`, `^` and `~` join. As a number, a condition
      is 1 or 0.

    An expression has no value until its kernel runs, so `if`, `and`, `or`, `not` and `float()`
    raise `InvalidArgument`. Use `where` to choose. Only embank calls the constructor.

    Args:
        op: The operation.
        args: The expressions that it takes.
        value: For a leaf, the constant, or the number of the operand or scalar.
    """

    __slots__ = ("_args", "_op", "_value")
    __array_ufunc__ = None  # NumPy then leaves `number * expression` to this class.

    def __init__(self, op: Op, args: tuple["Expr", ...] = (), value: float = 0) -> None:
        self._op = op
        self._args = args
        self._value = value

    __add__, __radd__ = _arithmetic(Op.ADD), _arithmetic(Op.ADD, swap=True)
    __sub__, __rsub__ = _arithmetic(Op.SUBTRACT), _arithmetic(Op.SUBTRACT, swap=True)
    __mul__, __rmul__ = _arithmetic(Op.MULTIPLY), _arithmetic(Op.MULTIPLY, swap=True)
    __truediv__, __rtruediv__ = _arithmetic(Op.DIVIDE), _arithmetic(Op.DIVIDE, swap=True)
    __lt__, __gt__ = _arithmetic(Op.LESS), _arithmetic(Op.LESS, swap=True)
    __le__, __ge__ = _arithmetic(Op.LESS_EQUAL), _arithmetic(Op.LESS_EQUAL, swap=True)
    __rpow__ = _arithmetic(Op.POWER, swap=True)
    __hash__ = object.__hash__

    def __pow__(self, exponent: Operand) -> "Expr":
        if not isinstance(exponent, Expr) and np.ndim(exponent) == 0 and exponent in (0.5, 2):
            return self * self if exponent == 2 else sqrt(self)
        return _numeric(Op.POWER, self, exponent)

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return _numeric(Op.EQUAL, self, other)

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> "Expr":
        return _numeric(Op.NEGATE, self)

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return _numeric(Op.ABS, self)

    def __invert__(self) -> "Expr":
        return Expr(Op.NOT, (as_truth(self),))

    def __and__(self, other: Operand) -> "Expr":
        return Expr(Op.AND, (as_truth(self), as_truth(other)))

    def __or__(self, other: Operand) -> "Expr":
        return Expr(Op.OR, (as_truth(self), as_truth(other)))

    def __xor__(self, other: Operand) -> "Expr":
        return (self | other) & ~(self & other)

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "an expression has no value until its kernel runs, so `if`, `and`, `or` and `not` "
            "cannot test it; use expr.where(condition, a, b), and &, | and ~ between conditions"
        )

    def __float__(self) -> NoReturn:
        raise InvalidArgument(
            "an expression has no value until its kernel runs; "
            "use the functions of expr (expr.sqrt, expr.exp, ...) in place of those of math"
        )

    def _in_order(self, done: Container[int]) -> Iterator["Expr"]:
        """Its parts whose ids are not in `done`, arguments first. The caller adds each id."""
        # Not recursion: a chain of operations may be deeper than Python's stack.
        stack = [] if id(self) in done else [self]
        while stack:
            for arg in stack[-1]._args:
                if id(arg) not in done:
                    stack.append(arg)
                    break
            else:
                yield stack.pop()


class Lazy(Expr):
    """A leaf that stands for memory of this process, so a rule cannot hold one."""

    __slots__ = ()


def as_number(value: Operand) -> Expr:
    """A number as it is, and a truth value as 1 or 0."""
    if isinstance(value, Expr):
        return where(value, 1, 0) if value._op in _TRUTHS else value
    if not isinstance(value, _NUMBERS):
        raise InvalidArgument(
            f"an expression takes numbers and expressions, not {type(value).__name__}; "
            "wrap an array with expr.lazy"
        )
    return Expr(Op.CONSTANT, value=float(value))


def as_truth(value: Operand) -> Expr:
    """A truth value as it is, and a number as whether it is not 0."""
    return value if isinstance(value, Expr) and value._op in _TRUTHS else as_number(value) != 0


def _numeric(op: Op, *args: Operand) -> Expr:
    return Expr(op, tuple(map(as_number, args)))


def where(condition: Operand, a: Operand, b: Operand) -> Expr:
    """Choose between two values, element by element.

    Args:
        condition: A comparison, or a number, which holds unless it is 0.
        a: The value where the condition holds.
        b: The value elsewhere.

    Returns:
        An expression for the chosen value. A NaN in the other does not reach it.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return Expr(Op.WHERE, (as_truth(condition), as_number(a), as_number(b)))


def sign(x: Operand) -> Expr:
    """Take the sign of each element.

    Args:
        x: An expression or a number.

    Returns:
        An expression that is 1, -1 or 0. As in PyTorch, the sign of NaN is 0.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.SIGN, x)


def abs(x: Operand) -> Expr:
    """Take the absolute value of each element.

    Args:
        x: An expression or a number.

    Returns:
        An expression for `|x|`.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.ABS, x)


def sqrt(x: Operand) -> Expr:
    """Take the square root of each element.

    Args:
        x: An expression or a number.

    Returns:
        An expression for the root, which is NaN where `x` is negative.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.SQRT, x)


def exp(x: Operand) -> Expr:
    """Take the exponential of each element.

    Args:
        x: An expression or a number.

    Returns:
        An expression for `e ** x`.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.EXP, x)


def log(x: Operand) -> Expr:
    """Take the natural logarithm of each element.

    Args:
        x: An expression or a number.

    Returns:
        An expression for the logarithm, which is minus infinity at 0 and NaN below.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.LOG, x)


def minimum(a: Operand, b: Operand) -> Expr:
    """Take the smaller of two values, element by element.

    Args:
        a: An expression or a number.
        b: Another.

    Returns:
        An expression for the smaller, which is NaN if either is.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.MINIMUM, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """Take the larger of two values, element by element.

    Args:
        a: An expression or a number.
        b: Another.

    Returns:
        An expression for the larger, which is NaN if either is.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.MAXIMUM, a, b)


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    """Bring each element within bounds.

    Args:
        x: An expression or a number.
        low: The lower bound.
        high: The upper bound. It wins if it is below `low`.

    Returns:
        An expression for `minimum(maximum(x, low), high)`.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return minimum(maximum(x, low), high)


def row_sum(x: Operand) -> Expr:
    """Sum each row, which is the last axis.

    Args:
        x: The expression to reduce.

    Returns:
        An expression with one value a row, which broadcasts over the row's elements.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.ROW_SUM, x)


def row_mean(x: Operand) -> Expr:
    """Average each row, which is the last axis.

    Args:
        x: The expression to reduce.

    Returns:
        An expression with one value a row, which broadcasts over the row's elements.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.ROW_MEAN, x)


def row_max(x: Operand) -> Expr:
    """Take the maximum of each row, which is the last axis.

    Args:
        x: The expression to reduce.

    Returns:
        An expression with one value a row, which broadcasts over the row's elements.

    Raises:
        InvalidArgument: An argument is neither an expression nor a number.
    """
    return _numeric(Op.ROW_MAX, x)


class Numbering:
    """Turns expressions into nodes, each distinct computation once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[tuple[Op, tuple[int, ...], str], int] = {}
        # By `id()`. Holding a reference keeps Python from reusing that id for another expression.
        self._seen: dict[int, tuple[Expr, int]] = {}

    def add(self, root: Expr) -> int:
        """The number of the node that computes `root`."""
        for part in root._in_order(self._seen):
            if isinstance(part, Lazy):
                raise InvalidArgument(
                    "a rule runs on the shards, so it cannot use an array from expr.lazy; "
                    "keep the values in a slot"
                )
            args = tuple(self._seen[id(arg)][1] for arg in part._args)
            self._seen[id(part)] = part, self.add_node(Node(part._op, args, part._value))
        return self._seen[id(root)][1]

    def add_node(self, node: Node) -> int:
        # Keyed by the value's hex form: as floats, 0.0 would match -0.0, and NaN not even itself.
        key = (node.op, node.args, float(node.value).hex())
        if key not in self._numbers:
            self._numbers[key] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[key]
