"""Settling a move, whichever command began it: aborting, announcing a commit, and finishing.

Source 0 is the coordinator: a move is committed or aborted when that shard has logged so. The
others are then told, or ask it. *Finishing* a committed move frees the sources' rows.

`announce` and `announce_abort` are the mover's, and go on past a shard that is down. `abort` and
`finish` are the operator's commands, and fail if they cannot reach a source.
"""

import contextlib
import time
from collections.abc import Callable

from embank.resharding.side import Side
from embank_kernels.errors import AlreadyExists, DataLoss, Error, InvalidArgument
from embank_protos.codecs.sites import (
    RETIRED_PHASES,
    STEERING_SECONDS,
    TARGET_PHASES,
    knows_of_commit,
    site_text,
)
from embank_protos.v1 import move_pb2 as pb

_POLL_SECONDS = 0.1
_SECONDS_TO_LEARN = 5.0  # For a shard to hear of the decision, from the command or by asking.

Say = Callable[[str], None]


def abort_step(move: int, reason: str) -> pb.Move:
    return pb.Move(step=pb.Move.STEP_ABORT, id=move, reason=reason)


def decide_against(
    sources: Side, move: int, reason: str, timeout: float | None = None
) -> pb.MoveState | None:
    """Have source 0 abort the move. Returns its state if a commit came first."""
    try:
        sources.send(abort_step(move, reason), [0], timeout)
    except InvalidArgument:
        if (state := sources.describe(0).move).id == move and state.phase in RETIRED_PHASES:
            return state
        raise
    return None


def announce(committed: pb.MoveState, sources: Side, targets: Side, say: Say) -> None:
    """Tell all shards of a commit, the targets first, so that forwarded clients need not wait."""
    for side in (targets, sources):
        try:
            with contextlib.suppress(InvalidArgument):  # From targets that have finished it since.
                side.send(_commit_step(committed), timeout=_SECONDS_TO_LEARN)
        except Error as error:
            say(f"a shard will learn of the move by itself, when it is back: {error}")


def announce_abort(sources: Side, targets: Side, move: int, reason: str, say: Say) -> None:
    """Tell all shards that source 0 has aborted the move. One that is down asks later."""
    step = abort_step(move, reason)
    seconds = min(sources.cluster.settings.timeout, _SECONDS_TO_LEARN)
    with contextlib.suppress(Error):
        sources.send(step, timeout=seconds)
    try:
        targets.send(step, timeout=seconds)
    except Error as error:
        say(_still_holding(error))


def _still_holding(error: Error) -> str:
    return (
        "A new shard keeps its copy of the rows, which no purge reaches, until it is back; "
        f"otherwise empty its data folder: {error}"
    )


def end_earlier_move(sources: Side, say: Say) -> pb.MoveState | None:
    """Abort a move whose command has died. Returns source 0's state if it has been committed."""
    first = look = sources.describe(0)
    while look.move.phase and look.move.phase not in RETIRED_PHASES:
        if look.move.phase in TARGET_PHASES:
            raise InvalidArgument(f"{sources.label(0)} has nothing to move: {look.standing.note}")
        if look.move_report.unsteered_seconds >= STEERING_SECONDS:
            say("aborting an earlier move, whose command has stopped")
            return decide_against(sources, look.move.id, "its command had stopped")
        waited = look.move_report.clock - first.move_report.clock
        if look.move_report.unsteered_seconds < waited:
            raise AlreadyExists(
                f"another command is moving the tables to {site_text(look.move.targets)}; wait "
                "for it, or end it with `embank reshard abort`"
            )
        time.sleep(_POLL_SECONDS)
        look = sources.describe(0)
    return look.move if look.move.phase else None


def wait_until_idle(side: Side) -> None:
    """Wait for the shards to learn that an earlier move was aborted, or refuse them."""
    deadline = time.monotonic() + _SECONDS_TO_LEARN
    while busy := [look for look in side.look() if look.move.phase]:
        if busy[0].move.phase in RETIRED_PHASES or time.monotonic() > deadline:
            raise InvalidArgument(
                f"{side.label(busy[0].shard)} cannot take part, since {busy[0].standing.note}"
            )
        time.sleep(_POLL_SECONDS)


