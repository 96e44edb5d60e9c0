"""Softmax of sparse arrays along any axis, and its backward."""

import math
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from embank_kernels.backends import device_of
from embank_kernels.checks import as_flag, as_integer
from embank_kernels.device import Device
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.offsets import run_offsets
from embank_kernels.sparse.arrays import (
    Csr,
    SciPySparse,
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


def sparse_softmax(x: Sparse | SciPySparse, axis: int = -1, log: bool = False) -> Sparse:
    """Compute the softmax of a sparse array along an axis, as `torch.sparse.softmax` does.

    An absent entry counts as minus infinity, and a stored zero as zero. Entries at one index are
    added first. A group that holds a NaN, plus infinity, or only minus infinities becomes NaN.

    Args:
        x: A `Coo`, a `Csr`, or SciPy's COO or CSR, with float32, float64, float16 or bfloat16
            values. Half precision is computed in float32.
        axis: The axis to normalise along, sparse or dense. A negative one counts from the end.
        log: Whether to return the logarithm of the softmax.

    Returns:
        A `Coo` or a `Csr`, in the format and type of `x`, with sorted, unique indices. It shares
        no memory with `x`.

    Raises:
        InvalidArgument: The values are not floats, an index is outside the shape, `axis` is out of
            range, or the arrays of `x` do not fit together.

    Example:
        >>> x = Csr(indptr=[0, 2, 3], indices=[0, 2, 1], values=[0.0, 0.0, 5.0], shape=(2, 3))
        >>> sparse_softmax(x).values.tolist()
        [0.5, 0.5, 1.0]
    """
    return with_own_indices(forward(x, axis, log))


def sparse_softmax_backward(
    y: Sparse | SciPySparse, dy: Sparse | SciPySparse | ArrayLike, axis: int = -1, log: bool = False
) -> Sparse:
    """Compute the gradient of `sparse_softmax` with respect to its input.

    Args:
        y: The result of `sparse_softmax(x, axis, log)`.
        dy: The gradient of `y`, in its shape: dense, or sparse with any pattern. It is read only at
            the entries of `y`, and converted to their type.
        axis: As in the forward call.
        log: As in the forward call.

    Returns:
        The gradient of `x`, with the format, pattern and type of `y`. It shares no memory with
        `y` or `dy`.

    Raises:
        InvalidArgument: `y` or `dy` is malformed, their shapes differ, or `axis` is out of range.

    Example:
        >>> y = Csr(indptr=[0, 2], indices=[0, 2], values=[0.5, 0.5], shape=(1, 3))
        >>> sparse_softmax_backward(y, [[4.0, 0.0, 0.0]]).values.tolist()
        [1.0, -1.0]
    """
    return with_own_indices(backward(y, dy, axis, log))


def forward(x: Any, axis: int, log: bool) -> Sparse:
    """As `sparse_softmax`, sharing the indices of `x` if they are sorted and unique already."""
    x = as_sparse("x", x)
    device = device_of(*arrays_of(x))
    x = canonical(device, "x", x)
    axis = as_axis(axis, x)
    log = as_flag("log", log)
    if not x.values.size:
        return with_values(x, x.values.copy())
    width, offsets, order = grouping(device, x, axis)
    y, _ = device.softmax(x.values.reshape(-1, width), offsets, order, log)
    return with_values(x, y.reshape(x.values.shape))


def backward(y: Any, dy: Any, axis: int, log: bool) -> Sparse:
    """As `sparse_softmax_backward`, sharing indices as `forward` does."""
    y = as_sparse("y", y)
    dy = as_sparse("dy", dy) if is_sparse(dy) else dy
    device = device_of(*arrays_of(y), *arrays_of(dy))
    y = canonical(device, "y", y)
    axis = as_axis(axis, y)
    log = as_flag("log", log)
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
    number = as_integer("axis", axis)
    dims = len(x.shape)
    if not -dims <= number < dims:
        has = f"axes {-dims} to {dims - 1}" if dims else "no axes"
        raise InvalidArgument(f"axis is {number}, but shape {x.shape} has {has}")
    return number % dims


def grouping(device: Device, x: Sparse, axis: int) -> Grouping:
    """The groups along an axis from `as_axis`, of a canonical array that has values."""
    xp = device.xp
    count = len(x.values)
    if isinstance(x, Csr):
        if axis == 1:
            return Grouping(1, x.indptr.astype(INT64, copy=False))
        return Grouping(1, *equal_keys(device, x.indices.astype(INT64, copy=False), x.shape[1]))
    dims = len(x.indices)
    if axis >= dims:
        groups = count * math.prod(x.shape[dims:axis])
        offsets = xp.arange(groups + 1, dtype=INT64) * x.shape[axis]
        return Grouping(math.prod(x.shape[axis + 1 :]), offsets)
    width = math.prod(x.shape[dims:])
    others = [other for other in range(dims) if other != axis]
    index = [x.indices[other] for other in others]
    if axis == dims - 1:
        return Grouping(width, run_offsets(xp, index, count))
    sizes = [x.shape[other] for other in others]
    keys = linear_keys(xp, index, sizes, count)
    return Grouping(width, *equal_keys(device, keys, math.prod(sizes)))
