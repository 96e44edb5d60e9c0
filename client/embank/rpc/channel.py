"""grpcio's channel to one shard, behind queues.

An interrupt inside grpcio can leave one of its locks held, and then nothing on the channel ends. So
the watchdog's thread starts and cancels its calls, grpcio's own threads send and receive, and a
caller only uses a `SimpleQueue`. An answer takes no more hops for that: the thread that receives it
puts it straight in the caller's queue.

Invariant: no object of grpcio's reaches a caller's thread, not even to be freed there.
"""

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from embank.rpc.http2 import Broken
from embank.rpc.interrupts import WAIT_SECONDS
from embank.rpc.settings import Settings
from embank.rpc.tls import channel_opener, token_metadata
from embank.rpc.watchdog import Watchdog
from embank_protos.codecs.status import REASON_TRAILER
from embank_protos.wire.buffers import Buffers
from embank_protos.wire.grpc_options import CHANNEL_OPTIONS, PING_SECONDS, SERVICE

_FEWEST_PING_SECONDS = 0.6 * PING_SECONDS  # A shard hangs up on pings that come much more often.


class Ended(Broken):
    """How a call on the channel failed: the name of its gRPC code, and of any `Reason`."""

    def __init__(self, code: str, details: str = "", reason: str = "") -> None:
        super().__init__(details)
        self.code = code
        self.details = details
        self.reason = reason

    @property
    def is_silence(self) -> bool:
        """Whether the client cancelled the call or timed it out, and the shard said nothing."""
        return self.code in ("CANCELLED", "DEADLINE_EXCEEDED")


Inbox = queue.SimpleQueue[bytes | Ended]
_Deliver = Callable[[bytes | Ended], None]
# Messages to send, True to receive one, or False at the end.
_Orders = queue.SimpleQueue[Iterator[bytes] | bool]


