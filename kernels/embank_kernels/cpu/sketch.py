"""A count sketch of a table's gradient: a short vector with about the same Euclidean norm.

The sketch is linear, so the mean of several trainers' sketches is that of their mean gradient.
Each row is added at a place and with a sign that its id's hash gives, and each column has a sign of
its own, so that rows which overlap cancel on average. The norm's relative error has a standard
deviation of about `(2 * size) ** -0.5`. A table with no more elements than `size` needs no hash:
each row has a place of its own, and the norm is exact.
"""

import functools

import numpy as np

from embank_kernels.cpu.sums import Shares
from embank_kernels.cpu.tiles import passes
from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import mix
from embank_kernels.jit.values import select
from embank_kernels.types import Term

SIZE = 4096  # A power of two.


def sketch(term: Term, rows: int | None) -> Array:
    """`SIZE` floats of the term's type. The ids are below `rows`, if that is given."""
    real = term.values.dtype
    dim = term.values.shape[1]
    is_exact = rows is not None and rows * dim <= SIZE
    # A row that starts near the end runs on, and is folded back afterwards.
    out = np.zeros((2 + dim // SIZE, SIZE), real)
    arguments = (term.ids, term.offsets, len(term.offsets) - 1, *Shares.arguments(term))
    _sketch(real, dim)(out, is_exact, _column_signs(real, dim), *arguments)
    with np.errstate(all="ignore"):
        folded: Array = out.sum(axis=0)
    return folded


@functools.lru_cache(maxsize=256)
def _column_signs(real: DType, dim: int) -> Array:
    # Every trainer must draw the same, and `RandomState` is frozen across NumPy's versions.
    return np.random.RandomState(0).choice([-1.0, 1.0], dim).astype(real)


@kernel
def _sketch(k: Builder, real: DType, dim: int) -> None:
    out = k.array(real)
    is_exact = k.integer() > 0
    column_signs = k.array(real)
    ids = k.array(INT64)
    offsets = k.array(INT64)
    bags = k.integer()
    shares = Shares(k, real, dim)
    for bag in k.range(bags):
        for entry in k.range(offsets[bag], offsets[bag + 1]):
            hashed = mix(ids[entry] + 1).to(INT64)
            row = out + select(is_exact, ids[entry] * dim, hashed & (SIZE - 1))
            sign = select(hashed < 0, k.constant(-1, real), 1)
            for part in passes(k, dim, real):
                # Tiles may overlap, so all are read before any is written.
                added = zip(part.tiles, shares.of_entry(entry, bag, part), strict=True)
                sums = [row.load(*at) + own * column_signs.load(*at) * sign for at, own in added]
                for (column, _), total in zip(part.tiles, sums, strict=True):
                    row[column] = total
