"""One gRPC stream on an HTTP/2 connection of its own (RFC 9113), as bytes in and bytes out.

It knows only a healthy stream, and raises `Broken` at anything else. So it decodes no header:
why a stream ended is left for grpcio to find out, when the call is sent again.
"""

import collections
import struct
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from embank_kernels.dtypes import UINT8
from embank_protos.limits import MAX_MESSAGE_BYTES
from embank_protos.wire.buffers import Buffers
from embank_protos.wire.framing import varint

# Frame types.
_DATA = 0
_HEADERS = 1
_RESET = 3
_SETTINGS = 4
_PING = 6
_GO_AWAY = 7
_WINDOW_UPDATE = 8

# Flags.
_END_STREAM = 1
_ACK = 1
_END_HEADERS = 4
_PADDED = 8

# Settings.
_ENABLE_PUSH = 2
_INITIAL_WINDOW = 4
_MAX_FRAME = 5

# Stream ids.
_CONNECTION = 0
_STREAM = 1

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FIRST_WINDOW = 2**16 - 1
_LARGEST_WINDOW = 2**31 - 1
_FIRST_FRAME = 2**14
_LARGEST_FRAME = 2**24 - 1
_WINDOW_STEP = 2**30  # Bytes received, after which the windows are opened again.
# The most bytes framed at once, so that on a slow link a ping's ACK never queues behind more.
_PORTION = 2 << 20
_NEVER_INDEXED = b"\x10"

_FRAME = struct.Struct(">IBI")  # the length and the type, flags, the stream
_SETTING = struct.Struct(">HI")
_PREFIX = struct.Struct(">BI")  # Of a gRPC message: whether it is compressed, and its length.


class Broken(Exception):
    """A stream has ended, or has met with something unusual."""


