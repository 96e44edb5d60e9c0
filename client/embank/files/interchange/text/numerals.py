"""Numbers in text."""

import math
import re
from collections.abc import Sequence

import numpy as np

from embank.files.interchange.source import quoted
from embank_kernels.dtypes import FLOAT64, Array, DType
from embank_kernels.errors import InvalidArgument

_NUMBER = re.compile(
    r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|nan|inf(?:inity)?)",
    re.IGNORECASE | re.ASCII,
)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def parse_rows(rows: Sequence[str], separator: str | None, dim: int, dtype: DType) -> Array | None:
    """Parse many rows at once. `None` unless each is `dim` finite numbers.

    The caller then goes row by row with `parse_row`, whose error names the fault.
    """
    if not all(row and not row.isspace() for row in rows):  # NumPy would skip it, with a warning.
        return None
    try:
        wide = np.loadtxt(rows, FLOAT64, comments=None, delimiter=separator, ndmin=2)
    except ValueError:
        return None
    with np.errstate(over="ignore"):
        values: Array = wide.astype(dtype, copy=False)
    return values if values.shape == (len(rows), dim) and np.isfinite(values).all() else None


def parse_row(cells: Sequence[str], line: int, names: Sequence[str] | None, dtype: DType) -> Array:
    """`names` are those of the cells' columns, if they have any."""
    largest = float(np.finfo(dtype).max)
    numbers = [float(cell) if is_number(cell) else math.nan for cell in cells]
    for place, number in enumerate(numbers):
        if not abs(number) <= largest:
            where = f"in the column {quoted(names[place])}" if names else f"as value {place + 1}"
            what = quoted(cells[place]) if cells[place] else "nothing"
            right = f"finite in {dtype}" if is_number(cells[place]) else "a number, such as -0.25"
            raise InvalidArgument(f"line {line} has {what} {where}, but it must be {right}")
    return np.array(numbers, dtype)
