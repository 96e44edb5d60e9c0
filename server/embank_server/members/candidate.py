"""A member while it does not lead: it follows its peer, or waits, or swaps itself in.

At each look it reads the record, greets its peer, and does what `election.decide` makes of them.
While it follows a leader whose heartbeats arrive, it only reads the record now and then.

Invariant: it withdraws its promise before it swaps, and acknowledges no heartbeat until the swap's
outcome is known. So the old leader gains no lease from a member that may have replaced it.
"""

import logging
import time

from embank_kernels.errors import Error, InvalidArgument, Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_server.members import clock, election
from embank_server.members.election import Move
from embank_server.members.follower import Follower
from embank_server.members.identity import CopiedFolder, Identity
from embank_server.members.link import Link, NoMembers
from embank_server.members.notes import Notes
from embank_server.members.promise import Promise
from embank_server.members.register import READ_SECONDS, Reading, Register
from embank_server.members.retries import Retries
from embank_server.shard import random_id

_LOOK_SECONDS = 0.1  # Between looks at the record and the peer, while it does not follow.
_GREETING_SHARE = 1 / 3  # Of --failover-after.
_FEED_SILENCE = 2  # Times --failover-after, and at least so many seconds.
_NO_RECORD = Reading("", None)
_logger = logging.getLogger(__name__)


