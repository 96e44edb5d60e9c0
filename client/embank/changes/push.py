"""One push: its gradients checked, combined and split, and then delivered.

Three things can change under a push:

- A load replaces a table, or its mode is changed. If no shard can have the push yet, it is built
  again for the new table. A `retry()` never does that.
- The tables move. The push becomes the shares that the old shards did not apply. It keeps its
  steps: the new shards stand where the old ones did, and drop a step that they have.
- The caller is interrupted. `deliver` may then be called again, and resends the same requests.

Invariant: a share that a shard may have applied is never encoded or numbered a second time.
"""

from collections.abc import Callable, Sequence

import numpy as np

from embank.changes.combining import combined, current
from embank.changes.delivery import ChangeSequence, Delivery
from embank.changes.gradient import BatchGradient, TableGradient
from embank.changes.shares import Share, rejoined, shares_of
from embank.changes.sync_ranks import SyncRanks
from embank.rpc.shards import Cluster, Requests
from embank.sharding.out_of_memory import out_of_memory
from embank.sharding.table_list import TableList, TableLists
from embank.sharding.table_ref import TableRef
from embank_kernels.cpu.batched.packing import PUSH_LINES
from embank_kernels.errors import NotFound
from embank_protos.codecs import batches
from embank_protos.codecs.status import ModeChanged, Moved
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import ALIGNMENT
from embank_protos.wire.payload import PayloadWriter

_MOST_ARRAYS = 6  # In one message. Each may be padded to the alignment.


class Push:
    """Making one runs all of the client's own checks, and sends nothing."""

    def __init__(
        self,
        cluster: Cluster,
        ranks: SyncRanks,
        lists: TableLists,
        gradients: Sequence[TableGradient | BatchGradient],
    ) -> None:
        self._ranks = ranks
        self._lists = lists
        self._gradient: BatchGradient | None = None
        self._shares: dict[int, Share] | None = None
        self._delivery: Delivery | None = None
        self._stepping: list[int] = []  # The identities of the Sync tables in the delivery.
        self._follows_loads = True
        self._applied = False
        if gradients:
            try:
                self._split(combined(lists, gradients), cluster)
            except MemoryError as error:
                raise out_of_memory(error) from None

    @property
    def applied_shards(self) -> tuple[int, ...]:
        return tuple(sorted(self._delivery.responses)) if self._delivery else ()

    def deliver(self, sequence: Callable[[], ChangeSequence], is_retry: bool) -> None:
        """Send it to every shard that has not confirmed it. After a failure, call it again.

        `sequence` gives the change sequence of the cluster that holds the tables now.
        """
        if self._gradient is None:
            return
        if self._applied:  # An interrupt came while its steps were being counted, or after.
            self.forget_steps()
            return
        try:
            self._send(sequence, is_retry)
        except (NotFound, ModeChanged):
            # A table was loaded anew or its mode was changed, unknown to this client. A retry never
            # follows that, since a late push must not land in a table made anew.
            is_touched = self._delivery and not self._delivery.untouched
            if is_retry or is_touched or self._gradient.is_final:
                raise
            self.forget_steps()
            suits = [table.refresh() for table in self._gradient.tables.refs]
            if not all(suits):
                raise
            self._delivery = None
            self._send(sequence, is_retry)
        self._applied = True
        self._ranks.advance(self._stepping)

    def forget_steps(self) -> None:
        """Have the next push ask the shards for its step in each of these `Sync` tables."""
        for table in self._stepping:
            self._ranks.forget(table)

    def _split(self, gradient: BatchGradient, cluster: Cluster) -> None:
        tables = gradient.tables
        if tables.narrowest_sync is not None:
            self._ranks.rank(tables.refs[tables.narrowest_sync])
        shares = shares_of(gradient, cluster.all_on_cpu)
        overhead = PUSH_LINES * tables.id_line.nbytes + _MOST_ARRAYS * ALIGNMENT
        for share in shares.values():
            check_call_bytes("the push", share.bytes + overhead, cluster.max_call_bytes)
        self._gradient, self._shares = gradient, shares

    def _send(self, sequence: Callable[[], ChangeSequence], is_retry: bool) -> None:
        while True:
            try:
                self._delivery = self._delivery or self._new_delivery(sequence())
                self._delivery.send()
                return
            except Moved:
                self._keep_unsent(is_retry)

    def _keep_unsent(self, is_retry: bool) -> None:
        """After a move, keep only the shares that the old shards did not apply.

        The delivery is dropped last. So if an interrupt cuts this short, a retry gets `Moved` again
        and repeats it.
        """
        if delivery := self._delivery:
            assert self._gradient
            assert self._shares is not None
            if delivery.responses:
                unsent = self._shares.keys() - delivery.responses.keys()
                shares = [self._shares[shard] for shard in sorted(unsent)]
                self._gradient = rejoined(self._gradient.tables, shares)
            self._follows_loads = not (is_retry or self._gradient.is_final)
        self._delivery, self._shares = None, None

    def _new_delivery(self, sequence: ChangeSequence) -> Delivery:
        assert self._gradient
        tables = self._gradient.tables
        if self._shares is None or tables.generation is not TableRef.generation:
            if not self._follows_loads:
                _check_only_moved(tables)
            self._split(current(self._lists, self._gradient), sequence.cluster)
        return Delivery(sequence, self._requests(sequence, self._gradient))

    def _requests(self, sequence: ChangeSequence, gradient: BatchGradient) -> Requests:
        assert self._shares is not None
        tables = gradient.tables
        shares = self._shares
        rank = 0
        steps = None
        self._stepping = []
        if tables.narrowest_sync is not None:
            rank = self._ranks.rank(tables.refs[tables.narrowest_sync])
            steps = np.full(len(tables.refs), -1)
            stepping = [tables.refs[span] for span in tables.sync_spans]
            steps[tables.sync_spans] = self._ranks.steps(sequence, stepping)
            self._stepping = [table.identity for table in stepping]
            # A step must be filled on every shard that holds its table, with or without ids.
            shares = dict.fromkeys(tables.stepping, Share.empty(len(tables.refs))) | shares
        requests = {}
        for shard, share in shares.items():
            request, payload = requests[shard] = pb.ChangeRequest(), PayloadWriter()
            push = request.push_batch
            own_steps = tables.unset_line
            if steps is not None and shard in tables.stepping:
                own_steps = np.where(tables.stepping[shard], steps, -1)
                push.rank, push.trainer = rank, self._ranks.trainer
            seen = gradient.seen.get(shard, tables.unset_line)
            lines = tables.id_line, share.kinds, share.packed.counts, seen, own_steps
            batches.encode_batch(push.batch, payload, lines, share.packed, share.weights)
            batches.encode_blocks(push.blocks, payload, share.blocks)
        return requests


def _check_only_moved(tables: TableList) -> None:
    """Refuse a table that got its new id from a load or a rename, and not from a move."""
    for ref, id in zip(tables.refs, tables.ids, strict=True):
        if id != ref.id and not ref.has_moved_from(id):
            raise NotFound(f"{ref.spec.label} has been replaced since this push was sent")
