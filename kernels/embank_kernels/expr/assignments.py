"""Assignments to whole arrays, collected and then run in order as one kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from embank_kernels import backends
from embank_kernels.checks import as_array
from embank_kernels.dtypes import FLOAT64, FLOATS, Array, is_float
from embank_kernels.errors import InvalidArgument
from embank_kernels.expr import views
from embank_kernels.expr.symbols import Expr, Lazy, Numbering, Operand, as_number
from embank_kernels.program.graph import REDUCTIONS, Kind, Node, Op, Program

# An expression without its arrays and numbers: each operation, and the earlier steps it takes.
_Steps: TypeAlias = tuple[tuple[Op, tuple[int, ...]], ...]


class LazyArray(Lazy):
    """An array in an expression. It is read when `evaluate` runs, and not before."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._op = Op.OPERAND
        self._args = ()
        self._value = 0
        self._array = array

    def assign(self, value: Operand) -> "Assignment":
        """Describe `array[...] = value`. Nothing changes until `evaluate` runs it.

        Args:
            value: An expression or a number.

        Returns:
            An assignment to pass to `evaluate`, once or many times.

        Raises:
            InvalidArgument: `value` is neither, or is an expression from an optimizer's `update`.
        """
        return Assignment(self._array, as_number(value))


class Assignment:
    """What `assign` returns. It may be evaluated many times, which saves building it again."""

    __slots__ = ("_arrays", "_numbers", "_steps")

    def __init__(self, target: Array, value: Expr) -> None:
        self._arrays: list[Array] = []  # One for each `OPERAND` step, and then the target.
        self._numbers: list[float] = []
        steps: list[tuple[Op, tuple[int, ...]]] = []
        places: dict[int, int] = {}
        for part in value._in_order(places):
            if isinstance(part, LazyArray):
                self._arrays.append(part._array)
            elif part._op is Op.CONSTANT:
                self._numbers.append(part._value)
            elif not part._args:
                raise InvalidArgument("an optimizer's expressions have no value outside its update")
            places[id(part)] = len(steps)
            steps.append((part._op, tuple([places[id(arg)] for arg in part._args])))
        self._arrays.append(target)
        self._steps: _Steps = tuple(steps)


def lazy(array: ArrayLike | LazyArray) -> LazyArray:
    """Wrap an array for use in expressions.

    Args:
        array: A NumPy or CuPy array of floats, with any shape and strides. It is not copied, and is
            read only when `evaluate` runs. Anything else that `numpy.asarray` takes can be read,
            but not assigned to.

    Returns:
        An expression that stands for the array. Its `assign` method makes the array a target.

    Raises:
        InvalidArgument: The array is not float32, float64, float16 or bfloat16.
    """
    if isinstance(array, LazyArray):
        return array
    if not views.is_array(array):
        array = as_array("the argument of lazy", array)
        array = array.astype(FLOAT64) if array.dtype.kind in "iub" else array.view()
        array.flags.writeable = False
    if not is_float(array.dtype):
        raise InvalidArgument(
            f"lazy is given an array of {array.dtype}, but takes one of {', '.join(FLOATS)}"
        )
    return LazyArray(np.asarray(array) if isinstance(array, np.ndarray) else array)


def evaluate(*assignments: Assignment) -> None:
    """Run assignments in order and in place, as one kernel with no temporary arrays.

    A later assignment sees what an earlier one stored, rounded to that array's type. Operands
    broadcast as in NumPy, and a row is the last axis. The arithmetic is float64 if any array is,
    and otherwise float32. Changing a number in an expression compiles nothing new, except an
    exponent to or from 2 or 0.5.

    Args:
        *assignments: Results of `lazy(array).assign(value)`. Every target has the shape that the
            arrays broadcast to, or one column to take one value a row.

    Raises:
        InvalidArgument: The arrays do not broadcast or are on different devices, or a target is
            read-only, has the wrong shape, or overlaps an array that is not the same view. Nothing
            has changed.

    Example:
        >>> a, b = np.zeros(3), np.array([1.0, 2.0, 3.0])
        >>> A, B = lazy(a), lazy(b)
        >>> evaluate(A.assign(B + 1), B.assign(A * B))
        >>> b
        array([ 2.,  6., 12.])
    """
    for assignment in assignments:
        if not isinstance(assignment, Assignment):
            raise InvalidArgument(
                f"evaluate is given a {type(assignment).__name__}, "
                "but takes assignments, such as A.assign(B + C)"
            )
    if not assignments:
        return
    used = [array for assignment in assignments for array in assignment._arrays]
    device = backends.device_of(*used)
    if device.xp is not np:  # Host arrays of no dimensions go with any device.
        used = [device.upload([a])[0] if isinstance(a, np.ndarray) else a for a in used]
    arrays, operands, shared = _distinct(used)
    shapes = {array.shape for array in arrays}
    shape = arrays[0].shape if len(shapes) == 1 else _broadcast(shapes)
    narrow = tuple([a.shape[-1:] != shape[-1:] and shape[-1] != 1 for a in arrays])
    program = _program(tuple([each._steps for each in assignments]), operands, narrow)
    for operand, _ in program.stores:
        _check_target(arrays[operand], shape, shared.get(operand))
    if len(shapes) > 1:
        column = (*shape[:-1], 1)
        wanted = [column if is_narrow else shape for is_narrow in narrow]
        arrays = [_spread(device.xp, *pair) for pair in zip(arrays, wanted, strict=True)]
    if 0 not in shape[:-1]:
        scalars = np.array([number for each in assignments for number in each._numbers], FLOAT64)
        by_row = bool(shape) and (program.reduces or any(narrow))
        views.run_on_views(device, program, arrays, scalars, by_row)


