"""Connecting: which shard is at each of the user's addresses.

All are asked at once, since any may be a member that is down. The roll call ends when all have
answered, or soon after the silent ones can be taken for the other members of shards that did.
Such a member joins its shard if its peer names it. Otherwise, as behind a proxy, it is a
`Latecomer`, which is asked until it tells.

Invariant: each address ends up with one shard, or as a latecomer, or in an error.
"""

import contextlib
import functools
import logging
import math
import queue
import time
import weakref
from collections.abc import Sequence

from embank.rpc.channel import Ended
from embank.rpc.connection import Connection
from embank.rpc.member import Member, forwards, read_description, standing_request
from embank.rpc.members import SILENCE_SECONDS, Members
from embank.rpc.outage import RETRY_SECONDS, Outage
from embank.rpc.roster import are_of_one_shard, are_partners, is_replica
from embank.rpc.settings import Settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument, Unavailable
from embank_protos.v1 import shard_pb2 as pb

_LATECOMER_SECONDS = 1.0
_logger = logging.getLogger(__name__)


class _Candidate:
    """One address. `peers` are where a pickle says that its other member is."""

    def __init__(self, address: str, settings: Settings, watchdog: Watchdog) -> None:
        self.member = Member(address, settings, watchdog)
        self.connection = Connection(Members(self.member, settings, watchdog))
        self.outage = Outage(self.connection.label, self.connection.members)
        self.peers: list[_Candidate] = []
        self.answer: pb.DescribeResponse | None = None
        self.is_down = False
        self.ask_at = 0.0  # Infinite while a question is open.

    @property
    def identity(self) -> pb.DescribeResponse | None:
        """Its own answer, or else a peer's."""
        return next((each.answer for each in (self, *self.peers) if each.answer), None)


