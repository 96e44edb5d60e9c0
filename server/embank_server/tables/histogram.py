"""Counts in buckets, which a scrape reads without a lock."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np
from prometheus_client.utils import floatToGoString

from embank_kernels.dtypes import Array


class Histogram:
    """One thread at a time may observe. A reader may find `sum` one observation behind."""

    def __init__(self, bounds: Sequence[float], counts: Sequence[int] = (), sum: float = 0) -> None:
        self.bounds = bounds
        self._counts = list(counts) or [0] * (len(bounds) + 1)
        self.sum = float(sum)

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self.bounds, value)] += 1
        self.sum += value

    def observe_sorted(self, values: Array) -> None:
        # In the values' type, or float32's 0.1 would lie above the bucket that ends at 0.1.
        ends = values.searchsorted(np.array(self.bounds, values.dtype), "right").tolist()
        spans = itertools.pairwise([0, *ends, len(values)])
        self._counts = [
            n + end - start for n, (start, end) in zip(self._counts, spans, strict=True)
        ]
        self.sum += float(values.sum(dtype=np.float64))

    def cumulative_counts(self) -> list[int]:
        """The count up to each bound, and then the count of all."""
        return list(itertools.accumulate(self._counts.copy()))

    def buckets(self) -> list[tuple[str, float]]:
        """As Prometheus wants them: each upper bound, and the count up to it."""
        bounds = map(floatToGoString, (*self.bounds, math.inf))
        return list(zip(bounds, self.cumulative_counts(), strict=True))
