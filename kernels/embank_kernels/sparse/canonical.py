"""A sparse array checked, and in the form that kernels take: sorted, with distinct indices."""

import math
from dataclasses import replace
from typing import Any

from embank_kernels.checks import as_array, as_floats, as_ids, as_integer, first_where
from embank_kernels.device import Device
from embank_kernels.dtypes import FLOATS, INT32, INT64, Array, is_float
from embank_kernels.errors import InvalidArgument, about
from embank_kernels.offsets import run_offsets
from embank_kernels.sparse.arrays import Coo, Csr, Sparse
from embank_kernels.sparse.patterns import (
    all_below,
    is_canonical_coo,
    is_canonical_csr,
    linear_keys,
)

_MOST_DIMENSIONS = 32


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


def _canonical_coo(device: Device, x: Coo) -> Coo:
    shape = _as_shape(x.shape)
    indices = _as_indices(device, "indices", x.indices)
    if indices.shape == (0,):
        indices = indices.reshape(len(shape), 0)
    if indices.ndim != 2 or len(indices) > len(shape):
        raise InvalidArgument(
            f"indices has shape {indices.shape}, but must have shape (sparse dims, nnz), "
            f"with at most the {len(shape)} dimensions of shape {shape}"
        )
    dims, count = indices.shape
    values = as_values(device, x.values, (count, *shape[dims:]))
    if is_canonical_coo(device.xp, indices, shape[:dims]):
        return Coo(indices, values, shape)
    for axis in range(dims):
        _check_range(f"indices[{axis}]", indices[axis], shape, axis)
    if not dims and not values.size:
        # Such entries take no bytes, so nothing bounds their number. Keep one, and do not sort.
        return Coo(indices[:, :1], values[:1], shape)
    kept, values = _coalesce(device, list(indices), values, shape)
    return Coo(device.xp.ascontiguousarray(indices[:, kept]), values, shape)


def _canonical_csr(device: Device, x: Csr) -> Csr:
    xp = device.xp
    shape = _as_shape(x.shape)
    if len(shape) != 2:
        raise InvalidArgument(f"shape is {shape}, but a Csr must have two dimensions")
    indptr = _as_indices(device, "indptr", x.indptr)
    indices = _as_indices(device, "indices", x.indices)
    if indices.ndim != 1:
        raise InvalidArgument(f"indices has shape {indices.shape}, but must be 1-D")
    _check_indptr(indptr, shape[0], len(indices))
    x = Csr(indptr, indices, as_values(device, x.values, indices.shape), shape)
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
    xp = device.xp
    count = len(values)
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


def as_values(device: Device, given: Any, shape: tuple[int, ...]) -> Array:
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