class RollCall:
    """Making one waits for the answers, or raises the error of the first address that it needs.

    Attributes:
        connections: One for each shard that was found, or more if a shard is listed twice.
        answers: The best answer for each connection. It is a whole one if that member serves.
        latecomers: The members whose shard is not known.
    """

    def __init__(self, settings: Settings, watchdog: Watchdog, follows_moves: bool) -> None:
        """With `follows_moves`, it ends as soon as one shard says that the tables have moved."""
        self._watchdog = watchdog
        self._follows_moves = follows_moves
        self._deadline = watchdog.time + watchdog.period + settings.timeout
        self._listed = [_Candidate(address, settings, watchdog) for address in settings.addresses]
        for candidate in self._listed:
            peers = settings.peers.get(candidate.member.address, ())
            candidate.peers = [_Candidate(peer, settings, watchdog) for peer in peers]
        self._all = [each for listed in self._listed for each in (listed, *listed.peers)]
        # An answer, or `None` when the address is worth asking again.
        self._news: queue.SimpleQueue[tuple[_Candidate, bytes | Ended | None]] = queue.SimpleQueue()
        self.connections: list[Connection] = []
        self.answers: list[pb.DescribeResponse] = []
        self.latecomers: list[Member] = []
        self._wait_for_answers()
        self._form_shards()

    def _wait_for_answers(self) -> None:
        enough_since = math.inf
        while silent := [each for each in self._listed if not each.answer]:
            if self._watchdog.stopped:
                raise Unavailable("the client is closed")
            if self._news.empty():
                is_late = self._watchdog.time + RETRY_SECONDS >= self._deadline
                if needed := self._first_needed():
                    if is_late:
                        raise needed.outage.error()
                else:
                    enough_since = min(enough_since, time.monotonic())
                    has_waited = time.monotonic() - enough_since >= SILENCE_SECONDS
                    if is_late or has_waited or all(each.is_down for each in silent):
                        return
                self._ask_those_due()
            with contextlib.suppress(queue.Empty):
                self._on_news(*self._news.get(timeout=RETRY_SECONDS))

    def _first_needed(self) -> _Candidate | None:
        """The first silent address that must answer, since it may be a shard not yet found."""
        answers = [identity for each in self._listed if (identity := each.identity)]
        if self._follows_moves and any(map(forwards, answers)):
            return None
        named = {answer.standing.peer for answer in answers}
        unknown = [
            each for each in self._listed if not each.identity and each.member.address not in named
        ]
        if not unknown:
            return None
        shards = {answer.shard for answer in answers}
        pairs = {answer.shard for answer in answers if answer.standing.peer}
        is_whole = answers and len(shards) == answers[0].shards
        has_room = len(self._listed) <= len(shards) + len(pairs)
        return None if is_whole and has_room else unknown[0]

    def _ask_those_due(self) -> None:
        seconds = max(self._deadline - self._watchdog.time, 1.0)
        now = time.monotonic()
        for each in self._all:
            if each.ask_at <= now:
                each.ask_at = math.inf
                # The call does not use wait_for_ready, which would hide why connecting fails.
                tell = functools.partial(self._tell, each)
                each.member.channel.ask_then("Describe", standing_request(), seconds, tell)

    def _tell(self, candidate: _Candidate, news: bytes | Ended | None) -> None:
        self._news.put((candidate, news))

    def _on_news(self, candidate: _Candidate, news: bytes | Ended | None) -> None:
        try:
            if news is None:
                candidate.ask_at = time.monotonic() + RETRY_SECONDS
            elif isinstance(news, Ended):
                self._on_failure(candidate, news)
            else:
                candidate.answer = read_description(candidate.connection.label, news)
        except Error:
            # A peer's address from a pickle may be stale, so its errors are ignored.
            if candidate in self._listed:
                raise

    def _on_failure(self, candidate: _Candidate, failure: Ended) -> None:
        outage = candidate.outage
        is_tls_at_fault = outage.check_handshake(failure, candidate.member, self._deadline)
        outage.note(failure, candidate.member)
        candidate.is_down = not is_tls_at_fault
        if is_tls_at_fault:
            candidate.ask_at = time.monotonic() + RETRY_SECONDS
        else:
            candidate.member.channel.ask_then(
                "Probe", b"", 1.0, lambda _: self._tell(candidate, None), wait_for_ready=True
            )

    def _form_shards(self) -> None:
        """Group the addresses that answered into one connection for each shard."""
        for each in self._all:
            if not each.answer:
                each.member.streams.reconnect()  # Cancels the `Describe` in flight.
        alone: dict[int, int] = {}  # By shard: the place of a connection that has one address.
        for each in self._listed:
            if not (answer := each.identity):
                continue
            place = alone.get(answer.shard)
            if place is not None and are_partners(self.answers[place], answer):
                del alone[answer.shard]
                self.connections[place].members.add_listed(each.member)
            else:
                alone[answer.shard] = len(self.connections)
                self.connections.append(each.connection)
                self.answers.append(answer)
                for peer in each.peers:
                    each.connection.members.add_peer(peer.member)
        self._place_the_silent(alone)
        self._find_leaders()

    def _place_the_silent(self, alone: dict[int, int]) -> None:
        """Give each silent address to the shard that names it as its peer, or to `latecomers`."""
        by_peer = {self.answers[place].standing.peer: place for place in alone.values()}
        for each in self._listed:
            if each.identity:
                continue
            if (place := by_peer.pop(each.member.address, None)) is None:
                self.latecomers.append(each.member)
            else:
                self.connections[place].members.add_listed(each.member)

    def _find_leaders(self) -> None:
        answers = {each.member: each.answer for each in self._all if each.answer}
        for place, connection in enumerate(self.connections):
            members = connection.members
            first = self.answers[place]
            for member in members.known:
                if (answer := answers.get(member)) and are_of_one_shard(first, answer):
                    members.hear(member, answer.standing)
            self.answers[place] = answers.get(members.current, first)


class Latecomer:
    """Asks a listed member that has not answered yet, and then gives it to its shard."""

    def __init__(self, member: Member, connections: Sequence[Connection]) -> None:
        self._member = member
        self._connections = connections
        self._watchdog = connections[0].watchdog
        self._ask_at = 0.0
        self._watchdog.watched.add(weakref.ref(self))

    def tick(self, now: float) -> None:
        if time.monotonic() >= self._ask_at:
            self._ask_at = math.inf
            self._member.channel.ask_then(
                "Describe",
                standing_request(),
                2 * _LATECOMER_SECONDS,
                lambda answer: self._watchdog.do(functools.partial(self._on_answer, answer)),
            )

    def _on_answer(self, data: bytes | Ended) -> None:
        member = self._member
        if isinstance(data, Ended):
            member.streams.reconnect()
            self._ask_at = time.monotonic() + _LATECOMER_SECONDS
            return
        with contextlib.suppress(InvalidArgument, IndexError):
            answer = read_description(member.address, data)
            members = self._connections[answer.shard].members
            if not is_replica(answer) and are_of_one_shard(members.addressee, answer):
                members.add_listed(member)
                members.hear(member, answer.standing)
                return
        _logger.warning("%s is no member of this cluster's shards, and is not used", member.address)