def abort(side: Side, force: bool, say: Say) -> None:
    """`embank reshard abort`.

    `side` is the sources. With `force` it may be any shards that wait for a source 0 that is gone.
    """
    looks = side.look()
    state = looks[0].move
    if state.phase and state.phase not in TARGET_PHASES:
        reason = "`embank reshard abort` was run"
        if committed := decide_against(side, state.id, reason):
            raise InvalidArgument(
                f"it is too late: the tables have moved to {site_text(committed.targets)}"
            )
        say(f"The move to {site_text(state.targets)} is aborted.")
        side.send(abort_step(state.id, reason), side.shards[1:])
        try:
            side.other(state.targets).send(abort_step(state.id, reason))
        except Error as error:
            say(_still_holding(error))
        return
    if not (waiting := [look for look in looks if look.move.phase]):
        say("No move is under way.")
        return
    state = waiting[0].move
    if any(knows_of_commit(look.move, state.id) for look in looks):
        raise InvalidArgument(
            f"it is too late: some shards know that the tables have moved to "
            f"{site_text(state.targets)}. Run `embank reshard finish --force` on those"
        )
    if not force or any(look.move_report.reaches_decider for look in waiting):
        raise InvalidArgument(
            f"only shard 0 of {site_text(state.sources)} can abort this move; give those as "
            "--addresses. If that shard has lost its data, or is gone for good, give --force"
        )
    shards = [look.shard for look in waiting]
    side.send(abort_step(state.id, "`embank reshard abort --force` was run"), shards)
    say(f"These shards have given up the move to {site_text(state.targets)}.")


def finish(side: Side, force: bool, say: Say) -> None:
    """`embank reshard finish`.

    `side` is the old shards or the new. With `force`, the new go on without the old.
    """
    looks = side.look()
    state = looks[0].move
    if state.phase in RETIRED_PHASES:
        _finish_one(side, state, _follow(side, state), say)
        return
    if sealed := [look for look in looks if look.move.phase == pb.MOVE_PHASE_SEALED]:
        if not force or any(look.move_report.reaches_decider for look in sealed):
            raise InvalidArgument(
                f"{side.label(sealed[0].shard)}: {sealed[0].standing.note}. If the old shards are "
                "gone for good, and served nothing since they froze, give --force"
            )
        _check_sealed(side, [look.move for look in looks], sealed[0].move.id)
        side.send(_commit_step(sealed[0].move))
        looks = side.look()
    origins = {origin.move: origin.site for look in looks for origin in look.move.origins}
    if not origins:
        if state.phase:
            raise InvalidArgument(f"the move has not been decided: {looks[0].standing.note}")
        say("There is no move to finish.")
    for move, site in origins.items():
        lacking = [look.shard for look in looks if not knows_of_commit(look.move, move)]
        try:
            old = side.other(site)
            committed = old.describe(0).move
            # Only a finish that was cut short leaves some shards without the origin.
            if not lacking or committed.phase == pb.MOVE_PHASE_FINISHED:
                _finish_one(old, committed, side, say)
                continue
        except Error as error:
            if not force:
                error.args = (f"{error}. If the old shards are gone for good, give --force",)
                raise
            side.send(pb.Move(step=pb.Move.STEP_FINISH, id=move))
            say(f"Went on without {site_text(site)}, whose data folders may still hold the rows.")
        else:
            raise DataLoss(
                f"{side.label(lacking[0])} has lost the rows that were moved to it, so "
                f"{site_text(site)} keep theirs"
            )


def _follow(old: Side, committed: pb.MoveState) -> Side:
    """The cluster that has the tables now. It refuses if any on the way has lost data."""
    while True:
        new = old.other(committed.targets)
        states = [look.move for look in new.look()]
        if any(state.id == committed.id for state in states):
            _check_sealed(new, states, committed.id)
            new.send(_commit_step(committed))
        if states[0].phase not in RETIRED_PHASES:
            return new
        committed = states[0]


def _finish_one(old: Side, committed: pb.MoveState, new: Side, say: Say) -> None:
    """Have the old shards free their rows. Every shard of `new` must know of the commit."""
    if committed.phase not in RETIRED_PHASES:
        raise InvalidArgument(f"{old.label(0)} has not committed the move")
    old.send(_commit_step(committed))
    step = pb.Move(step=pb.Move.STEP_FINISH, id=committed.id)
    old.send(step)
    new.send(step)
    say(
        f"{site_text(committed.sources)} have freed their rows. They forward clients to "
        f"{site_text(committed.targets)} for as long as they run."
    )


def _check_sealed(targets: Side, states: list[pb.MoveState], move: int) -> None:
    for shard, state in enumerate(states):
        is_sealed = (state.id, state.phase) == (move, pb.MOVE_PHASE_SEALED)
        if not (is_sealed or knows_of_commit(state, move)):
            raise InvalidArgument(f"{targets.label(shard)} does not have all its rows of this move")


def _commit_step(state: pb.MoveState) -> pb.Move:
    return pb.Move(
        step=pb.Move.STEP_COMMIT, id=state.id, attempt=state.attempt, targets=state.targets
    )
