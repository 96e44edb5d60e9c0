"""What the search for a query's best rows is made of, on any device.

Kernels rank by *merit*, where higher is always better: the score, or under "l2" its negative.
"""

from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from embank_kernels.dtypes import FLOAT64, Array

Metric: TypeAlias = Literal["dot", "cosine", "l2"]


class Probes(NamedTuple):
    """Queries as a `Scorer` takes them, in the compute type."""

    vectors: Array  # (queries, dim)
    norms: Array  # (queries,): read under "cosine" alone, and never 0


class Scored(NamedTuple):
    """Pairs of a query and a row, in any order."""

    queries: Array  # int64
    positions: Array  # int64
    merits: Array  # compute type


class Scorer(Protocol):
    """One metric, compiled for one format of row."""

    working_bytes: int  # What a call allocates beside its result.
    brief_work: int  # The bytes of rows, times the queries, that take a few milliseconds.

    def __call__(
        self, rows: Array, start: int, stop: int, probes: Probes, floors: Array, most: int
    ) -> Scored | None:
        """Every pair in `rows[start:stop]` whose merit is not below its query's floor.

        Returns `None` if there are over `most`. `rows` and `probes` are on the device; `floors`
        and the result are on the host. A merit depends on its row and its query alone.
        """


def probes_of(queries: Array, metric: Metric) -> Probes:
    """Prepare queries. For "cosine", each is scaled near 1 by a power of two, which is exact."""
    if metric != "cosine":
        return Probes(queries, np.ones(len(queries), queries.dtype))
    _, exponents = np.frexp(np.abs(queries).max(axis=1, keepdims=True))
    vectors = np.ldexp(queries, -exponents)
    norms = np.sqrt(np.square(vectors, dtype=FLOAT64).sum(axis=1))
    return Probes(vectors, np.where(norms > 0, norms, 1).astype(queries.dtype))


def scores_of(merits: Array, metric: Metric) -> Array:
    """The scores that these merits stand for. It is its own inverse."""
    return -merits if metric == "l2" else merits
