"""The steps of a move to other shards, on a source or a target. move.proto has their order."""

import contextlib
import logging
import math
from collections.abc import Callable

from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.sites import (
    LONGEST_PUSH_INTERVAL,
    RETIRED_PHASES,
    TARGET_PHASES,
    check_sites,
    knows_of_commit,
    phase_name,
)
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.changes.base import Change
from embank_server.changes.freeing import free_in_background
from embank_server.changes.seal import Seal
from embank_server.state.claims import StillWanted
from embank_server.state.state import State

_COPYING, _FROZEN = pb.MOVE_PHASE_COPYING, pb.MOVE_PHASE_FROZEN
_RECEIVING, _SEALED = pb.MOVE_PHASE_RECEIVING, pb.MOVE_PHASE_SEALED
_MOST_REASON = 500

_Action = Callable[[float], None]  # Given the change's time.

_logger = logging.getLogger(__name__)


def _nothing(now: float) -> None:
    pass


class MoveStep(Change):
    """Each step has a method that checks it, and returns what applies it."""

    def __init__(self, state: State, request: shard_pb2.ChangeRequest) -> None:
        super().__init__(state, request)
        self._message = request.move
        self.is_synced = self._message.step not in (pb.Move.STEP_STEER, pb.Move.STEP_DISCARD)

    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        message = self._message
        if not message.id:
            raise InvalidArgument("a move needs an id")
        check_sites(message.sources, message.targets, *(each.site for each in message.origins))

    def check(self) -> None:
        checks: dict[int, Callable[[], _Action]] = {
            pb.Move.STEP_BEGIN: self._begin,
            pb.Move.STEP_RECEIVE: self._receive,
            pb.Move.STEP_STEER: self._steer,
            pb.Move.STEP_SYNC: self._sync,
            pb.Move.STEP_DISCARD: self._discard,
            pb.Move.STEP_FREEZE: self._freeze,
            pb.Move.STEP_THAW: self._thaw,
            pb.Move.STEP_SEAL: self._seal,
            pb.Move.STEP_COMMIT: self._commit,
            pb.Move.STEP_ABORT: self._abort,
            pb.Move.STEP_FINISH: self._finish,
        }
        if self._message.step not in checks:
            raise InvalidArgument(f"step is {self._message.step}, which this shard does not know")
        self._stored = self.state.move.stored
        self._action = checks[self._message.step]()

    def apply(self, now: float) -> None:
        self._action(now)

    def answer(self, response: shard_pb2.ChangeResponse, still_wanted: StillWanted) -> None:
        if self._message.step == pb.Move.STEP_FINISH and self.state.move.is_retired:
            self.state.purges.wait(self.state.history.mark.position, (), still_wanted)

    def _begin(self) -> _Action:
        stored = self._first_state(_COPYING, self._message.sources)
        stored.origins.extend(self._stored.origins)

        def begin(now: float) -> None:
            self._enter(stored, now)
            self.state.move.steer(pb.Move(), now)

        return begin

    def _receive(self) -> _Action:
        stored = self._first_state(_RECEIVING, self._message.targets)
        stored.origins.extend(self._message.origins)
        if tables := self.state.all_tables():
            raise InvalidArgument(f"a target must be empty, but it has {tables[0].spec.label}")
        return lambda now: self._enter(stored, now)

    def _steer(self) -> _Action:
        self._require(_COPYING, _FROZEN)
        interval = self._message.push_interval
        if not 0 <= interval <= LONGEST_PUSH_INTERVAL:
            raise InvalidArgument(
                f"push_interval is {interval}, but must be from 0 to {LONGEST_PUSH_INTERVAL:g}"
            )
        return lambda now: self.state.move.steer(self._message, now)

    def _sync(self) -> _Action:
        self._require(_COPYING, _RECEIVING)
        return _nothing

    def _discard(self) -> _Action:
        self._require(_RECEIVING)
        return lambda _: self._free(list(self._message.tables))

    def _freeze(self) -> _Action:
        self._require(_COPYING, _FROZEN)
        message = self._message
        if message.attempt <= self._stored.attempt:
            raise InvalidArgument(
                f"attempt is {message.attempt}, but must be above {self._stored.attempt}"
            )
        self._check_own(message.sources)
        stored = self._with_phase(_FROZEN)
        stored.attempt = message.attempt
        stored.sources.CopyFrom(message.sources)
        return lambda now: self._enter(stored, now)

    def _thaw(self) -> _Action:
        self._require(_COPYING, _FROZEN)
        if (self._stored.phase, self._stored.attempt) != (_FROZEN, self._message.attempt):
            return _nothing
        return lambda now: self._enter(self._with_phase(_COPYING), now)

    def _seal(self) -> _Action:
        self._require(_RECEIVING)
        seal = Seal(self.state, self._message)
        stored = self._with_phase(_SEALED)
        stored.attempt = self._message.attempt

        def apply(now: float) -> None:
            seal.apply()
            self._enter(stored, now)

        return apply

    def _commit(self) -> _Action:
        old = self._stored
        message = self._message
        if knows_of_commit(old, message.id):
            return _nothing
        self._require(_FROZEN, _SEALED)
        if message.attempt != old.attempt:
            raise InvalidArgument(f"attempt is {message.attempt}, but it is in {old.attempt}")
        if old.phase == _SEALED:
            origins = [*old.origins, pb.Origin(move=old.id, site=old.sources)]
            return lambda now: self._enter(pb.MoveState(origins=origins), now)
        if len(message.targets.shards) != len(old.targets.shards):
            raise InvalidArgument("`targets` must have the shards that the move began with")
        stored = self._with_phase(pb.MOVE_PHASE_RETIRED)
        stored.targets.CopyFrom(message.targets)

        def retire(now: float) -> None:
            self._enter(stored, now)
            for table in self.state.all_tables():
                if table.steps:  # Ranks that wait for the next round must go on to the targets.
                    table.steps.announce()

        return retire

    def _abort(self) -> _Action:
        old = self._stored
        if old.id != self._message.id:
            return _nothing
        self._require(_COPYING, _FROZEN, _RECEIVING, _SEALED)
        is_target = old.phase in TARGET_PHASES

        def abort(now: float) -> None:
            reason = self._message.reason[:_MOST_REASON]
            _logger.warning("the move is aborted: %r", reason)
            self.state.move.note_abort(reason)
            if is_target:
                self._free_all()
            self._enter(pb.MoveState(origins=() if is_target else old.origins), now)

        return abort

    def _finish(self) -> _Action:
        old = self._stored
        if old.id != self._message.id:
            stored = self._with_phase(old.phase)
            del stored.origins[:]
            stored.origins.extend(each for each in old.origins if each.move != self._message.id)
            return lambda _: self.state.move.store(stored)
        self._require(*RETIRED_PHASES)

        def finish(now: float) -> None:
            self._free_all()
            self._enter(self._with_phase(pb.MOVE_PHASE_FINISHED), now)

        return finish

    def _first_state(self, phase: pb.MovePhase, own: pb.Site) -> pb.MoveState:
        message = self._message
        if not self.state.config.data_dir:
            raise InvalidArgument("it has no --data-dir, which every shard of a move needs")
        if self._stored.phase:
            raise InvalidArgument(f"it is in another move: {self.state.move.note()}")
        if not (message.sources.shards and message.targets.shards):
            raise InvalidArgument("a move begins with its `sources` and `targets`")
        if not 0 < message.max_pause < math.inf:
            raise InvalidArgument(f"max_pause is {message.max_pause}, but must be above 0")
        self._check_own(own)
        return pb.MoveState(
            phase=phase,
            id=message.id,
            sources=message.sources,
            targets=message.targets,
            max_pause=message.max_pause,
        )

    def _check_own(self, site: pb.Site) -> None:
        if len(site.shards) != (shards := self.state.config.shards):
            raise InvalidArgument(f"its site lists {len(site.shards)} shards, but has {shards}")

    def _require(self, *phases: int) -> None:
        if self._stored.id != self._message.id:
            raise self.state.move.ended(self._message.id)
        if self._stored.phase not in phases:
            step = pb.Move.Step.Name(self._message.step)
            raise InvalidArgument(
                f"{step} does not suit the phase {phase_name(self._stored.phase)}: "
                f"{self.state.move.note()}"
            )

    def _with_phase(self, phase: pb.MovePhase) -> pb.MoveState:
        stored = pb.MoveState()
        stored.CopyFrom(self._stored)
        stored.phase = phase
        return stored

    def _enter(self, stored: pb.MoveState, now: float) -> None:
        move = self.state.move
        if move.stored.phase == _FROZEN:
            move.counts.frozen_seconds += max(0.0, now - move.stored.since)
        if stored.phase:
            stored.since = now
        move.store(stored)
        _logger.info("move %016x: %s", self._message.id, move.note() or "the shard serves")

    def _free_all(self) -> None:
        """Discard all tables, and have the next snapshot purge them from the files."""
        self._free(list(self.state.tables))
        self.state.purges.due = self.state.history.mark.position + 1

    def _free(self, ids: list[int]) -> None:
        if tables := [self.state.tables[id] for id in ids if id in self.state.tables]:
            free_in_background(*tables)
            self.state.discard(tables)