def _distinct(used: Sequence[Array]) -> tuple[list[Array], tuple[int, ...], dict[int, Array]]:
    """The distinct views, which of them each of `used` is, and another that each one overlaps."""
    arrays = list({id(array): array for array in used}.values())
    numbers = {id(array): number for number, array in enumerate(arrays)}
    operands = tuple([numbers[id(array)] for array in used])
    shared: dict[int, Array] = {}
    twins: dict[int, Array] = {}
    for first, second in views.overlapping(arrays):
        if views.same_view(arrays[first], arrays[second]):
            twins.setdefault(second, arrays[first])
        else:
            shared[first], shared[second] = arrays[second], arrays[first]
    if twins:
        return _distinct([twins.get(number, arrays[number]) for number in operands])
    return arrays, operands, shared


def _broadcast(shapes: set[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidArgument(
            f"the arrays have shapes {', '.join(map(str, sorted(shapes)))}, "
            "but those of one evaluate must broadcast to one shape"
        ) from None


def _spread(xp: Any, array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape) if array.size == math.prod(shape) else xp.broadcast_to(array, shape)


def _check_target(target: Array, shape: tuple[int, ...], overlapped: Array | None) -> None:
    views.check_writable("the target of an assignment", target)
    if target.shape != shape:
        padded = (1,) * (len(shape) - target.ndim) + target.shape
        if padded[:-1] != shape[:-1]:
            raise InvalidArgument(
                f"a target has shape {target.shape}, but the arrays broadcast to {shape}; it must "
                f"have that shape, or {(*shape[:-1], 1)} for one value a row"
            )
    if overlapped is not None:
        raise InvalidArgument(
            f"a target of shape {target.shape} overlaps another array, of shape "
            f"{overlapped.shape}, that is not the same view; copy the one that is read"
        )


@functools.lru_cache(maxsize=512)
def _program(
    assignments: tuple[_Steps, ...], operands: tuple[int, ...], narrow: tuple[bool, ...]
) -> Program:
    """`operands` numbers each use of an array. `narrow` marks those with one value a row."""
    graph = Numbering()
    uses = iter(operands)
    scalars = 0
    stores: dict[int, int] = {}
    for steps in assignments:
        nodes: list[int] = []
        wide: list[bool] = []  # Whether NumPy would give the step a whole row.
        for op, args in steps:
            node = Node(op, tuple(nodes[arg] for arg in args))
            is_wide = any(wide[arg] for arg in args)
            if op is Op.OPERAND:
                operand = next(uses)
                node = Node(op, (), operand)
                is_wide = not narrow[operand]
                if operand in stores:
                    node = Node(Op.STORED, (stores[operand],), operand)
            elif op is Op.CONSTANT:
                node = Node(Op.SCALAR, (), scalars)
                scalars += 1
            reduces_one_value = op in REDUCTIONS and not is_wide
            nodes.append(nodes[args[0]] if reduces_one_value else graph.add_node(node))
            wide.append(is_wide and op not in REDUCTIONS)
        target = next(uses)
        if narrow[target] and wide[-1]:
            raise InvalidArgument(
                "a target has one column, but is assigned a value for each element; "
                "reduce it with row_sum, row_mean or row_max"
            )
        stores[target] = nodes[-1]
    kinds = tuple(Kind.ROW if is_narrow else Kind.ELEMENT for is_narrow in narrow)
    return Program(kinds, scalars, tuple(graph.nodes), tuple(stores.items()))
