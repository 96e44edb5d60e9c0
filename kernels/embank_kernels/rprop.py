"""Rprop on plain arrays."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from embank_kernels.backends import device_of
from embank_kernels.checks import as_array, as_floats
from embank_kernels.device import Device
from embank_kernels.dtypes import FLOAT32, FLOATS, Array, DType, compute_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.expr import views
from embank_kernels.optim.optimizer import trace
from embank_kernels.optim.rprop import Rprop
from embank_kernels.optim.rule import Rule
from embank_kernels.program.graph import GRADIENT, Program

_COMPLEX = (np.dtype(np.complex64), np.dtype(np.complex128))
# For each type of weight, the type of its state.
_STATE: dict[DType, DType] = {
    **{dtype: compute_type(dtype) for dtype in FLOATS.values()},
    **{dtype: dtype for dtype in _COMPLEX},
}
_NAMES: tuple[str, ...] = ("weight", "grad", "prev", "step_size")
_NAMES_WITH_MASTER = ("master", *_NAMES[1:], "weight")


def rprop_(
    weight: Array,
    grad: ArrayLike,
    prev: Array,
    step_size: Array,
    etas: tuple[float, float] = (0.5, 1.2),
    step_sizes: tuple[float, float] = (1e-6, 50.0),
    master: Array | None = None,
    *,
    maximize: bool = False,
) -> None:
    """Take one step of `optim.Rprop`, in place and in one pass.

    The arrays are NumPy's or CuPy's, of one shape and any strides. A complex number is treated as
    two real ones. As in PyTorch, nothing checks for NaN.

    Args:
        weight: The values to update: float32, float64, float16, bfloat16, complex64 or complex128.
        grad: Their gradient. It is only read.
        prev: The previous gradient, updated in place. Start it at 0. It has the type of `weight`,
            or float32 for a half-precision `weight`.
        step_size: Each element's step size, updated in place, in the same type as `prev`. Start it
            at the learning rate, or at `lr + lr * 1j` if it is complex.
        etas: The factors for a step size when the gradient's sign flips, and when it holds.
        step_sizes: The smallest and the largest step size.
        master: A float32 copy of a half-precision `weight`. The step then updates the copy, and
            sets `weight` to its rounded value.
        maximize: Whether to ascend the gradient.

    Raises:
        InvalidArgument: The arrays differ in shape or device, have the wrong type or share memory,
            one that is updated is not a writable array, or `etas` or `step_sizes` is out of range.

    Example:
        >>> weight, prev, step_size = np.zeros(2), np.zeros(2), np.full(2, 0.1)
        >>> for grad in ([1, 1], [1, -1]):
        ...     rprop_(weight, grad, prev, step_size)
        >>> weight
        array([-0.22, -0.1 ])
    """
    try:
        program, scalars = _prepared(etas, step_sizes, maximize, master is not None)
    except TypeError:  # A list is not hashable, so bypass the cache.
        program, scalars = _prepared.__wrapped__(etas, step_sizes, maximize, master is not None)
    device = device_of(weight, grad, prev, step_size, master)
    arrays: list[Any]
    if master is None:
        names = _NAMES
        arrays = [weight, grad, prev, step_size]
    else:
        names = _NAMES_WITH_MASTER
        arrays = [master, grad, prev, step_size, weight]
    _check(device, names, arrays, weight)
    if weight.dtype.kind != "c":
        views.run_on_views(device, program, arrays, scalars)
    elif all(array.flags.c_contiguous for array in arrays):
        pairs = [array.reshape(-1).view(array.real.dtype) for array in arrays]
        views.run_on_views(device, program, pairs, scalars)
    else:
        views.run_on_views(device, program, [array.real for array in arrays], scalars)
        views.run_on_views(device, program, [array.imag for array in arrays], scalars)


@functools.cache
def _traced(maximize: bool, master: bool) -> tuple[Rule, Program]:
    rule = trace(Rprop(maximize=maximize))
    return rule, rule.program.with_served_copy() if master else rule.program


@functools.lru_cache(maxsize=64)
def _prepared(etas: Any, step_sizes: Any, maximize: bool, master: bool) -> tuple[Program, Array]:
    rule, program = _traced(bool(maximize), master)
    values = rule.changed(rule.hyperparameters, {"etas": etas, "step_sizes": step_sizes})
    return program, rule.scalars(values)


def _check(device: Device, names: tuple[str, ...], arrays: list[Any], weight: Array) -> None:
    """Refuse what cannot be changed in place, and convert the gradient if it needs that."""
    array_type = device.xp.ndarray
    if not isinstance(weight, array_type):
        raise _not_an_array("weight", weight)
    shape, dtype = weight.shape, weight.dtype
    if (state := _STATE.get(dtype)) is None:
        raise InvalidArgument(
            f"weight has type {dtype}, but must be one of {', '.join(map(str, _STATE))}"
        )
    grad = arrays[GRADIENT]
    if not (isinstance(grad, array_type) and grad.dtype in (state, dtype)):
        arrays[GRADIENT] = _converted(device, grad, state, shape)
    for name, array in zip(names, arrays, strict=True):
        if not isinstance(array, array_type):
            raise _not_an_array(name, array)
        if array.shape != shape:
            raise InvalidArgument(f"{name} has shape {array.shape}, but weight has shape {shape}")
        if array.dtype not in (state, dtype):
            raise InvalidArgument(
                f"{name} has type {array.dtype}, but must be {state} for a weight of {dtype}"
            )
        if name != "grad":
            views.check_writable(name, array)
    if names[0] == "master" and (dtype == state or arrays[0].dtype != FLOAT32):
        raise InvalidArgument(
            f"master has type {arrays[0].dtype} and weight {dtype}, "
            "but a master is the float32 copy of a float16 or bfloat16 weight"
        )
    for first, second in views.overlapping(arrays):
        raise InvalidArgument(
            f"{names[first]} and {names[second]} share memory, but must be separate arrays"
        )


def _converted(device: Device, grad: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    array = as_array("grad", grad, device.xp)
    if dtype.kind == "c" and array.dtype.kind in "cfiub":
        return array.astype(dtype)
    return as_floats("grad", array, dtype, shape, device.xp)


def _not_an_array(name: str, value: object) -> InvalidArgument:
    return InvalidArgument(
        f"{name} is a {type(value).__name__}, but is changed in place, "
        "so must be a NumPy or CuPy array on the same device as the others"
    )