class Channel:
    """Thread-safe. Its private methods, `tick` and `close` run on the watchdog's thread."""

    def __init__(self, address: str, settings: Settings, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._open = channel_opener(address, settings.tls, _options(settings))
        self._metadata = token_metadata(settings.token)
        self._grpc: Any = None
        self._streams: dict[_Orders, tuple[weakref.ref[ChannelStream], Any]] = {}

    def ask(self, name: str, request: bytes, timeout: float, wait_for_ready: bool = False) -> Inbox:
        """Start a unary call. Its answer or its failure will come in the inbox.

        `name` is that of a method of the shard's service, or else a whole path.
        """
        inbox = Inbox()
        self.ask_then(name, request, timeout, inbox.put, wait_for_ready)
        return inbox

    def ask_then(
        self,
        name: str,
        request: bytes,
        timeout: float,
        then: _Deliver,
        wait_for_ready: bool = False,
    ) -> None:
        """As `ask`. `then` gets the outcome on one of gRPC's threads, and must not wait."""
        start = functools.partial(self._start_unary, name, request, timeout, wait_for_ready, then)
        self._watchdog.do(start)

    def receive(self, inbox: Inbox) -> bytes:
        """Wait for the next message, or raise `Ended`."""
        while True:
            try:
                message = inbox.get(timeout=WAIT_SECONDS)
            except queue.Empty:
                if not self._watchdog.stopped:
                    continue
                message = Ended("CANCELLED")
            if isinstance(message, Ended):
                raise message
            return message

    def start_stream(
        self, stream: "ChannelStream", path: str, orders: _Orders, inbox: Inbox, waits: bool
    ) -> None:
        start = functools.partial(
            self._start_stream, weakref.ref(stream), path, orders, inbox, waits
        )
        self._watchdog.do(start)

    def cancel_stream(self, orders: _Orders, wait: bool = False) -> None:
        """With `wait`, the watchdog runs no further job until gRPC has ended the stream."""
        self._watchdog.do(functools.partial(self._cancel_stream, orders, wait))

    def reconnect(self) -> None:
        """Close the channel, which fails its calls. The next call resolves the address again."""
        self._watchdog.do(self.close)

    def tick(self) -> None:
        """Cancel the streams that nothing refers to, as when an interrupt has dropped one."""
        for orders, (stream, _) in list(self._streams.items()):
            if stream() is None:
                self._cancel_stream(orders, wait=False)

    def close(self) -> None:
        for orders in list(self._streams):
            self._cancel_stream(orders, wait=False)
        channel, self._grpc = self._grpc, None
        if channel:
            channel.close()

    def _opened(self) -> Any:
        self._grpc = self._grpc or self._open()
        return self._grpc

    def _start_unary(
        self, name: str, request: bytes, timeout: float, wait_for_ready: bool, then: _Deliver
    ) -> None:
        def deliver(rpc: Any) -> None:
            # A call can end with OK and no message, and grpcio then gives None.
            answer = rpc.result() if rpc.code() is grpc.StatusCode.OK else None
            then(_ending_of(rpc) if answer is None else answer)

        with self._starting(then):
            method = self._opened().unary_unary(name if "/" in name else f"/{SERVICE}/{name}")
            rpc = method.future(request, timeout, self._metadata, wait_for_ready=wait_for_ready)
            rpc.add_done_callback(deliver)  # This also keeps the call alive until it ends.

    def _start_stream(
        self,
        stream: "weakref.ref[ChannelStream]",
        path: str,
        orders: _Orders,
        inbox: Inbox,
        waits: bool,
    ) -> None:
        def deliver(message: bytes) -> bool:
            inbox.put(message)
            return True  # gRPC takes None for a failure.

        def end(rpc: Any) -> None:
            inbox.put(_ending_of(rpc))
            orders.put(False)

        started: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self._starting(inbox.put):
            method = self._opened().stream_stream(path, response_deserializer=deliver)
            requests = _follow_orders(orders, started.get)
            rpc = method(requests, wait_for_ready=waits, metadata=self._metadata)
            self._streams[orders] = stream, rpc
            started.put(rpc)
            rpc.add_done_callback(end)

    @contextlib.contextmanager
    def _starting(self, deliver: _Deliver) -> Iterator[None]:
        """A call that cannot start, as for want of a thread, fails like one that broke off."""
        try:
            yield
        except Exception as error:
            deliver(Ended("UNAVAILABLE", f"this process could not start a call: {error!r}"))

    def _cancel_stream(self, orders: _Orders, wait: bool) -> None:
        if entry := self._streams.pop(orders, None):
            rpc = entry[1]
            ended = threading.Event()
            running = rpc.add_callback(ended.set)
            rpc.cancel()
            orders.put(False)
            if wait and running:
                ended.wait(WAIT_SECONDS)


class ChannelStream:
    """A `Stream` on grpcio's channel. `waits` is gRPC's `wait_for_ready`."""

    def __init__(self, channel: Channel, path: str, waits: bool) -> None:
        self._channel = channel
        self._orders = _Orders()
        self._inbox = Inbox()
        channel.start_stream(self, path, self._orders, self._inbox, waits)

    def usable(self) -> bool:
        return self._inbox.empty()

    def send(self, messages: Iterable[Buffers]) -> None:
        self._orders.put(map(Buffers.joined, messages))

    def receive(self) -> bytes:
        self._orders.put(True)
        return self._channel.receive(self._inbox)

    def cancel(self, wait: bool = False) -> None:
        self._inbox.put(Ended("CANCELLED"))
        self._channel.cancel_stream(self._orders, wait)

    close = cancel


def _follow_orders(orders: _Orders, started: Callable[[], Any]) -> Iterator[bytes]:
    """Yield a stream's requests, and pull its answers in between.

    gRPC's sending thread runs this generator, so receiving needs no thread of our own.
    """
    rpc = started()
    while order := orders.get():
        if order is not True:
            yield from order
            continue
        try:
            next(rpc, None)  # The message itself goes to the inbox.
        except grpc.RpcError as error:
            # The error is the call object itself. Through its traceback it would be in a cycle, and
            # the garbage collector could then free it on a caller's thread.
            error.__traceback__ = None


def _ending_of(rpc: Any) -> Ended:
    if rpc.code() is grpc.StatusCode.OK:
        return Ended("CANCELLED")
    reason = dict(rpc.trailing_metadata() or ()).get(REASON_TRAILER, "")
    return Ended(rpc.code().name, rpc.details() or "", reason)


def _options(settings: Settings) -> list[tuple[str, int]]:
    ping_seconds = min(max(settings.timeout / 6, _FEWEST_PING_SECONDS), PING_SECONDS)
    own = {
        "grpc.keepalive_time_ms": int(1000 * ping_seconds),
        # gRPC also makes this the socket's TCP_USER_TIMEOUT.
        "grpc.keepalive_timeout_ms": int(1000 * settings.dead_peer_seconds),
    }
    return list((dict(CHANNEL_OPTIONS) | own).items())
