"""Sampled softmax over an output table."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from embank.lookups.attention import Candidates
from embank.lookups.pooling import Rows
from embank.table import Table
from embank.torch.arrays import as_tensor, device_of, to_host
from embank.torch.module import Need, OneTableModule, Plan, Prefetched
from embank_kernels.checks import as_array, as_finite, as_flag, as_floats, as_ids, check_finite
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, InvalidArgument, about

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "none": torch.clone,
}


class SampledSoftmaxLoss(OneTableModule):
    """The cross-entropy of each query's positive, against its sampled negatives.

    A candidate's logit is `scale * row @ query - log_q`, where `log_q` is the logarithm of the
    probability that it was sampled.

    Args:
        table: The output table, with a row for each class.
        scale: The factor of the scores.
        remove_accidental_hits: Whether to leave out a negative that equals its query's positive.
        reduction: The "mean" or the "sum" of the queries' losses, or "none" to keep each.

    Raises:
        InvalidArgument: `table` is not a `Table`, `scale` is not finite, or `reduction` is unknown.
    """

    def __init__(
        self,
        table: Table,
        *,
        scale: float = 1.0,
        remove_accidental_hits: bool = True,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__(table)
        if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
            raise InvalidArgument(
                f"reduction is {reduction!r}, but must be one of {', '.join(_REDUCTIONS)}"
            )
        self.scale = as_finite("scale", scale)
        self.reduction = reduction
        self.remove_accidental_hits = as_flag("remove_accidental_hits", remove_accidental_hits)

    def forward(
        self,
        query: Tensor | Prefetched,
        positives: Tensor | None = None,
        negatives: Tensor | None = None,
        *,
        positive_log_q: Tensor | None = None,
        negative_log_q: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss of a batch of `B` queries.

        Args:
            query: Shaped `(B, dim)`. It may require a gradient. Or the result of `prefetch`, alone.
            positives: Each query's true id, shaped `(B,)`.
            negatives: Sampled ids. Those shaped `(B, K)` are scored on the shards. Those shaped
                `(K,)` are shared by the batch, so their rows are fetched once and scored here.
            positive_log_q: The positives' `log_q`, which broadcasts to `(B,)`. It gets no gradient.
            negative_log_q: The negatives' `log_q`, which broadcasts to `(B, K)`. It gets no
                gradient.

        Returns:
            A scalar, or a tensor shaped `(B,)` with `reduction="none"`, on the device of
            `positives`.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, an argument has a wrong shape, or
                a `log_q` is not finite.
        """
        return self._forward(query, positives, negatives, positive_log_q, negative_log_q)

    def _plan(
        self,
        query: Any,
        positives: Any,
        negatives: Any,
        positive_log_q: Any = None,
        negative_log_q: Any = None,
    ) -> Plan[Tensor]:
        table = self.table
        device = device_of(positives)
        try:
            positives = as_ids("positives", to_host(positives), any_id=True)
            negatives = as_ids("negatives", to_host(negatives), any_id=True)
            _check_shapes(query, positives, negatives, table.dim)
            bias = self._bias(positives, negatives, positive_log_q, negative_log_q)
        except Error as error:
            raise about(self._open_table.spec.label, error) from None
        real = as_tensor(bias).dtype

        def loss(log_softmax: Tensor) -> Tensor:
            return _REDUCTIONS[self.reduction](-log_softmax[:, 0].to(device, real))

        if negatives.ndim == 2:
            ids = np.hstack([positives[:, None], negatives])
            scored = Candidates(table, to_host(query), ids, log=True, scale=self.scale, bias=bias)
            return [Need(scored, device, query)], loss

        def score_here(own: Tensor, shared: Tensor) -> Tensor:
            with torch.autocast(query.device.type, enabled=False):
                scaled = query.to(real) * self.scale
                scores = [(scaled * own.to(real)).sum(1, keepdim=True), scaled @ shared.to(real).T]
                logits = torch.cat(scores, 1) + as_tensor(bias).to(query.device)
                return loss(logits.log_softmax(1))

        return [Need(Rows(table, ids), query.device) for ids in (positives, negatives)], score_here

    def _bias(
        self, positives: Array, negatives: Array, positive_log_q: Any, negative_log_q: Any
    ) -> Array:
        """What is added to the scores, with each query's positive in the first column."""
        bias = np.zeros(
            (len(positives), 1 + negatives.shape[-1]), self._open_table.spec.compute_type
        )
        _subtract("positive_log_q", positive_log_q, bias[:, 0])
        _subtract("negative_log_q", negative_log_q, bias[:, 1:])
        if self.remove_accidental_hits:
            bias[:, 1:][negatives == positives[:, None]] = -np.inf
        return bias


def _check_shapes(query: object, positives: Array, negatives: Array, dim: int) -> None:
    if not isinstance(query, Tensor):
        raise InvalidArgument(f"query is a {type(query).__name__}, but must be a tensor")
    if query.shape[1:] != (dim,):
        raise InvalidArgument(f"query has shape {tuple(query.shape)}, but must be (B, {dim})")
    batch = len(query)
    if positives.shape != (batch,):
        raise InvalidArgument(f"positives has shape {positives.shape}, but must be {(batch,)}")
    if negatives.ndim == 0 or negatives.shape[:-1] not in ((), (batch,)):
        raise InvalidArgument(
            f"negatives has shape {negatives.shape}, but must be ({batch}, K) or (K,)"
        )


def _subtract(name: str, log_q: Any, bias: Array) -> None:
    if log_q is None:
        return
    given = as_array(name, to_host(log_q))
    values = as_floats(name, given, bias.dtype, given.shape)
    check_finite(name, values)
    try:
        bias -= values
    except ValueError:
        raise InvalidArgument(
            f"{name} has shape {given.shape}, but must broadcast to {bias.shape}"
        ) from None
