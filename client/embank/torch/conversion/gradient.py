"""A converted table's gradient, as a sum of scaled parts that stay in bag form.

Scaling only changes the parts' factors, and rows are summed only for a norm, a clamp or a long
accumulation. The gradient of a lookup of many tables stays one batch, which their parts share, so
that its push reuses the lookup's route.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.changes.arithmetic import (
    MOST_TERMS,
    clamped,
    is_finite,
    norm_of,
    norms_of,
    not_finite_tables,
    scaled,
    scaled_batch,
    totals_of,
)
from embank.changes.gradient import BatchGradient, TableGradient
from embank.sharding.table_ref import TableRef
from embank.tables.open_table import OpenTable
from embank.torch.arrays import as_tensor
from embank.torch.grad_tensor import Collected
from embank_kernels.cpu.sketch import sketch
from embank_kernels.dtypes import INT64
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import join, row_term

_MOST_DENSE_BYTES = 1 << 30


class Source:
    """What one autograd node gave, for one table or for many. It is never changed."""

    def __init__(self, gradient: TableGradient | BatchGradient) -> None:
        self.gradient = gradient
        self._norms: dict[TableRef, float] | None = None

    @functools.cached_property
    def by_table(self) -> dict[TableRef, TableGradient]:
        return totals_of([self.gradient])

    @functools.cached_property
    def not_finite(self) -> frozenset[TableRef]:
        gradient = self.gradient
        if isinstance(gradient, TableGradient):
            return frozenset([] if is_finite(gradient) else [gradient.table])
        return not_finite_tables(gradient)

    def norm(self, table: OpenTable) -> float:
        if self._norms is None:
            self._norms = norms_of(table.session.table_lists, [self.gradient])
        return self._norms[table.ref]


class Part(NamedTuple):
    source: Source
    factor: float = 1.0


class HeldGradient(Collected):
    """With several ranks, `parts` are this rank's own, and `sketch` is what DDP averages."""

    def __init__(self, table: OpenTable, parts: list[Part], sketch: Tensor | None = None) -> None:
        self.table = table
        self.parts = parts
        self.sketch = sketch

    @property
    def label(self) -> str:
        return self.table.spec.label

    def add(self, parts: list[Part]) -> None:
        self.parts = self.parts + parts
        if len(self.parts) > MOST_TERMS:
            self.parts = [Part(Source(self.total().coalesce()))]

    def total(self) -> TableGradient:
        ref = self.table.ref
        spec = self.table.spec
        if not self.parts:
            nothing = row_term(np.empty(0, INT64), np.empty((0, spec.dim), spec.compute_type))
            return TableGradient(ref, (nothing,), {})
        parts = [scaled(source.by_table[ref], factor) for source, factor in self.parts]
        return functools.reduce(TableGradient.plus, parts)

    def own_sketch(self) -> Tensor:
        return as_tensor(sketch(join(self.total().terms), self.table.spec.rows))

    def norm(self, order: float) -> float:
        if self.sketch is not None:
            if order != 2:
                raise self._needs_the_mean(f"a norm of order {order:g}", "use norm_type=2")
            return float(torch.linalg.vector_norm(self.sketch, dtype=torch.float64))
        if order != 2:
            return norm_of(self.total(), order)
        if len(self.parts) == 1:
            source, factor = self.parts[0]
            return abs(factor) * source.norm(self.table)
        return norms_of(self.table.session.table_lists, [self.total()])[self.table.ref]

    def is_finite(self) -> bool:
        if self.sketch is not None:  # So that all ranks skip a step, or none.
            return bool(self.sketch.isfinite().all())
        ref = self.table.ref
        return all(math.isfinite(by) and ref not in source.not_finite for source, by in self.parts)

    def scale(self, factor: float) -> None:
        if factor == 1:
            return
        self.parts = [Part(source, old * factor) for source, old in self.parts]
        if self.sketch is not None:
            self.sketch.mul_(factor)

    def clamp(self, low: float, high: float) -> None:
        if self.sketch is not None:
            way_out = "give the table's optimizer grad_clip=embank.optim.ClipByValue(...)"
            raise self._needs_the_mean("clamping", f"{way_out}, and leave this parameter out")
        self.parts = [Part(Source(clamped(self.total(), low, high)))]

    def zero(self) -> None:
        self.parts = []
        if self.sketch is not None:
            self.sketch.zero_()

    def dense(self) -> Tensor:
        spec = self.table.spec
        if self.sketch is not None:
            way_out = "use grad.norm(); the shards average the ranks' gradients by themselves"
            raise self._needs_the_mean("reading its elements", way_out)
        if not spec.rows or spec.rows * spec.dim * spec.compute_type.itemsize > _MOST_DENSE_BYTES:
            return super().dense()
        ids, rows = self.total().rows()
        dense = np.zeros((spec.rows, spec.dim), rows.dtype)
        dense[ids] = rows
        return as_tensor(dense)

    def copy(self) -> "HeldGradient":
        sketch = None if self.sketch is None else self.sketch.clone()
        return HeldGradient(self.table, self.parts, sketch)

    def _needs_the_mean(self, what: str, way_out: str) -> InvalidArgument:
        return InvalidArgument(
            f"with several ranks, the mean gradient of {self.label} exists only on the shards, so "
            f"{what} is not possible; {way_out}"
        )


def to_push(held: Iterable[tuple[HeldGradient, float]]) -> list[TableGradient | BatchGradient]:
    """Each gradient times its factor. A batch stays whole if all of its tables are among them."""
    factors: dict[Source, dict[TableRef, float]] = {}
    for gradient, factor in held:
        ref = gradient.table.ref
        for source, own in gradient.parts:
            factors.setdefault(source, {})[ref] = own * factor
    gradients: list[TableGradient | BatchGradient] = []
    for source, by_table in factors.items():
        batch = source.gradient
        if isinstance(batch, BatchGradient) and by_table.keys() >= set(batch.tables.refs):
            gradients.append(scaled_batch(batch, by_table))
        else:
            gradients += [scaled(source.by_table[ref], by) for ref, by in by_table.items()]
    return gradients
