"""Order and equality among the indices of sparse entries, at a cost that ignores the shape.

`index` is one array for each dimension. It may be an empty list, so `count` gives the entries.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from embank_kernels.cpu.patterns import counting_sort, entries_ascend_within, rows_ascend_within
from embank_kernels.device import Device
from embank_kernels.dtypes import INT64, Array

_MOST_KEYS = 2**63 - 1


def is_canonical_coo(xp: ModuleType, indices: Array, sizes: Sequence[int]) -> bool:
    """Whether the entries are in lexicographic order and in range, with no two alike."""
    if not indices.size:
        return bool(indices.shape[1] < 2)
    if xp is np:
        return entries_ascend_within(indices, sizes)
    rises = indices[-1, 1:] > indices[-1, :-1]
    for line in reversed(list(indices)[:-1]):
        rises &= line[1:] >= line[:-1]
        rises |= line[1:] > line[:-1]
    return bool(rises.all()) and all(map(all_below, indices, sizes))


def linear_keys(xp: ModuleType, index: Sequence[Array], sizes: Sequence[int], count: int) -> Array:
    """One int64 for each entry. Keys compare as the entries do, and are below `prod(sizes)`."""
    if not index:
        return xp.zeros(count, INT64)  # type: ignore[no-any-return]
    keys = index[0].astype(INT64, copy=False)
    bound = sizes[0]
    for line, size in zip(index[1:], sizes[1:], strict=False):
        if bound * size > _MOST_KEYS:
            keys = _ranks(xp, keys)
            bound = count
        if bound * size > _MOST_KEYS:
            line = _ranks(xp, line)
            size = count
        keys = keys * size + line
        bound = bound * size
    return keys


def is_canonical_csr(xp: ModuleType, indptr: Array, indices: Array, columns: int) -> bool:
    """Whether each row's indices are sorted, unique and in range. `indptr` is checked already."""
    if xp is np:
        return rows_ascend_within(indptr, indices, columns)
    rises = xp.empty(len(indices) + 1, bool)
    rises[1:-1] = indices[1:] > indices[:-1]
    rises[indptr] = True
    return bool(rises.all()) and all_below(indices, columns)


def all_below(index: Array, size: int) -> bool:
    """Whether all are from 0 to below `size`."""
    # Read without a sign, a negative index is a large one, so one pass finds both faults.
    limit = min(size, 2 ** (8 * index.itemsize - 1))
    return not len(index) or int(index.view(f"u{index.itemsize}").max()) < limit


def equal_keys(device: Device, keys: Array, bound: int) -> tuple[Array, Array]:
    """The offsets and the order of groups of equal int64 keys, which are below `bound`.

    Some groups may be empty.
    """
    if device.xp is np and bound <= len(keys):
        return counting_sort(keys, bound)
    groups = device.group(keys, device.xp.asarray([0, len(keys)], INT64))
    return groups.starts, groups.entries


def _ranks(xp: ModuleType, numbers: Array) -> Array:
    """Numbers below `len(numbers)` that compare as these do."""
    return xp.searchsorted(numbers[numbers.argsort()], numbers)  # type: ignore[no-any-return]
