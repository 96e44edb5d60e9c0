"""The base class of optimizers, and the tracing that turns one into a `Rule`.

Shards run no user's code, so an optimizer travels as a graph. `trace` copies the optimizer,
replaces each hyperparameter with a symbolic scalar, and calls `update` with symbolic operands for
the weight, the gradient and the slots. Python's operators record what is done to them, and
`Numbering` flattens that into nodes, each common subexpression once. Clipping by value, `maximize`
and weight decay are traced in front of `update`. `requirements` is traced to a second graph, so
that a shard can check new hyperparameters without the class.

Invariant: the graph refers to hyperparameters by number and never holds their values, so changing
one compiles nothing. Whatever Python decides while tracing is fixed for the table's life: the
slots, and every `if` on another field.
"""

import copy
import dataclasses
import itertools
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from embank_kernels.checks import as_flag
from embank_kernels.errors import InvalidArgument
from embank_kernels.expr.symbols import Expr, Numbering, Operand, as_number, clip, where
from embank_kernels.optim.clip import Clip, ClipByValue
from embank_kernels.optim.fields import hyperparameters_of
from embank_kernels.optim.rule import Hyperparameter, Rule, Slot, unmet
from embank_kernels.program.graph import FIRST_SLOT, GRADIENT, WEIGHT, Kind, Level, Op, Program

State: TypeAlias = Mapping[str, Expr]


@dataclass(frozen=True)
class PerRow:
    """In `Optimizer.init`, marks a slot that has one value a row instead of one an element.

    Args:
        value: The slot's first value. A float, as in `PerRow(0.0)`, makes a slot of floats. An
            integer, as in `PerRow(0)`, makes an int64 counter.
    """

    value: float


@dataclass(frozen=True)
class Optimizer:
    """A rule that updates one row. Subclass it as a frozen dataclass, and write `update`.

    Fields that are floats or tuples of floats are hyperparameters: inside `update` they are
    expressions, and `table.set_hyperparameters` changes them. Other fields are fixed, and may be
    used in `if`.

    Before `update` sees a row's summed gradient, it is clipped by `grad_clip`, negated if
    `maximize`, and increased by `weight_decay * weight`. A row that is not in a push keeps its
    value and its state.

    Args:
        weight_decay: Adds `weight_decay * weight` to the gradient of each row that is updated.
        maximize: Whether to ascend the gradient.
        grad_clip: A `ClipByValue`, `ClipByNorm` or `ClipByGlobalNorm` to apply first, or `None`.

    Raises:
        InvalidArgument: A hyperparameter is not finite or breaks one of the `requirements`, or
            `grad_clip` is not a clip.

    Example:
        >>> from embank_kernels import expr
        >>> @dataclass(frozen=True)
        ... class SignSGD(Optimizer):
        ...     lr: float = 0.01
        ...
        ...     def update(self, weight, grad, state):
        ...         return weight - self.lr * expr.sign(grad), {}
        >>> SignSGD(lr=0.1, weight_decay=1e-4).lr
        0.1
    """

    _: KW_ONLY
    weight_decay: float = 0.0
    maximize: bool = False
    grad_clip: Clip | None = None

    def __post_init__(self) -> None:
        if self.grad_clip is not None and not isinstance(self.grad_clip, Clip):
            raise InvalidArgument(
                f"grad_clip is {self.grad_clip!r}, but must be None, "
                "ClipByValue, ClipByNorm or ClipByGlobalNorm"
            )
        for field in dataclasses.fields(self):
            if field.init and field.type in (bool, "bool"):
                object.__setattr__(self, field.name, as_flag(field.name, getattr(self, field.name)))
        values = hyperparameters_of(self)
        for name, value in values.items():
            object.__setattr__(self, name, value)
        for requirement, holds in _requirements(self).items():
            if not holds:
                raise unmet(_name(self), requirement, values)

    def init(self) -> Mapping[str, float | PerRow]:
        """Declare the slots. Hyperparameters are plain numbers here, so they may decide which.

        Returns:
            Each slot's first value by its name: a number for a slot with a value for each element,
            or a `PerRow`. By default there are no slots.
        """
        return {}

    def requirements(self) -> Mapping[str, Any]:
        """Declare conditions on the hyperparameters.

        They are checked on construction, and by every shard whenever a hyperparameter changes. So
        they must work on numbers and on expressions: join comparisons with `&`, not `and`.

        Returns:
            Each condition by the text that an error shows, such as `{"lr >= 0": self.lr >= 0}`.
        """
        return {}

    def update(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, State]:
        """Compute one row's update. It runs on expressions, to be traced, and not for each push.

        Args:
            weight: The row.
            grad: Its summed gradient, after `grad_clip`, `maximize` and `weight_decay`.
            state: The row's value in each slot that `init` declares.

        Returns:
            The new weight, and a new value for every slot.

        Raises:
            InvalidArgument: The subclass does not define it.
        """
        raise InvalidArgument(f"{_name(self)} must define update(self, weight, grad, state)")

    def _decays_gradient(self) -> bool:
        """False where `update` applies `weight_decay` in its own way."""
        return True


