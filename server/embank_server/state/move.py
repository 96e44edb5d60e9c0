"""A shard's part in a move to other shards, and which calls that lets through.

`changes/move.py` takes it from phase to phase, and move.proto gives their order. A call meets it
twice. `let_in` comes before the call takes any memory, and is where it waits, so that waiting
calls cannot keep out those of the move. A change meets `refusal` again in its turn.

Invariant: from the freeze on, no change of a client is applied, so the shard's client numbers
settle for good whether it has a push.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from embank_kernels.errors import Error, InvalidArgument, Unavailable
from embank_protos.codecs.sites import (
    PAUSED_PHASES,
    RETIRED_PHASES,
    STEERING_SECONDS,
    TARGET_PHASES,
    site_text,
)
from embank_protos.codecs.status import Moved
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.state.call_memory import POLL_SECONDS
from embank_server.state.claims import StillWanted

_PACED_KINDS = ("push", "push_batch", "write")

Request = shard_pb2.ChangeRequest | shard_pb2.LookupRequest | shard_pb2.SoftmaxRequest


class HeldByAMove(Unavailable):
    """The call is to be sent again, here or to the new shards."""


@dataclass
class MoveCounts:
    """For metrics, since the process started."""

    received_bytes: int = 0
    delay_seconds: float = 0.0
    frozen_seconds: float = 0.0
    aborts: int = 0
    forwarded_calls: int = 0


class Move:
    """Changed under the shard's exclusive lock, and read under none."""

    def __init__(self, now: Callable[[], float], is_replica: bool) -> None:
        self.stored = pb.MoveState()  # It is replaced, and never altered.
        self.is_active = False  # Whether anything is stored.
        self.counts = MoveCounts()
        self.steered_at = 0.0
        self.decider_fault: str | None = None  # Empty if source 0 answered; `None` until asked.
        self.read_token = b""  # Its digest, if the shard has one.
        self._now = now
        self._is_replica = is_replica
        self._changed = threading.Condition(threading.Lock())
        self._push_interval = 0.0
        self._next_push = 0.0
        self._limits: dict[int, pb.Barrier] = {}
        self._exempt: set[int] = set()
        self._last_abort = (0, "")

    @property
    def is_retired(self) -> bool:
        return self.stored.phase in RETIRED_PHASES

    def limits_for(self, trainer: int) -> dict[int, pb.Barrier]:
        """By table, the step that this trainer may not begin while steps are being levelled."""
        return self._limits if self._is_steered() and trainer not in self._exempt else {}

    def store(self, stored: pb.MoveState) -> None:
        with self._changed:
            if stored.id != self.stored.id:
                self.decider_fault = None
            self.stored = stored
            self.is_active = bool(stored.phase or stored.origins)
            self._push_interval = 0.0
            self._limits = {}
            self._changed.notify_all()

    def steer(self, step: pb.Move, now: float) -> None:
        with self._changed:
            self.steered_at = now
            self._push_interval = step.push_interval
            self._limits = {table: limit for limit in step.limits for table in limit.tables}
            self._exempt = set(step.exempt)
            self._changed.notify_all()

    def note_abort(self, reason: str) -> None:
        self._last_abort = self.stored.id, reason
        self.counts.aborts += 1

    def wait_for_change(self, stored: pb.MoveState, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.stored is not stored, seconds)

    def note(self) -> str:
        """The move's phase in words, for people. Empty if the shard is in no move."""
        stored = self.stored
        sources = site_text(stored.sources)
        targets = site_text(stored.targets)
        if stored.phase in RETIRED_PHASES:
            advice = "; start new replicas of those" if self._is_replica else ""
            return f"the cluster has moved to {targets}{advice}"
        if stored.phase in PAUSED_PHASES:
            fault = f" ({self.decider_fault})" if self.decider_fault else ""
            return f"it waits for shard 0 of {sources} to decide the move to {targets}{fault}"
        if stored.phase == pb.MOVE_PHASE_RECEIVING:
            return f"it is receiving the tables of {sources}, and serves once they have moved"
        return f"its tables are being copied to {targets}" if stored.phase else ""

    def ended(self, move: int) -> InvalidArgument:
        """The error for a request of a move that this shard is not in."""
        aborted, reason = self._last_abort
        if aborted == move:
            return InvalidArgument(f"the move was aborted: {reason}")
        return InvalidArgument(f"the shard is not in move {move:016x}, which must have ended")

    def let_in(self, request: Request, still_wanted: StillWanted) -> None:
        """Wait until a call may go on, or refuse it. A change is refused later, if at all."""
        is_change = isinstance(request, shard_pb2.ChangeRequest)
        kind = request.WhichOneof("change") if is_change else None
        if request.to.move or kind in ("register", "move"):
            return
        if kind in _PACED_KINDS and self._push_interval:
            self._pace(still_wanted)
        self._sit_out_pause(still_wanted)
        if not is_change and (refusal := self._closed()):
            raise refusal

    def let_describe(self, still_wanted: StillWanted) -> None:
        """As `let_in`. A frozen shard still tells which tables it has."""
        if self.stored.phase == pb.MOVE_PHASE_SEALED:
            self._sit_out_pause(still_wanted)
        if (refusal := self._closed()) and self.stored.phase != pb.MOVE_PHASE_FROZEN:
            raise refusal

    def refusal(self, request: shard_pb2.ChangeRequest) -> Error | None:
        """Why a change that is no repeat may not be applied now."""
        stored = self.stored
        kind = request.WhichOneof("change")
        if kind in ("register", "move"):
            return None
        if move := request.to.move:
            if move != stored.id:
                return self.ended(move)
            if stored.phase != pb.MOVE_PHASE_RECEIVING or kind not in ("create_table", "receive"):
                return InvalidArgument(f"a move may not send {kind} now: {self.note()}")
            return None
        refusal = self._closed()
        return refusal or (self._why_no_purge() if kind == "purge" else None)

    def check_not_retired(self) -> None:
        if self.is_retired:
            raise Moved(self.note())

    def _closed(self) -> Error | None:
        """The error for a client's call, if the shard is retired or paused."""
        phase = self.stored.phase
        if phase in RETIRED_PHASES:
            return Moved(self.note())
        return HeldByAMove(self.note()) if self._holds_calls(phase) else None

    def _holds_calls(self, phase: int) -> bool:
        """A replica may lag anyway, so it serves through a freeze."""
        if phase == pb.MOVE_PHASE_FROZEN:
            return not self._is_replica
        return phase in TARGET_PHASES

    def _why_no_purge(self) -> Error | None:
        stored = self.stored
        if stored.phase:
            return InvalidArgument(
                f"a purge would miss the files of {site_text(stored.targets)}, to which the tables "
                "are being copied; purge after the move, or after `embank reshard abort`"
            )
        if stored.origins:
            return InvalidArgument(
                f"a purge would miss the rows that {site_text(stored.origins[0].site)} have kept "
                "since the tables moved here; run `embank reshard finish` first"
            )
        return None

    def _is_steered(self) -> bool:
        return self._now() - self.steered_at < STEERING_SECONDS

    def _pace(self, still_wanted: StillWanted) -> None:
        """Space pushes by the interval that the move's command has set, so the copy catches up."""
        arrived = self._now()
        with self._changed:
            turn = max(self._next_push, arrived)
            self._next_push = turn + self._push_interval
        while (left := turn - self._now()) > 0:
            with self._changed:
                if not (self._push_interval and self._is_steered()):
                    self._next_push = 0.0
                    break
                self._changed.wait(min(left, POLL_SECONDS))
            still_wanted()
        with self._changed:
            self.counts.delay_seconds += self._now() - arrived

    def _sit_out_pause(self, still_wanted: StillWanted) -> None:
        """Wait out a pause. After `max_pause` calls are refused instead, so their timeouts run."""
        while (stored := self.stored).phase in PAUSED_PHASES and self._holds_calls(stored.phase):
            if (left := stored.since + stored.max_pause - self._now()) <= 0:
                return
            self.wait_for_change(stored, min(left, POLL_SECONDS))
            still_wanted()
