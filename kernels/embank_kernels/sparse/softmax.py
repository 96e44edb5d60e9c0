"""Softmax of sparse arrays along any axis, and its backward."""

import math
from typing import Any, NamedTuple

from embank_kernels.backends import device_of
from embank_kernels.checks import as_flag, as_integer
from embank_kernels.device import Device
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.offsets import run_offsets
from embank_kernels.sparse.arrays import (
    Csr,
    Sparse,
    arrays_of,
    as_sparse,
    is_sparse,
    with_own_indices,
    with_values,
)
from embank_kernels.sparse.canonical import canonical
from embank_kernels.sparse.matching import values_at
from embank_kernels.sparse.patterns import equal_keys, linear_keys


class Grouping(NamedTuple):
    """An array's values as `Device.softmax` takes them, once reshaped to `(-1, width)`."""

    width: int
    offsets: Array
    order: Array | None = None


def sparse_softmax(x: Any, axis: int = -1, log: bool = False) -> Sparse:
    """The softmax along `axis`, or its logarithm, with absent entries taken as minus infinity.

    `x` is a `Coo`, a `Csr`, or SciPy's COO or CSR. The result is a `Coo` or a `Csr` with sorted,
    unique indices. Changing it never changes `x`. Its index arrays are copied when they are first
    read, so read them before changing those of `x` in place.
    """
    return with_own_indices(forward(x, axis, log))


def sparse_softmax_backward(y: Any, dy: Any, axis: int = -1, log: bool = False) -> Sparse:
    """The gradient of the input, with the pattern of `y = sparse_softmax(x, axis, log)`.

    `dy` is sparse with any pattern, or dense. Only its values at the entries of `y` are read.
    """
    return with_own_indices(backward(y, dy, axis, log))


def forward(x: Any, axis: int, log: bool) -> Sparse:
    """As `sparse_softmax`, sharing the indices of `x` if they are sorted and unique already."""
    x = as_sparse("x", x)
    device = device_of(*arrays_of(x))
    x = canonical(device, "x", x)
    axis, log = as_axis(axis, x), as_flag("log", log)
    if not x.values.size:
        return with_values(x, x.values.copy())
    width, offsets, order = grouping(device, x, axis)
    y, _ = device.softmax(x.values.reshape(-1, width), offsets, order, log)
    return with_values(x, y.reshape(x.values.shape))


def backward(y: Any, dy: Any, axis: int, log: bool) -> Sparse:
    """As `sparse_softmax_backward`, sharing indices as `forward` does."""
    y, dy = as_sparse("y", y), as_sparse("dy", dy) if is_sparse(dy) else dy
    device = device_of(*arrays_of(y), *arrays_of(dy))
    y = canonical(device, "y", y)
    axis, log = as_axis(axis, y), as_flag("log", log)
    gradient = values_at(device, "dy", dy, y)
    if not y.values.size:
        return with_values(y, y.values.copy())
    width, offsets, order = grouping(device, y, axis)
    dx = device.softmax_backward(
        y.values.reshape(-1, width), gradient.reshape(-1, width), offsets, order, log
    )
    return with_values(y, dx.reshape(y.values.shape))


def as_axis(axis: object, x: Sparse) -> int:
    """An axis of the canonical `x`, counted from the front."""
    number, dims = as_integer("axis", axis), len(x.shape)
    if not -dims <= number < dims:
        has = f"axes {-dims} to {dims - 1}" if dims else "no axes"
        raise InvalidArgument(f"axis is {number}, but shape {x.shape} has {has}")
    return number % dims


def grouping(device: Device, x: Sparse, axis: int) -> Grouping:
    """The groups along an axis from `as_axis`, of a canonical array that has values."""
    xp, count = device.xp, len(x.values)
    if isinstance(x, Csr):
        if axis == 1:
            return Grouping(1, x.indptr.astype(INT64, copy=False))
        return Grouping(1, *equal_keys(device, x.indices.astype(INT64, copy=False), x.shape[1]))
    dims = len(x.indices)
    if axis >= dims:
        groups = count * math.prod(x.shape[dims:axis])
        offsets = xp.arange(groups + 1, dtype=INT64) * x.shape[axis]
        return Grouping(math.prod(x.shape[axis + 1 :]), offsets)
    width, others = math.prod(x.shape[dims:]), [other for other in range(dims) if other != axis]
    index = [x.indices[other] for other in others]
    if axis == dims - 1:
        return Grouping(width, run_offsets(xp, index, count))
    sizes = [x.shape[other] for other in others]
    keys = linear_keys(xp, index, sizes, count)
    return Grouping(width, *equal_keys(device, keys, math.prod(sizes)))
