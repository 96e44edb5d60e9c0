"""The role of a read-only copy. It follows whichever member leads, and nobody waits for it.

Its lag is timed from its own question: the leader's answer held all that was acknowledged when the
question arrived, so no clock of another machine is trusted.
"""

import math
import threading
import time

from embank_kernels.errors import Error, Internal, InvalidArgument, PermissionDenied, Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.members import clock
from embank_server.members.follower import Follower
from embank_server.members.gate import Gate
from embank_server.members.identity import Identity
from embank_server.members.link import Connect, Link
from embank_server.members.notes import Notes
from embank_server.members.retries import Retries
from embank_server.members.role import Role

_LOOK_SECONDS = 0.1
_GREETING_SECONDS = 1.0
_QUIET_SECONDS = 0.75  # After so much silence it looks for another leader,
_SILENT_SECONDS = 10.0  # and after so much it asks the same one anew.
_CATCH_UP_SECONDS = 1.0


class Replica(Role):
    def __init__(self, identity: Identity, connect: Connect) -> None:
        identity.shard.stop_leading()
        identity.acquaintance.set(is_copy=True)
        self._identity = identity
        self.counts = identity.counts
        self._connect = connect
        self._links = {str(one): connect(str(one)) for one in identity.config.replica_of or ()}
        self._members: set[str] = set()  # The addresses at which its own shard has answered.
        self._gate = Gate()  # It is closed when the state is replaced.
        self._current_at = -math.inf
        self._follower: Follower | None = None
        self._retries = Retries()
        self._notes = Notes()
        self._closing = threading.Event()
        self._failure: Error | None = None
        self._thread = threading.Thread(target=self._run, name="embank-replica", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._follower:
            self._follower.stop()
        for link in self._links.values():
            link.close()

    def check_alive(self) -> None:
        if self._failure:
            raise self._failure

    def standing(self) -> shard_pb2.Standing:
        serves = self.is_ready()
        return shard_pb2.Standing(
            role=shard_pb2.ROLE_REPLICA,
            term=self._identity.term,
            serves=serves,
            lag_seconds=clock.now() - self._current_at,
            note="" if serves else self._note(),
        )

    def is_ready(self) -> bool:
        return clock.now() - self._current_at <= self._identity.config.max_lag

    def admit(self, seen: shard_pb2.Mark, is_change: bool) -> Gate:
        if is_change:
            raise PermissionDenied("this is a replica, which only serves lookups")
        gate = self._gate
        if not self.is_ready():
            limit = self._identity.config.max_lag
            raise Unavailable(f"the replica is over --max-lag {limit:g} s behind: {self._note()}")
        if not self._identity.state.history.includes(seen):
            self._catch_up()
        return gate

    def greeting(self) -> pb.Greeting:
        return self._identity.greeting(follows=True)

    def _has_no_members(self) -> InvalidArgument:
        return InvalidArgument("that is a replica, which nothing can follow")

    def _has_no_peer(self) -> InvalidArgument:
        return InvalidArgument(
            "that is a replica, which never leads; to use its data, start a shard on its folder"
        )

    def _catch_up(self) -> None:
        """Wait for a fresh batch. If a change is still missing then, the leader has lost it too."""
        asked_at = clock.now()
        while self._current_at < asked_at:
            if clock.now() > asked_at + _CATCH_UP_SECONDS:
                raise Unavailable("the replica has yet to get changes that this client has seen")
            time.sleep(clock.TICK_SECONDS)

    def _note(self) -> str:
        follower = self._follower
        is_fed = follower and follower.leader.leads and follower.silent_seconds() < _QUIET_SECONDS
        return follower.note if follower and is_fed else self._notes.latest

    def _run(self) -> None:
        while not self._closing.wait(_LOOK_SECONDS):
            follower = self._follower
            if follower and (
                follower.silent_seconds() > _SILENT_SECONDS or not follower.is_running
            ):
                self._stop(follower)
                self._notes.say(follower.failure or "")
            elif follower and follower.silent_seconds() < _QUIET_SECONDS:
                continue
            if not (self._follower or self._identity.disk.is_sound):
                self._failure = Internal(
                    "its state is not that of its log, so it must be restarted"
                )
                return
            if self._retries.is_due():
                self._follow_the_leader()

    def _follow_the_leader(self) -> None:
        if not (found := self._find_leader()):
            return
        link, leader = found
        if follower := self._follower:
            if follower.leader.member.process == leader.member.process:
                return
            self._stop(follower)
        self._follower = Follower(
            self._identity, link, "Replicate", True, self._on_copy, self._on_current
        )

    def _find_leader(self) -> tuple[Link, pb.Greeting] | None:
        """Greet the known addresses until one leads, starting with its own shard's members."""
        identity = self._identity
        problems = []
        for address in sorted(self._links, key=lambda one: one not in self._members):
            link = self._links[address]
            try:
                greeting = link.greet(_GREETING_SECONDS)
                identity.check_same_shard(greeting)
            except Error as error:
                problems.append(f"{address}: {error}")
                continue
            self._members.add(address)
            if greeting.leads and not identity.is_of_earlier_term(greeting):
                self._learn_of(greeting.peer)
                self._links[address] = self._links.pop(address)
                return link, greeting
            problems.append(f"{address} does not lead")
            self._learn_of(greeting.peer)
        self._notes.say(f"it finds no leader of its shard ({'; '.join(problems[:4])})")
        return None

    def _learn_of(self, peer: str) -> None:
        if peer and peer not in self._links:
            self._links[peer] = self._connect(peer)
            self._members.add(peer)

    def _stop(self, follower: Follower) -> None:
        follower.stop()
        self._follower = None
        self._retries.ended(follower)

    def _on_copy(self) -> None:
        self._current_at = -math.inf
        gate = self._gate
        self._gate = Gate()
        gate.close("the replica is making a full copy")

    def _on_current(self, asked_at: float) -> None:
        self._current_at = asked_at
