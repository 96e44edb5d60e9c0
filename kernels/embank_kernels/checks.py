"""Turn what a caller gave into what kernels trust, or say what is wrong with it."""

import numbers
import reprlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

from embank_kernels.cpu.scans import all_finite
from embank_kernels.dtypes import BFLOAT16, INT64, Array, DType, is_float
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_count

_INT64_RANGE = range(-(2**63), 2**63)
_ANY_ID_RANGE = range(-(2**63), 2**64)


def as_integer(name: str, value: object, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgument(f"{name} is {value!r}, but must be an integer")
    if not low <= int(value) <= high:
        raise InvalidArgument(f"{name} is {value}, but must be from {low} to {high}")
    return int(value)


def as_count(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    """As `as_integer`, but it may be written as `1e6`, which YAML hands on as a string."""
    if isinstance(value, str):
        return read_count(name, value, low, high)
    # Beyond 2**53 a float need not be the number that was written.
    if isinstance(value, float | np.floating) and value.is_integer() and abs(int(value)) <= 2**53:
        value = int(value)
    return as_integer(name, value, low, high)


def as_finite(name: str, value: Any) -> float:
    """A number, or an array or tensor of no dimensions, as a finite float."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if not is_number or not abs(number) <= sys.float_info.max:
        raise InvalidArgument(f"{name} is {value!r}, but must be a finite number")
    return float(number)


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgument(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def as_array(name: str, value: Any, xp: ModuleType = np) -> Array:
    """The value itself if it is an array. Otherwise it may be a copy."""
    if type(value) is xp.ndarray:
        return value  # type: ignore[no-any-return]
    try:
        try:
            array: Array = xp.asarray(value)
        except (TypeError, RuntimeError):
            if xp is not np or "torch" not in sys.modules:
                raise
            array = np.asarray(_without_tensors(value, sys.modules["torch"]))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidArgument(f"{name} cannot be read as an array: {error}") from None
    return array


def _without_tensors(value: Any, torch: ModuleType) -> Any:
    """Convert the tensors in a value to arrays.

    NumPy takes no tensor that requires a gradient, is on a GPU, or is of a type that it lacks.
    """
    if isinstance(value, list | tuple):
        return [_without_tensors(item, torch) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def as_ids(
    name: str, value: Any, xp: ModuleType = np, copy: bool = False, any_id: bool = False
) -> Array:
    """Integers of any type and shape as contiguous int64. Nothing is truncated.

    With `any_id`, for a table without `rows`, one from 2**63 to 2**64 - 1 keeps its 64 bits.
    Otherwise nothing is wrapped either.
    """
    array = as_array(name, value, xp)
    if array.dtype is INT64 and array.flags.c_contiguous:
        return array.copy() if copy else array
    if array.dtype.kind != "i" and array.size:
        if array.dtype.kind != "u":
            # NumPy reads a list of large and negative integers as floats, so look at the list.
            items = value if isinstance(value, list | tuple) else array.tolist()
            array = _integers(name, items, any_id)
        elif array.dtype.itemsize == 8 and not any_id and int(array.max()) not in _INT64_RANGE:
            _integers(name, array.tolist(), any_id)
    return xp.asarray(array).astype(INT64, order="C", copy=copy)  # type: ignore[no-any-return]


def as_any_id(name: str, value: object) -> int:
    """One id of a table without `rows`, as `as_ids` reads it."""
    return _signed(as_integer(name, value, high=_ANY_ID_RANGE[-1]))


def _signed(id: int) -> int:
    return id if id in _INT64_RANGE else id - 2**64


def _integers(name: str, items: Any, any_id: bool) -> Array:
    array = np.array(items, dtype=object)
    allowed = _ANY_ID_RANGE if any_id else _INT64_RANGE
    wrong = [
        (index, item)
        for index, item in np.ndenumerate(array)
        if isinstance(item, bool)
        or not isinstance(item, numbers.Integral)
        or int(item) not in allowed
    ]
    if wrong:
        fractions = (pair for pair in wrong if isinstance(pair[1], float) and pair[1] % 1)
        index, item = next(fractions, wrong[0])
        right = f"{name} must be integers that fit in int64{' or uint64' if any_id else ''}"
        if (any_id or name == "ids") and isinstance(item, str | bytes):
            right += "; embank.hash_ids makes ids of strings, for a table without rows"
        raise InvalidArgument(f"{_element(name, index)} is {reprlib.repr(item)}, but {right}")
    return np.array([_signed(int(item)) for item in array.flat], INT64).reshape(array.shape)


def as_floats(
    name: str,
    value: Any,
    dtype: DType,
    shape: tuple[int, ...],
    xp: ModuleType = np,
    copy: bool = False,
) -> Array:
    """Real numbers of exactly this shape, as a contiguous array of `dtype`."""
    array = as_array(name, value, xp)
    if array.shape != shape:
        if array.shape != (0,) or 0 not in shape:
            raise InvalidArgument(f"{name} has shape {array.shape}, but must have shape {shape}")
        array = array.reshape(shape)
    if array.dtype == dtype:
        return array.astype(dtype, order="C", copy=copy)
    if array.dtype.kind not in "fiub" and not is_float(array.dtype):
        raise InvalidArgument(f"{name} has type {array.dtype}, but must hold real numbers")
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def check_finite(name: str, array: Array) -> None:
    """Refuse a contiguous host array of floats that holds a NaN or an infinity."""
    if not all_finite(array):
        wrong = ~np.isfinite(array)
        raise InvalidArgument(
            f"{first_where(name, array, wrong)} as {array.dtype}, but must be finite"
        )


def check_ids(ids: Array, lowest: int, highest: int, rows: int | None) -> None:
    """Refuse ids outside a table, given their extremes. A table without `rows` takes any."""
    if rows is not None and (lowest < 0 or highest >= rows):
        raise outside_table(ids, rows)


def outside_table(ids: Array, rows: int) -> InvalidArgument:
    has = f"rows 0 to {rows - 1}" if rows else "no rows"
    wrong = (ids < 0) | (ids >= rows)
    return InvalidArgument(f"{first_where('ids', ids, wrong)}, but the table has {has}")


def first_where(name: str, array: Array, wrong: Array) -> str:
    """Such as `ids[812] is -1`, for the first element where `wrong` holds."""
    index = tuple(map(int, np.unravel_index(int(wrong.argmax()), wrong.shape)))
    return f"{_element(name, index)} is {array[index]}"


def _element(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name
