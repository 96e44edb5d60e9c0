"""One move, from its first check to its commit. move.proto lists the steps.

It is a live migration by pre-copy. Rounds copy what has changed while training goes on, and pushes
are throttled if the rounds do not shrink. Then Sync tables are brought to rest, the sources freeze,
a last round copies the remainder, the targets are sealed, and source 0 commits. If the frozen
sources disagree, they thaw and it is tried again.

Invariant: any failure before the commit aborts the move, and the sources go on serving.
"""

import itertools
import secrets
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from embank.files.progress import Progress
from embank.resharding import comparison, ending
from embank.resharding.copier import Copier
from embank.resharding.levelling import Levelling
from embank.resharding.room import Room, check_alike
from embank.resharding.side import Looks, Side
from embank.resharding.steering import Steering
from embank.rpc.settings import Settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument, Unavailable
from embank_protos.codecs.sites import LONGEST_PUSH_INTERVAL, site_text
from embank_protos.v1 import move_pb2 as pb

_FREEZES = 3
_SECONDS_BETWEEN_FREEZES = 1.0
# The sources may freeze after a round that was so short or so small, since the next will be no
# larger.
_LAST_ROUND_SECONDS = 0.25
_LAST_ROUND_BYTES = 1 << 20
_MOST_NEW_BYTES = 8 << 20  # Of tables that are first met during a freeze.
_LEVEL_POLL_SECONDS = 0.005
_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_IDLE_ROUNDS = 0.5
_SECONDS_TO_REACH_DECIDER = 5.0
_SECONDS_OF_A_STALLED_LOAD = 10.0
_SECONDS_TO_GIVE_UP = 5.0


@dataclass
class Outcome:
    """`bytes` and `seconds` are those of all the rounds."""

    bytes: int = 0
    seconds: float = 0.0
    pause: float = 0.0
    evicted: dict[str, int] = field(default_factory=dict)  # By the table's label.


