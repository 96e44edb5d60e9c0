"""First values of rows. Each is a pure function of the table's seed, the id and the column."""

from dataclasses import dataclass, fields

import numpy as np

from embank_kernels.checks import as_finite
from embank_kernels.cpu.random import coded_draw_kernel, constant_kernel, draw_kernel
from embank_kernels.dtypes import INT8, Array, DType, stored_width
from embank_kernels.errors import InvalidArgument
from embank_kernels.jit.entry import Kernel

_FURTHEST_NORMAL = 6.7  # The generator draws nothing further from the mean, in standard deviations.


@dataclass(frozen=True)
class Init:
    """The base of the distributions that a table takes as `init`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, as_finite(field.name, getattr(self, field.name)))


@dataclass(frozen=True)
class Normal(Init):
    """First values from a normal distribution.

    Args:
        mean: Its mean.
        std: Its standard deviation.

    Raises:
        InvalidArgument: An argument is not a finite number, or `std` is negative.
    """

    mean: float = 0.0
    std: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std < 0:
            raise InvalidArgument(f"Normal: std is {self.std}, but must be >= 0")


@dataclass(frozen=True)
class Uniform(Init):
    """First values spread evenly from `low` to `high`.

    Args:
        low: The lower bound.
        high: The upper bound.

    Raises:
        InvalidArgument: A bound or their difference is not finite, or `low` is above `high`.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InvalidArgument(f"Uniform: low is {self.low}, but must be <= high, {self.high}")
        as_finite("Uniform: high - low", self.high - self.low)


@dataclass(frozen=True)
class Constant(Init):
    """One first value for every element.

    Args:
        value: That value.

    Raises:
        InvalidArgument: `value` is not a finite number.
    """

    value: float


def first_values(init: Init, seed: int, ids: Array, dim: int, dtype: DType) -> Array:
    """The rows of these ids before any update, on the host, as `dtype` stores them."""
    rows = np.empty((len(ids), stored_width(dtype, dim)), dtype)
    kernel, shift, scale = first_values_kernel(init, dtype, dim)
    kernel(rows, ids, len(ids), dim, seed, shift, scale)
    return rows


def first_values_kernel(init: Init, dtype: DType, dim: int) -> tuple[Kernel, float, float]:
    """The kernel that writes first values as `dtype`, and the shift and scale to give it."""

    def draw(normal: bool) -> Kernel:
        return coded_draw_kernel(dim, normal) if dtype == INT8 else draw_kernel(dtype, normal)

    if isinstance(init, Normal):
        return draw(True), init.mean, init.std
    if isinstance(init, Uniform):
        return draw(False), init.low, init.high - init.low
    assert isinstance(init, Constant)
    return constant_kernel(dtype), init.value, 0.0


def largest_magnitude(init: Init) -> float:
    """A bound on the first values, to refuse those that a table's type cannot hold."""
    if isinstance(init, Normal):
        return abs(init.mean) + _FURTHEST_NORMAL * init.std
    return max(abs(float(getattr(init, field.name))) for field in fields(init))
