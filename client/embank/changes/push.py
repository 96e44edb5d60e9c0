"""One push: its gradients summed, checked, clipped and split, and then delivered."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from embank.changes.delivery import ChangeSequence, Delivery
from embank.changes.gradient import TableGradient
from embank.changes.sync_ranks import SyncRanks
from embank.rpc.shards import Cluster
from embank.sharding.split import Layout, Part
from embank.sharding.table_ref import TableRef
from embank_kernels.backends import HOST
from embank_kernels.cpu.scans import all_finite
from embank_kernels.cpu.sums import sum_places
from embank_kernels.dtypes import FLOAT64
from embank_kernels.errors import Error, InvalidArgument, NotFound, about
from embank_kernels.gradient import join, row_term, summed
from embank_kernels.optim.clip import ClipByGlobalNorm, ClipByNorm
from embank_kernels.types import Term
from embank_protos.codecs.gradients import WireBags, check_term, encode_empty_term, encode_term
from embank_protos.codecs.modes import Sync
from embank_protos.codecs.status import ModeChanged
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import ALIGNMENT
from embank_protos.wire.payload import PayloadWriter

_CLIPS_BY_NORM = (ClipByNorm, ClipByGlobalNorm)


class _Outgoing(NamedTuple):
    """One table's gradient, ready to be encoded."""

    table: TableRef
    shares: dict[int, tuple[WireBags, Term]]  # By shard.
    seen: Mapping[int, int]


class Push:
    """Making one runs all of the client's own checks, and sends nothing."""

    def __init__(
        self, cluster: Cluster, ranks: SyncRanks, gradients: Sequence[TableGradient]
    ) -> None:
        self._cluster, self._ranks = cluster, ranks
        totals: dict[int, TableGradient] = {}
        for gradient in gradients:
            key = gradient.table.lineage
            totals[key] = totals[key].plus(gradient) if key in totals else gradient
        terms = _clipped({total.table: _checked_term(total, ranks) for total in totals.values()})
        self._outgoing = [
            _split(total, terms[total.table], cluster.size) for total in totals.values()
        ]
        self._check_size()
        self._delivery: Delivery | None = None
        self._stepping: list[int] = []  # The ids of the Sync tables in the delivery.

    @property
    def applied_shards(self) -> tuple[int, ...]:
        return tuple(sorted(self._delivery.responses)) if self._delivery else ()

    def deliver(self, sequence: ChangeSequence, is_retry: bool) -> None:
        """May be called again after it raises."""
        try:
            self._send(sequence)
        except (NotFound, ModeChanged):
            # A table was loaded anew or its mode was changed, unknown to this client. A retry never
            # follows that, since a late push must not land in a table made anew.
            if is_retry or (self._delivery and not self._delivery.untouched):
                raise
            self.forget_steps()
            if not all([item.table.refresh() for item in self._outgoing]):  # noqa: C419
                raise
            self._delivery = None
            self._send(sequence)
        for table in self._stepping:
            self._ranks.advance(table)

    def forget_steps(self) -> None:
        for table in self._stepping:
            self._ranks.forget(table)

    def _send(self, sequence: ChangeSequence) -> None:
        if self._delivery is None:
            self._delivery = Delivery(sequence, self._requests(sequence))
        self._delivery.send()

    def _requests(
        self, sequence: ChangeSequence
    ) -> dict[int, tuple[pb.ChangeRequest, PayloadWriter]]:
        requests: dict[int, tuple[pb.ChangeRequest, PayloadWriter]] = {}
        self._stepping = []
        for table, shares, seen in self._outgoing:
            step = None
            if isinstance(table.mode, Sync):
                step = self._ranks.step(sequence, table)
                self._stepping.append(table.id)
            for shard in shares if step is None else range(self._cluster.size):
                if shard not in requests:
                    requests[shard] = pb.ChangeRequest(), PayloadWriter()
                request, payload = requests[shard]
                message = request.push.gradients.add(
                    table=table.id, step=step, seen_updates=seen.get(shard)
                )
                if shard in shares:
                    encode_term(message, payload, *shares[shard])
                else:
                    encode_empty_term(message, payload, table.spec)
                if step is not None:
                    request.push.rank, request.push.trainer = (
                        self._ranks.rank(table),
                        self._ranks.trainer,
                    )
        return requests

    def _check_size(self) -> None:
        sizes = [0] * self._cluster.size
        for item in self._outgoing:
            for shard, (bags, term) in item.shares.items():
                for array in (bags.ids, bags.offsets, term.values, term.weights, term.winners):
                    if array is not None:
                        sizes[shard] += array.nbytes + ALIGNMENT
        check_call_bytes("the push", max(sizes), self._cluster.max_call_bytes)


def _checked_term(gradient: TableGradient, ranks: SyncRanks) -> Term:
    table = gradient.table
    table.check_alive()
    if isinstance(table.mode, Sync):
        ranks.rank(table)
    try:
        if table.spec.rule is None:
            raise InvalidArgument("it is frozen, since it was made with optimizer=None")
        for term in gradient.terms:
            table.check_suits(term.values.shape[1], term.values.dtype)
            check_term(term)
    except Error as error:
        raise about(table.spec.label, error) from None
    return join(gradient.terms)


def _clipped(terms: dict[TableRef, Term]) -> dict[TableRef, Term]:
    """With the clips by norm applied, which only a client can do: a shard sees just its part."""
    clips = {
        table: rule.clip
        for table in terms
        if (rule := table.spec.rule) and isinstance(rule.clip, _CLIPS_BY_NORM)
    }
    if not clips:
        return terms
    sums = {table: summed(HOST, terms[table]) for table in clips}
    norms = {}
    for table, (_, rows) in sums.items():
        # Scaled by this, so that squares do not overflow.
        largest = float(np.abs(rows).max(initial=0)) or 1.0
        if not math.isfinite(largest):
            raise InvalidArgument(f"{table.spec.label}: the gradient's norm is not finite")
        norms[table] = largest * math.sqrt(np.square(rows / largest).sum(dtype=FLOAT64))
    shared = math.hypot(
        *(norms[table] for table, clip in clips.items() if isinstance(clip, ClipByGlobalNorm))
    )
    for table, clip in clips.items():
        norm = shared if isinstance(clip, ClipByGlobalNorm) else norms[table]
        if norm > clip.limit:
            ids, rows = sums[table]
            terms[table] = row_term(ids, (rows * np.float64(clip.limit / norm)).astype(rows.dtype))
    return terms


def _split(gradient: TableGradient, term: Term, shards: int) -> _Outgoing:
    layout = gradient.layout
    if layout is None or layout.ids is not term.ids:
        layout = Layout(term.ids, term.offsets, shards)
    parts: list[Part] | None = None
    # Decided as for one shard, so that a row's sum is taken in one way on any number of them.
    if layout.rows_are_fewer(gradient.table.spec.dim, 1):
        unique, places = layout.distinct()
        rows = sum_places(places, len(unique), term)
        if all_finite(rows):  # Otherwise the shard must see the overflow, and skip that row.
            parts, term = layout.row_parts(), row_term(unique, rows)
    parts = layout.parts() if parts is None else parts
    shares = {part.shard: (part.bags, part.of_term(term)) for part in parts}
    return _Outgoing(gradient.table, shares, gradient.seen)
