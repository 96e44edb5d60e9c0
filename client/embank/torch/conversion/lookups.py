"""The lookups of converted modules, and their nodes in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embank.changes.arithmetic import totals_of
from embank.changes.gradient import TableGradient, table_gradient_of
from embank.lookups import features as batched
from embank.lookups.pooling import PoolingMode
from embank.lookups.query import Lookup, Query, prepared_query_of
from embank.lookups.round_trip import round_trip
from embank.torch.arrays import as_tensor, gradient_to_host
from embank.torch.autograd import with_input_gradient
from embank.torch.conversion.gradient import Source
from embank.torch.conversion.stand_in import StandIn
from embank.torch.feature_autograd import Columns, Pooled, table_gradients, with_weight_gradients
from embank.torch.feature_input import FlatInput
from embank.torch.graph import keep, take, without_values
from embank.torch.guards import not_compiled
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import row_term


class Need(NamedTuple):
    """One module's lookup."""

    stand_in: StandIn
    query: Query
    finish: Callable[[Tensor], Tensor]  # Makes the module's output of the values.
    weights: object = None
    padding_idx: int | None = None  # Of plain rows: an id that is read, but gets no gradient.


def look_up(needs: Sequence[Need]) -> list[Tensor]:
    """In one round trip."""
    session = needs[0].stand_in.open_table.session
    lookups = round_trip(session, [prepared_query_of(need.query) for need in needs])()
    outputs = []
    for need, lookup in zip(needs, lookups, strict=True):
        values = _ToTable.apply(need.stand_in, lookup, need.padding_idx)  # type: ignore[no-untyped-call]
        outputs.append(need.finish(with_input_gradient(values, need.weights, lookup)))
    return outputs


class _ToTable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: StandIn, lookup: Lookup, padding_idx: int | None) -> Tensor:
        keep(ctx, (stand_in, without_values(lookup), padding_idx))
        return as_tensor(lookup.values).to(stand_in.device)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        stand_in, lookup, padding_idx = take(ctx)
        _check_first_order(stand_in)
        with np.errstate(all="ignore"):  # Under a GradScaler, overflow is routine.
            gradient = table_gradient_of(lookup.gradient(gradient_to_host(grad_output)))
        if padding_idx is not None:
            gradient = _without_id(gradient, padding_idx)
        return stand_in.ticket_for(Source(gradient)), None, None


def _without_id(gradient: TableGradient, padding_idx: int) -> TableGradient:
    (term,) = gradient.terms
    kept = term.ids != padding_idx
    if kept.all():
        return gradient
    return gradient._replace(terms=(row_term(term.ids[kept], term.values[kept]),), source=None)


def _check_first_order(stand_in: StandIn) -> None:
    if torch.is_grad_enabled():  # In a backward pass, only `create_graph` enables it.
        raise InvalidArgument(
            f"the gradient of {stand_in.label} cannot be differentiated again, so "
            "create_graph=True must leave out the parameter that stands for it: use "
            "torch.autograd.grad on the other tensors, or leave the module out of convert"
        )


class Feature(NamedTuple):
    name: str
    stand_in: StandIn
    mode: PoolingMode
    padding_idx: int | None


class FeatureSet:
    """Modules that are looked up as one batch, with one autograd node."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = batched.Features(
            {feature.name: feature.stand_in.table for feature in features},
            mode={feature.name: feature.mode for feature in features},
            padding_idx={feature.name: feature.padding_idx for feature in features},
        )
        by_table = {feature.stand_in.open_table.ref: feature.stand_in for feature in features}
        self.stand_ins = list(by_table.values())
        self._columns: Columns | None = None

    def look_up(self, flat: FlatInput, is_split: bool) -> list[Tensor]:
        """A tensor for each feature, or else one for all, on the first stand-in's device."""
        found = self._features.lookup(flat.ids, flat.lengths, flat.weights)
        plan = batched.plan_of(found)
        if self._columns is None or self._columns.plan is not plan:
            self._columns = Columns(plan)
        pooled = Pooled(found, self._columns, self.stand_ins[0].device, is_split)
        tensors = _ToTables.apply(pooled, *self.stand_ins)  # type: ignore[no-untyped-call]
        return with_weight_gradients(tensors, pooled, flat.sources)


class _ToTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Pooled, *stand_ins: StandIn) -> tuple[Tensor, ...]:
        keep(ctx, (pooled.for_backward(), stand_ins))
        ctx.set_materialize_grads(False)
        return pooled.tensors()

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pooled, stand_ins = take(ctx)
        _check_first_order(stand_ins[0])
        gradients = table_gradients(pooled, grads)
        if isinstance(gradients, list):  # Some features were not used.
            sources = {table: Source(total) for table, total in totals_of(gradients).items()}
        else:
            sources = dict.fromkeys(gradients.tables.refs, Source(gradients))
        tickets: list[Tensor | None] = []
        for stand_in, is_wanted in zip(stand_ins, ctx.needs_input_grad[1:], strict=True):
            source = sources.get(stand_in.open_table.ref) if is_wanted else None
            tickets.append(None if source is None else stand_in.ticket_for(source))
        return None, *tickets
