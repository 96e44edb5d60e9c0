"""The widths and types of the rows that a batch's spans read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embank_kernels.cpu.addresses import kernel_table
from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.values import Value
from embank_kernels.types import RowFormat


class Formats:
    """A `RowFormat` for each span. It is made once, and serves many batches."""

    def __init__(self, rows: Sequence[RowFormat]) -> None:
        self.rows = tuple(rows)
        sizes = [(row.dim, row.stored_bytes, row.real_bytes) for row in rows]
        self.sizes = np.array(sizes, INT64).reshape(-1, 3)
        self.dims, self.stored_bytes, self.real_bytes = self.sizes.T.copy()
        self.mean_dim = int(self.dims.sum()) // max(len(rows), 1)
        self._tables: dict[tuple[Any, ...], Array] = {}
        self._taken: tuple[bytes, Formats] | None = None

    def kernels(self, build: Callable[..., Kernel], *options: Any) -> Array:
        """For each span, the address of `build(format, *options)`. Compiled when first needed."""
        table = self._tables.get((build, options))
        if table is None:
            built = {row: build(row, *options) for row in set(self.rows)}
            table = kernel_table(built[row] for row in self.rows)
            table = self._tables.setdefault((build, options), table)
        return table

    def take(self, spans: Array) -> "Formats":
        """The formats of some spans. The last result is cached, since each step asks the same."""
        key = spans.tobytes()
        taken = self._taken
        if taken is None or taken[0] != key:
            taken = self._taken = key, Formats([self.rows[span] for span in spans.tolist()])
        return taken[1]


class SizesIn:
    """`Formats.sizes` as a kernel's argument."""

    def __init__(self, k: Builder) -> None:
        self._sizes = k.array(INT64)

    def dim(self, span: Value) -> Value:
        return self._sizes[3 * span]

    def stored_bytes(self, span: Value) -> Value:
        return self._sizes[3 * span + 1]

    def real_bytes(self, span: Value) -> Value:
        return self._sizes[3 * span + 2]

    def is_of(self, span: Value, real: DType) -> Value:
        """Whether `real` is the span's compute type."""
        return self.real_bytes(span).equals(self.dim(span) * real.itemsize)
