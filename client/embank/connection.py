"""One shard: its channel, its idle streams, and calls on them that survive a broken connection."""

import collections
import contextlib
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc

from embank.security import handshake_fault, open_channel, token_metadata
from embank.settings import Settings
from embank.watchdog import Watchdog
from embank_kernels.errors import Error, Unauthenticated, Unavailable, about
from embank_protos import status
from embank_protos.payload import PayloadReader, PayloadWriter, assemble, parse
from embank_protos.transport import SERVICE
from embank_protos.v1 import shard_pb2 as pb

_RETRY_SECONDS = 0.05
_BROKEN = ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN")


class Method(NamedTuple):
    path: str
    response: Any


LOOKUP = Method(f"/{SERVICE}/LookupStream", pb.LookupResponse)
CHANGE = Method(f"/{SERVICE}/ChangeStream", pb.ChangeResponse)
SOFTMAX = Method(f"/{SERVICE}/SoftmaxStream", pb.SoftmaxResponse)


class Reply(NamedTuple):
    response: Any
    payload: PayloadReader


class _NotNow(Exception):
    """The shard is starting or stopping."""


class _Stream:
    def __init__(self, channel: grpc.Channel, path: str, metadata: Any) -> None:
        self.outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        frames = itertools.chain.from_iterable(iter(self.outbox.get, None))
        start: Any = channel.stream_stream(path)
        self.rpc = start(frames, wait_for_ready=True, metadata=metadata)
        self.rpc.add_callback(functools.partial(self.outbox.put, None))  # Ends gRPC's sender.

    def close(self) -> None:
        self.rpc.cancel()
        self.outbox.put(None)


class Connection:
    def __init__(self, address: str, settings: Settings, watchdog: Watchdog) -> None:
        self.address, self.timeout, self.watchdog = address, settings.timeout, watchdog
        self.label = f"the shard at {address}"  # The cluster renames it once it knows its number.
        self.seen = (0, 0)  # The position and epoch of the shard's highest mark.
        self.closed = False
        self._metadata, self._tls = token_metadata(settings.token), settings.tls
        self._channel = open_channel(address, settings.tls)
        self._idle: dict[Method, list[_Stream]] = collections.defaultdict(list)
        self._calls = itertools.count(int.from_bytes(os.urandom(7)))
        self._describe: Any = self._unary("Describe", pb.DescribeResponse)
        self._probe: Any = self._unary("Probe", pb.ProbeResponse)

    def close(self) -> None:
        self.closed = True
        self._channel.close()

    def describe(self, request: pb.DescribeRequest, deadline: float) -> pb.DescribeResponse:
        request.seen.position, request.seen.epoch = self.seen
        fault = None  # Believed when seen twice: a shard that stops also breaks a handshake.
        while True:
            try:
                with self._while_open():
                    response: pb.DescribeResponse = self._describe(
                        request.SerializeToString(),
                        timeout=max(deadline - time.monotonic(), min(self.timeout, 1.0)),
                        metadata=self._metadata,
                    )
            except grpc.RpcError as failure:
                # It did not wait for the channel, because that would hide why it is not ready.
                last, fault = (
                    fault,
                    handshake_fault(self.address, self._tls, failure.details() or ""),
                )
                if fault and (fault == last or time.monotonic() > deadline - _RETRY_SECONDS):
                    raise Unauthenticated(f"{self.label}: {fault}") from None
                self.pause_or_raise(failure, deadline)
                if not fault:
                    self._wait_until_ready(min(1.0, deadline - time.monotonic()))
            else:
                self.note(response.mark)
                return response

    def start(self, method: Method, request: Any, payload: PayloadWriter) -> "Call":
        request.call = next(self._calls)
        request.seen.position, request.seen.epoch = self.seen
        return Call(self, method, request, payload)

    def note(self, mark: pb.Mark) -> None:
        if mark.position > self.seen[0]:
            self.seen = (mark.position, mark.epoch)

    def take_stream(self, method: Method) -> _Stream:
        with contextlib.suppress(IndexError):
            while (stream := self._idle[method].pop()).rpc.done():
                stream.close()
            return stream
        with self._while_open():
            return _Stream(self._channel, method.path, self._metadata)

    def keep_stream(self, method: Method, stream: _Stream) -> None:
        self._idle[method].append(stream)

    def close_idle_streams(self) -> None:
        """Returns when gRPC is done with them. Later calls open new ones."""
        for idle in list(self._idle.values()):
            with contextlib.suppress(IndexError):  # Other threads may be taking them too.
                while True:
                    stream, ended = idle.pop(), threading.Event()
                    running = stream.rpc.add_callback(ended.set)
                    stream.close()
                    if running:
                        ended.wait(1.0)

    def probe(self, call: int) -> Any:
        """A future of the shard's `ProbeResponse`."""
        with self._while_open():
            request = pb.ProbeRequest(call=call).SerializeToString()
            return self._probe.future(request, timeout=self.timeout, metadata=self._metadata)

    def pause_or_raise(self, failure: Exception, deadline: float) -> None:
        """After a call broke off: return when it is time to send it again, if it may be."""
        said = str(failure) if isinstance(failure, _NotNow) else ""
        if isinstance(failure, grpc.RpcError):
            code, details = failure.code().name, failure.details() or ""
            if code not in _BROKEN:
                raise about(self.label, status.from_code(code, details)) from None
            said = details if code not in ("CANCELLED", "DEADLINE_EXCEEDED") else ""
        if self.closed:
            raise Unavailable("the client is closed") from None
        if time.monotonic() + _RETRY_SECONDS >= deadline:
            raise Unavailable(
                f"{self.label} gave no answer in {self.timeout:g} s{f' ({said})' if said else ''}; "
                "pass connect(timeout=...) to wait longer"
            ) from None
        time.sleep(_RETRY_SECONDS)

    def _wait_until_ready(self, seconds: float) -> None:
        with self._while_open(), contextlib.suppress(grpc.RpcError):
            self._probe(b"", timeout=seconds, wait_for_ready=True, metadata=self._metadata)

    def _unary(self, name: str, response: Any) -> Any:
        path = f"/{SERVICE}/{name}"
        return self._channel.unary_unary(path, response_deserializer=response.FromString)

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        try:
            yield
        except ValueError:  # How gRPC refuses a closed channel.
            if not self.closed:
                raise
            raise Unavailable("the client is closed") from None


