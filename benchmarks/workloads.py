"""The tables and batches that benchmarks share, and a plain model of what a step must give."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from embank_kernels.dtypes import Array

BATCHES = 16
LR = 0.01
EPS = 1e-10
_CHECKED_STEPS = 4
_ZIPF_EXPONENT = 1.05


@dataclass(frozen=True)
class Workload:
    """float32 tables with sum pooling. A step is one lookup and one push of a random gradient."""

    name: str
    tables: int
    rows: int
    dim: int
    bags: int
    bag_size: int
    zipf: bool = True

    @property
    def offsets(self) -> Array:
        """Of one table's bags, with the last offset."""
        return np.arange(self.bags + 1) * self.bag_size

    def ids(self) -> Array:
        """int64 `(BATCHES, tables, bags, bag_size)`."""
        rng, shape = np.random.default_rng(0), (BATCHES, self.bags, self.bag_size)
        odds = np.arange(1, self.rows + 1) ** (-_ZIPF_EXPONENT if self.zipf else 0.0)
        odds /= odds.sum()
        tables = [rng.choice(rng.permutation(self.rows), shape, p=odds) for _ in range(self.tables)]
        return np.stack(tables, axis=1)

    def gradients(self) -> Array:
        """`(BATCHES, tables, bags, dim)`, in 256ths, so that sums are exact in any order."""
        shape = (BATCHES, self.tables, self.bags, self.dim)
        return np.round(np.random.default_rng(1).standard_normal(shape, np.float32) * 256) / 256

    def first_rows(self, table: int) -> Array:
        return np.random.default_rng([2, table]).random((self.rows, self.dim), np.float32) - 0.5

    def check(self, optimizer: str, step: Callable[[int], Any], who: str) -> None:
        """Run the first steps from `first_rows`. Each returns its lookup, `(tables, bags, dim)`."""
        for number, expected in enumerate(_lookups(self, optimizer)):
            message = f"{who}, {self.name}, step {number}"
            np.testing.assert_allclose(step(number), expected, atol=1e-4, err_msg=message)


WIDE = Workload("wide", tables=1, rows=1_000_000, dim=64, bags=4096, bag_size=20)
UNIFORM = Workload("uniform", tables=1, rows=1_000_000, dim=64, bags=4096, bag_size=20, zipf=False)
MANY = Workload("many", tables=26, rows=100_000, dim=16, bags=2048, bag_size=1)
SMALL = Workload("small", tables=1, rows=100_000, dim=16, bags=256, bag_size=4)
WORKLOADS = {workload.name: workload for workload in (WIDE, UNIFORM, MANY, SMALL)}


@functools.lru_cache(maxsize=2)
def _lookups(workload: Workload, optimizer: str) -> Array:
    ids, gradients = workload.ids()[:_CHECKED_STEPS], workload.gradients()
    tables = [
        list(_train(optimizer, workload.first_rows(table), ids[:, table], gradients[:, table]))
        for table in range(workload.tables)
    ]
    return np.stack(tables, axis=1)


def _train(optimizer: str, table: Array, ids: Array, gradients: Array) -> Iterator[Array]:
    """Each step's lookup, under "Adagrad" or "Rprop" on the rows that the steps before touched."""
    used, batches = np.unique(ids, return_inverse=True)
    weight = table[used]
    squares, prev, sizes = np.zeros_like(weight), np.zeros_like(weight), np.full_like(weight, LR)
    for bags, gradient in zip(batches, gradients, strict=False):
        yield weight[bags].sum(axis=1)
        summed, rows = np.zeros_like(weight), np.unique(bags)
        for column in bags.T:
            np.add.at(summed, column, gradient)
        grad = summed[rows]
        if optimizer == "Adagrad":
            squares[rows] += grad**2
            weight[rows] -= LR * grad / (np.sqrt(squares[rows]) + EPS)
        else:
            agreement = grad * prev[rows]
            sizes[rows] *= np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1)
            prev[rows] = np.where(agreement < 0, 0, grad)
            weight[rows] -= np.sign(prev[rows]) * sizes[rows]
