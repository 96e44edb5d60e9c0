"""Ending a move without its command: source 0 gives up a long freeze, and the others ask it.

Source 0 logs each step before any other shard does, and a commit for good. So once its data is
known to include the step that this shard took last, any other state there means that the freeze
or the move has been given up. Its marks tell that: a source 0 that came back empty decides nothing.

Invariant: a shard that cannot get such an answer waits, however long.
"""

import logging
import threading

from embank_kernels.errors import Error
from embank_protos.codecs.sites import PAUSED_PHASES, RETIRED_PHASES
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_protos.wire.grpc_options import PROTOCOL
from embank_server.rpc.links import GrpcLink, Links
from embank_server.shard import Shard

_PAUSED_POLL_SECONDS = 0.05
_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 2.0

_logger = logging.getLogger(__name__)


class Decision:
    """Ends or thaws a move when source 0 has decided so. Its thread sleeps outside a move."""

    def __init__(self, shard: Shard, links: Links) -> None:
        self._shard = shard
        self._move = shard.state.move
        self._links = links
        self._deciders: dict[str, GrpcLink] = {}  # The one that answered last comes first.

    def start(self) -> None:
        threading.Thread(target=self._run, name="embank-move", daemon=True).start()

    def _run(self) -> None:
        while True:
            stored = self._move.stored
            if not stored.phase or stored.phase in RETIRED_PHASES:
                while self._deciders:
                    self._deciders.popitem()[1].close()
                self._move.wait_for_change(stored, None)
                continue
            try:
                if self._shard.leads and (step := self._next_step(stored)):
                    step.id = stored.id
                    self._shard.change_by_itself(shard_pb2.ChangeRequest(move=step))
            except Error as error:  # The command came first, or the log is full.
                _logger.debug("the move did not go on: %s", error)
            is_paused = stored.phase in PAUSED_PHASES
            self._move.wait_for_change(stored, _PAUSED_POLL_SECONDS if is_paused else _POLL_SECONDS)

    def _next_step(self, stored: pb.MoveState) -> pb.Move | None:
        state = self._shard.state
        is_frozen = stored.phase == pb.MOVE_PHASE_FROZEN
        if state.config.shard == 0 and (is_frozen or stored.phase == pb.MOVE_PHASE_COPYING):
            self._move.decider_fault = ""
            if is_frozen and state.now() - stored.since > stored.max_pause:
                reason = f"the shards were frozen for over {stored.max_pause:g} s (--max-pause)"
                return pb.Move(step=pb.Move.STEP_ABORT, reason=reason)
            return None
        if (decided := self._ask(stored)) is None:
            return None
        if decided.id != stored.id:
            return pb.Move(step=pb.Move.STEP_ABORT, reason="shard 0 has given it up")
        if decided.phase in RETIRED_PHASES:
            return pb.Move(
                step=pb.Move.STEP_COMMIT, attempt=decided.attempt, targets=decided.targets
            )
        if is_frozen and (decided.phase, decided.attempt) != (stored.phase, stored.attempt):
            return pb.Move(step=pb.Move.STEP_THAW, attempt=stored.attempt)
        return None

    def _ask(self, stored: pb.MoveState) -> pb.MoveState | None:
        """Source 0's state of the move, or `None` if it cannot be reached.

        Only a member that leads answers, and only with what its standby has too.
        """
        site = stored.sources
        decider = site.shards[0]
        request = shard_pb2.DescribeRequest(
            protocol=PROTOCOL,
            seen=shard_pb2.Mark(epoch=decider.epoch, position=decider.position),
            to=shard_pb2.Addressee(shards=len(site.shards), cluster=site.cluster, move=stored.id),
        )
        addresses = [*decider.addresses, *decider.peers]
        for address in addresses:
            if address not in self._deciders:
                self._deciders[address] = self._links.connect(address)
        faults = []
        for address in [known for known in self._deciders if known in addresses]:
            try:
                answer = self._deciders[address].describe(request, _PATIENCE_SECONDS)
            except Error as error:
                faults.append(f"{address}: {error}")
                self._deciders[address] = self._deciders.pop(address)
            else:
                self._note_fault(stored, "")
                return answer.move
        self._note_fault(stored, "; ".join(faults))
        return None

    def _note_fault(self, stored: pb.MoveState, fault: str) -> None:
        if self._move.stored.id == stored.id:
            if fault and not self._move.decider_fault:
                _logger.warning("cannot ask shard 0 about the move: %s", fault)
            self._move.decider_fault = fault
