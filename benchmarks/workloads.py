"""The tables and batches that benchmarks share.

All tables are float32 with sum pooling. A step is one lookup and one push of a random gradient, and
steps rotate through `BATCHES` batches.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks import plain_model
from embank_kernels.dtypes import Array

BATCHES = 16
LR = 0.01
EPS = 1e-10
NEW_SHARE = 0.01  # Of the ids that a batch has for a table without `rows`.
SPARE_ROWS = 2048  # More than the new ids of one table in all the batches.
_CHECKED_STEPS = 4
_ZIPF_EXPONENT = 1.05
_DISTINCT_ROWS = 8191


class Shape(NamedTuple):
    """A table that starts with the ids below `rows`.

    With `any_id`, embank creates it without `rows`. Its batches then also hold new ids, each once,
    from the next `SPARE_ROWS` numbers. Their rows start at 0.
    """

    rows: int
    dim: int
    any_id: bool = False


class Batch(NamedTuple):
    ids: Array  # int64 and flat: all of the first table's bags, and then the next table's
    lengths: Array  # (tables, bags)
    gradient: Array  # (bags, the sum of the tables' dims)

    def table_ids(self) -> list[Array]:
        """A view of each table's ids."""
        return np.split(self.ids, self.lengths.sum(axis=1).cumsum()[:-1])


class AnyWorkload(abc.ABC):
    name: str
    bags: int  # For each table.
    bag_size: int | None  # `None` if bags are uneven.
    shapes: tuple[Shape, ...]

    @abc.abstractmethod
    def first_rows(self, table: int) -> Array: ...

    @abc.abstractmethod
    def _make_batches(self) -> list[Batch]: ...

    def batches(self) -> list[Batch]:
        """Callers share them, and must not change them."""
        return _batches(self)

    def columns(self) -> list[slice]:
        """Each table's columns in a lookup or a gradient."""
        ends = np.cumsum([shape.dim for shape in self.shapes]).tolist()
        return [slice(end - shape.dim, end) for shape, end in zip(self.shapes, ends, strict=True)]

    def check(
        self,
        optimizer: str,
        step: Callable[[int], Any],
        who: str,
        gradients: Sequence[Array] | None = None,
    ) -> None:
        """Run the first steps from `first_rows`, and compare their lookups with the plain model's.

        A step returns its lookup, shaped as a gradient or as a list with an array for each table.
        `gradients` are what the steps push, if not the batches' own.
        """
        if gradients is None:
            lookups = _lookups(self, optimizer)
        else:
            lookups = _model_lookups(self, optimizer, gradients)
        for number, expected in enumerate(lookups):
            found = step(number)
            values = np.hstack(found) if isinstance(found, list) else found
            message = f"{who}, {self.name}, step {number}"
            np.testing.assert_allclose(values, expected, atol=1e-4, err_msg=message)


@dataclass(frozen=True)
class Workload(AnyWorkload):
    """Tables of one shape, and bags of one size."""

    name: str
    tables: int
    rows: int
    dim: int
    bags: int
    bag_size: int
    zipf: bool = True

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (Shape(self.rows, self.dim),) * self.tables

    @property
    def offsets(self) -> Array:
        """Of one table's bags, with the last offset."""
        return np.arange(self.bags + 1) * self.bag_size

    def ids(self) -> Array:
        """int64 `(BATCHES, tables, bags, bag_size)`."""
        rng = np.random.default_rng(0)
        shape = (BATCHES, self.bags, self.bag_size)
        tables = [draw_ids(rng, self.rows, shape, self.zipf) for _ in range(self.tables)]
        return np.stack(tables, axis=1)

    def gradients(self) -> Array:
        """`(BATCHES, tables, bags, dim)`."""
        return _draw_gradients((BATCHES, self.tables, self.bags, self.dim))

    def first_rows(self, table: int) -> Array:
        return _draw_rows(table, self.rows, self.dim)

    def _make_batches(self) -> list[Batch]:
        lengths = np.full((self.tables, self.bags), self.bag_size)
        pairs = zip(self.ids(), self.gradients(), strict=True)
        return [Batch(ids.ravel(), lengths, np.hstack(gradient)) for ids, gradient in pairs]


@dataclass(frozen=True)
class Uneven(AnyWorkload):
    """Tables of any shapes, and bags of 0 to `longest` ids."""

    name: str
    shapes: tuple[Shape, ...]
    bags: int
    longest: int
    bag_size = None

    def first_rows(self, table: int) -> Array:
        rows, dim, _ = self.shapes[table]
        # Repeating a block is much faster than drawing gigabytes.
        return np.resize(_draw_rows(table, _DISTINCT_ROWS, dim), (rows, dim))

    def _make_batches(self) -> list[Batch]:
        rng = np.random.default_rng(0)
        lengths = rng.integers(0, self.longest + 1, (BATCHES, len(self.shapes), self.bags))
        by_table = [
            _table_batches(rng, shape, lengths[:, table].sum(axis=1))
            for table, shape in enumerate(self.shapes)
        ]
        ids = [np.concatenate(tables) for tables in zip(*by_table, strict=True)]
        gradients = _draw_gradients((BATCHES, self.bags, self.columns()[-1].stop))
        return list(map(Batch, ids, lengths, gradients))


