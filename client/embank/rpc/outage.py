"""The retry policy for a call whose stream broke, and the error when it gives up.

A broken connection and a member that does not serve are retried until the shard has been silent for
the client's timeout. With a standby, the pause before a resend ends when a leader is found. A wrong
shard at the address is retried on a new connection, since DNS may be stale. Any other status is
final.
"""

import math
import time

from embank.rpc.channel import Ended
from embank.rpc.deadline import Deadline
from embank.rpc.http2 import Broken
from embank.rpc.member import Member
from embank.rpc.members import Members
from embank.rpc.tls import handshake_fault
from embank_kernels.errors import (
    DataLoss,
    Error,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    about,
)
from embank_protos.codecs import status
from embank_protos.v1 import shard_pb2 as pb

RETRY_SECONDS = 0.05
_RECONNECT_SECONDS = 0.25
_LONGEST_WAIT_FOR_A_LEADER = 1.0  # Then the request is sent again all the same.
_BROKEN = ("UNAVAILABLE", "INTERNAL", "UNKNOWN")
_FROM_A_PROXY = "http2 header with status"  # How gRPC reports an answer that is plain HTTP.
_TOO_LARGE = f"{_FROM_A_PROXY}: 413"
_MOST_REFUSALS = 3
WRONG_SHARD = pb.Reason.Name(pb.REASON_WRONG_SHARD)
NOT_SERVING = pb.Reason.Name(pb.REASON_UNAVAILABLE)
_MOVED = pb.Reason.Name(pb.REASON_MOVED)


class OtherCluster(DataLoss, Unavailable):
    """A shard of another cluster answers. Nobody can tell whether ours is lost or elsewhere."""


class Outage:
    """The failures of one call."""

    def __init__(self, label: str, members: Members) -> None:
        self._label = label
        self._members = members
        self._timeout = members.settings.timeout
        self._watchdog = members.watchdog
        self._last = Ended("CANCELLED")  # The last failure that gave a reason.
        self._handshake_fault: str | None = None
        self._refusals = 0
        self._first_wrong_deadline = math.inf
        self._last_wrong_answer = -math.inf

    def pause_or_raise(
        self, failure: Broken, member: Member, deadline: float, own: Deadline | None
    ) -> None:
        """Sleep before the resend, or raise if there must be none.

        `member` had the call. `deadline` ends the silence, on the watchdog's clock, and `own` ends
        the call.
        """
        members = self._members
        failed_at = time.monotonic()
        if members.is_pair and member is members.current:
            members.search()  # Also if `own` has passed, or short lookups would never move on.
        # Before `note`: a stream that the call's own deadline cancelled says nothing about the
        # others.
        self._check(own)
        self.note(failure, member)
        if self._watchdog.stopped:
            raise Unavailable("the client is closed") from None
        if member is not members.current:
            return
        pause = RETRY_SECONDS
        if failure is self._last and self._last.reason == WRONG_SHARD:
            member.streams.reconnect()
            deadline = self._deadline_despite_probes(deadline)
            pause = min(_RECONNECT_SECONDS, self._timeout / 4)
        elif failure is self._last and self._last.reason == NOT_SERVING and not members.is_pair:
            members.refresh(unless_within=1.0)
        if self._watchdog.time + RETRY_SECONDS >= deadline:
            raise self.error() from None
        if members.is_pair:
            most = min(_LONGEST_WAIT_FOR_A_LEADER, deadline - self._watchdog.time)
            members.wait_for_leader(member, failed_at, pause, most, own)
        else:
            time.sleep(min(pause, own.left()) if own else pause)
        self._check(own)

    def note(self, failure: Broken, member: Member) -> None:
        """Record a failure, and raise if resending cannot help."""
        if not isinstance(failure, Ended):
            # What broke a direct stream has most likely broken the others, though they may not
            # know yet, and each would cost a call the time to find out.
            member.streams.close_idle_direct()
        elif _TOO_LARGE in failure.details:
            self._on_too_large(member)
        elif failure.reason == _MOVED:
            raise about(self._label, status.Moved(failure.details)) from None
        elif failure.code in _BROKEN:
            self._last = failure
        elif not failure.is_silence:
            raise about(self._label, status.from_code(failure.code, failure.details)) from None

    def check_handshake(self, failure: Ended, member: Member, deadline: float) -> bool:
        """Return whether a TLS handshake is why the client could not connect.

        A shard that is stopping also breaks a handshake, so this raises `Unauthenticated` only when
        the same fault repeats, or the time is up.
        """
        last = self._handshake_fault
        fault = handshake_fault(member.address, self._members.settings.tls, failure.details)
        if fault and (fault == last or self._watchdog.time >= deadline - RETRY_SECONDS):
            raise Unauthenticated(f"{self._label}: {fault}") from None
        self._handshake_fault = fault
        return fault is not None

    def _check(self, own: Deadline | None) -> None:
        if own and not own.left():
            why = self._members.report() or self._last.details
            raise own.error(f"{self._label} gave no answer", why) from None

    def _deadline_despite_probes(self, deadline: float) -> float:
        """The deadline as it was at the first refusal by a wrong shard.

        While that shard refuses a call, it also tells probes that it is working on it, which would
        extend the deadline for ever.
        """
        now = self._watchdog.time
        if now - self._last_wrong_answer > self._timeout:
            self._first_wrong_deadline = deadline
        self._last_wrong_answer = now
        return min(deadline, self._first_wrong_deadline)

    def _on_too_large(self, member: Member) -> None:
        """A proxy may count all the requests of a stream as one body, so try a new stream."""
        self._refusals += 1
        if self._refusals >= _MOST_REFUSALS:
            raise ResourceExhausted(
                f"{self._label}: a proxy in front of it refused the request as too large (HTTP "
                "413). Lift the proxy's limit, in nginx with `client_max_body_size 0`; see "
                "docs/proxies.md"
            ) from None
        member.streams.close_idle()

    def error(self) -> Error:
        """The error for a call whose timeout has passed, from its last failure."""
        said = self._last.details
        silent = f"{self._label} gave no answer in {self._timeout:g} s"
        if _FROM_A_PROXY in said:
            return Unavailable(
                f"{silent}, but a proxy in front of it did ({said}). If the shard is down, pass "
                "connect(timeout=...) to wait longer. If it is up, see docs/proxies.md"
            )
        if self._last.reason != WRONG_SHARD:
            why = f" ({said})" if said else ""
            if report := self._members.report():
                why = f": {report}" if self._last.reason != NOT_SERVING else f"{why}: {report}"
            return Unavailable(f"{silent}{why}; pass connect(timeout=...) to wait longer")
        if "another cluster" in said:
            return OtherCluster(
                f"{silent}: {said}, and has applied nothing. Either the address leads to the wrong "
                "server, or the shard has lost its data: it came back empty, and another client "
                "has begun a new cluster on it. In that case connect again, and load a checkpoint"
            )
        return Unavailable(
            f"{silent}: {said}, and has applied nothing. Check where the address leads, and the "
            "server's --shard and --shards. If the shards have changed places, connect again"
        )
