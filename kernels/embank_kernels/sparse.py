"""Sparse arrays: what callers give, and the canonical form that kernels take."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from embank_kernels.checks import as_array, as_floats, as_ids, as_integer, first_where
from embank_kernels.device import Device
from embank_kernels.dtypes import FLOATS, INT32, INT64, Array, is_float
from embank_kernels.errors import InvalidArgument, about
from embank_kernels.patterns import all_below, ascending, is_canonical_csr, linear_keys, run_offsets

_MOST_DIMENSIONS = 32


class _Borrowing:
    """A copy of the indices costs as much as a softmax, and many callers never read a result's."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("indptr", "indices") or "_borrowed" not in vars(self):
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(vars(self)["_borrowed"], name).copy())


@dataclass(frozen=True, eq=False)
class Coo(_Borrowing):
    """Entries by coordinates: `indices` is `(sparse dims, nnz)` and `values` `(nnz, *dense dims)`.

    Entries may come in any order, and those at one index add up. The call that takes it checks it.
    """

    indices: Any
    values: Any
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Csr(_Borrowing):
    """A matrix by rows: row `r` holds the entries from `indptr[r]` up to `indptr[r + 1]`.

    `indices` are their columns, in any order; those in one column add up. The call that takes it
    checks it.
    """

    indptr: Any
    indices: Any
    values: Any
    shape: tuple[int, ...]


Sparse: TypeAlias = Coo | Csr


def is_sparse(x: object) -> bool:
    """Whether this is one of ours, or SciPy's in any format."""
    return isinstance(x, Coo | Csr) or hasattr(x, "tocoo")


def as_sparse(name: str, x: Any) -> Sparse:
    """One of ours as it is, or SciPy's arrays in one of ours. Nothing in them is checked yet."""
    if isinstance(x, Coo | Csr):
        own = dict(vars(x))
        return replace(own.pop("_borrowed"), **own) if "_borrowed" in own else x
    layout = x.format if is_sparse(x) else None
    if layout == "csr":
        return Csr(x.indptr, x.indices, x.data, x.shape)
    if layout == "coo":
        return Coo(getattr(x, "coords", None) or (x.row, x.col), x.data, x.shape)
    raise InvalidArgument(
        f"{name} is of type {type(x).__name__}, but must be a Coo, a Csr, or SciPy's COO or CSR"
    )


def arrays_of(x: object) -> tuple[Any, ...]:
    """What `device_of` must see of a sparse or dense array."""
    if isinstance(x, Csr):
        return x.indptr, x.indices, x.values
    return (x.indices, x.values) if isinstance(x, Coo) else (x,)


def with_values(x: Sparse, values: Array) -> Sparse:
    return replace(x, values=values)


def with_own_indices(x: Sparse) -> Sparse:
    """`x`, with index arrays that are copied when they are first read."""
    result = object.__new__(type(x))
    vars(result).update(values=x.values, shape=x.shape, _borrowed=x)
    return result


def canonical(device: Device, name: str, x: Sparse) -> Sparse:
    """Checked, with sorted and unique indices, in contiguous arrays on the device.

    Arrays that are like that already are not copied. Indices stay int32, or else become int64.
    """
    try:
        return _canonical_coo(device, x) if isinstance(x, Coo) else _canonical_csr(device, x)
    except InvalidArgument as error:
        raise about(name, error) from None


def coordinates(device: Device, x: Sparse) -> list[Array]:
    """For each sparse dimension of a checked array, the index of every entry."""
    if isinstance(x, Coo):
        return list(x.indices)
    xp = device.xp
    return [xp.searchsorted(x.indptr, xp.arange(len(x.indices)), side="right") - 1, x.indices]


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
            found = _as_values(device, other.values, x.values.shape)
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
        and all(a is b for a, b in pairs)
    )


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
        return other.values  # type: ignore[no-any-return]
    found: Array = xp.zeros(x.values.shape, other.values.dtype)
    if count := len(other.values):
        both = zip(coordinates(device, other), coordinates(device, x), strict=True)
        index = [xp.concatenate(pair) for pair in both]
        keys = linear_keys(xp, index, x.shape, count + len(x.values))
        places = xp.searchsorted(keys[:count], keys[count:]).clip(0, count - 1)
        stored = xp.flatnonzero(keys[places] == keys[count:])
        found[stored] = other.values[places[stored]]
    return found


