"""An optimizer as data: what travels to the shards, and what a client needs without its class."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from embank_kernels.checks import as_finite
from embank_kernels.dtypes import FLOAT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.optim.clip import Clip
from embank_kernels.program.graph import FIRST_SLOT, GRADIENT, WEIGHT, Kind, Op, Program
from embank_kernels.program.interpret import interpret

Hyperparameter: TypeAlias = float | tuple[float, ...]


class Slot(NamedTuple):
    name: str
    kind: Kind
    first: float


@dataclass(frozen=True)
class Rule:
    """A traced optimizer. Making one validates it.

    The program's operands are the weight, the gradient and then the slots. Its scalars are the
    hyperparameters in order, with tuples laid out flat. `checks` runs over the same scalars, and
    stores 1 to operand `i` if `requirements[i]` is met.
    """

    name: str
    program: Program
    slots: tuple[Slot, ...]
    hyperparameters: dict[str, Hyperparameter]
    settings: dict[str, str]  # The fixed fields, as text, to tell users how two rules differ.
    requirements: tuple[str, ...]
    checks: Program
    clip: Clip | None

    def __post_init__(self) -> None:
        stored = {operand for operand, _ in self.program.stores}
        if GRADIENT in stored:
            raise InvalidArgument("the rule stores to the gradient, which it may only read")
        if WEIGHT not in stored:
            raise InvalidArgument("the rule gives no new weight")
        for number, slot in enumerate(self.slots):
            if FIRST_SLOT + number not in stored:
                raise InvalidArgument(f"the rule gives no new value for slot {slot.name!r}")
            if [other.name for other in self.slots].count(slot.name) > 1:
                raise InvalidArgument(f"the rule has two slots called {slot.name!r}")
            first = as_finite(f"the first value of slot {slot.name!r}", slot.first)
            if slot.kind is Kind.COUNTER and not (first == int(first) and abs(first) <= 2**53):
                raise InvalidArgument(f"counter {slot.name!r} starts at {first}, not at an integer")
        self.changed(self.hyperparameters, self.hyperparameters)

    def scalars(self, hyperparameters: Mapping[str, Hyperparameter]) -> Array:
        """The values as the program takes them."""
        flat: list[float] = []
        for name in self.hyperparameters:
            value = hyperparameters[name]
            flat += value if isinstance(value, tuple) else (value,)
        return np.array(flat, FLOAT64)

    def typed(self, changes: Mapping[str, object]) -> dict[str, Hyperparameter]:
        """The changes as floats and tuples, each under a name that the rule has."""
        known = self.hyperparameters
        for name in changes:
            if name not in known:
                raise InvalidArgument(
                    f"{self.name} has no hyperparameter {name!r}; it has {', '.join(known)}"
                )
        return {name: as_hyperparameter(name, new, known[name]) for name, new in changes.items()}

    def changed(
        self, current: Mapping[str, Hyperparameter], changes: Mapping[str, object]
    ) -> dict[str, Hyperparameter]:
        """`current` with the changes, if the rule allows them."""
        values = {**current, **self.typed(changes)}
        number = _first_unmet(self.checks, self.scalars(values).tobytes())
        if number is not None:
            raise unmet(self.name, self.requirements[number], values)
        return values

    @functools.cached_property
    def in_use(self) -> tuple[str, ...]:
        """The hyperparameters that updates depend on. The others only gave slots a first value."""
        owners = [
            name for name, value in self.hyperparameters.items() for _ in range(np.size(value))
        ]
        used = {owners[int(node.value)] for node in self.program.nodes if node.op is Op.SCALAR}
        return tuple(name for name in self.hyperparameters if name in used)


@functools.lru_cache(maxsize=64)
def _first_unmet(checks: Program, scalars: bytes) -> int | None:
    """The first requirement that fails. Cached: a schedule gives many tables the same values."""
    met = np.zeros((len(checks.operands), 1, 1))
    interpret(checks, list(met), np.frombuffer(scalars, FLOAT64))
    return next((number for number, holds in enumerate(met.ravel()) if not holds), None)


def as_hyperparameter(name: str, value: object, like: Hyperparameter) -> Hyperparameter:
    """`value` as one finite float, or as a tuple as long as `like`."""
    if not isinstance(like, tuple):
        return as_finite(name, value)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, tuple | list) or len(value) != len(like):
        raise InvalidArgument(f"{name} is {value!r}, but must be {len(like)} numbers")
    return tuple(as_finite(f"{name}[{place}]", item) for place, item in enumerate(value))


def unmet(rule: str, requirement: str, values: Mapping[str, Hyperparameter]) -> InvalidArgument:
    given = ", ".join(f"{name}={value}" for name, value in values.items() if name in requirement)
    return InvalidArgument(f"{rule} requires {requirement}, but has {given or values}")
