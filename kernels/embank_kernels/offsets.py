"""Offsets that say where each bag or group starts, made without a kernel."""

import functools
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from embank_kernels.dtypes import INT64, Array

_MOST_REMEMBERED = 1 << 16  # bags


def even_offsets(bags: int, size: int) -> Array:
    """The offsets of bags of one size, on the host. Callers must not write to them."""
    if bags > _MOST_REMEMBERED:
        return _offsets(bags, size)
    # Bags of one come in every count and would thrash the cache, so they share one array.
    return _COUNTING[: bags + 1] if size == 1 else _remembered_offsets(bags, size)


def _offsets(bags: int, size: int) -> Array:
    offsets: Array = np.arange(bags + 1, dtype=INT64) * size
    offsets.flags.writeable = False
    return offsets


_COUNTING = _offsets(_MOST_REMEMBERED, 1)
_remembered_offsets = functools.lru_cache(maxsize=32)(_offsets)


def run_offsets(xp: ModuleType, index: Sequence[Array], count: int) -> Array:
    """The offsets of the runs of equal entries."""
    begins = xp.zeros(count + 1, bool)
    for line in index:
        begins[1:-1] |= line[1:] != line[:-1]
    begins[0] = begins[-1] = True
    return xp.flatnonzero(begins)  # type: ignore[no-any-return]


def running_totals(sizes: Sequence[int] | Array) -> Array:
    """On the host, where each of these stretches starts if they lie end to end, and their end."""
    totals = np.zeros(len(sizes) + 1, INT64)
    totals[1:] = sizes
    return totals.cumsum()
