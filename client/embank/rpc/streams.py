"""The pool of long-lived streams to one shard.

A call takes an idle stream for its method, and returns it after the answer. The first goes through
grpcio's channel, which connects, waits for the shard and reports errors. Once such a stream has had
an answer, and if there is no TLS, a background thread opens a faster `DirectStream`, which later
calls prefer. Each method opens at most one a second. If that fails, calls stay on the channel.

Invariant: a stream carries one call at a time, and an idle one has no answer outstanding.
"""

import collections
import contextlib
import functools
import itertools
import math
import queue
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

import grpc

from embank.rpc.direct import DirectStream
from embank.rpc.http2 import Broken
from embank.rpc.settings import Settings
from embank.rpc.tls import token_metadata
from embank.rpc.watchdog import Watchdog
from embank_protos.wire.buffers import Buffers

S = TypeVar("S", bound="Stream")
_SECONDS_BETWEEN_OPENINGS = 1.0


class Stream(Protocol):
    """Carries one call at a time. Only `cancel` is for other threads than the call's."""

    def usable(self) -> bool:
        """Whether an idle stream is whole, as far as is known."""

    def send(self, messages: Iterable[Buffers]) -> None:
        """Neither waits nor fails."""

    def receive(self) -> bytes | memoryview:
        """The next message. A broken stream raises `grpc.RpcError` or `Broken`."""

    def cancel(self) -> None:
        """Break the stream."""

    def close(self) -> None: ...


class ChannelStream:
    """A `Stream` on grpcio's channel. It waits for a shard that is down."""

    def __init__(self, channel: grpc.Channel, path: str, metadata: Any) -> None:
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        frames = itertools.chain.from_iterable(iter(self._outbox.get, None))
        start: Any = channel.stream_stream(path)
        self._rpc = start(frames, wait_for_ready=True, metadata=metadata)
        self._rpc.add_callback(functools.partial(self._outbox.put, None))  # Ends gRPC's sender.

    def usable(self) -> bool:
        return not self._rpc.done()

    def send(self, messages: Iterable[Buffers]) -> None:
        self._outbox.put(map(Buffers.joined, messages))

    def receive(self) -> bytes:
        message: bytes | None = next(self._rpc, None)
        if message is None:
            raise Broken
        return message

    def cancel(self) -> None:
        self._rpc.cancel()
        self._outbox.put(None)

    close = cancel

    def close_and_wait(self) -> None:
        """Returns when gRPC's threads are done with it."""
        ended = threading.Event()
        running = self._rpc.add_callback(ended.set)
        self.close()
        if running:
            ended.wait(1.0)


class Streams:
    """Thread-safe."""

    def __init__(
        self, address: str, channel: grpc.Channel, settings: Settings, watchdog: Watchdog
    ) -> None:
        self._address = address
        self._channel = channel
        self._metadata = token_metadata(settings.token)
        self._goes_direct = settings.direct_streams and settings.tls is None
        # The idle ones, and when the next direct one may be opened, by the method's path.
        self._direct: dict[str, list[DirectStream]] = collections.defaultdict(list)
        self._of_channel: dict[str, list[ChannelStream]] = collections.defaultdict(list)
        self._next_opening: dict[str, float] = {}
        self._opened: weakref.WeakSet[DirectStream] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._closed = False
        watchdog.watch_while_alive(self)

    def take(self, path: str, direct: bool) -> Stream:
        """An idle stream or a new one. A closed channel raises `ValueError`.

        Without `direct` it is one of the channel's, which can tell why it fails.
        """
        stream = _pop(self._direct[path]) if direct else None
        of_channel = _pop(self._of_channel[path])
        if stream and of_channel:
            of_channel.close()  # It holds one of the shard's threads.
        return stream or of_channel or ChannelStream(self._channel, path, self._metadata)

    def keep(self, path: str, stream: Stream) -> None:
        if isinstance(stream, DirectStream):
            self._direct[path].append(stream)
        elif isinstance(stream, ChannelStream):
            self._of_channel[path].append(stream)
            if self._goes_direct and not self._direct[path]:
                self._start_opening(path)

    def tick(self, now: float) -> None:
        for stream in self._all_direct():
            stream.tick()

    def prepare_fork(self) -> None:
        """Close the channel's idle streams, which would delay gRPC's fork hook by a second."""
        for idle in list(self._of_channel.values()):
            while stream := _pop(idle):
                stream.close_and_wait()

    def close(self) -> None:
        """Close the direct streams, in use or not. Closing the channel ends the others."""
        self._closed = True
        for stream in self._all_direct():
            stream.close()

    def _all_direct(self) -> list[DirectStream]:
        with self._lock:
            return list(self._opened)

    def _start_opening(self, path: str) -> None:
        if time.monotonic() >= self._next_opening.get(path, 0):
            self._next_opening[path] = math.inf  # Until this attempt ends.
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                threading.Thread(
                    target=self._open, name="embank-connect", args=(path,), daemon=True
                ).start()

    def _open(self, path: str) -> None:
        with contextlib.suppress(OSError, Broken):  # Calls then stay on the channel.
            stream = DirectStream(self._address, path, self._metadata)
            with self._lock:
                if self._closed:
                    stream.close()
                else:
                    self._opened.add(stream)
                    self._direct[path].append(stream)
        self._next_opening[path] = time.monotonic() + _SECONDS_BETWEEN_OPENINGS


def _pop(idle: list[S]) -> S | None:
    while idle:
        try:
            stream = idle.pop()
        except IndexError:  # Another thread was quicker.
            break
        if stream.usable():
            return stream
        stream.close()
    return None