class _TracedState(dict[str, Expr]):
    def __missing__(self, name: str) -> Expr:
        raise InvalidArgument(f"update reads slot {name!r}, but init declares {list(self)}")


def trace(optimizer: Optimizer) -> Rule:
    """Run the optimizer's `update` on expressions, and keep the graph."""
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgument(
            f"optimizer is {optimizer!r}, but must be an instance of a subclass of "
            "embank.optim.Optimizer, such as embank.optim.Rprop()"
        )
    values = hyperparameters_of(optimizer)
    if not isinstance(firsts := optimizer.init(), Mapping):
        raise InvalidArgument(f"init returns {firsts!r}, but must return a dict of slots")
    slots = tuple(_slot(name, first) for name, first in firsts.items())
    traced, scalars = _with_scalars(optimizer, values)
    requirements = _requirements(traced)
    checks = Numbering()
    verdicts = [checks.add(as_number(holds)) for holds in requirements.values()]
    return Rule(
        name=_name(optimizer),
        program=_trace_update(traced, slots, scalars),
        slots=slots,
        hyperparameters=values,
        settings={
            field.name: repr(value)
            for field in dataclasses.fields(optimizer)
            if field.init and field.name not in values
            # Other objects may print their address, which differs between trainers.
            if isinstance(value := getattr(optimizer, field.name), int | str | Clip | None)
        },
        requirements=tuple(requirements),
        checks=Program(
            (Kind.ROW,) * len(verdicts), scalars, tuple(checks.nodes), tuple(enumerate(verdicts))
        ),
        clip=optimizer.grad_clip,
    )


def _trace_update(traced: Optimizer, slots: tuple[Slot, ...], scalars: int) -> Program:
    weight = Expr(Op.OPERAND, value=WEIGHT)
    grad = Expr(Op.OPERAND, value=GRADIENT)
    state = _TracedState(
        (slot.name, Expr(Op.OPERAND, value=number)) for number, slot in enumerate(slots, FIRST_SLOT)
    )
    if isinstance(traced.grad_clip, ClipByValue):
        grad = clip(grad, -traced.grad_clip.limit, traced.grad_clip.limit)
    if traced.maximize:
        grad = -grad
    if traced._decays_gradient():
        grad = where(traced.weight_decay == 0, grad, grad + traced.weight_decay * weight)

    result: object = traced.update(weight, grad, _TracedState(state))
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InvalidArgument("update must return the new weight and a dict of the new slots")
    if set(result[1]) != set(state):
        raise InvalidArgument(
            f"update returns the slots {list(result[1])}, but init declares {list(state)}"
        )
    numbering = Numbering()
    results: list[Operand] = [result[0], *(result[1][name] for name in state)]
    roots = [numbering.add(as_number(value)) for value in results]
    kinds = (Kind.ELEMENT, Kind.ELEMENT, *(slot.kind for slot in slots))
    traits = Program(kinds, scalars, tuple(numbering.nodes), ()).traits
    for slot, root in zip(slots, roots[1:], strict=True):
        if slot.kind is not Kind.ELEMENT and traits[root].level is Level.ELEMENT:
            raise InvalidArgument(
                f"slot {slot.name!r} holds one value a row, but update gives it one for each "
                "element; reduce it with row_sum, row_mean or row_max"
            )
    stores = ((WEIGHT, roots[0]), *enumerate(roots[1:], FIRST_SLOT))
    return Program(kinds, scalars, tuple(numbering.nodes), stores)


def _name(optimizer: Optimizer) -> str:
    public = (kind for kind in type(optimizer).__mro__ if not kind.__name__.startswith("_"))
    name = next(public).__name__
    return type(optimizer).__name__ if name == "Optimizer" else name


def _requirements(optimizer: Optimizer) -> dict[str, Any]:
    return {"weight_decay >= 0": optimizer.weight_decay >= 0, **optimizer.requirements()}


def _with_scalars(optimizer: Optimizer, values: dict[str, Hyperparameter]) -> tuple[Optimizer, int]:
    """A copy whose hyperparameters are expressions, and how many scalars they take."""
    traced = copy.copy(optimizer)
    count = itertools.count()
    for name, value in values.items():
        items = value if isinstance(value, tuple) else (value,)
        scalars = tuple(Expr(Op.SCALAR, value=next(count)) for _ in items)
        object.__setattr__(traced, name, scalars if isinstance(value, tuple) else scalars[0])
    return traced, next(count)


def _slot(name: str, first: float | PerRow) -> Slot:
    value = first.value if isinstance(first, PerRow) else first
    if not isinstance(name, str) or not isinstance(value, numbers.Real):
        raise InvalidArgument(
            f"init gives {name!r}: {first!r}, but must map names to numbers or to PerRow(number)"
        )
    if not isinstance(first, PerRow):
        return Slot(name, Kind.ELEMENT, float(value))
    return Slot(
        name, Kind.COUNTER if isinstance(value, numbers.Integral) else Kind.ROW, float(value)
    )
