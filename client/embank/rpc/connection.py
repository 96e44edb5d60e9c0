"""One shard: who it is, what it has been seen to hold, and the member that serves it."""

import contextlib
import functools
import itertools
import os
import time
import weakref

from embank.rpc.channel import Ended, Inbox
from embank.rpc.deadline import CURRENT, Deadline
from embank.rpc.member import Member, read_description
from embank.rpc.members import Members, Pending
from embank.rpc.outage import Outage
from embank.rpc.settings import Settings
from embank.rpc.streams import Streams
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Unavailable
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL


class _Question:
    """A unary call in flight, which a failover or a deadline can interrupt."""

    def __init__(self, member: Member, inbox: Inbox) -> None:
        self.member = member
        self.inbox = inbox

    def interrupt(self) -> None:
        self.inbox.put(Ended("CANCELLED"))


class Connection:
    """The client's state for one shard, which outlasts any of its sockets and leaders."""

    def __init__(self, members: Members) -> None:
        self.members = members
        self.timeout = members.settings.timeout
        self.namespace = members.settings.namespace
        self.watchdog = members.watchdog
        self.name = ""  # Such as "shard 0 of 2". The cluster fills it in once it knows the shard.
        self.seen = (0, 0)  # The position and epoch of the shard's highest mark.
        self._last_epoch = 0
        self._calls = itertools.count(int.from_bytes(os.urandom(7)))

    @classmethod
    def to_process(cls, address: str, settings: Settings, watchdog: Watchdog) -> "Connection":
        """A connection that follows no failover, for commands that ask about one process."""
        members = Members(Member(address, settings, watchdog), settings, watchdog)
        members.follows_the_leader = False
        return cls(members)

    @property
    def addresses(self) -> str:
        return " and ".join(member.address for member in self.members.known)

    @property
    def label(self) -> str:
        return f"{self.name} ({self.addresses})" if self.name else f"the shard at {self.addresses}"

    @property
    def streams(self) -> Streams:
        return self.members.current.streams

    def describe_within(self, request: pb.DescribeRequest, seconds: float) -> pb.DescribeResponse:
        """Call `Describe`, and retry until it is answered or `seconds` have passed.

        They are on the watchdog's clock, which stands still while this process is stopped.
        """
        members = self.members
        request.protocol = PROTOCOL
        request.seen.position, request.seen.epoch = self.seen
        request.to.CopyFrom(members.addressee)
        watchdog = self.watchdog
        deadline = watchdog.time + watchdog.period + seconds
        outage = Outage(self.label, members)
        own = CURRENT.get()
        while True:
            if watchdog.stopped:
                raise Unavailable("the client is closed")
            member = members.current
            timeout = max(deadline - watchdog.time, min(self.timeout, 1.0))
            try:
                # The call does not use wait_for_ready, which would hide why connecting fails.
                inbox = member.channel.ask("Describe", request.SerializeToString(), timeout)
                data = self._receive(_Question(member, inbox), own)
            except Ended as failure:
                # Diagnosing a paused member's handshake would hold up the search for its peer.
                is_tls_at_fault = not members.is_pair and outage.check_handshake(
                    failure, member, deadline
                )
                outage.pause_or_raise(failure, member, deadline, own)
                if not is_tls_at_fault and not members.is_pair:
                    self._wait_until_ready(member, min(1.0, deadline - watchdog.time), own)
            else:
                response = read_description(self.label, data)
                self.note(response.mark)
                if response.standing.peer:
                    watchdog.do(functools.partial(members.hear, member, response.standing))
                return response

    def next_call(self) -> int:
        """A new id for a call, by which `probe` asks about it."""
        return next(self._calls)

    def note(self, mark: pb.Mark) -> None:
        """Record the mark of an answer: the shard's position in its history, and its epoch.

        Requests carry the highest mark, so that a shard which has lost data can tell. A new epoch
        means that the shard has restarted or failed over, so its peer may have changed too.
        """
        epoch = mark.epoch
        if mark.position > self.seen[0]:
            self.seen = (mark.position, epoch)
        if epoch != self._last_epoch:
            if self._last_epoch:
                self.members.refresh()
            self._last_epoch = epoch

    def probe(self, call: int) -> Inbox:
        """Ask whether the shard is working on a call. The `ProbeResponse` comes in the inbox."""
        request = pb.ProbeRequest(call=call).SerializeToString()
        return self.members.current.channel.ask("Probe", request, self.timeout)

    def _wait_until_ready(self, member: Member, seconds: float, own: Deadline | None) -> None:
        with contextlib.suppress(Ended):
            inbox = member.channel.ask("Probe", b"", seconds, wait_for_ready=True)
            self._receive(_Question(member, inbox), own)

    def _receive(self, question: _Question, own: Deadline | None) -> bytes:
        pending: weakref.ref[Pending] = weakref.ref(question)
        try:
            if self.members.is_pair:
                self.members.pending[pending] = time.monotonic()
            if own:
                self.watchdog.set_alarm(own, question.interrupt)
            return question.member.channel.receive(question.inbox)
        finally:
            self.members.pending.pop(pending, None)
            if own:
                self.watchdog.alarms.pop(own, None)
