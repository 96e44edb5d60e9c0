"""What the launches for many tables share. batch.cuh has the kernels' side.

Tables that can share a kernel and a grid form a *launch group*. The spans are sorted by group
once. On each call NumPy then writes a struct for every span, in that order, and each launch takes
a stretch of the structs.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from embank_kernels.dtypes import INT64, Array, DType

WORD = INT64.itemsize
PACK_BYTES = 16  # No vector load needs more alignment than this.


def launch_groups(keys: Sequence[Hashable]) -> tuple[Array, list[slice]]:
    """The spans in an order that brings equal keys together, and each key's stretch of it."""
    members: dict[Hashable, list[int]] = {}
    for span, key in enumerate(keys):
        members.setdefault(key, []).append(span)
    order: list[int] = []
    stretches = []
    for spans in members.values():
        stretches.append(slice(len(order), len(order) + len(spans)))
        order += spans
    return np.array(order, INT64), stretches


def batch_of(first_items: Array, address: int, stretch: slice) -> tuple[int, tuple[int, int]]:
    """How many items a stretch has, and its `Batch`. `address` is that of the uploaded totals."""
    items = int(first_items[stretch.stop] - first_items[stretch.start])
    return items, (address + stretch.start * WORD, stretch.stop - stretch.start)


def lengths(offsets: Array) -> Array:
    """As `np.diff`, whose own overhead is several times the work on a small batch."""
    differences: Array = offsets[1:] - offsets[:-1]
    return differences


def set_fields(structs: Array, *fields: Array | int) -> None:
    """Fill a `(spans, words)` array. Each field has a word for every span, or one for all."""
    assert len(fields) == structs.shape[1]
    for column, field in enumerate(fields):
        structs[:, column] = field


def padded(sizes: Array) -> Array:
    """Sizes in bytes, rounded up so that what follows each is aligned for any pack."""
    rounded: Array = (sizes + (PACK_BYTES - 1)) & -PACK_BYTES
    return rounded


class ComputeTypes:
    """The compute type of each span, for a batch's weights, which are rounded to it on the host."""

    def __init__(self, reals: Sequence[DType]) -> None:
        self._distinct = list(dict.fromkeys(reals))
        self._numbers = np.array([self._distinct.index(real) for real in reals], INT64)
        self.itemsizes = np.array([real.itemsize for real in reals], INT64)

    def rounded(self, weights: Array | None) -> list[Array]:
        """The weights in each type that a span has."""
        if weights is None:
            return []
        with np.errstate(over="ignore"):
            return [weights.astype(real, copy=False) for real in self._distinct]

    def weights_at(self, addresses: Sequence[int], origins: Array) -> Array | int:
        """The address of each span's first weight, from those of `rounded`'s arrays, or null."""
        if not addresses:
            return 0
        firsts: Array = np.array(addresses, INT64)[self._numbers] + origins * self.itemsizes
        return firsts