class Mover:
    """Making one connects to both sides. `say` gets a line for people."""

    def __init__(
        self,
        sources: Settings,
        targets: Settings,
        watchdog: Watchdog,
        max_pause: float,
        allow_eviction: bool,
        progress: Progress | None,
        say: Callable[[str], None],
    ) -> None:
        self._id = secrets.randbits(64) or 1
        self._sources = Side(sources, watchdog, self._id)
        self._targets = Side(targets, watchdog, self._id)
        self._max_pause = max_pause
        self._allow_eviction = allow_eviction
        self._progress = progress
        self._say = say
        self._steering = Steering(self._sources, self._id)
        self._outcome = Outcome()

    def run(self) -> Outcome | None:
        """`None` if the tables had moved to these targets already."""
        if not self._prepare():
            return None
        try:
            self._begin()
            self._cut_over()
        except BaseException as error:
            self._steering.stop()
            self._copier.stop()
            if not self._was_committed_despite(error):
                raise
        finally:
            self._steering.stop()
            self._copier.stop()
        return self._outcome

    def _prepare(self) -> bool:
        """Check both sides, and change no table. Returns whether there is anything to move."""
        sources, targets = self._sources, self._targets
        check_alike(sources, targets)
        if committed := ending.end_earlier_move(sources, self._say):
            site = committed.targets
            if site.cluster != targets.cluster.name or len(site.shards) != len(targets.shards):
                raise InvalidArgument(
                    f"the tables have moved to {site_text(site)} already; give those as --addresses"
                )
            targets.cluster.check_is_at(site)
            ending.announce(committed, sources, targets, self._say)
            return False
        for side in (sources, targets):
            side.sequence.name_cluster()
            ending.wait_until_idle(side)
        for look in targets.look_at_tables():
            if look.tables:
                raise InvalidArgument(
                    f'{targets.label(look.shard)} has the table "{look.tables[0].spec.name}", but '
                    "--to takes new shards, whose data folders are empty"
                )
        room = Room(sources, targets, self._allow_eviction)
        looks = _after_more_writes(sources, sources.look_at_tables())
        self._copier = Copier(sources, targets, self._id, room, looks)
        return True

    def _begin(self) -> None:
        sources, targets = self._sources, self._targets
        step = self._step(pb.Move.STEP_BEGIN)
        step.max_pause = self._max_pause
        step.sources.CopyFrom(sources.site())
        step.targets.CopyFrom(targets.site())
        sources.send(step, [0])
        origins = sources.describe(0).move.origins
        step.sources.CopyFrom(sources.site())  # Now with a mark that includes the beginning.
        sources.send(step, sources.shards[1:])
        self._steering.start()
        step.step = pb.Move.STEP_RECEIVE
        step.origins.extend(origins)
        targets.send(step)
        for side in (sources, targets):
            _check_decider_in_reach(side)

    def _cut_over(self) -> None:
        earlier = None
        failures = 0
        for attempt in itertools.count(1):
            self._catch_up()
            while not (self._wait_for_loads() and self._level()):
                self._catch_up()
            frozen_at = time.monotonic()
            looks = self._freeze(attempt)
            difference = next(comparison.differences(looks, earlier), "")
            if not difference and self._copier.uncopied_bytes(looks) > _MOST_NEW_BYTES:
                difference = "a large table has just been created, loaded or renamed"
            if not difference:
                break
            self._thaw(attempt)
            earlier = looks
            # A load that has begun its next table does not count as a failure.
            if not comparison.being_filled(looks):
                failures += 1
                if failures == _FREEZES:
                    raise Unavailable(
                        f"the shards did not stand alike in {_FREEZES} tries: {difference}"
                    )
                self._say(f"trying again, since {difference}")
                time.sleep(failures * _SECONDS_BETWEEN_FREEZES)
        self._seal(looks, attempt)
        ending.announce(self._decide(attempt), self._sources, self._targets, self._say)
        self._outcome.pause = time.monotonic() - frozen_at

    def _catch_up(self) -> None:
        """Copy rounds until one is short. Pushes are slowed whenever a round fails to halve."""
        last_size = sys.maxsize
        looks = self._sources.look_at_tables()
        while True:
            size, seconds = self._copy_round(looks)
            may_freeze = self._copier.is_whole and seconds <= self._max_pause / 4
            if may_freeze and seconds <= _LAST_ROUND_SECONDS:
                return
            if self._copier.is_whole and size <= _LAST_ROUND_BYTES:
                return
            before, looks = looks, self._sources.look_at_tables()
            if size > last_size / 2:
                if self._steering.push_interval == LONGEST_PUSH_INTERVAL:
                    return  # Pushes cannot be slowed further. --max-pause bounds the freeze.
                changes = max(
                    now.mark.position - then.mark.position
                    for then, now in zip(before, looks, strict=True)
                )
                interval = max(seconds / max(changes, 1), self._steering.push_interval)
                # A round that has barely shrunk copies the whole working set, so slow down harder.
                factor = 4 if size > 0.9 * last_size else 2
                slower = min(factor * interval, LONGEST_PUSH_INTERVAL)
                if may_freeze and seconds <= slower:
                    return  # A push would wait longer for its turn than for the last round.
                self._steering.pace(slower)
                size = sys.maxsize  # The next round still has what was pushed at the old pace.
            last_size = size

    def _copy_round(self, looks: Looks) -> tuple[int, float]:
        """Returns its bytes and seconds. The logs are synced too, as the freeze will need."""
        started = time.monotonic()
        before = self._copier.bytes_sent
        is_large = self._copier.uncopied_bytes(looks) > _LAST_ROUND_BYTES or not before
        self._copier.copy_round(looks, self._progress, "copying" if is_large else "catching up")
        for side in (self._targets, self._sources):
            side.send(self._step(pb.Move.STEP_SYNC))
        seconds = time.monotonic() - started
        self._outcome.bytes = self._copier.bytes_sent
        self._outcome.seconds += seconds
        return self._copier.bytes_sent - before, seconds

    def _wait_for_loads(self) -> bool:
        """Wait until no table is being filled. False if one was, so the copy must catch up."""
        looks = self._sources.look_at_tables()
        if not (filled := comparison.being_filled(looks)):
            return True
        self._say(f'waiting, since "{next(iter(filled))[1]}" is being loaded')
        self._steering.pace(0.0)
        self._steering.limit([], [])
        while comparison.being_filled(looks):
            self._copy_round(looks)
            looks = _after_more_writes(self._sources, looks)
        return False

    def _level(self) -> bool:
        """Bring all Sync tables to rest. False if that took long, so that the copy is behind."""
        deadline = time.monotonic() + self._max_pause
        levelling = Levelling(self._steering)
        while True:
            tables = comparison.steps_by_table(self._sources.look_at_tables())
            if levelling.rests(tables):
                return True
            unlevel = {id: steps for id, steps in tables.items() if steps.unlevel}
            if unlevel and time.monotonic() > deadline:
                self._wait_for_ranks(levelling, unlevel)
                return False
            time.sleep(_LEVEL_POLL_SECONDS)

    def _wait_for_ranks(self, levelling: Levelling, tables: dict[int, comparison.Steps]) -> None:
        """Wait until these tables are at rest, while all others train on at full speed."""
        self._steering.pace(0.0)
        said = ""
        while not levelling.rests(tables):
            why = next((steps.unlevel for steps in tables.values() if steps.unlevel), said)
            if why != said:
                self._say(f"waiting, since {why}")
                said = why
            time.sleep(_SECONDS_BETWEEN_IDLE_ROUNDS)
            looks = self._sources.look_at_tables()
            self._copy_round(looks)
            now = comparison.steps_by_table(looks)
            tables = {id: now[id] for id in tables if id in now}

    def _freeze(self, attempt: int) -> Looks:
        step = self._step(pb.Move.STEP_FREEZE, attempt)
        for shards in ([0], self._sources.shards[1:]):
            step.sources.CopyFrom(self._sources.site())  # The others get the mark of its freeze.
            self._sources.send(step, shards)
        return self._sources.look_at_tables()

    def _thaw(self, attempt: int) -> None:
        self._steering.limit([], [])
        self._sources.send_in_order(self._step(pb.Move.STEP_THAW, attempt))

    def _seal(self, looks: Looks, attempt: int) -> None:
        copier = self._copier
        copier.copy_round(looks, None, "")
        if not copier.is_whole:  # The sources stand still, so a second round leaves none spoilt.
            copier.copy_round(looks, None, "")
        for label, count in copier.copy_admission_counts().items():
            self._say(f"{label} loses the admission counts of {count} ids, which find no place")
        self._outcome.evicted = copier.check_rows(looks)
        self._targets.send(copier.seal_step(looks, attempt))

    def _decide(self, attempt: int) -> pb.MoveState:
        step = self._step(pb.Move.STEP_COMMIT, attempt)
        step.targets.CopyFrom(self._targets.site())
        self._sources.send(step, [0])
        return pb.MoveState(id=self._id, attempt=attempt, targets=step.targets)

    def _was_committed_despite(self, error: BaseException) -> bool:
        """Abort the move after an error. True if it was committed anyway, and the error is moot.

        Otherwise an embank error's message is extended with what became of the move.
        """
        reason = str(error) or type(error).__name__
        seconds = min(self._sources.cluster.settings.timeout, _SECONDS_TO_GIVE_UP)
        try:
            committed = ending.decide_against(self._sources, self._id, reason, seconds)
        except Error:
            fate = "Shard 0 could not be told, and settles the move when it is back; run this again"
        else:
            if committed:
                ending.announce(committed, self._sources, self._targets, self._say)
                return isinstance(error, Error)
            ending.announce_abort(self._sources, self._targets, self._id, reason, self._say)
            fate = "Nothing has moved, and the old shards go on serving"
        if isinstance(error, Error):
            error.args = (f"{error}. {fate}",)
        return False

    def _step(self, step: pb.Move.Step, attempt: int = 0) -> pb.Move:
        return pb.Move(step=step, id=self._id, attempt=attempt)