def _canonical_coo(device: Device, x: Coo) -> Coo:
    shape, indices = _as_shape(x.shape), _as_indices(device, "indices", x.indices)
    if indices.shape == (0,):
        indices = indices.reshape(len(shape), 0)
    if indices.ndim != 2 or len(indices) > len(shape):
        raise InvalidArgument(
            f"indices has shape {indices.shape}, but must have shape (sparse dims, nnz), "
            f"with at most the {len(shape)} dimensions of shape {shape}"
        )
    dims, count = indices.shape
    values = _as_values(device, x.values, (count, *shape[dims:]))
    for axis in range(dims):
        _check_range(f"indices[{axis}]", indices[axis], shape, axis)
    if not dims and not values.size:  # They take no bytes, so there may be any number.
        return Coo(indices[:, :1], values[:1], shape)
    if ascending(list(indices), count):
        return Coo(indices, values, shape)
    kept, values = _coalesce(device, list(indices), values, shape)
    return Coo(device.xp.ascontiguousarray(indices[:, kept]), values, shape)


def _canonical_csr(device: Device, x: Csr) -> Csr:
    xp, shape = device.xp, _as_shape(x.shape)
    if len(shape) != 2:
        raise InvalidArgument(f"shape is {shape}, but a Csr must have two dimensions")
    indptr = _as_indices(device, "indptr", x.indptr)
    indices = _as_indices(device, "indices", x.indices)
    if indices.ndim != 1:
        raise InvalidArgument(f"indices has shape {indices.shape}, but must be 1-D")
    _check_indptr(indptr, shape[0], len(indices))
    x = Csr(indptr, indices, _as_values(device, x.values, indices.shape), shape)
    if is_canonical_csr(xp, indptr, indices, shape[1]):
        return x
    _check_range("indices", indices, shape, 1)
    index = coordinates(device, x)
    kept, values = _coalesce(device, index, x.values, shape)
    indptr = xp.searchsorted(index[0][kept], xp.arange(len(indptr))).astype(indptr.dtype)
    return replace(x, indptr=indptr, indices=indices[kept], values=values)


def _coalesce(
    device: Device, index: list[Array], values: Array, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """In sorted order, one entry for each distinct index, and the sum of the values there."""
    xp, count = device.xp, len(values)
    keys = linear_keys(xp, index, shape, count)
    order = xp.argsort(keys, kind="stable")
    offsets = run_offsets(xp, [keys[order]], count)
    kept = order[offsets[:-1]]
    if len(kept) == count or not values.size:
        return kept, xp.ascontiguousarray(values[kept])
    sums = device.pool(values.reshape(count, math.prod(values.shape[1:])), order, offsets)
    return kept, device.cast(sums, values.dtype).reshape(len(kept), *values.shape[1:])


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = list(shape)
    except TypeError:
        raise InvalidArgument(f"shape is {shape!r}, but must be a tuple of integers") from None
    if len(sizes) > _MOST_DIMENSIONS:
        raise InvalidArgument(f"shape has {len(sizes)} dimensions, but may have {_MOST_DIMENSIONS}")
    return tuple(as_integer(f"shape[{axis}]", size, 0) for axis, size in enumerate(sizes))


def _as_indices(device: Device, name: str, given: Any) -> Array:
    array = as_array(name, given, device.xp)
    if array.dtype == INT32:  # SciPy's type. Widening it would take as long as the softmax.
        return array.astype(INT32, order="C", copy=False)
    return as_ids(name, array if array.dtype.kind == "i" else given, device.xp)


def _as_values(device: Device, given: Any, shape: tuple[int, ...]) -> Array:
    values = as_array("values", given, device.xp)
    dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder("=")
    if not is_float(dtype):
        raise InvalidArgument(f"values has type {dtype}, but must be one of {', '.join(FLOATS)}")
    return as_floats("values", values, dtype, shape, device.xp)


def _check_range(name: str, index: Array, shape: tuple[int, ...], axis: int) -> None:
    if not all_below(index, shape[axis]):
        wrong = (index < 0) | (index.astype(INT64) >= shape[axis])
        has = f"indices 0 to {shape[axis] - 1}" if shape[axis] else "no indices"
        raise InvalidArgument(
            f"{first_where(name, index, wrong)}, but axis {axis} of shape {shape} has {has}"
        )


def _check_indptr(indptr: Array, rows: int, count: int) -> None:
    if indptr.shape != (rows + 1,):
        raise InvalidArgument(
            f"indptr has shape {indptr.shape}, but {rows} rows need shape {(rows + 1,)}"
        )
    if int(indptr[0]) != 0:
        raise InvalidArgument(f"indptr[0] is {indptr[0]}, but must be 0")
    if bool((falls := indptr[1:] < indptr[:-1]).any()):
        place = int(falls.argmax()) + 1
        raise InvalidArgument(
            f"indptr[{place}] is {indptr[place]} after {indptr[place - 1]}, "
            "but indptr must not decrease"
        )
    if int(indptr[-1]) != count:
        raise InvalidArgument(
            f"indptr[{rows}] is {indptr[-1]}, but must be the number of indices, {count}"
        )