@dataclass(frozen=True)
class AsOneTable(AnyWorkload):
    """A workload's rows, bags and gradients, with its tables laid end to end as one."""

    source: Workload

    @property
    def name(self) -> str:
        return f"{self.source.name}-as-one-table"

    @property
    def bags(self) -> int:
        return self.source.tables * self.source.bags

    @property
    def bag_size(self) -> int:
        return self.source.bag_size

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (Shape(self.source.tables * self.source.rows, self.source.dim),)

    def first_rows(self, table: int) -> Array:
        return np.concatenate([self.source.first_rows(part) for part in range(self.source.tables)])

    def _make_batches(self) -> list[Batch]:
        source = self.source
        lengths = np.full((1, self.bags), self.bag_size)
        ids = source.ids() + source.rows * np.arange(source.tables)[:, None, None]
        gradients = source.gradients().reshape(BATCHES, self.bags, source.dim)
        return [Batch(ids[number].ravel(), lengths, gradients[number]) for number in range(BATCHES)]


def _mixed_shapes() -> tuple[Shape, ...]:
    """Sizes rise geometrically and widths take turns. Each width has tables of both kinds."""
    dims = (8, 24, 50, 128)
    sizes = np.geomspace(1_000, 1_000_000, 60).round().astype(int).tolist()
    return tuple(
        Shape(rows, dims[table % 4], any_id=(table + table // 4) % 2 == 0)
        for table, rows in enumerate(sizes)
    )


WIDE = Workload("wide", tables=1, rows=1_000_000, dim=64, bags=4096, bag_size=20)
UNIFORM = Workload("uniform", tables=1, rows=1_000_000, dim=64, bags=4096, bag_size=20, zipf=False)
MANY = Workload("many", tables=26, rows=100_000, dim=16, bags=2048, bag_size=1)
SMALL = Workload("small", tables=1, rows=100_000, dim=16, bags=256, bag_size=4)
CROWD = Workload("crowd", tables=200, rows=20_000, dim=16, bags=128, bag_size=2)
MIXED = Uneven("mixed", _mixed_shapes(), bags=1024, longest=10)
WORKLOADS = {workload.name: workload for workload in (WIDE, MANY, SMALL, CROWD, MIXED)}


def draw_ids(rng: np.random.Generator, rows: int, shape: Any, zipf: bool = True) -> Array:
    odds = np.arange(1, rows + 1) ** (-_ZIPF_EXPONENT if zipf else 0.0)
    return rng.choice(rng.permutation(rows), shape, p=odds / odds.sum())


def _draw_gradients(shape: tuple[int, ...]) -> Array:
    """In 256ths, so that sums are exact in any order."""
    return np.round(np.random.default_rng(1).standard_normal(shape, np.float32) * 256) / 256


def _draw_rows(table: int, rows: int, dim: int) -> Array:
    return np.random.default_rng([2, table]).random((rows, dim), np.float32) - 0.5


def _table_batches(rng: np.random.Generator, shape: Shape, sizes: Array) -> list[Array]:
    """One table's ids in each batch."""
    batches = np.split(draw_ids(rng, shape.rows, sizes.sum()), sizes.cumsum()[:-1])
    if shape.any_id:
        first_new = shape.rows
        for ids in batches:
            count = round(NEW_SHARE * len(ids))
            ids[rng.choice(len(ids), count, replace=False)] = first_new + np.arange(count)
            first_new += count
        assert first_new <= shape.rows + SPARE_ROWS
    return batches


@functools.lru_cache(maxsize=2)
def _batches(workload: AnyWorkload) -> list[Batch]:
    return workload._make_batches()


@functools.lru_cache(maxsize=2)
def _lookups(workload: AnyWorkload, optimizer: str) -> Array:
    return _model_lookups(workload, optimizer, [batch.gradient for batch in workload.batches()])


def _model_lookups(workload: AnyWorkload, optimizer: str, gradients: Sequence[Array]) -> Array:
    batches = workload.batches()[:_CHECKED_STEPS]
    ids = [batch.table_ids() for batch in batches]
    tables = []
    for table, columns in enumerate(workload.columns()):
        steps = [
            plain_model.Step(
                ids[number][table], batch.lengths[table], gradients[number][:, columns]
            )
            for number, batch in enumerate(batches)
        ]
        first_rows = workload.first_rows(table)
        tables.append(list(plain_model.train(optimizer, LR, EPS, first_rows, steps)))
    return np.concatenate(tables, axis=2)
