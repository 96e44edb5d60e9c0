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
import math
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Protocol, TypeVar

from embank.rpc.channel import Channel, ChannelStream
from embank.rpc.direct import DirectStream
from embank.rpc.http2 import Broken
from embank.rpc.interrupts import start_thread
from embank.rpc.settings import Settings
from embank.rpc.tls import token_metadata
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Unavailable
from embank_protos.wire.buffers import Buffers

S = TypeVar("S", bound="Stream")
_SECONDS_BETWEEN_OPENINGS = 1.0


class Stream(Protocol):
    """Carries one call at a time. Only `cancel` is for other threads than the call's."""

    def usable(self) -> bool:
        """Whether an idle stream is whole, as far as is known."""

    def send(self, messages: Iterable[Buffers]) -> None:
        """Start sending. It never blocks or raises: a failure shows in `receive`."""

    def receive(self) -> bytes | memoryview:
        """The next message. A broken stream raises `Broken`."""

    def cancel(self) -> None:
        """Break the stream."""

    def close(self) -> None: ...


class Streams:
    """One member's idle streams, by method. Thread-safe."""

    def __init__(
        self, address: str, channel: Channel, settings: Settings, watchdog: Watchdog
    ) -> None:
        self._address = address
        self._channel = channel
        self._watchdog = watchdog
        self._metadata = token_metadata(settings.token)
        self._dead_peer_seconds = settings.dead_peer_seconds
        self._goes_direct = settings.direct_streams and settings.tls is None
        # The idle ones, and when the next direct one may be opened, by the method's path.
        self._direct: dict[str, list[DirectStream]] = collections.defaultdict(list)
        self._of_channel: dict[str, list[ChannelStream]] = collections.defaultdict(list)
        self._next_opening: dict[str, float] = {}
        # Not a WeakSet, whose callback would swallow an interrupt that fell in it.
        self._opened: set[weakref.ref[DirectStream]] = set()
        self._lock = threading.Lock()  # Keeps `_open` from adding a stream after `close`.
        self._closed = False

    def take(self, path: str, direct: bool, waits: bool = True) -> Stream:
        """An idle stream or a new one.

        Without `direct` it is one of the channel's, which can tell why it fails. A new one that
        `waits` does so for a server that is down.
        """
        if self._watchdog.stopped:
            raise Unavailable("the client is closed")
        stream = _pop(self._direct[path]) if direct else None
        of_channel = _pop(self._of_channel[path])
        if stream and of_channel:
            of_channel.close()  # It holds one of the shard's threads.
        return stream or of_channel or ChannelStream(self._channel, path, waits)

    def keep(self, path: str, stream: Stream) -> None:
        """Return a stream to the pool after its answer, and have a direct one opened if due."""
        if isinstance(stream, DirectStream):
            self._direct[path].append(stream)
        elif isinstance(stream, ChannelStream):
            self._of_channel[path].append(stream)
            wanted = self._goes_direct and not self._direct[path]
            if wanted and time.monotonic() >= self._next_opening.get(path, 0):
                self._watchdog.do(functools.partial(self._start_opening, path))

    def close_idle_direct(self) -> None:
        for idle in list(self._direct.values()):
            while stream := _pop(idle):
                stream.close()

    def close_idle(self) -> None:
        self.close_idle_direct()
        for idle in list(self._of_channel.values()):
            while stream := _pop(idle):
                stream.close()

    def reconnect(self) -> None:
        """Drop the connections, as when they lead to the wrong shard. New ones ask DNS again."""
        self.close_idle()
        self._channel.reconnect()

    def prepare_fork(self) -> None:
        """Close the channel's idle streams, which would delay gRPC's fork hook by a second."""
        for idle in list(self._of_channel.values()):
            while stream := _pop(idle):
                stream.cancel(wait=True)

    def tick(self, now: float) -> None:
        self._channel.tick()
        for stream in self._all_direct():
            stream.tick()

    def close(self) -> None:
        """On the watchdog's thread: close every stream, in use or not."""
        with self._lock:
            self._closed = True
        for stream in self._all_direct():
            stream.close()
        self._channel.close()

    def _all_direct(self) -> list[DirectStream]:
        streams = []
        for reference in self._opened.copy():
            if stream := reference():
                streams.append(stream)
            else:
                self._opened.discard(reference)
        return streams

    def _start_opening(self, path: str) -> None:
        if time.monotonic() >= self._next_opening.get(path, 0):
            self._next_opening[path] = math.inf  # Until this attempt ends.
            with contextlib.suppress(RuntimeError):  # No thread can be started.
                start_thread("embank-connect", functools.partial(self._open, path))

    def _open(self, path: str) -> None:
        with contextlib.suppress(OSError, Broken):  # Calls then stay on the channel.
            stream = DirectStream(self._address, path, self._metadata, self._dead_peer_seconds)
            with self._lock:
                if self._closed:
                    stream.close()
                else:
                    self._opened.add(weakref.ref(stream))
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
