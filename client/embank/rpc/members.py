"""The members of one shard, and the search for the one that leads.

Calls go to `current`. The watchdog's thread asks the members for their standing, for all of the
client's threads at once and with at most one question open to each member:

- After a call has failed it asks them all, until one answers that it leads.
- While a call is silent it asks all but `current`. A `Sync` step may be silent for half an hour,
  and its ranks must not keep the leader from its work.

The pause between questions grows with the length of the trouble. When another member leads, it
becomes `current`, and the calls that wait for the old one are broken off, so that their callers
send them again. A shard with one member has no search: its calls are not even listed here.

Invariant: `current` never moves to a leader of a lower term than any that was seen.
"""

import functools
import logging
import math
import time
import weakref
from typing import Protocol

from embank.rpc.channel import Ended
from embank.rpc.deadline import Deadline
from embank.rpc.interrupts import Notifier
from embank.rpc.member import Member, leads, read_description, standing_request
from embank.rpc.roster import are_of_one_shard
from embank.rpc.settings import Settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_address
from embank_protos.v1 import shard_pb2 as pb

SILENCE_SECONDS = 0.5
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
# The backoff, as a share of the time that the outage has lasted. It lengthens a wait by no more
# than that share.
_PAUSE_SHARE = 1 / 6
# A search goes on for so long after a failure, also if its caller has given up, so that the next
# call finds the leader.
_SEARCH_SECONDS = 10.0
_SHORTEST_PATIENCE = 1.0  # The least timeout of a `Describe` during a search.
_TICK_SECONDS = SILENCE_SECONDS / 2
_logger = logging.getLogger(__name__)


class Pending(Protocol):
    """A request that has been sent to `member`."""

    member: Member

    def interrupt(self) -> None: ...