class Call:
    """A request that has been sent. It is sent again, unchanged, whenever its stream breaks."""

    def __init__(
        self, connection: Connection, method: Method, request: Any, payload: PayloadWriter
    ) -> None:
        self._connection, self._method = connection, method
        self._request, self._payload = request, payload
        self._stream: _Stream | None = None
        self._probe: Any = None
        self._deadline = self._next_probe = 0.0
        self.sends = 0
        self._send()

    def reply(self, patience: float) -> Reply:
        """Wait for the answer, through at most `patience` seconds without word from the shard."""
        connection = self._connection
        self._heard(time.monotonic(), patience)
        connection.watchdog.watched.add(self)
        try:
            while True:
                try:
                    return self._receive()
                except (grpc.RpcError, StopIteration, _NotNow) as failure:
                    self.cancel()
                    connection.pause_or_raise(failure, self._deadline)
                    self._send()
        finally:
            connection.watchdog.watched.discard(self)
            self.cancel()

    def cancel(self) -> None:
        """Does nothing once the answer has been read."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def tick(self, now: float) -> None:
        """On the watchdog's thread."""
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            if probe.code() is grpc.StatusCode.OK and probe.result().working:
                self._heard(now, self._connection.timeout)
        if now >= self._deadline:
            if stream := self._stream:
                stream.close()
        elif now >= self._next_probe and not self._probe:
            self._next_probe = now + _RETRY_SECONDS
            with contextlib.suppress(Error):
                self._probe = self._connection.probe(self._request.call)

    def _heard(self, now: float, patience: float) -> None:
        self._deadline, self._next_probe = now + patience, now + patience / 5

    def _send(self) -> None:
        self._stream = self._connection.take_stream(self._method)
        self.sends += 1
        self._stream.outbox.put(self._payload.frames(self._request))

    def _receive(self) -> Reply:
        connection, stream = self._connection, self._stream
        assert stream
        response, first = parse(self._method.response, next(stream.rpc))
        payload = assemble(response, first, lambda: self._next_frame(stream))
        self._stream = None
        connection.keep_stream(self._method, stream)
        if not response.HasField("failure"):
            connection.note(response.mark)
            return Reply(response, PayloadReader(payload))
        if response.failure.reason == pb.REASON_UNAVAILABLE:
            raise _NotNow(response.failure.message)
        if response.failure.reason in (pb.REASON_STEP_TIMEOUT, pb.REASON_DROPPED_MEANWHILE):
            connection.note(response.mark)  # The shard holds the push.
        raise about(connection.label, status.from_failure(response.failure))

    def _next_frame(self, stream: _Stream) -> bytes:
        self._heard(time.monotonic(), self._connection.timeout)
        return next(stream.rpc)  # type: ignore[no-any-return]
