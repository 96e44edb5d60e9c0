"""The role of a member that has a peer.

At any time it is either a `Leader` or a `Candidate`. One thread, the member's *loop*, ticks that
part and replaces it. Handlers of calls only read the part, or queue a command for the loop and wait
for its result.

Invariant: only the loop changes the part or calls the arbiter.
"""

import concurrent.futures
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from embank_kernels.errors import Error, Internal, InvalidArgument, Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.arbiters.base import Arbiter
from embank_server.members import clock
from embank_server.members.candidate import Candidate
from embank_server.members.feed import Feed
from embank_server.members.feeding import Feeding
from embank_server.members.gate import Gate, Hold
from embank_server.members.identity import Identity
from embank_server.members.leader import Deposed, Leader
from embank_server.members.link import Link, Plea
from embank_server.members.promise import Promise
from embank_server.members.register import Register
from embank_server.state.claims import StillWanted

T = TypeVar("T")
_PLEA_SECONDS = 10.0
_LEAVE_SECONDS = 2.0
_logger = logging.getLogger(__name__)


class Paired(Feeding):
    def __init__(self, identity: Identity, link: Link, arbiter: Arbiter | None) -> None:
        super().__init__(identity)
        identity.shard.stop_leading()
        identity.acquaintance.set(is_copy=True)
        self._link = link
        failover_after = identity.config.failover_after
        self._register = Register(arbiter, identity.counts, failover_after) if arbiter else None
        self._promise = Promise()
        self._part: Leader | Candidate = Candidate(identity, link, self._register, self._promise)
        self._named_at = -float("inf")  # When a heartbeat last said that this is the standby.
        self._commands = queue.SimpleQueue[Callable[[], None] | None]()
        self._is_stopping = False
        self._failure: Error | None = None
        self._thread = threading.Thread(target=self._run, name="embank-member", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def step_aside(self) -> None:
        self._is_stopping = True
        try:
            self._on_the_loop(self._step_aside)
        except Error as error:
            _logger.warning("stopping without the peer's consent: %s", error)

    def close(self) -> None:
        self._commands.put(None)
        if self._thread.is_alive():
            self._thread.join()
        if isinstance(self._part, Leader):
            self._part.end("the shard is stopping")
        else:
            self._part.stop_following()
        self._link.close()

    def check_alive(self) -> None:
        if self._failure:
            raise self._failure

    def standing(self) -> shard_pb2.Standing:
        part = self._part
        standing = shard_pb2.Standing(term=self._identity.term, peer=self._link.address)
        if isinstance(part, Leader):
            standing.role = shard_pb2.ROLE_LEADER
            standing.serves = part.gate.hold is not Hold.ALL
            standing.in_sync = part.in_sync
            standing.note = part.note
            standing.replicas.extend(self._replicas.described())
        else:
            standing.role = shard_pb2.ROLE_STANDBY
            standing.in_sync = self._is_in_sync()
            standing.note = "" if standing.in_sync else part.note
        return standing

    def is_ready(self) -> bool:
        part = self._part
        if isinstance(part, Leader):
            return part.gate.hold is not Hold.ALL
        # A rollout gives the old member its --peer only once the new one is ready.
        return self._is_in_sync() or part.is_peer_single

    def admit(self, seen: shard_pb2.Mark, is_change: bool) -> Gate:
        leader = self._leader()
        if leader.gate.hold is Hold.ALL:
            raise Unavailable(leader.note)
        return leader.gate

    def check_serving(self) -> None:
        self._leader()

    def greeting(self) -> pb.Greeting:
        part = self._part
        follows = isinstance(part, Candidate) and part.follower is not None
        return self._identity.greeting(leads=isinstance(part, Leader), follows=follows)

    def replicate(
        self, first: pb.FeedRequest, requests: Iterator[pb.FeedRequest], wanted: StillWanted
    ) -> Iterator[bytes]:
        return self._replicate(self._leader().gate, first, requests, wanted)

    def follow(
        self, first: pb.FeedRequest, requests: Iterator[pb.FeedRequest], wanted: StillWanted
    ) -> Iterator[bytes]:
        return self._leader().feed(first, requests, wanted)

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        identity = self._identity
        leader = request.leader
        part = self._part
        identity.check_same_shard(leader)
        response = pb.HeartbeatResponse(greeting=self.greeting())
        if isinstance(part, Leader) or identity.is_of_earlier_term(leader):
            response.note = f"it is in term {identity.term}"
            return response
        response.acknowledged = self._promise.renew()
        response.note = part.note
        if follower := part.follower:
            response.busy = follower.is_busy()
        is_named = response.acknowledged and request.standby == identity.member.process
        self._named_at = clock.now() if is_named else -float("inf")
        shares_history = leader.lineage == identity.lineage
        if shares_history and request.replicas != identity.acquaintance.known.replicas:
            self._replicas.adopt(request.replicas)
        return response

    def answer(self, plea: Plea, member: pb.Member) -> None:
        if self._is_stopping:  # Its loop may be waiting for the one who asks.
            raise Unavailable("it is stopping")
        acts: dict[Plea, Callable[[pb.Member], None]] = {
            "HandOver": self._hand_over,
            "TakeOver": self._take_over,
            "Leave": self._let_leave,
        }
        self._on_the_loop(lambda: acts[plea](member))

    def promote(self, force: bool) -> str:
        peer = self._link.address
        if isinstance(self._part, Leader):
            return self._on_the_loop(lambda: self._go_alone(force))
        if self._is_in_sync():
            # Not on the loop, which must be free for the leader's TakeOver.
            try:
                self._link.ask("HandOver", self._identity.member, _PLEA_SECONDS)
            except Unavailable as error:
                if not force:
                    raise Unavailable(
                        f"{peer} did not hand over: {error}. If you have stopped it, and it stays "
                        "stopped, give --force"
                    ) from None
            else:
                return f"{peer} has handed over. Nothing was lost."
        if not force:
            raise InvalidArgument(
                f"it is not in sync with a leader that could hand over: {self._part.note}. If you "
                f"have stopped {peer}, and it stays stopped, give --force"
            )
        return self._on_the_loop(self._force)

    def _run(self) -> None:
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    if (command := self._commands.get(timeout=clock.TICK_SECONDS)) is None:
                        return
                    command()
                self._tick()
        except Exception as error:  # Such as a term that cannot be written. The peer takes over.
            _logger.exception("the member cannot go on")
            self._failure = Internal(f"the member cannot go on: {error}")

    def _tick(self) -> None:
        part = self._part
        if isinstance(part, Leader):
            self._tick_as_leader(part)
        elif not self._identity.disk.is_sound and not part.follower:
            self._failure = Internal("its state is not that of its log, so it must be restarted")
        elif not self._is_stopping and part.tick():
            self._lead(is_sole=False)

    def _tick_as_leader(self, leader: Leader) -> None:
        try:
            leader.tick()
        except Deposed as deposed:
            self._step_down(leader, deposed)
            return
        if leader.in_sync and not self._identity.disk.is_sound:
            with contextlib.suppress(Error):
                self._hand_over(None)

    def _lead(self, is_sole: bool) -> None:
        self._named_at = -float("inf")
        self._part = Leader(self._identity, self._link, self._register, is_sole)

    def _step_down(self, leader: Leader, deposed: Deposed) -> None:
        _logger.warning("no longer leading: %s", deposed)
        leader.end(f"this member no longer leads: {deposed}")
        self._become_candidate()
        self._replicas.cut_all("this member no longer leads")

    def _become_candidate(self) -> None:
        self._promise.begin_anew()
        self._part = Candidate(self._identity, self._link, self._register, self._promise)

    def _hand_over(self, to: pb.Member | None) -> None:
        leader = self._leader()
        standby = leader.standby
        if not (standby and leader.in_sync) or (to and to.process != standby.member.process):
            raise Unavailable("its standby is not in sync")
        leader.close(f"this member has handed over to {self._link.address}")
        self._become_candidate()
        try:
            leader.hand_over()
        finally:
            self._replicas.cut_all("this member no longer leads")

    def _take_over(self, leader: pb.Member) -> None:
        if isinstance(self._part, Candidate):
            self._part.take_over(leader)
            self._lead(is_sole=True)

    def _let_leave(self, member: pb.Member) -> None:
        self._leader().let_leave(member)

    def _go_alone(self, force: bool) -> str:
        leader = self._leader()
        if leader.in_sync:
            return "It leads already, and its standby is in sync."
        leader.go_alone(force)
        return f"It goes on alone, with one copy of the data, until {self._link.address} is back."

    def _force(self) -> str:
        if isinstance(self._part, Leader):
            return "It has taken over by itself meanwhile."
        losses = self._part.force()
        self._lead(is_sole=True)
        self._leader().gate.lift_hold()
        return losses

    def _step_aside(self) -> None:
        if isinstance(self._part, Leader):
            if self._part.in_sync:
                self._hand_over(None)
        elif self._part.follower:
            self._link.ask("Leave", self._identity.member, _LEAVE_SECONDS)

    def _on_the_loop(self, work: Callable[[], T]) -> T:
        """Run `work` on the member's loop, and wait for its result."""
        future = concurrent.futures.Future[Any]()

        def command() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(work())
            except Deposed as deposed:
                self._step_down(self._leader(), deposed)
                future.set_exception(Unavailable(f"it no longer leads: {deposed}"))
            except Error as error:
                future.set_exception(error)

        self._commands.put(command)
        while self._thread.is_alive() or future.done():
            with contextlib.suppress(concurrent.futures.TimeoutError):
                result: T = future.result(clock.TICK_SECONDS)
                return result
        raise Unavailable("the member has stopped")

    def _leader(self) -> Leader:
        part = self._part
        if not isinstance(part, Leader):
            said = f"its leader is {self._link.address}" if self._is_in_sync() else part.note
            raise Unavailable(f"this member does not lead: {said}")
        return part

    def _is_in_sync(self) -> bool:
        return clock.now() - self._named_at < self._identity.config.failover_after

    def _followers(self) -> list[tuple[str, Feed | None]]:
        standby = (f"the standby {self._link.address}", self._leader().standby_feed)
        return [standby, *super()._followers()]
