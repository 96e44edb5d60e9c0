"""The standby as its leader sees it: whether it still keeps up."""

from embank_protos.v1 import members_pb2 as pb
from embank_server.members import clock
from embank_server.members.feed import Feed
from embank_server.members.heartbeats import Beat

_LEAST_BYTES_A_SECOND = 64 << 20  # A large record gets so much longer.
# The extra wait for a standby that is computing, as when it compiles a rule or fills a new table.
_MOST_BUSY_SECONDS = 60.0


class Standby:
    """A process that the gate waits for. The record may name it."""

    def __init__(self, member: pb.Member, beat: Beat, due: int) -> None:
        self.member = member
        self.due = due  # It holds all that was answered once it has logged this position.
        self.is_recorded = False  # A swap that names it has succeeded.
        self.may_be_recorded = False  # Such a swap has been sent, and may land.
        self.lease_end = beat.lease_end
        self._patience = beat.lease_seconds
        self._busy_at = 0.0
        self._logged = -1
        self._behind_since = clock.now()
        self.dismissal: str | None = None  # Why it must go, whatever its progress.

    def hear(self, beat: Beat) -> None:
        if beat.peer.member.process != self.member.process:
            self.dismissal = "another process answers at its address"
            return
        self.lease_end = max(self.lease_end, beat.lease_end)
        if beat.response.busy:
            self._busy_at = clock.now()

    def fault(self, logged: int, position: int, feed: Feed | None) -> str | None:
        """Why it should be dropped, if it should. `position` is where the leader's log ends."""
        moment = clock.now()
        if logged >= position or logged != self._logged:
            self._logged = logged
            self._behind_since = moment
        if self.dismissal:
            return self.dismissal
        if moment >= self.lease_end:
            return f"it has acknowledged no heartbeat for {self._patience:.2g} s"
        patience = self._patience + (feed.awaited_bytes if feed else 0) / _LEAST_BYTES_A_SECOND
        waited = moment - self._behind_since
        if min(waited, moment - self._busy_at) > patience or waited > patience + _MOST_BUSY_SECONDS:
            return f"it has logged no change for {patience:.2g} s"
        return None
