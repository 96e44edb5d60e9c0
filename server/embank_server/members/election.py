"""What a member that does not lead should do, from what it knows. Nothing here has an effect."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2

# A restarted member leaves a live standby the first turn, since that one has lost nothing.
_RESTART_PATIENCE = 2


class Move(enum.Enum):
    WAIT = enum.auto()
    FOLLOW = enum.auto()
    LEAD = enum.auto()


class Decision(NamedTuple):
    move: Move
    reason: str = ""
    rests_on_silence: bool = False  # It is void if a heartbeat has come meanwhile.


class View(NamedTuple):
    """All that a member knows when it decides."""

    me: pb.Greeting
    peer: pb.Greeting | None  # None if it did not answer.
    record: pb.Leadership | None
    includes: Callable[[shard_pb2.Mark], bool]  # Whether this member's data has that change.
    silence: float  # Seconds since it started, or last acknowledged a heartbeat.
    is_peer_single: bool  # The peer has just been found to lead without --peer.
    has_copied_folder: bool  # When the peer last answered, it had this member's folder id.
    has_unsettled_swap: bool  # This member has tried to take the lead, with an unknown outcome.


def is_recorded_standby(me: pb.Greeting, record: pb.Leadership | None) -> bool:
    return record is not None and record.standby.process == me.member.process


def is_outdated(record: pb.Leadership, *members: pb.Greeting | None) -> bool:
    """Whether a member has led since it was written, as when the arbiter came from a backup."""
    return any(member.term > record.term for member in members if member)


def may_follow(me: pb.Greeting, peer: pb.Greeting | None) -> bool:
    """Whether the peer leads, and not in an earlier term of this member's own history."""
    return bool(peer and peer.leads and (peer.term >= me.term or peer.lineage != me.lineage))


def decide(view: View) -> Decision:
    if view.has_unsettled_swap:  # Only another swap settles it, and it was free to make the first.
        return Decision(Move.LEAD, "its swap has been tried again")
    if view.has_copied_folder:
        return Decision(Move.WAIT, "its folder or its peer's is a copy of the other")
    if view.is_peer_single:
        return Decision(Move.WAIT, f"{view.me.peer} runs without --peer, and leads")
    me = view.me
    peer = view.peer
    record = view.record
    if record is None or is_outdated(record, me, peer):
        return _by_meeting(me, peer)
    if is_recorded_standby(me, record) and view.silence >= me.member.failover_after:
        reason = f"its leader has been silent for {view.silence:.1f} s"
        return Decision(Move.LEAD, reason, rests_on_silence=True)
    if peer and peer.leads and peer.member.process == record.leader.process:
        return Decision(Move.FOLLOW)
    if me.member.folder not in (record.leader.folder, record.standby.folder):
        return Decision(
            Move.WAIT,
            f"the record names {_names(record)}, and this member's folder may lack changes that "
            "were answered. If that data is lost for good, see `embank promote --force`",
        )
    recorded = record.leader if me.member.folder == record.leader.folder else record.standby
    if peer is None and recorded.address == me.peer:
        return Decision(
            Move.WAIT,
            f"the record has its folder at {me.peer}, so this may be a copy that lacks changes. "
            "If it was moved here, see `embank promote --force`",
        )
    if not view.includes(record.floor):
        return Decision(
            Move.WAIT,
            f"its folder has lost changes: it ends at {me.mark.position}, and once had "
            f"{record.floor.position}. `embank promote --force` makes either member lead anyway",
        )
    if not record.standby.process:
        return Decision(Move.LEAD, "it was the sole leader")
    return _between_the_recorded(view, record)


def _by_meeting(me: pb.Greeting, peer: pb.Greeting | None) -> Decision:
    """Without a usable record, the two members compare their data, and the better one leads."""
    if peer is None:
        return Decision(
            Move.WAIT,
            "no record says who leads, so it must meet its peer; see `embank promote --force`",
        )
    if may_follow(me, peer):
        return Decision(Move.FOLLOW)
    if not (peer.leads or peer.follows) and _rank(me) > _rank(peer):
        return Decision(Move.LEAD, "it has met its peer, and is no further behind")
    return Decision(Move.WAIT, "it has met its peer, and they are settling who leads")


def _between_the_recorded(view: View, record: pb.Leadership) -> Decision:
    """Decide between two folders that were in sync, when one has restarted or stopped leading."""
    me = view.me
    peer = view.peer
    was_leader = me.member.folder == record.leader.folder
    other = record.standby if was_leader else record.leader
    if peer and peer.member.folder == other.folder:
        is_ahead = _recorded_rank(me, record) > _recorded_rank(peer, record)
        if is_ahead and not (peer.leads or peer.follows):
            return Decision(Move.LEAD, "neither member led, and it is no further behind")
        return Decision(Move.WAIT, "it leaves the lead to its peer")
    # The lease of a leader that is alive and cut off was reckoned from the recorded standby's flag.
    patience = max(me.member.failover_after, record.standby.failover_after)
    if view.silence >= _RESTART_PATIENCE * patience:
        reason = f"it was in sync with {other.address}, which has not come back"
        return Decision(Move.LEAD, reason, rests_on_silence=True)
    return Decision(Move.WAIT, f"it waits for word from {other.address}")


def _recorded_rank(member: pb.Greeting, record: pb.Leadership) -> tuple[int, bool, bool]:
    """A tie goes to a standby that has kept running, since its kernels and caches are warm."""
    was_leader = member.member.folder == record.leader.folder
    return member.mark.position, is_recorded_standby(member, record), was_leader


def _rank(member: pb.Greeting) -> tuple[bool, int, int, int]:
    """An empty folder never beats one with data, whatever its term."""
    position = member.mark.position
    return position > 0, member.term, position, member.member.folder


def _names(record: pb.Leadership) -> str:
    leader = f"a leader at {record.leader.address}"
    if record.standby.process:
        return f"{leader} and a standby at {record.standby.address}"
    return leader
