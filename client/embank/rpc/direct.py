"""A gRPC stream that the calling thread reads and writes itself, on a socket of its own.

In grpcio a message passes through several threads and is copied three times on the client's side.
Here it goes between the arrays and the socket directly. The shard sees an ordinary gRPC client.
`http2.Exchange` does the framing, and this file the system calls and the locking.

Three threads may do I/O, one at a time under `_io_lock`: the caller, a helper that sends the rest
of a request too long for the socket's buffer, and the watchdog, which answers pings while the
stream is idle. Any thread may `cancel`, which shuts the socket down and so wakes a blocked reader.

Invariant: the stream is either exactly in step with the shard, or broken for good. Any error or
interruption during I/O breaks it, and nothing is repaired: the call is resent through grpcio.
"""

import _thread
import contextlib
import errno
import resource
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any

from embank.rpc.http2 import Broken, Exchange
from embank.rpc.interrupts import WAIT_SECONDS
from embank_protos.wire.buffers import Buffers
from embank_protos.wire.grpc_options import PING_SECONDS

_CONNECT_SECONDS = 5.0
_READ_AHEAD = 32 << 10
_MOST_PARTS = 1024  # In one system call: IOV_MAX.
_WAIT = 0
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_WAIT_TIMEVAL = struct.pack("ll", 0, int(1e6 * WAIT_SECONDS))


class DirectStream:
    """A `Stream` without TLS. Making one connects, or raises `OSError` or `Broken`."""

    def __init__(
        self,
        address: str,
        path: str,
        metadata: Iterable[tuple[str, str]],
        dead_peer_seconds: float = 2 * PING_SECONDS,
    ) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS)
        self._arrivals = select.poll()
        self._arrivals.register(self._socket, select.POLLIN)
        self._exchange = Exchange(address, path, metadata)
        self._ahead = memoryview(bytearray(_READ_AHEAD))
        self._io_lock = threading.Lock()  # Held by whoever reads or writes.
        # Keeps `cancel` from shutting down a file descriptor that has been closed and reused.
        # Re-entrant, because a signal handler may close the stream.
        self._close_lock = threading.RLock()
        self._io_unfinished = False
        self._broken = False
        self._closed = False
        try:
            self._greet(dead_peer_seconds)
        except BaseException:
            self.close()
            raise

    def usable(self) -> bool:
        self._use(self._catch_up)
        return not (self._broken or self._exchange.messages or self._exchange.retiring)

    def send(self, messages: Iterable[Buffers]) -> None:
        self._use(self._start_sending, messages)
        if (self._exchange.outgoing.size or self._exchange.held.size) and not self._broken:
            # Send the rest in the background, so that the caller can go on to other shards.
            # If no thread can be started, `receive` sends it.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._use, (self._send_rest,))

    def receive(self) -> memoryview:
        self._use(self._await_message)
        if not self._exchange.messages:  # An answer counts even if the stream's end came with it.
            raise Broken
        return self._exchange.messages.popleft()

    def cancel(self) -> None:
        self._broken = True
        with self._close_lock, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close it without waiting for a reader: a signal handler may have interrupted that."""
        self._closed = True
        self.cancel()
        # If the lock is held, its holder closes the socket on release. Whoever takes the lock from
        # here on finds the stream broken, and releases it at once.
        if not self._io_lock.locked():
            with self._io_lock, self._close_lock:
                self._socket.close()
                self._exchange.close()

    def tick(self) -> None:
        """On the watchdog's thread: answer the shard's pings while no caller reads."""
        if self._io_lock.acquire(blocking=False):
            try:
                self._attempt(self._catch_up)
            finally:
                self._io_lock.release()
            if self._closed:
                self.close()

    def _use(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            with self._io_lock:
                self._attempt(work, *arguments)
        finally:
            if self._closed:
                self.close()

    def _attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        # Ctrl-C can fall between a system call and the record of how many bytes it moved. Going on
        # could send some twice, so I/O that was interrupted breaks the stream.
        if self._io_unfinished:
            self.cancel()
        if self._broken:
            return
        self._io_unfinished = True
        try:
            work(*arguments)
        except BlockingIOError:
            pass
        except (Broken, MemoryError):
            self.cancel()
        except OSError as error:
            if error.errno is None:  # Such as a TimeoutError from a signal's handler.
                raise
            self.cancel()
        self._io_unfinished = False

    def _greet(self, dead_peer_seconds: float) -> None:
        """Wait for the server's SETTINGS: the kernel accepts connections even if it is stuck."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Leave half of the process's file descriptors to the trainer.
        if 0 < most_files < 2 * self._socket.fileno():
            raise OSError(errno.EMFILE, "few files may still be opened")
        # TCP keepalive detects a host that vanishes while the stream has nothing to send.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {
            "TCP_NODELAY": 1,
            "TCP_KEEPIDLE": max(1, int(dead_peer_seconds / 2)),
            "TCP_KEEPINTVL": max(1, int(dead_peer_seconds / 8)),
            "TCP_USER_TIMEOUT": int(1000 * dead_peer_seconds),
        }
        for name in options.keys() & vars(socket):
            self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])
        while not self._exchange.greeted:
            self._write(_WAIT)
            self._read(_WAIT)
        self._socket.settimeout(None)
        # Unlike `settimeout`, these cost no further system call for each read and write.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _WAIT_TIMEVAL)

    def _start_sending(self, messages: Iterable[Buffers]) -> None:
        exchange = self._exchange
        for message in messages:
            exchange.send(message)
        while exchange.held.size and exchange.release():
            self._write(_DONT_WAIT)

    def _send_rest(self) -> None:
        self._write(_WAIT)
        while self._exchange.held.size:
            if self._arrivals.poll(0) or not self._exchange.release():
                self._read(_WAIT)
            self._write(_WAIT)

    def _await_message(self) -> None:
        while not self._exchange.messages:
            self._send_rest()
            if not self._exchange.messages:
                self._read(_WAIT)

    def _catch_up(self) -> None:
        """Do the I/O that needs no waiting. The rest of a long answer is left to its caller."""
        while self._arrivals.poll(0) and len(self._exchange.messages) < 2:
            self._read(_DONT_WAIT)
        self._write(_DONT_WAIT)

    def _write(self, flags: int) -> None:
        outgoing = self._exchange.outgoing
        while outgoing.size:
            parts: list[Any] = outgoing.parts[:_MOST_PARTS]
            try:
                outgoing.take(self._socket.sendmsg(parts, (), flags | _NO_SIGNAL))
            except BlockingIOError:
                if flags != _WAIT:
                    raise

    def _read(self, flags: int) -> None:
        """Read once, and feed the parser. If the socket's timeout passes, nothing is read."""
        wanted = self._exchange.wanted
        try:
            size = self._socket.recvmsg_into((wanted, self._ahead), 0, flags)[0]
        except BlockingIOError:
            if flags != _WAIT:
                raise
            return
        if not size:
            raise Broken("the connection is closed")
        filled = min(size, len(wanted))
        self._exchange.received(filled, self._ahead[: size - filled])