class Members:
    """Once calls are made, only the watchdog's thread changes `current` and the lists."""

    def __init__(self, first: Member, settings: Settings, watchdog: Watchdog) -> None:
        self.settings = settings
        self.watchdog = watchdog
        self.current = first
        self.listed = [first]  # Those at the user's addresses.
        self.follows_the_leader = True  # Or else calls stay with the first, whatever its role.
        self.is_pair = False
        self.term = 0
        self.addressee = pb.Addressee()  # The cluster fills it in once it knows the shard.
        self.pending: dict[weakref.ref[Pending], float] = {}  # When each was sent. Only of a pair.
        self._peers: list[Member] = []  # Those at addresses that members gave, the latest last.
        self._changes = Notifier()
        self._alarm = Deadline(math.inf, math.inf)
        self._trouble_began = -math.inf
        self._failed_at = -math.inf
        self._led_at = -math.inf  # When `current` was last asked, and answered as the leader.

    @property
    def known(self) -> list[Member]:
        """The members to ask.

        If the user listed both, those addresses are used: the ones that members give for each other
        may be out of this client's reach.
        """
        return self.listed if len(self.listed) > 1 else self.listed + self._peers

    def report(self) -> str:
        """What is known of each, for an error's message. Empty for a shard with one member."""
        return "; ".join(member.report() for member in self.known) if self.is_pair else ""

    def add_listed(self, member: Member) -> None:
        self.listed = [*self.listed, member]
        self._become_pair()

    def add_peer(self, member: Member) -> None:
        # Keep the last two: one member may be replaced at a new address, and then the other.
        self._peers = [*self._peers[-1:], member]
        self.settings.peers[self.listed[0].address] = tuple(peer.address for peer in self._peers)
        self._become_pair()

    def inherit(self, parent: "Members") -> None:
        """In a forked child: know what the parent knew, through connections of our own."""
        for member in parent.listed[1:]:
            self.add_listed(Member(member.address, self.settings, self.watchdog))
        for member in parent.known[len(parent.listed) :]:
            self._learn_peer(member.address)
        by_address = {member.address: member for member in self.known}
        self.current = by_address.get(parent.current.address, self.current)
        self.term = parent.term
        self.addressee = parent.addressee

    def hear(self, member: Member, standing: pb.Standing, asked_at: float = -math.inf) -> None:
        """Record a member's standing, and send calls to it from now on if it leads."""
        member.record(standing)
        if not self.follows_the_leader:
            return
        self.term = max(self.term, standing.term)
        self._learn_peer(standing.peer)
        if not leads(standing) or standing.term < self.term:
            return
        # Two addresses that lead in one term are one process, and calls must not go back and forth.
        if not (self.current.leads_in(self.term) and self.current in self.known):
            self._follow(member)
        self._led_at = max(self._led_at, asked_at)
        self._changes.notify_all()

    def refresh(self, unless_within: float = 0.0) -> None:
        """Ask `current` for its standing, since it may have restarted with another peer.

        Any thread may call it. It does nothing if the last answer is within `unless_within`
        seconds.
        """
        if time.monotonic() - self.current.answered_at >= unless_within:
            self.watchdog.do(lambda: self._ask(self.current, _LONGEST_PAUSE))

    def search(self) -> None:
        """Start looking for the leader, since a call to `current` has failed. Thread-safe."""
        self.watchdog.do(functools.partial(self._on_failure, time.monotonic()))

    def wait_for_leader(
        self, failed: Member, since: float, least: float, most: float, own: Deadline | None
    ) -> None:
        """Wait before a resend, for at most `most` seconds.

        It returns as soon as another member than `failed` leads. Otherwise it waits `least`
        seconds, and then until `failed` has answered as the leader to a question sent after
        `since`.
        """

        def is_over() -> bool:
            has_given_up = self.watchdog.stopped or (own is not None and not own.left())
            return self.current is not failed or has_given_up

        if own:
            most = min(most, own.left())
        self._changes.wait_for(is_over, min(least, most))
        self._changes.wait_for(lambda: self._led_at >= since or is_over(), most - least)

    def ask_standbys(self) -> None:
        for member in self.known:
            is_due = time.monotonic() - member.answered_at >= _TICK_SECONDS
            if is_due and member is not self.current:
                self._ask(member, _SHORTEST_PATIENCE)

    def tick(self, now: float) -> None:
        self._ask_those_due()

    def _become_pair(self) -> None:
        self.is_pair = True
        self.watchdog.tick_at_least_every(_TICK_SECONDS)
        self.watchdog.watched.add(weakref.ref(self))

    def _learn_peer(self, address: str) -> None:
        if not address or len(self.listed) > 1:
            return
        try:
            address = str(read_address("its peer", address))
            if all(member.address != address for member in self.known):
                self.add_peer(Member(address, self.settings, self.watchdog))
        except InvalidArgument as error:
            _logger.warning("cannot follow a failover of %s: %s", self.current.address, error)

    def _follow(self, leader: Member) -> None:
        old = self.current
        if leader is not old:
            self.current = leader
            _logger.info("%s leads in term %d, not %s", leader.address, self.term, old.address)
            old.streams.reconnect()  # A leader that is paused still holds its sockets.

    def _is_searching(self, now: float) -> bool:
        return self._failed_at > max(self._led_at, now - _SEARCH_SECONDS)

    def _on_failure(self, at: float) -> None:
        if not self._is_searching(at):
            self._trouble_began = at
        self._failed_at = max(self._failed_at, at)
        self._ask_those_due()

    def _ask_those_due(self) -> None:
        """Ask the members whose backoff has passed, and set an alarm for the next."""
        now = time.monotonic()
        silent_since = self._check_pending()
        if self._is_searching(now):
            members = self.known
            began = self._trouble_began
            shortest = _SHORTEST_PAUSE
        else:
            members = [member for member in self.known if member is not self.current]
            began = silent_since + SILENCE_SECONDS
            shortest = SILENCE_SECONDS
        pause = min(max(_PAUSE_SHARE * (now - began), shortest), _LONGEST_PAUSE)
        next_due = math.inf
        for member in members:
            due = max(began, member.answered_at + pause)
            if due <= now:
                self._ask(member, max((now - began) / 2, _SHORTEST_PATIENCE))
            elif not member.is_being_asked:
                next_due = min(next_due, due)
        if next_due < now + self.watchdog.period:
            self._alarm.at = next_due
            self.watchdog.set_alarm(self._alarm, self._ask_those_due)

    def _check_pending(self) -> float:
        """Interrupt the calls to former leaders. Returns when the oldest other call was sent."""
        oldest = math.inf
        for reference, sent_at in self.pending.copy().items():
            call = reference()
            if call and call.member is self.current:
                oldest = min(oldest, sent_at)
                continue
            self.pending.pop(reference, None)
            if call:
                call.interrupt()
        return oldest

    def _ask(self, member: Member, patience: float) -> None:
        if member.is_being_asked:
            return
        member.is_being_asked = True
        on_answer = functools.partial(self._on_answer, member, time.monotonic())
        member.channel.ask_then(
            "Describe",
            standing_request(self.addressee),
            min(patience, 2 * _LONGEST_PAUSE),
            lambda answer: self.watchdog.do(functools.partial(on_answer, answer)),
        )

    def _on_answer(self, member: Member, asked_at: float, answer: bytes | Ended) -> None:
        member.is_being_asked = False
        old = self.current
        if isinstance(answer, Ended):
            self._on_no_answer(member, "" if answer.is_silence else answer.details)
        else:
            try:
                self.hear(member, self._standing_in(answer), asked_at)
            except InvalidArgument as error:
                self._on_no_answer(member, str(error))
        if self.is_pair:
            self._ask_those_due()
        if self.current is not old:
            self._ask_other_shards()

    def _standing_in(self, data: bytes) -> pb.Standing:
        answer = read_description("the server", data)
        if self.addressee.shards and not are_of_one_shard(self.addressee, answer):
            raise InvalidArgument("a member of another shard or cluster is there")
        return answer.standing

    def _on_no_answer(self, member: Member, fault: str) -> None:
        member.record(None, fault)
        if member is not self.current or (self.is_pair and "failed to connect" in fault):
            # A new channel skips gRPC's reconnect backoff, and resolves the address again.
            member.streams.reconnect()

    def _ask_other_shards(self) -> None:
        """After one failover, look for others at once.

        A lost machine often held several leaders, and a call that goes shard by shard would
        otherwise detect them one after another.
        """
        for reference in self.watchdog.watched.copy():
            if isinstance(other := reference(), Members):
                other.ask_standbys()
