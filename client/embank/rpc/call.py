"""One request to one shard, resent until it is answered or the shard has been silent too long.

The caller blocks on its own stream, with no timeout of its own. The watchdog's thread keeps the
deadline through `tick`. After a fifth of the timeout without word, it sends a `Probe` that asks
whether the shard is working on this call. A yes extends the deadline, as does each further frame of
the answer. At the deadline it cancels the stream, which wakes the caller. So the timeout bounds
silence, and not the length of a call. A `Deadline` bounds that, by an alarm that also cancels.

When a stream breaks, the request is sent again, through grpcio, which waits for a shard that is
down and can tell why a stream failed. `outage.py` decides when to give up. If the shard has
a standby, `members.py` looks for the leader meanwhile, and each send goes to the one last found.

Invariant: a request is resent unchanged, which is safe because lookups change nothing and changes
are numbered. A stream is reused only after its whole answer has been read.
"""

import contextlib
import time
import weakref
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from embank.rpc.channel import Ended, Inbox
from embank.rpc.connection import Connection
from embank.rpc.deadline import Deadline
from embank.rpc.direct import DirectStream
from embank.rpc.http2 import Broken
from embank.rpc.outage import NOT_SERVING, WRONG_SHARD, Outage
from embank.rpc.streams import Stream
from embank.rpc.watchdog import Watched
from embank_kernels.errors import about
from embank_protos.codecs import status
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import assemble, parse
from embank_protos.wire.grpc_options import PROTOCOL, SERVICE
from embank_protos.wire.payload import PayloadReader, PayloadWriter


class Method(NamedTuple):
    path: str
    response: Any


LOOKUP = Method(f"/{SERVICE}/LookupStream", pb.LookupResponse)
CHANGE = Method(f"/{SERVICE}/ChangeStream", pb.ChangeResponse)
SOFTMAX = Method(f"/{SERVICE}/SoftmaxStream", pb.SoftmaxResponse)
# After these failures the shard holds the change, so the mark in its answer counts.
_WITH_A_MARK = (pb.REASON_STEP_TIMEOUT, pb.REASON_DROPPED_MEANWHILE, pb.REASON_MEMBER_MISSING)


class Reply(NamedTuple):
    response: Any
    payload: PayloadReader


class Call:
    """A request that has been sent. It is sent again, unchanged, whenever its stream breaks."""

    def __init__(
        self, connection: Connection, method: Method, request: Any, payload: PayloadWriter
    ) -> None:
        request.call = connection.next_call()
        request.protocol = PROTOCOL
        request.seen.position, request.seen.epoch = connection.seen
        request.to.CopyFrom(connection.members.addressee)
        self.member = connection.members.current
        self._connection = connection
        self._method = method
        self._request = request
        self._payload = payload
        self._stream: Stream | None = None
        self._probe: Inbox | None = None
        self._deadline = 0.0
        self._next_probe = 0.0
        self.sends = 0
        try:
            self._send()
        except BaseException:
            self.cancel()
            raise

    @property
    def label(self) -> str:
        return self._connection.label

    def reply(self, timeout: float, deadline: Deadline | None = None) -> Reply:
        """Wait for the answer, through at most `timeout` seconds without word from the shard."""
        connection = self._connection
        watchdog = connection.watchdog
        self._extend_deadline(timeout)
        watched: weakref.ref[Watched] = weakref.ref(self)
        outage = None
        try:
            watchdog.watched.add(watched)
            while True:
                if deadline:
                    watchdog.set_alarm(deadline, self.interrupt)
                try:
                    return self._receive()
                except Broken as failure:
                    self.cancel()
                    outage = outage or Outage(connection.label, connection.members)
                    outage.pause_or_raise(failure, self.member, self._deadline, deadline)
                if self.member is not connection.members.current:
                    self._extend_deadline(connection.timeout)  # A new leader has answered.
                self._send()
        finally:
            watchdog.watched.discard(watched)
            if deadline:
                watchdog.alarms.pop(deadline, None)
            self.cancel()

    def cancel(self) -> None:
        """Close the stream. Does nothing once the answer has been read."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()
        if pending := self._connection.members.pending:
            pending.pop(weakref.ref(self), None)

    def tick(self, now: float) -> None:
        """On the watchdog's thread: probe a silent call, and cancel it at its deadline."""
        if self._probe and not self._probe.empty():
            self._on_probe_answered(self._probe.get())
            self._probe = None
        if now >= self._deadline:
            self.interrupt()
        elif now >= self._next_probe and not self._probe:
            self._probe = self._connection.probe(self._request.call)

    def interrupt(self) -> None:
        """Break the stream, which wakes the caller."""
        if stream := self._stream:
            stream.cancel()

    def _on_probe_answered(self, answer: bytes | Ended) -> None:
        stream = self._stream
        if not isinstance(answer, Ended):
            with contextlib.suppress(DecodeError):  # A malformed answer extends nothing.
                if pb.ProbeResponse.FromString(answer).working:
                    self._extend_deadline(self._connection.timeout)
        elif answer.code == "UNAVAILABLE" and isinstance(stream, DirectStream):
            # The channel has lost the shard. A direct stream sends no pings, so behind a proxy
            # that still acknowledges its bytes it would never find out.
            stream.cancel()

    def _extend_deadline(self, timeout: float) -> None:
        watchdog = self._connection.watchdog
        self._deadline = watchdog.time + watchdog.period + timeout  # Its clock lags by a period.
        self._next_probe = watchdog.time + timeout / 5

    def _send(self) -> None:
        members = self._connection.members
        self.member = members.current
        # Waiting for a member that is down would put off the search for the other.
        self._stream = self.member.streams.take(
            self._method.path, direct=not self.sends, waits=not members.is_pair
        )
        if members.is_pair:
            members.pending[weakref.ref(self)] = time.monotonic()
        self.sends += 1
        self._stream.send(self._payload.messages(self._request))

    def _receive(self) -> Reply:
        connection = self._connection
        stream = self._stream
        assert stream
        response, first = parse(self._method.response, stream.receive())
        payload = assemble(response, first, lambda: self._next_frame(stream))
        self._stream = None
        self.member.streams.keep(self._method.path, stream)
        if not response.HasField("failure"):
            connection.note(response.mark)
            return Reply(response, PayloadReader(payload))
        if response.failure.reason == pb.REASON_UNAVAILABLE:
            raise Ended("UNAVAILABLE", response.failure.message, NOT_SERVING)
        if response.failure.reason == pb.REASON_WRONG_SHARD:
            raise Ended("UNAVAILABLE", response.failure.message, WRONG_SHARD)
        if response.failure.reason in _WITH_A_MARK:
            connection.note(response.mark)
        response.failure.message = connection.namespace.shorten_message(response.failure.message)
        raise about(connection.label, status.from_failure(response.failure))

    def _next_frame(self, stream: Stream) -> bytes | memoryview:
        self._extend_deadline(self._connection.timeout)
        return stream.receive()
