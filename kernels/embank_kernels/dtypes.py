"""The types that rows are stored in, and the types that arithmetic on them is done in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from embank_kernels.spellings import read_type_name

# A NumPy array, or a CuPy array where a device is involved.
Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

FLOATS = {"float32": FLOAT32, "float64": FLOAT64, "float16": FLOAT16, "bfloat16": BFLOAT16}
TABLE_TYPES = {**FLOATS, "int8": INT8}
TRAILER_BYTES = 8  # The scale and the offset that end an int8 row. See `quantizing`.
_COMPUTE = {FLOAT16: FLOAT32, BFLOAT16: FLOAT32, FLOAT32: FLOAT32, FLOAT64: FLOAT64, INT8: FLOAT32}
_FLOAT_TYPES = frozenset(FLOATS.values())


def is_float(dtype: DType) -> bool:
    return dtype in _FLOAT_TYPES


def compute_type(dtype: DType) -> DType:
    """The type of sums, gradients and optimizer state for rows stored as `dtype`."""
    return _COMPUTE[dtype]


def read_type(dtype: DType) -> DType:
    """The type in which callers get rows stored as `dtype`."""
    return FLOAT32 if dtype == INT8 else dtype


def stored_width(dtype: DType, dim: int) -> int:
    """The elements that a stored row of `dim` values takes."""
    return dim + TRAILER_BYTES if dtype == INT8 else dim


def dim_of(rows: Array) -> int:
    """The values in each of these stored rows."""
    width: int = rows.shape[1]
    return width - TRAILER_BYTES if rows.dtype == INT8 else width


def table_type(dtype: Any) -> DType:
    """As `float_type`, or int8."""
    return TABLE_TYPES[read_type_name("dtype", dtype, or_int8=True)]


def float_type(dtype: Any) -> DType:
    """One of the four float types, by any of its names or as a NumPy, PyTorch or JAX type."""
    return FLOATS[read_type_name("dtype", dtype)]
