"""One time of leading with a peer: adding the standby to the record, and dropping it.

To add, the gate first waits for a follower that is nearly current. Once that holds all that was
answered, a swap names it. To drop, a swap takes it out, and only then does the gate stop waiting.

A swap that got no answer may land later. So once one has named a standby, nothing but a later
successful swap ends the waiting. A reading does not.

Without an arbiter there is no record, and nobody takes over unasked. The leader then answers
nothing while it has no standby, unless the operator or the standby has let it go on alone.
"""

import logging
import threading
import time
from collections.abc import Iterator

from embank_kernels.errors import Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_server.members import clock
from embank_server.members.feed import Feed
from embank_server.members.gate import Gate, Hold
from embank_server.members.heartbeats import Beat, Heartbeats
from embank_server.members.identity import Identity
from embank_server.members.link import Link
from embank_server.members.notes import Notes
from embank_server.members.register import READ_SECONDS, Reading, Register
from embank_server.members.standby import Standby
from embank_server.state.claims import StillWanted

_RETRY_SECONDS = 0.1
_ADD_AGAIN_SECONDS = 0.5  # So that a follower which cannot keep up stalls the leader less often.
_MOST_ADD_AGAIN_SECONDS = 30.0
_HAND_OVER_SECONDS = 5.0
_WHAT_WAITS = {
    Hold.NOTHING: "",
    Hold.CHANGES: "; changes wait for it",
    Hold.ALL: "; calls wait for it, or for `embank promote`",
}
_logger = logging.getLogger(__name__)


class Deposed(Exception):
    """Another member leads, or has led since."""


