"""The leader's calls to its peer, on a thread of their own. Each acknowledged one is a lease."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from embank_kernels.errors import Error
from embank_protos.v1 import members_pb2 as pb
from embank_server.members import clock
from embank_server.members.identity import Identity
from embank_server.members.link import Link

_MOST_SECONDS = 0.1
_BEATS_A_LEASE = 10


class Beat(NamedTuple):
    """A heartbeat that was answered."""

    sent_at: float
    response: pb.HeartbeatResponse

    @property
    def peer(self) -> pb.Greeting:
        return self.response.greeting

    @property
    def lease_seconds(self) -> float:
        return clock.LEASE_SHARE * self.peer.member.failover_after

    @property
    def lease_end(self) -> float:
        return self.sent_at + self.lease_seconds if self.response.acknowledged else 0.0


class Heartbeats:
    """`request` gives each heartbeat, and `on_beat` hears of each answer."""

    def __init__(
        self,
        identity: Identity,
        link: Link,
        request: Callable[[], pb.HeartbeatRequest],
        on_beat: Callable[[Beat], None],
    ) -> None:
        self._identity = identity
        self._link = link
        self._request = request
        self._on_beat = on_beat
        self._stopped = False
        self._due = threading.Event()
        self.last: Beat | None = None
        self.failure: str | None = "it has not been asked yet"  # Of the latest heartbeat.
        self._thread = threading.Thread(target=self._run, name="embank-heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send_now(self) -> None:
        self._due.set()

    def reaches(self, member: pb.Member) -> bool:
        """Whether this process is the peer. One that has just started gets a moment to answer."""
        deadline = clock.now() + self._identity.config.failover_after
        while not (self.last and self.last.peer.member.process == member.process):
            if self._stopped or clock.now() > deadline:
                return False
            time.sleep(clock.TICK_SECONDS)
        return True

    def stop(self) -> None:
        """Send no more. A heartbeat that is under way may still arrive."""
        self._stopped = True
        self._due.set()

    def _run(self) -> None:
        lease = clock.LEASE_SHARE * self._identity.config.failover_after
        while not self._stopped:
            self._due.clear()
            sent_at = clock.now()
            try:
                beat = Beat(sent_at, self._link.heartbeat(self._request(), lease))
                self._identity.check_same_shard(beat.peer)
            except Error as error:
                self.failure = str(error)
            else:
                lease = beat.lease_seconds or lease
                self.last = beat
                self.failure = None
                self._on_beat(beat)
            self._due.wait(sent_at + min(_MOST_SECONDS, lease / _BEATS_A_LEASE) - clock.now())
