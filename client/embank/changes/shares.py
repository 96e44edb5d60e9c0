"""A push's gradient as it travels: summed where that is shorter, clipped, and split by shard."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embank.changes.gradient import BatchGradient
from embank.sharding.route import Route
from embank.sharding.table_list import NormClips, TableList
from embank_kernels.cpu.batched import blocks, deduplicating, joining, splitting
from embank_kernels.cpu.batched.packing import Packed
from embank_kernels.dtypes import INT32, INT64, UINT8, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.types import Blocks, SpanKind, Spans, Terms


class Share(NamedTuple):
    """What one shard gets."""

    kinds: Array
    spans: Spans | None  # Those that are `packed`, if it has any ids.
    packed: Packed
    blocks: Blocks
    weights: Array | None

    @classmethod
    def empty(cls, spans: int) -> "Share":
        packed = Packed(np.zeros((2, spans), INT64), np.empty(0, INT32), None)
        nothing = Blocks(np.empty(0, UINT8), blocks.NO_WINNERS, np.empty((2, 0), INT64))
        return cls(np.full(spans, SpanKind.SUM, INT64), None, packed, nothing, None)

    @property
    def bytes(self) -> int:
        size = self.packed.ids.nbytes + self.blocks.values.nbytes + self.blocks.winners.nbytes
        for array in (self.packed.lengths, self.weights):
            size += 0 if array is None else array.nbytes
        return size


def shares_of(gradient: BatchGradient, sums_agree: bool) -> dict[int, Share]:
    """Each shard's share of the gradient.

    `sums_agree` says that the shards add a row's entries in the order that the client does, as CPUs
    do. The result is then the same whichever of them sums a row.
    """
    formats = gradient.tables.formats
    route = _route(gradient, sums_agree)
    terms = gradient.terms
    if route.form:
        route, terms = _summed(gradient, route)
    if (clips := gradient.tables.norm_clips) and not gradient.is_final:
        _clip(terms, gradient.tables, clips)
    kinds = (
        joining.kinds_of(terms.blocks) if len(terms.blocks.winners) else gradient.tables.sum_line
    )
    shares = {}
    for part, packed in zip(route.parts, route.packed, strict=True):
        own = splitting.part_of_blocks(formats, kinds, terms.spans, terms.blocks, part)
        shares[part.shard] = Share(kinds, part.spans, packed, own, part.of_entries(terms.weights))
    return shares


def rejoined(tables: TableList, shares: Iterable[Share]) -> BatchGradient:
    """Join shares into one gradient again, after a move.

    Each row's entries keep their order, so its sum has the same bits.
    """
    targets = np.arange(len(tables.refs))
    parts = [(Terms(own.spans, own.blocks, own.weights), targets) for own in shares if own.spans]
    return BatchGradient(tables, joining.join(parts, tables.formats), {}, is_final=True)


def _route(gradient: BatchGradient, sums_agree: bool) -> Route:
    """The lookup's route if it can serve, and else one that suits the push."""
    tables = gradient.tables
    spans = gradient.terms.spans
    if gradient.is_final:
        return Route(tables, spans, None)
    counts = tables.placements.counts
    as_looked_up = sums_agree or tables.placements.only_shard is not None
    if gradient.route and as_looked_up and not tables.norm_clips:
        return gradient.route
    # Where it matters who sums a row, that is decided as for one shard, so that equal pushes give
    # equal bits on any number of them.
    limits = deduplicating.row_limits(
        spans, tables.formats, counts if sums_agree else np.ones_like(counts)
    )
    if clips := tables.norm_clips:  # A norm is that of the summed rows.
        limits = np.where(
            clips.limits < np.inf, deduplicating.ALWAYS, 0 if limits is None else limits
        )
    return Route(tables, spans, limits)


def _summed(gradient: BatchGradient, route: Route) -> tuple[Route, Terms]:
    """Sum the spans that travel as distinct rows.

    A span whose sum overflows is sent as bags instead, so that the shard finds the overflow and
    skips that row. Under a clip by norm it is refused.
    """
    tables = gradient.tables
    while route.form:
        terms = deduplicating.travelling_terms(gradient.terms, tables.formats, route.form)
        if (overflows := blocks.faulty_spans(terms, tables.formats)) is None:
            return route, terms
        if tables.norm_clips and (clipped := overflows & (tables.norm_clips.limits < np.inf)).any():
            label = tables.label(int(clipped.argmax()))
            raise InvalidArgument(f"{label}: the gradient's norm is not finite")
        assert route.row_limits is not None
        route = Route(tables, route.spans, np.where(overflows, 0, route.row_limits))
    return route, gradient.terms


def _clip(terms: Terms, tables: TableList, clips: NormClips) -> None:
    """Clip by norm, in place. The clipped spans are summed rows, so no caller's array changes."""
    norms = blocks.norms(terms.spans, terms.blocks, tables.formats, clips.limits < np.inf)
    norms[clips.is_global] = math.hypot(*norms[clips.is_global].tolist())
    over = norms > clips.limits
    factors = np.divide(clips.limits, norms, out=np.ones_like(norms), where=over)
    blocks.scale(terms.spans, terms.blocks, tables.formats, factors)
