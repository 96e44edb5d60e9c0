"""The values that a dense or sparse array has at the entries of another."""

from typing import Any

from embank_kernels.checks import as_array, as_floats
from embank_kernels.device import Device
from embank_kernels.dtypes import Array, is_float
from embank_kernels.errors import InvalidArgument, about
from embank_kernels.sparse.arrays import Coo, Csr, Sparse, arrays_of
from embank_kernels.sparse.canonical import as_values, canonical, coordinates
from embank_kernels.sparse.patterns import linear_keys


def values_at(device: Device, name: str, other: Any, x: Sparse) -> Array:
    """Read a dense array, or one from `as_sparse`, at the entries of the canonical `x`.

    The result has the shape and type of `x.values`, and zeros where `other` has no entry.
    """
    xp = device.xp
    if not isinstance(other, Coo | Csr):
        dense = as_array(name, other, xp)
        _check_same_shape(name, dense.shape, x.shape)
        index = coordinates(device, x)
        found = dense[tuple(index)] if index else dense[None][: len(x.values)]
    elif _shares_pattern(other, x):
        try:
            found = as_values(device, other.values, x.values.shape)
        except InvalidArgument as error:
            raise about(name, error) from None
    else:
        found = _matching_values(device, name, canonical(device, name, other), x)
    if is_float(found.dtype):
        return device.cast(xp.ascontiguousarray(found), x.values.dtype)
    return as_floats(name, found, x.values.dtype, x.values.shape, xp)


def _check_same_shape(name: str, shape: tuple[int, ...], right: tuple[int, ...]) -> None:
    if shape != right:
        raise InvalidArgument(f"{name} has shape {shape}, but must have shape {right}")


def _shares_pattern(other: Sparse, x: Sparse) -> bool:
    """The usual case, in which the indices need no second check."""
    pairs = zip(arrays_of(other)[:-1], arrays_of(x)[:-1], strict=False)
    return (
        type(other) is type(x)
        and isinstance(other.shape, tuple)
        and other.shape == x.shape
        and all(_are_equal(a, b) for a, b in pairs)
    )


def _are_equal(given: Any, checked: Array) -> bool:
    if given is checked:
        return True
    if type(given) is not type(checked):
        return False
    alike = (given.dtype, given.shape) == (checked.dtype, checked.shape)
    return alike and bool((given == checked).all())


def _matching_values(device: Device, name: str, other: Sparse, x: Sparse) -> Array:
    xp = device.xp
    _check_same_shape(name, other.shape, x.shape)
    if other.values.ndim != x.values.ndim:
        raise InvalidArgument(
            f"{name} has {other.values.ndim - 1} dense dimensions, "
            f"but must have {x.values.ndim - 1}, or be a dense array"
        )
    pairs = zip(arrays_of(other)[:-1], arrays_of(x)[:-1], strict=False)
    if len(other.values) == len(x.values) and all(
        a.shape == b.shape and bool((a == b).all()) for a, b in pairs
    ):
        return other.values
    found: Array = xp.zeros(x.values.shape, other.values.dtype)
    if count := len(other.values):
        both = zip(coordinates(device, other), coordinates(device, x), strict=True)
        index = [xp.concatenate(pair) for pair in both]
        keys = linear_keys(xp, index, x.shape, count + len(x.values))
        places = xp.searchsorted(keys[:count], keys[count:]).clip(0, count - 1)
        stored = xp.flatnonzero(keys[places] == keys[count:])
        found[stored] = other.values[places[stored]]
    return found