def _after_more_writes(sources: Side, looks: Looks) -> Looks:
    """Look again once the tables being filled have had more writes. Raises if they stall."""
    deadline = time.monotonic() + _SECONDS_OF_A_STALLED_LOAD
    before = comparison.being_filled(looks)
    while before and comparison.being_filled(looks) == before:
        if time.monotonic() > deadline:
            raise InvalidArgument(
                f'"{next(iter(before))[1]}" is incomplete, and nobody is filling it; load or '
                "create it again, or drop it"
            )
        time.sleep(_SECONDS_BETWEEN_IDLE_ROUNDS)
        looks = sources.look_at_tables()
    return looks


def _check_decider_in_reach(side: Side) -> None:
    deadline = time.monotonic() + _SECONDS_TO_REACH_DECIDER
    while cut_off := [look for look in side.look() if not look.move_report.reaches_decider]:
        if time.monotonic() > deadline:
            fault = cut_off[0].move_report.decider_fault or "no answer"
            raise Unavailable(
                f"{side.label(cut_off[0].shard)} cannot ask old shard 0 how the move ends ({fault})"
                ". Give --addresses as the shards reach each other, give all the same "
                "--token-file, and under TLS their authority as --peer-ca"
            )
        time.sleep(_POLL_SECONDS)
