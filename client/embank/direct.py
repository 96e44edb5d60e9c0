"""A gRPC stream that the calling thread reads and writes itself, on a socket of its own.

In grpcio a message passes through four threads and is copied three times on the client's side. Here
it goes between the arrays and the socket directly. The shard sees an ordinary gRPC client.
"""

import contextlib
import errno
import resource
import select
import socket
import threading
import time
from collections.abc import Iterable

from embank.http2 import Exchange
from embank_protos.buffers import Buffers
from embank_protos.transport import PING_SECONDS

_CONNECT_SECONDS = 5.0
_SILENT_SECONDS = 3 * PING_SECONDS  # A shard that has not even pinged for so long has vanished.
_READ_AHEAD = 32 << 10
_MOST_PARTS = 1024  # In one system call: IOV_MAX.
_WAIT, _DONT_WAIT = 0, int(socket.MSG_DONTWAIT)
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


class DirectStream:
    """A `Stream` without TLS. Making one connects. Every failure is an `OSError`."""

    def __init__(self, address: str, path: str, metadata: Iterable[tuple[str, str]]) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS)
        self._arrivals = select.poll()
        self._arrivals.register(self._socket, select.POLLIN)
        self._exchange = Exchange(address, path, metadata)
        self._ahead = memoryview(bytearray(_READ_AHEAD))
        self._using = threading.Lock()  # Held by whoever reads or writes.
        self._closing = threading.Lock()  # Or `cancel` could hit a file number that is used anew.
        self._broken, self._heard = False, time.monotonic()
        try:
            self._greet()
        except OSError:
            self.close()
            raise

    def usable(self) -> bool:
        with self._using:
            self._catch_up()
        return not self._broken and not self._exchange.messages

    def send(self, messages: Iterable[Buffers]) -> None:
        exchange = self._exchange
        with self._using:
            for message in messages:
                exchange.send(message)
            try:
                self._write(_DONT_WAIT)
            except BlockingIOError:
                pass
            except OSError:
                self.cancel()
        if (exchange.outgoing.size or exchange.held.size) and not self._broken:
            # The caller has other shards to send to.
            threading.Thread(target=self._send_rest, name="embank-send", daemon=True).start()

    def receive(self) -> memoryview:
        messages = self._exchange.messages
        with self._using:
            try:
                while not messages:
                    self._write(_WAIT)
                    self._read(_WAIT)
            except OSError:
                self.cancel()
                if not messages:  # An answer counts even if the stream's end came with it.
                    raise
        return messages.popleft()

    def cancel(self) -> None:
        self._broken = True
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cancel()
        with self._using, self._closing:
            self._socket.close()
            self._exchange.close()

    def tick(self, now: float) -> None:
        """On the watchdog's thread: answer the shard's pings while no caller reads."""
        if self._using.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._using.release()
        if now - self._heard > _SILENT_SECONDS:
            self.cancel()

    def _greet(self) -> None:
        """The system also accepts connections for a server that cannot take them."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if 0 < most_files < 2 * self._socket.fileno():  # The other half is left to the trainer.
            raise OSError(errno.EMFILE, "few files may still be opened")
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while not self._exchange.greeted:
            self._write(_WAIT)
            self._read(_WAIT)
        self._socket.settimeout(None)

    def _send_rest(self) -> None:
        try:
            with self._using:
                self._write(_WAIT)
                while self._exchange.held.size:
                    self._read(_WAIT)
                    self._write(_WAIT)
        except OSError:
            self.cancel()

    def _catch_up(self) -> None:
        """Read and write what can be without waiting."""
        try:
            # A long answer is left to its caller, so that flow control holds the shard back.
            while self._arrivals.poll(0) and len(self._exchange.messages) < 2:
                self._read(_DONT_WAIT)
            self._write(_DONT_WAIT)
        except BlockingIOError:
            pass
        except Exception:  # Whatever it is, the watchdog must go on.
            self.cancel()

    def _write(self, flags: int) -> None:
        outgoing = self._exchange.outgoing
        while outgoing.size:
            parts = outgoing.parts[:_MOST_PARTS]
            outgoing.take(self._socket.sendmsg(parts, (), flags | _NO_SIGNAL))  # type: ignore[arg-type]

    def _read(self, flags: int) -> None:
        wanted = self._exchange.wanted
        size = 0 if self._broken else self._socket.recvmsg_into((wanted, self._ahead), 0, flags)[0]
        if not size:
            raise ConnectionError("the connection is closed")
        self._heard, filled = time.monotonic(), min(size, len(wanted))
        self._exchange.received(filled, self._ahead[: size - filled])
