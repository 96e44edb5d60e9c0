"""Between floats and the rows of an int8 table, on the host.

A stored row is `dim + 8` bytes: a *code* from 0 to 255 for each value, and then a float32 *scale*
and *offset*. A value is `code * scale + offset`, rounded to float32. That is FBGEMM's layout. An
array of int8 always holds such rows, never plain numbers.

Invariant: a scale has at most 16 significant bits, so its product with a code is exact. A value
then has the same bits with or without a fused multiply-add, on any processor and on a GPU.
"""

import numpy as np

from embank_kernels.checks import check_finite
from embank_kernels.cpu import codes
from embank_kernels.dtypes import FLOAT32, INT8, TRAILER_BYTES, Array, dim_of, stored_width
from embank_kernels.errors import InvalidArgument

WIDEST_RANGE = float(np.finfo(FLOAT32).max)  # From a row's lowest value to its highest.


def quantize(values: Array) -> Array:
    """`(n, dim)` float32 rows that pass `check_quantizable`, as stored rows."""
    count, dim = values.shape
    rows = np.empty((count, stored_width(INT8, dim)), INT8)
    codes.quantize_kernel(dim)(rows, np.ascontiguousarray(values), count)
    return rows


def as_read(rows: Array) -> Array:
    """Stored rows as a caller reads them: int8 as new float32 rows, and others as they are."""
    if rows.dtype != INT8:
        return rows
    values = np.empty((len(rows), dim_of(rows)), FLOAT32)
    codes.dequantize_kernel(dim_of(rows))(values, np.ascontiguousarray(rows), len(rows))
    return values


def check_quantizable(name: str, values: Array) -> None:
    """Refuse contiguous `(n, dim)` float32 rows that codes cannot stand for."""
    row = codes.first_unfit_kernel(values.shape[1])(values, len(values))
    if row >= 0:
        check_finite(name, values)
        raise InvalidArgument(
            f"{name}[{row}] goes from {values[row].min():.7g} to {values[row].max():.7g}, but a "
            f"row of an int8 table may span at most {WIDEST_RANGE:.7g}"
        )


def check_quantized(name: str, rows: Array) -> None:
    """Refuse stored rows that break the invariant, or in which any code would not be finite."""
    scales, offsets = np.ascontiguousarray(rows[:, -TRAILER_BYTES:]).view(FLOAT32).T
    with np.errstate(over="ignore", invalid="ignore"):
        is_short = np.ldexp(np.frexp(scales)[0], codes.SCALE_BITS) % 1 == 0
        is_right = is_short & (scales >= 0) & np.isfinite(scales * codes.TOP_CODE + offsets)
    if not is_right.all():
        row = int(is_right.argmin())
        raise InvalidArgument(
            f"{name}[{row}] has scale {scales[row]} and offset {offsets[row]}, but a scale must be "
            f">= 0 and have at most {codes.SCALE_BITS} significant bits, and "
            f"{codes.TOP_CODE} * scale + offset must be finite"
        )
