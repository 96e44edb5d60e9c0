"""One table in plain NumPy: what every side must agree with before it is timed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.dtypes import Array


class Step(NamedTuple):
    ids: Array
    lengths: Array
    gradient: Array  # (bags, dim)


def pool(rows: Array, ids: Array, lengths: Array) -> Array:
    """The sum of each bag's rows. An id beyond `rows` reads as zeros."""
    used, entries = np.unique(ids, return_inverse=True)
    return _add_up(_read(rows, used), entries, _bag_of_each(lengths), len(lengths))


def attend(rows: Array, ids: Array, lengths: Array, queries: Array) -> Array:
    """The sum of each bag's rows, weighted by the softmax of their products with its query."""
    bags = _bag_of_each(lengths)
    odds = np.exp((rows[ids] * queries[bags]).sum(axis=1, dtype=np.float64))
    weights = odds / np.bincount(bags, odds)[bags]
    return _add_up(rows[ids] * weights[:, None], np.arange(len(ids)), bags, len(lengths))


def train(
    optimizer: str, lr: float, eps: float, first_rows: Array, steps: Sequence[Step]
) -> Iterator[Array]:
    """Each step's lookup, under "Adagrad" or "Rprop" on the rows that the steps before touched."""
    used = np.unique(np.concatenate([step.ids for step in steps]))
    weight = _read(first_rows, used)
    squares = np.zeros_like(weight)
    prev = np.zeros_like(weight)
    sizes = np.full_like(weight, lr)
    for ids, lengths, gradient in steps:
        entries = used.searchsorted(ids)
        yield pool(weight, entries, lengths)
        rows, row_of_each = np.unique(entries, return_inverse=True)
        grad = _add_up(gradient, _bag_of_each(lengths), row_of_each, len(rows))
        if optimizer == "Adagrad":
            squares[rows] += grad**2
            weight[rows] -= lr * grad / (np.sqrt(squares[rows]) + eps)
        else:
            agreement = grad * prev[rows]
            sizes[rows] *= np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1)
            prev[rows] = np.where(agreement < 0, 0, grad)
            weight[rows] -= np.sign(prev[rows]) * sizes[rows]


def _read(rows: Array, ids: Array) -> Array:
    values = rows.take(ids, axis=0, mode="clip")
    values[ids >= len(rows)] = 0
    return values


def _bag_of_each(lengths: Array) -> Array:
    return np.arange(len(lengths)).repeat(lengths)


def _add_up(values: Array, sources: Array, targets: Array, count: int) -> Array:
    """`count` rows of zeros, with each `values[source]` added to its target."""
    columns = np.ascontiguousarray(values.T)
    sums = [np.bincount(targets, column[sources], count) for column in columns]
    return np.array(sums, np.float32).T
