"""A caller's arrays, of any shape and strides, as the matrices that `Device.run` takes."""

import itertools
import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeGuard

import numpy as np

from embank_kernels.device import Device
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.program.graph import Program

# Deciding overlap is NP-complete. Slices take a few steps; what takes more counts as overlapping.
_MOST_WORK = 100_000


def is_array(value: object) -> TypeGuard[Array]:
    """Whether this is a NumPy or CuPy array, which a kernel can change in place."""
    return isinstance(value, np.ndarray) or (
        "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)
    )


def check_writable(name: str, array: Array) -> None:
    flags = array.flags
    if not getattr(flags, "writeable", True):  # CuPy has no read-only arrays.
        raise InvalidArgument(f"{name} is read-only, but is changed in place")
    if not flags.c_contiguous and _overlaps_itself(array):
        raise InvalidArgument(
            f"{name} has shape {array.shape} and strides {array.strides}, so its elements may "
            "share memory, but it is changed in place; pass a copy"
        )


def _overlaps_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False


def overlapping(arrays: Sequence[Any]) -> list[tuple[int, int]]:
    """The pairs of these arrays, all on one device, that have an element in common."""
    if isinstance(arrays[0], np.ndarray):
        owners = {id(array) for array in arrays if array.base is None}
        if len(owners) == len(arrays):
            return []
    elif all(array.flags.c_contiguous for array in arrays):
        spans = sorted((array.data.ptr, array.nbytes) for array in arrays)
        if all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans)):
            return []
    pairs = itertools.combinations(enumerate(map(_addresses, arrays)), 2)
    return [(i, j) for (i, a), (j, b) in pairs if _share_memory(a, b)]


def same_view(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements in the same places."""
    alike = (a.dtype, a.shape, a.strides) == (b.dtype, b.shape, b.strides)
    return alike and _addresses(a).ctypes.data == _addresses(b).ctypes.data


def _share_memory(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(array: Any) -> Array:
    """A NumPy array at the same addresses, to compare and never to read."""
    if isinstance(array, np.ndarray):
        return array
    interface = {
        "version": 3,
        "data": (array.data.ptr, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def run_on_views(
    device: Device,
    program: Program,
    arrays: Sequence[Array],
    scalars: Array,
    by_row: bool = False,
) -> None:
    """Run a program in place over arrays of one shape.

    With `by_row` the last axis stays the row, and may have length 1 in operands with one value a
    row. This is one kernel call unless more than two axes cannot be merged.
    """
    if not by_row:
        flat = [array.reshape(1, -1) for array in arrays if array.flags.c_contiguous]
        if len(flat) == len(arrays):
            device.run(program, flat, scalars)
            return
    for array in arrays:
        steps = zip(array.strides, array.shape, strict=True)
        if any(stride % array.itemsize for stride, length in steps if length > 1):
            raise InvalidArgument(
                f"an array of {array.dtype} has strides {array.strides}, "
                "but they must be whole elements; pass a copy"
            )
    merged = _merged(arrays, arrays[program.stores[0][0]], by_row)
    if merged[0].ndim == 2:
        device.run(program, merged, scalars)
        return
    outer = merged[0].shape[:-1]
    longest = outer.index(max(outer))
    merged = [array.swapaxes(longest, -2) for array in merged]
    for index in np.ndindex(merged[0].shape[:-2]):
        device.run(program, [array[index] for array in merged], scalars)


def _merged(arrays: Sequence[Array], lead: Array, by_row: bool) -> list[Array]:
    """Views with as few axes as all their strides allow, and at least two, in `lead`'s order."""
    free = range(lead.ndim - by_row)
    order = sorted(free, key=lambda axis: -abs(lead.strides[axis]))
    runs: list[list[int]] = []
    for axis in (axis for axis in order if lead.shape[axis] != 1):
        if runs and all(a.strides[runs[-1][-1]] == a.strides[axis] * a.shape[axis] for a in arrays):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    shape = [math.prod(lead.shape[axis] for axis in run) for run in runs]
    shape = [1] * (2 - by_row - len(shape)) + shape
    if by_row:
        return [a.transpose(*order, len(free)).reshape(*shape, a.shape[-1]) for a in arrays]
    return [array.transpose(order).reshape(shape) for array in arrays]