class Exchange:
    """The caller sends `outgoing`, fills `wanted` with what arrives, and collects `messages`."""

    def __init__(self, authority: str, path: str, metadata: Iterable[tuple[str, str]]) -> None:
        self.outgoing = Buffers([_PREFACE], len(_PREFACE))
        self.held = Buffers([], 0)  # Bytes of messages that are not yet in frames.
        self.messages: collections.deque[memoryview] = collections.deque()
        self.greeted = False  # Whether the server has sent its settings.
        self.retiring = False  # After a graceful GOAWAY: this call may finish, but no other begin.
        self._windows = [_FIRST_WINDOW, _FIRST_WINDOW]  # The connection's and the stream's.
        self._first_window = _FIRST_WINDOW
        self._most_in_frame = _FIRST_FRAME
        self._received = 0
        self._reader = self._read_frames()
        self.wanted = next(self._reader)

        settings = {_ENABLE_PUSH: 0, _INITIAL_WINDOW: _LARGEST_WINDOW, _MAX_FRAME: _LARGEST_FRAME}
        self._add(_SETTINGS, 0, _CONNECTION, b"".join(_SETTING.pack(*s) for s in settings.items()))
        self._add(_WINDOW_UPDATE, 0, _CONNECTION, (_LARGEST_WINDOW - _FIRST_WINDOW).to_bytes(4))
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": authority}
        headers |= {"te": "trailers", "content-type": "application/grpc", **dict(metadata)}
        block = (_NEVER_INDEXED + _text(name) + _text(value) for name, value in headers.items())
        self._add(_HEADERS, _END_HEADERS, _STREAM, b"".join(block))

    def send(self, message: Buffers) -> None:
        self.held.add([_PREFIX.pack(0, message.size), *message.parts], _PREFIX.size + message.size)

    def release(self) -> bool:
        """Frame a portion of `held` into `outgoing`. Returns whether flow control allowed any."""
        held = self.held
        windows = self._windows
        portion = left = min(held.size, _PORTION, *windows)
        while left > 0:
            size = min(left, self._most_in_frame)
            head = _FRAME.pack(size << 8 | _DATA, 0, _STREAM)
            self.outgoing.add([head, *held.take(size)], len(head) + size)
            windows[_CONNECTION] -= size
            windows[_STREAM] -= size
            left -= size
        return portion > 0

    def received(self, filled: int, more: memoryview) -> None:
        """Advance the parser: `filled` bytes went into `wanted`, and `more` came after them."""
        wanted = self.wanted[filled:]
        while more or not wanted:
            wanted = wanted or next(self._reader)
            if size := min(len(wanted), len(more)):
                wanted[:size] = more[:size]
                wanted = wanted[size:]
                more = more[size:]
        self.wanted = wanted

    def close(self) -> None:
        """Free a half-read message now, without waiting for the garbage collector."""
        self._reader.close()

    def _add(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        frame = _FRAME.pack(len(body) << 8 | kind, flags, stream) + body
        self.outgoing.add([frame], len(frame))

    def _read_frames(self) -> Generator[memoryview, None, None]:
        """The parser. It yields the buffer for the next bytes, and is resumed when that is full."""
        head = memoryview(bytearray(_FRAME.size))
        messages = _read_messages(self.messages)
        place = next(messages)
        while True:
            yield head
            length_and_kind, flags, stream = _FRAME.unpack(head)
            size, kind = divmod(length_and_kind, 256)
            if kind != _DATA:
                body = bytearray(size)
                yield memoryview(body)
                self._control(kind, flags, stream, bytes(body))
                continue
            if flags & (_END_STREAM | _PADDED) or stream != _STREAM:
                raise Broken("an unusual frame of data")
            self._refill_windows(size)
            while size:
                piece = place[:size]
                place = place[size:]
                yield piece
                size -= len(piece)
                del piece  # An idle stream must not keep its last message.
                while not place:
                    place = next(messages)

    def _refill_windows(self, size: int) -> None:
        self._received += size
        if self._received >= _WINDOW_STEP:
            for stream in (_CONNECTION, _STREAM):
                self._add(_WINDOW_UPDATE, 0, stream, self._received.to_bytes(4))
            self._received = 0

    def _control(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        if kind == _GO_AWAY and _is_graceful(body):
            self.retiring = True
        elif kind in (_RESET, _GO_AWAY) or (kind == _HEADERS and flags & _END_STREAM):
            raise Broken("the stream has ended")
        elif kind == _WINDOW_UPDATE and stream <= _STREAM:
            self._windows[stream] += int.from_bytes(body) % 2**31
        elif kind == _PING and not flags & _ACK:
            self._add(_PING, _ACK, _CONNECTION, body)
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply_settings(body)

    def _apply_settings(self, body: bytes) -> None:
        if len(body) % _SETTING.size:
            raise Broken("settings of a wrong length")
        for setting, value in _SETTING.iter_unpack(body):
            if setting == _INITIAL_WINDOW:
                self._windows[_STREAM] += value - self._first_window
                self._first_window = value
            elif setting == _MAX_FRAME:
                self._most_in_frame = min(max(value, _FIRST_FRAME), _LARGEST_FRAME)
        self._add(_SETTINGS, _ACK, _CONNECTION, b"")
        self.greeted = True


def _is_graceful(go_away: bytes) -> bool:
    """Whether a GOAWAY frame lets our stream finish, and names no error."""
    last_stream, error_code = go_away[:4], go_away[4:8]
    return any(last_stream) and not any(error_code)


def _read_messages(whole: collections.deque[memoryview]) -> Iterator[memoryview]:
    """As `Exchange._read_frames`, for the bytes within the frames of data."""
    prefix = memoryview(bytearray(_PREFIX.size))
    while True:
        yield prefix
        compressed, size = _PREFIX.unpack(prefix)
        if compressed or size > MAX_MESSAGE_BYTES:
            raise Broken("an unusual message")
        message = np.empty(size, UINT8).data
        yield message
        whole.append(message)
        del message


def _text(text: str) -> bytes:
    """A string literal of HPACK (RFC 7541): its length as an integer of 7 bits, and its bytes."""
    data = text.encode()
    if len(data) < 0x7F:
        return bytes([len(data)]) + data
    return b"\x7f" + varint(len(data) - 0x7F) + data
