"""One request to one shard, resent until it is answered or the shard has been silent too long.

The caller blocks on its own stream, with no timeout of its own. The watchdog's thread keeps the
deadline through `tick`. After a fifth of the timeout without word, it sends a `Probe` that asks
whether the shard is working on this call. A yes extends the deadline, as does each further frame of
the answer. At the deadline it cancels the stream, which wakes the caller. So the timeout bounds
silence, and not the length of a call.

When a stream breaks, the request is sent again, through grpcio, which waits for a shard that is
down and can tell why a stream failed.

Invariant: a request is resent unchanged, which is safe because lookups change nothing and changes
are numbered. A stream is reused only after its whole answer has been read.
"""

import contextlib
import time
from typing import Any, NamedTuple

import grpc

from embank.rpc.connection import RETRY_SECONDS, Connection, NotNow
from embank.rpc.http2 import Broken
from embank.rpc.streams import Stream
from embank_kernels.errors import Error, about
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
        self._connection = connection
        self._method = method
        self._request = request
        self._payload = payload
        self._stream: Stream | None = None
        self._probe: Any = None
        self._deadline = 0.0
        self._next_probe = 0.0
        self.sends = 0
        try:
            self._send()
        except BaseException:
            self.cancel()
            raise

    def reply(self, timeout: float) -> Reply:
        """Wait for the answer, through at most `timeout` seconds without word from the shard."""
        connection = self._connection
        self._extend_deadline(time.monotonic(), timeout)
        connection.watchdog.watched.add(self)
        try:
            while True:
                try:
                    return self._receive()
                except (grpc.RpcError, Broken, NotNow) as failure:
                    self.cancel()
                    connection.pause_or_raise(failure, self._deadline)
                    self._send()
        finally:
            connection.watchdog.watched.discard(self)
            self.cancel()

    def cancel(self) -> None:
        """Close the stream. Does nothing once the answer has been read."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def tick(self, now: float) -> None:
        """On the watchdog's thread: probe a silent call, and cancel it at its deadline."""
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            if probe.code() is grpc.StatusCode.OK and probe.result().working:
                self._extend_deadline(now, self._connection.timeout)
        if now >= self._deadline:
            if stream := self._stream:
                stream.cancel()
        elif now >= self._next_probe and not self._probe:
            self._next_probe = now + RETRY_SECONDS
            with contextlib.suppress(Error):
                self._probe = self._connection.probe(self._request.call)

    def _extend_deadline(self, now: float, timeout: float) -> None:
        self._deadline = now + timeout
        self._next_probe = now + timeout / 5

    def _send(self) -> None:
        self._stream = self._connection.take_stream(self._method.path, direct=not self.sends)
        self.sends += 1
        self._stream.send(self._payload.messages(self._request))

    def _receive(self) -> Reply:
        connection = self._connection
        stream = self._stream
        assert stream
        response, first = parse(self._method.response, stream.receive())
        payload = assemble(response, first, lambda: self._next_frame(stream))
        self._stream = None
        connection.streams.keep(self._method.path, stream)
        if not response.HasField("failure"):
            connection.note(response.mark)
            return Reply(response, PayloadReader(payload))
        if response.failure.reason == pb.REASON_UNAVAILABLE:
            raise NotNow(response.failure.message)
        if response.failure.reason in (pb.REASON_STEP_TIMEOUT, pb.REASON_DROPPED_MEANWHILE):
            connection.note(response.mark)  # The shard holds the push.
        raise about(connection.label, status.from_failure(response.failure))

    def _next_frame(self, stream: Stream) -> bytes | memoryview:
        self._extend_deadline(time.monotonic(), self._connection.timeout)
        return stream.receive()
