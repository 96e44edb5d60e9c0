"""A metric with one series for each table, and its text.

prometheus_client makes an object of every sample, and validates and escapes its names anew. With
about 40 samples a table, that would hold the GIL for most of a scrape. Here the values lie in one
array, and all of a line but its value is put together from text that was made once.
"""

import array
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from prometheus_client import utils

from embank_server.tables.histogram import Histogram

_LINES_A_PIECE = 512
_spell: Callable[[float], str] = utils.floatToGoString  # As Prometheus does, such as "+Inf".


def table_label(name: str) -> str:
    escaped = name.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'table="{escaped}"'


class TableFamily:
    """Holds numbers only, so a slow scraper keeps no dropped table in memory."""

    def __init__(
        self, name: str, kind: Literal["counter", "gauge", "histogram"], description: str
    ) -> None:
        self._name = name
        self._kind = kind
        self._description = description
        self._bounds: Sequence[float] = ()
        self._labels: list[str] = []
        self._values = array.array("d")  # For each label, a value for each of `_line_starts`.

    def add(self, label: str, value: float) -> None:
        """Add a table's counter or gauge. `label` comes from `table_label`."""
        self._labels.append(label)
        self._values.append(value)

    def add_histogram(self, label: str, histogram: Histogram) -> None:
        """Add a table's histogram. All those of one family have the same bounds."""
        counts = histogram.cumulative_counts()
        self._bounds = histogram.bounds
        self._labels.append(label)
        self._values.fromlist([*counts, counts[-1], histogram.sum])

    def text(self, openmetrics: bool) -> Iterator[str]:
        """The text, in pieces of a bounded size. The two formats differ in a counter's heading."""
        heading = self._name
        if self._kind == "counter" and not openmetrics:
            heading += "_total"
        yield f"# HELP {heading} {self._description}\n# TYPE {heading} {self._kind}\n"
        series = itertools.product(self._labels, self._line_starts())
        lines = (
            f"{start}{label}}} {value if math.isfinite(value) else _spell(value)}\n"
            for (label, start), value in zip(series, self._values, strict=True)
        )
        while piece := "".join(itertools.islice(lines, _LINES_A_PIECE)):
            yield piece

    def _line_starts(self) -> list[str]:
        """Each of a table's lines, up to its label."""
        name = self._name
        if self._kind == "counter":
            return [f"{name}_total{{"]
        if self._kind == "gauge":
            return [f"{name}{{"]
        bounds = map(_spell, (*self._bounds, math.inf))
        buckets = [f'{name}_bucket{{le="{bound}",' for bound in bounds]
        return [*buckets, f"{name}_count{{", f"{name}_sum{{"]
