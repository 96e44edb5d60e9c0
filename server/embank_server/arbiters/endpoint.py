"""JSON over HTTP to one address, within a deadline.

A socket's timeout bounds neither name resolution nor an answer that trickles. So each exchange
runs in a thread of its own, and the caller abandons it at the deadline. `http.client` reads no
proxy variables and follows no redirects.
"""

import contextlib
import http.client
import json
import queue
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import Address

_MOST_ANSWER_BYTES = 1 << 20
_MOST_QUOTED_CHARACTERS = 300


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]
    body: Mapping[str, Any] | None = None


class Answer(NamedTuple):
    status: int
    body: dict[str, Any]  # Empty unless it is a JSON object.

    def __str__(self) -> str:
        message = self.body.get("message")
        return f"HTTP {self.status}" + (f": {_quotable(str(message))}" if message else "")


def tls_context(ca: Path, cert: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
    """Trusts `ca` alone.

    Raises:
        InvalidArgument: A file is missing, or does not hold what it should.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(ca)
    except OSError as error:
        raise InvalidArgument(f"{ca} must hold an authority as PEM: {error}") from None
    if cert:
        try:
            context.load_cert_chain(cert, key, password="")  # Or OpenSSL would prompt for one.
        except OSError as error:
            raise InvalidArgument(
                f"{cert} and {key} must hold a certificate and its unencrypted key as PEM: {error}"
            ) from None
    return context


class Endpoint:
    """Keeps its connection between exchanges.

    `tls` is called for each new connection, so renewed certificates need no restart.
    """

    def __init__(self, address: Address, tls: Callable[[], ssl.SSLContext] | None) -> None:
        self.address = address
        self._tls = tls
        self._idle: list[socket.socket] = []

    def connection(self, deadline: float) -> socket.socket:
        with contextlib.suppress(IndexError):
            kept = self._idle.pop()
            if not _is_readable(kept):  # Between answers, only its end can arrive.
                kept.settimeout(_left(deadline))
                return kept
            kept.close()
        context = self._tls and self._tls()
        plain = _connect(self.address, deadline)
        return context.wrap_socket(plain, server_hostname=self.address.host) if context else plain

    def keep(self, connection: socket.socket) -> None:
        self._idle.append(connection)

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()


class Exchange:
    """One request and its answer. It puts itself on `finished` when it has ended."""

    def __init__(
        self,
        endpoint: Endpoint,
        request: Request,
        deadline: float,
        finished: "queue.SimpleQueue[Exchange]",
    ) -> None:
        self.endpoint = endpoint
        self.answer: Answer | None = None
        self.failure = "no answer in time"
        self._lock = threading.Lock()
        self._sent = False
        self._abandoned = False
        self._in_use: socket.socket | None = None
        threading.Thread(
            target=self._run, args=(request, deadline, finished), name="arbiter", daemon=True
        ).start()

    def withdraw(self) -> bool:
        """Abandon it unless the request has left. True means that the server never gets it."""
        with self._lock:
            if not self._sent:
                self._abandoned = True
            return not self._sent

    def abandon(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._abandoned = True
            if self._in_use:
                # `SSLSocket.shutdown` would discard the TLS state under the thread that uses it.
                socket.socket.shutdown(self._in_use, socket.SHUT_RDWR)

    def _run(
        self, request: Request, deadline: float, finished: "queue.SimpleQueue[Exchange]"
    ) -> None:
        try:
            self.answer = self._exchange(request, self.endpoint.connection(deadline))
        except TimeoutError:
            pass
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.failure = _quotable(str(error) or type(error).__name__)
        finally:
            finished.put(self)

    def _exchange(self, request: Request, connection: socket.socket) -> Answer:
        is_reusable = False
        try:
            with self._lock:
                if self._abandoned:
                    raise TimeoutError
                self._in_use = connection
                self._sent = True
            answer, is_reusable = _round_trip(connection, self.endpoint.address, request)
            return answer
        finally:
            with self._lock:
                self._in_use = None
                if is_reusable and not self._abandoned:
                    self.endpoint.keep(connection)
                else:
                    connection.close()


def next_finished(finished: "queue.SimpleQueue[Exchange]", deadline: float) -> Exchange | None:
    """`None` if no exchange ends before the deadline."""
    try:
        return finished.get(timeout=max(deadline - time.monotonic(), 0))
    except queue.Empty:
        return None


def _round_trip(
    connection: socket.socket, address: Address, request: Request
) -> tuple[Answer, bool]:
    """Send a request. Returns its answer, and whether the connection can take another."""
    client = http.client.HTTPConnection(*address)
    client.sock = connection
    body = None if request.body is None else json.dumps(request.body).encode()
    headers = {"Content-Type": "application/json", "User-Agent": "embank", **request.headers}
    client.request(request.method, request.path, body, headers)
    with client.getresponse() as response:
        data = response.read(_MOST_ANSWER_BYTES)
        is_reusable = response.isclosed() and not response.will_close and not response.length
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError):
        parsed = None
    return Answer(response.status, parsed if isinstance(parsed, dict) else {}), is_reusable


def _connect(address: Address, deadline: float) -> socket.socket:
    """A name's addresses share the time, so that a silent one leaves some for the others."""
    found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    failure = OSError(f"{address.host} has no address")
    for place, (*_, target) in enumerate(found):
        share = _left(deadline) / (len(found) - place)
        try:
            connection = socket.create_connection((str(target[0]), address.port), share)
        except OSError as error:
            failure = error
            continue
        connection.settimeout(_left(deadline))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
    raise failure


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)  # A timeout of 0 means "do not block".


def _is_readable(connection: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


def _quotable(text: str) -> str:
    """A server's words, fit for one line of the log."""
    return "".join(c if c.isprintable() else " " for c in text[:_MOST_QUOTED_CHARACTERS]).strip()
