"""How many threads a launch gets, and how many columns each takes. See teams.cuh."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from embank_kernels.dtypes import INT8, TRAILER_BYTES, DType

WARP = 32
_BLOCK = 128
_MOST_SPREAD = 65535  # CUDA's limit on gridDim.y. Kernels loop over what lies beyond.
_VECTOR_BYTES = 16

# gridDim and blockDim.
Grid: TypeAlias = tuple[int, int, int, int, int, int]


def team_size(wanted: int, most: int = WARP) -> int:
    """The power of two that holds so many threads."""
    return most if wanted >= most else 1 << (wanted - 1).bit_length() if wanted > 1 else 1


def teams(items: int, size: int, spread: int = 1) -> Grid:
    """`spread` teams of `size` threads for each item."""
    each = _BLOCK // size
    return -(-items // each), min(spread, _MOST_SPREAD) or 1, 1, size, each, 1


def by_columns(items: int, packs: int) -> Grid:
    """A thread for each pack of each item, for kernels whose columns are independent."""
    size = team_size(packs, WARP if packs < 4 * _BLOCK else _BLOCK)
    return teams(items, size, -(-packs // size))


def vector_for(columns: int, dtype: DType) -> int:
    """The most elements in one load that divide a row evenly, and an int8 row's trailer too."""
    most = TRAILER_BYTES if dtype == INT8 else _VECTOR_BYTES // dtype.itemsize
    return min(most, columns & -columns) or 1


def aligned(vector: int, arrays: Iterable[Any]) -> int:
    """`vector` if the arrays start where such loads may, and 1 if any is an odd view."""
    for array in arrays:
        if array is not None:
            excess = array.data.ptr % _VECTOR_BYTES
            if excess and excess % (vector * array.itemsize):
                return 1
    return vector