class Leader:
    """The member's loop calls its methods. Other threads call only `feed`, and read its fields."""

    def __init__(
        self, identity: Identity, link: Link, register: Register | None, is_sole: bool
    ) -> None:
        """`is_sole` says that, even without an arbiter, it may answer before it has a standby."""
        self._identity = identity
        self._link = link
        self._register = register
        self.gate = Gate(self._hold_when_alone(is_sole))
        self.standby: Standby | None = None
        self.standby_feed: Feed | None = None
        self._feeding = threading.Lock()  # Held to change either of those two.
        self._floor = identity.greeting().mark
        self._left = 0  # The process of a standby that is stopping.
        self._is_settled = True  # Whether the record is known to be as this leader wants it.
        self._call_at = 0.0  # When to call the arbiter next.
        self._add_at = 0.0
        self._added_at = 0.0
        self._add_pause = 0.0
        self._stalls = clock.Stalls()
        self._notes = Notes()
        self._problem = ""  # With the arbiter.
        self._heartbeats = Heartbeats(identity, link, self._heartbeat, self._on_beat)
        identity.shard.lead()
        self._heartbeats.start()

    @property
    def in_sync(self) -> bool:
        standby = self.standby
        return bool(standby and standby.is_recorded and clock.now() < standby.lease_end)

    @property
    def note(self) -> str:
        if self._problem or self.in_sync:
            return self._problem
        beat = self._heartbeats.last
        peer = self._link.address
        said = self._heartbeats.failure or (beat.response.note if beat else "")
        return f"its peer {peer} is not in sync ({said}){_WHAT_WAITS[self.gate.hold]}"

    def tick(self) -> None:
        """Add or drop the standby as needed, and check the record. Raises `Deposed`."""
        has_just_woken = self._stalls.has_just_woken()
        self._check_peer_does_not_lead()
        standby = self.standby or self._begin_to_add()
        fault = None
        if standby:
            fault = standby.fault(self.gate.logged, self._identity.disk.logged, self.standby_feed)
        if fault and has_just_woken:
            return
        is_ready = standby and not standby.is_recorded and self.gate.logged >= standby.due
        is_urgent = bool(fault or is_ready or not self._is_settled)
        if clock.now() < self._call_at + (_RETRY_SECONDS if is_urgent else READ_SECONDS):
            return
        try:
            if standby and fault:
                self._drop(standby, fault, is_sole=standby.member.process == self._left)
            elif standby and (is_ready or standby.may_be_recorded):
                self._add(standby)
            else:
                self._write(None)
            self._problem = ""
        except Unavailable as error:
            self._problem = str(error)
            self._notes.say(self._problem)
        self._call_at = clock.now()
        self._stalls.was_busy()

    def feed(
        self, first: pb.FeedRequest, requests: Iterator[pb.FeedRequest], wanted: StillWanted
    ) -> Iterator[bytes]:
        """The feed of the peer. It runs on the thread of the peer's call."""
        feed = Feed(self._identity, self.gate, first, gated=False)
        feed.on_logged = lambda position: self._on_logged(feed, position)
        if not self._heartbeats.reaches(feed.member):
            raise Unavailable(f"its leader has not reached it at --peer {self._link.address}")
        with self._feeding:
            self.gate.check_open()
            if self.standby_feed:
                self.standby_feed.cut("the peer has opened another feed")
            self.standby_feed = feed
        try:
            yield from feed.messages(requests, self._check_nobody_is_recorded, wanted)
        finally:
            with self._feeding:
                if self.standby_feed is feed:
                    self.standby_feed = None

    def let_leave(self, member: pb.Member) -> None:
        self._left = member.process
        if (standby := self.standby) and standby.member.process == member.process:
            self._drop(standby, "it is stopping", is_sole=True)

    def go_alone(self, force: bool) -> None:
        """Serve without a standby, on the operator's word, until there has been one again."""
        if standby := self.standby:
            self._drop(standby, "the leader was promoted", is_sole=True, force=force)
        else:
            self._write(None, force)
        self.gate.lift_hold()

    def hand_over(self) -> None:
        """After `close`, ask the standby to lead. If that fails, it is as after a restart."""
        deadline = clock.now() + clock.LEASE_SHARE * self._identity.config.failover_after
        # What it lacks was not answered, but would cost this member a full copy.
        while self.gate.logged < self._identity.disk.logged and clock.now() < deadline:
            time.sleep(clock.TICK_SECONDS / 10)
        self._heartbeats.stop()
        try:
            self._link.ask("TakeOver", self._identity.member, _HAND_OVER_SECONDS)
            _logger.info("handed over to %s", self._link.address)
        finally:
            self.end("this member has handed over")

    def close(self, refusal: str) -> None:
        """Answer nothing more."""
        self.gate.close(refusal)
        self._identity.shard.stop_leading()

    def end(self, refusal: str) -> None:
        self.close(refusal)
        self._heartbeats.stop()
        with self._feeding:
            if self.standby_feed:
                self.standby_feed.cut(refusal)

    def _begin_to_add(self) -> Standby | None:
        """Make the gate wait for a follower that is current and holds a lease, if there is one."""
        beat = self._heartbeats.last
        with self._feeding:
            feed = self.standby_feed
            if not (feed and feed.is_current and beat and clock.now() < beat.lease_end):
                return None
            process = feed.member.process
            if process != beat.peer.member.process or process == self._left:
                return None
            # While the arbiter is down, an add could only stall the shard.
            if self._problem or clock.now() < self._add_at:
                return None
            self.gate.require_standby(feed.logged, beat.lease_end)
            self.standby = Standby(feed.member, beat, due=self._identity.disk.logged)
            return self.standby

    def _add(self, standby: Standby) -> None:
        if not standby.is_recorded:
            self._floor = self._identity.state.history.mark_at(self.gate.logged)
        self._write(standby)
        if not standby.is_recorded:
            standby.is_recorded = True
            self._added_at = clock.now()
            self.gate.lift_hold()
            self._heartbeats.send_now()
            _logger.info("the standby %s is in sync", standby.member.address)

    def _drop(self, standby: Standby, reason: str, is_sole: bool, force: bool = False) -> None:
        """Take the standby out of the record, open the gate, and back off before the next add."""
        if standby.may_be_recorded:
            self._floor = self._identity.state.history.mark_at(self.gate.logged)
            self._is_settled = False
            self._write(None, force)
        hold = self._hold_when_alone(is_sole) if standby.is_recorded else self.gate.hold
        with self._feeding:
            self.standby = None
            self.gate.go_alone(hold)
        has_lasted = clock.now() - self._added_at > _MOST_ADD_AGAIN_SECONDS
        if standby.dismissal or is_sole or (standby.is_recorded and has_lasted):
            self._add_pause = 0.0
        else:
            pause = max(2 * self._add_pause, _ADD_AGAIN_SECONDS)
            self._add_pause = min(pause, _MOST_ADD_AGAIN_SECONDS)
        self._add_at = clock.now() + self._add_pause
        if standby.is_recorded:
            self._identity.counts.standby_drops += 1
            _logger.warning("dropped the standby %s: %s", standby.member.address, reason)

    def _write(self, standby: Standby | None, force: bool = False) -> None:
        """Have the record name this standby, or none. Raises `Unavailable` or `Deposed`."""
        if self._register:
            reading = self._register.read()
            wanted = pb.Leadership(
                term=self._identity.term, leader=self._identity.member, floor=self._floor
            )
            if standby:
                wanted.standby.CopyFrom(standby.member)
            is_mine = self._check_record(reading, force)
            is_same = reading.record is not None and reading.record.standby == wanted.standby
            if is_mine and is_same and self._is_settled:
                return
            self._is_settled = False
            if standby:
                standby.may_be_recorded = True
            if not self._register.swap(reading, wanted):
                raise Unavailable("the record changed while the leader was writing it")
        elif standby:
            standby.may_be_recorded = True
        self._is_settled = True

    def _check_record(self, reading: Reading, force: bool) -> bool:
        """Whether the record names this leader in this term.

        Raises `Deposed` if it names a successor, and `Unavailable` if it is lost and cannot be
        safely written again.
        """
        record = reading.record
        identity = self._identity
        if record and record.leader.process == identity.member.process:
            return record.term == identity.term
        if record and record.term >= identity.term:
            raise Deposed(f"{record.leader.address} leads in term {record.term}")
        # The record that is gone may have named the peer, so that must be seen not to lead.
        beat = self._heartbeats.last
        has_met = beat and clock.now() < beat.lease_end and beat.peer.term <= identity.term
        if not (has_met or force):
            raise Unavailable(
                "the arbiter has lost its record, and the leader cannot write another until it "
                "meets its peer, or gets `embank promote --force`"
            )
        _logger.warning("the arbiter has lost its record, which is written again")
        return False

    def _check_peer_does_not_lead(self) -> None:
        if not (beat := self._heartbeats.last):
            return
        peer = beat.peer
        identity = self._identity
        if peer.lineage != identity.lineage:
            return
        is_rival = peer.leads and peer.term == identity.term and not self._register
        if peer.term > identity.term or (is_rival and peer.member.folder > identity.member.folder):
            raise Deposed(f"{self._link.address} is in term {peer.term}")

    def _check_nobody_is_recorded(self) -> None:
        """Keep the peer from discarding its data for a full copy while the record may name it."""
        if standby := self.standby:
            standby.dismissal = "it needs a full copy"
            raise Unavailable("it needs a full copy, and must first be dropped from the record")

    def _hold_when_alone(self, is_sole: bool) -> Hold:
        if not (self._register or is_sole):
            return Hold.ALL
        return Hold.CHANGES if self._identity.config.alone == "wait" else Hold.NOTHING

    def _heartbeat(self) -> pb.HeartbeatRequest:
        standby = self.standby
        return pb.HeartbeatRequest(
            leader=self._identity.greeting(leads=True),
            standby=standby.member.process if standby and standby.is_recorded else 0,
            replicas=self._identity.acquaintance.known.replicas,
        )

    def _on_beat(self, beat: Beat) -> None:
        with self._feeding:
            if standby := self.standby:
                standby.hear(beat)
                self.gate.extend_lease(standby.lease_end)

    def _on_logged(self, feed: Feed, position: int) -> None:
        with self._feeding:
            if (standby := self.standby) and standby.member.process == feed.member.process:
                self.gate.note_logged(position)
