"""The HTTP server of `/metrics`, whose memory is bounded however many scrapers come.

Connections, the size of a request and the scrapes in progress each have a limit, and scrapers
beyond it wait. An answer is rendered, compressed and sent a piece at a time, so its whole text is
never in memory. One thread renders at a time, so training competes with only one for the GIL.
A scraper that stalls is cut off, since it holds a place that another may be waiting for.
"""

import contextlib
import io
import logging
import re
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeAlias

from prometheus_client.exposition import choose_encoder, gzip_accepted

from embank_kernels.errors import Unavailable
from embank_server.config import Address
from embank_server.metrics.listening import listen

# Gives a scrape's text in pieces: as OpenMetrics if its argument is true.
Render: TypeAlias = Callable[[bool], Iterator[bytes]]

_MOST_CONNECTIONS = 128
_MOST_SCRAPES = 8
_MOST_REQUEST_BYTES = 32 << 10
_PATIENCE_SECONDS = 5.0  # For the whole request, and for each chunk of the answer.
_CHUNK_BYTES = 64 << 10
_ACCEPT_RETRY_SECONDS = 0.1
_GZIP_LEVEL = 1  # Higher levels take several times as long as rendering.
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_logger = logging.getLogger(__name__)


class Endpoint:
    """Serves in the background until the process ends. `address` is the one that was bound."""

    def __init__(self, address: Address, render: Render) -> None:
        try:
            listeners = listen(address)
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"cannot serve metrics on {address}: {error}") from None
        self.address = address._replace(port=listeners[0].getsockname()[1])
        self.scrapes = threading.Semaphore(_MOST_SCRAPES)
        self._render = render
        self._rendering = threading.Lock()
        self._connections = threading.Semaphore(_MOST_CONNECTIONS)
        for listener in listeners:
            _start_thread(self._accept, listener)

    def chunks(self, openmetrics: bool, gzip: bool) -> Iterator[bytes]:
        """The body of one answer. No chunk is empty."""
        pieces = self._render(openmetrics)
        compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_FORMAT) if gzip else None
        while text := self._render_some(pieces):
            if chunk := compressor.compress(text) if compressor else text:
                yield chunk
        if compressor:
            yield compressor.flush()

    def _render_some(self, pieces: Iterator[bytes]) -> bytes:
        text = bytearray()
        with self._rendering:
            for piece in pieces:
                text += piece
                if len(text) >= _CHUNK_BYTES:
                    break
        return bytes(text)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            self._connections.acquire()
            try:
                _start_thread(self._answer, *listener.accept())
            except (OSError, RuntimeError):  # Out of files or threads, which may pass.
                self._connections.release()
                time.sleep(_ACCEPT_RETRY_SECONDS)

    def _answer(self, connection: socket.socket, peer: Any) -> None:
        try:
            # A scraper that has gone or stalled is no fault of the shard's.
            with connection, contextlib.suppress(ConnectionError, TimeoutError):
                _Handler(connection, peer, self)
        except Exception:
            _logger.exception("a scrape failed")
        finally:
            self._connections.release()


class _Handler(BaseHTTPRequestHandler):
    """Answers one request. Every path but the browser's icon gives the metrics."""

    protocol_version = "HTTP/1.1"
    timeout = _PATIENCE_SECONDS
    disable_nagle_algorithm = True

    def __init__(self, connection: socket.socket, peer: Any, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        server: Any = None  # The base class only stores it.
        super().__init__(connection, peer, server)

    def handle(self) -> None:
        # The base class would take 6 MB of headers, and wait for ever while they trickle in.
        request = _read_request(self.connection)
        self.connection.settimeout(self.timeout)
        if request is None:
            self.wfile.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\n\r\n")
            return
        self.rfile.close()
        self.rfile = io.BytesIO(request)
        self.handle_one_request()

    def do_GET(self) -> None:
        if self.path == "/favicon.ico":
            self._send_headers(HTTPStatus.OK, {"Content-Length": "0"})
            return
        _, wanted = choose_encoder(self._header("Accept"))
        openmetrics = wanted.startswith("application/openmetrics-text")
        headers = {"Content-Type": _OPENMETRICS if openmetrics else _TEXT}
        if gzip := gzip_accepted(self._header("Accept-Encoding")):
            headers["Content-Encoding"] = "gzip"
        # Chunks let the scraper tell a whole answer from one that broke off. HTTP/1.0 has none.
        if chunked := self.request_version == "HTTP/1.1":
            headers["Transfer-Encoding"] = "chunked"
        with self._endpoint.scrapes:
            self._send_headers(HTTPStatus.OK, headers)
            for chunk in self._endpoint.chunks(openmetrics, gzip):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
            if chunked:
                self.wfile.write(b"0\r\n\r\n")

    def do_OPTIONS(self) -> None:
        status = HTTPStatus.OK if self.command == "OPTIONS" else HTTPStatus.METHOD_NOT_ALLOWED
        self._send_headers(status, {"Allow": "OPTIONS,GET", "Content-Length": "0"})

    do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = do_OPTIONS

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are no events for an operator."""

    def _header(self, name: str) -> str:
        return ",".join(self.headers.get_all(name, ()))

    def _send_headers(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()


def _read_request(connection: socket.socket) -> bytes | None:
    """The request up to the end of its headers, or `None` if they are too long."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    request = b""
    while not _END_OF_HEADERS.search(request):
        if len(request) == _MOST_REQUEST_BYTES:
            return None
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(left)
        if not (more := connection.recv(_MOST_REQUEST_BYTES - len(request))):
            break
        request += more
    return request


def _start_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="embank-metrics", daemon=True).start()
