"""Making, joining and summing gradients in bag form."""

from collections.abc import Sequence

import numpy as np

from embank_kernels.bags import Batch
from embank_kernels.device import Device
from embank_kernels.dtypes import INT32, INT64, Array
from embank_kernels.offsets import even_offsets
from embank_kernels.types import EVERY_ENTRY, Term


def row_term(ids: Array, values: Array) -> Term:
    """On the host, a gradient with a row for each id: bags of one."""
    return Term(ids, even_offsets(len(ids), 1), values)


def pooling_term(
    batch: Batch, grad_output: Array, mode: str, weights: Array | None, winners: Array | None
) -> Term:
    """The table's gradient for one `embedding_bag`."""
    if mode == "mean":
        sizes = (batch.offsets[1:] - batch.offsets[:-1]).clip(1, None)
        grad_output = grad_output / sizes.astype(grad_output.dtype)[:, None]
    return Term(batch.ids, batch.offsets, grad_output, weights, winners)


def join(terms: Sequence[Term]) -> Term:
    """On the host, one term that adds what these add, in their order."""
    if len(terms) == 1:
        return terms[0]
    dtype = terms[0].values.dtype
    starts = np.cumsum([0, *(len(term.ids) for term in terms)], dtype=INT64)
    placed = list(zip(terms, starts, strict=False))
    weights = winners = None
    if any(term.weights is not None for term in terms):
        weights = np.concatenate(
            [np.ones(len(t.ids), dtype) if t.weights is None else t.weights for t in terms]
        )
    if any(term.winners is not None for term in terms):
        winners = np.concatenate([_moved_winners(term, int(start)) for term, start in placed])
    return Term(
        np.concatenate([term.ids for term in terms]),
        np.concatenate([*(term.offsets[:-1] + start for term, start in placed), starts[-1:]]),
        np.concatenate([term.values for term in terms]),
        weights,
        winners,
    )


def _moved_winners(term: Term, start: int) -> Array:
    if term.winners is None:
        return np.full(term.values.shape, EVERY_ENTRY, INT32)
    return np.where(term.winners < 0, term.winners, term.winners + start)


def summed(device: Device, term: Term) -> tuple[Array, Array]:
    """The distinct ids, in any order, and each one's summed gradient."""
    groups = device.group(term.ids, term.offsets)
    return groups.ids, device.sum_rows(groups, term)


def sorted_rows(device: Device, term: Term) -> tuple[Array, Array]:
    """As `summed`, in the order of the ids."""
    ids, rows = summed(device, term)
    order = ids.argsort()
    return ids[order], device.gather(rows, order)