class Candidate:
    """Driven by the member's loop. A method that returns True has made this member the leader."""

    def __init__(
        self, identity: Identity, link: Link, register: Register | None, promise: Promise
    ) -> None:
        self._identity = identity
        self._link = link
        self._register = register
        self._promise = promise
        self._failover_after = identity.config.failover_after
        self._stalls = clock.Stalls()
        self._retries = Retries()
        self._notes = Notes()
        self._looked_at = 0.0
        # The version that a swap of unknown outcome was made on. It may yet land.
        self._unsettled: str | None = None
        self._peer_failure = ""
        self._has_copied_folder = False  # As in `election.View`.
        self.follower: Follower | None = None
        self.is_peer_single = False  # It serves the shard, and is yet to be given --peer.

    @property
    def note(self) -> str:
        follower = self.follower
        return follower.note if follower and follower.leader.leads else self._notes.latest

    def tick(self) -> bool:
        has_just_woken = self._stalls.has_just_woken()
        self._end_broken_feed()
        is_silent = self._promise.silence >= self._failover_after and not has_just_woken
        is_calm = self.follower is not None and not is_silent
        if clock.now() - self._looked_at < (READ_SECONDS if is_calm else _LOOK_SECONDS):
            return False
        try:
            return self._look(is_calm, is_silent)
        finally:
            self._looked_at = clock.now()
            self._stalls.was_busy()

    def take_over(self, leader: pb.Member) -> None:
        """Lead in the place of a leader that has stopped answering calls in order to hand over."""
        follower = self.follower
        if not (follower and follower.leader.member.process == leader.process):
            raise Unavailable(f"it does not follow {leader.address}")
        reading = self._read()
        if self._register and not election.is_recorded_standby(self._me(), reading.record):
            raise Unavailable("the record does not name it as the standby")
        self._promise.withdraw()
        if not self._swap_in(reading, None, f"{leader.address} has handed over"):
            raise Unavailable("the record has changed meanwhile")

    def force(self) -> str:
        """Lead on the operator's word. Returns what that may have lost."""
        peer = self._greet()
        if self.is_peer_single or (peer and peer.leads):
            raise InvalidArgument(
                f"{self._link.address} still leads. --force is for a leader that you have stopped"
            )
        reading = self._read()
        self._promise.withdraw()
        time.sleep(max(0.0, self._failover_after - self._promise.silence))  # The lease runs out.
        if not self._swap_in(reading, peer, "it was promoted with --force"):
            raise Unavailable("the record has changed meanwhile; look at `embank status`")
        return (
            f"It has the changes up to number {self._identity.disk.logged}. Any that only "
            f"{self._link.address} holds are lost: if that member returns, it is overwritten."
        )

    def stop_following(self) -> None:
        if self.follower:
            self.follower.stop()
            self.follower = None

    def _look(self, is_calm: bool, is_silent: bool) -> bool:
        """Decide once, and act on it.

        `is_silent` says that heartbeats have been missing for --failover-after, and `is_calm` that
        it follows a leader and they have not.
        """
        try:
            reading = self._read()
        except Unavailable as error:
            self._without_the_record(str(error))
            return False
        if self._unsettled not in (None, reading.version):
            self._unsettled = None
            self._promise.resume()
        if is_calm:
            return False
        me = self._me()
        record = reading.record
        # Asking a leader that is silent would only add the timeout to the pause.
        is_due = is_silent and election.is_recorded_standby(me, record)
        peer = None if is_due else self._greet()
        view = election.View(
            me=me,
            peer=peer,
            record=record,
            includes=self._identity.state.history.includes,
            silence=self._promise.silence if is_silent else 0.0,
            is_peer_single=self.is_peer_single and not is_due,
            has_copied_folder=self._has_copied_folder,
            has_unsettled_swap=self._unsettled is not None,
        )
        decision = election.decide(view)
        if decision.move is Move.FOLLOW:
            self._follow(may_copy=True)
        elif decision.move is Move.WAIT:
            self._notes.say(self._with_peer_failure(decision.reason, peer))
        elif self._promise.withdraw(self._failover_after if decision.rests_on_silence else 0.0):
            return self._try_to_lead(reading, peer, decision.reason)
        return False

    def _try_to_lead(self, reading: Reading, peer: pb.Greeting | None, reason: str) -> bool:
        try:
            return self._swap_in(reading, peer, reason)
        except Unavailable as error:
            self._notes.say(f"it would lead, but {error}")
            return False

    def _without_the_record(self, problem: str) -> None:
        """While the arbiter is down, follow a leader, but take no full copy: that discards data."""
        if self.follower:
            return
        if self._unsettled is None and election.may_follow(self._me(), self._greet()):
            self._follow(may_copy=False)
        else:
            self._notes.say(problem)

    def _swap_in(self, reading: Reading, peer: pb.Greeting | None, reason: str) -> bool:
        """Record itself as the leader of a new term. The promise must have been withdrawn."""
        identity = self._identity
        old = reading.record
        self.stop_following()
        if not identity.disk.is_sound:
            self._promise.resume()
            raise Unavailable("its state is not that of its log, until it is restarted")
        term = 1 + max(identity.term, old.term if old else 0, peer.term if peer else 0)
        if self._register:
            record = pb.Leadership(term=term, leader=identity.member, floor=self._me().mark)
            self._unsettled = reading.version
            if not self._register.swap(reading, record):
                return False  # The next reading settles it, and tells whether an earlier try won.
        identity.acquaintance.set(term=term, lineage=identity.lineage or random_id())
        if old and old.leader.folder != identity.member.folder:
            identity.counts.takeovers += 1
        _logger.info("leading in term %d, since %s", term, reason)
        return True

    def _follow(self, may_copy: bool) -> None:
        if not self.follower and self._retries.is_due() and self._identity.disk.is_sound:
            self.follower = Follower(self._identity, self._link, "Follow", may_copy)

    def _end_broken_feed(self) -> None:
        if not (follower := self.follower):
            return
        is_silent = follower.silent_seconds() > _FEED_SILENCE * max(self._failover_after, 1)
        if is_silent or not follower.is_running:
            self.stop_following()
            self._retries.ended(follower)
            self._notes.say(follower.failure or "")

    def _read(self) -> Reading:
        return self._register.read() if self._register else _NO_RECORD

    def _me(self) -> pb.Greeting:
        return self._identity.greeting()

    def _greet(self) -> pb.Greeting | None:
        """The peer's greeting, or `None` if it gave none that this member can work with."""
        try:
            peer = self._link.greet(_GREETING_SHARE * self._failover_after)
            self._identity.check_same_shard(peer)
        except Error as error:
            self._peer_failure = str(error)
            self.is_peer_single = isinstance(error, NoMembers)
            self._has_copied_folder |= isinstance(error, CopiedFolder)
            return None
        self._has_copied_folder = False
        self.is_peer_single = peer.leads and not peer.peer
        return peer

    def _with_peer_failure(self, reason: str, peer: pb.Greeting | None) -> str:
        return reason if peer else f"{reason} ({self._peer_failure})"
