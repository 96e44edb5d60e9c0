"""Order and equality among the indices of sparse entries, at a cost that ignores the shape.

`index` is one array for each dimension. It may be an empty list, so `count` gives the entries.
"""

from collections.abc import Sequence
from types import ModuleType

from embank_kernels.dtypes import INT64, Array

_MOST_KEYS = 2**63 - 1


def ascending(index: Sequence[Array], count: int) -> bool:
    """Whether the entries are in lexicographic order, with no two alike."""
    if not index:
        return count < 2
    rises = index[-1][1:] > index[-1][:-1]
    for line in reversed(index[:-1]):
        rises &= line[1:] >= line[:-1]
        rises |= line[1:] > line[:-1]
    return bool(rises.all())


def run_offsets(xp: ModuleType, index: Sequence[Array], count: int) -> Array:
    """The offsets of the runs of equal entries."""
    begins = xp.zeros(count + 1, bool)
    for line in index:
        begins[1:-1] |= line[1:] != line[:-1]
    begins[0] = begins[-1] = True
    return xp.flatnonzero(begins)  # type: ignore[no-any-return]


def linear_keys(xp: ModuleType, index: Sequence[Array], sizes: Sequence[int], count: int) -> Array:
    """One int64 for each entry. Keys compare as the entries do."""
    if not index:
        return xp.zeros(count, INT64)  # type: ignore[no-any-return]
    keys, bound = index[0].astype(INT64, copy=False), sizes[0]
    for line, size in zip(index[1:], sizes[1:], strict=False):
        if bound * size > _MOST_KEYS:
            keys, bound = _ranks(xp, keys), count
        if bound * size > _MOST_KEYS:
            line, size = _ranks(xp, line), count
        keys, bound = keys * size + line, bound * size
    return keys


def _ranks(xp: ModuleType, numbers: Array) -> Array:
    """Numbers below `len(numbers)` that compare as these do."""
    return xp.searchsorted(numbers[numbers.argsort()], numbers)  # type: ignore[no-any-return]
