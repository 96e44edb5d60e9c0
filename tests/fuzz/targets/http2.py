"""The client's HTTP/2, against a peer that sends a mutated conversation and then hangs up.

The parser gets the bytes in random pieces, and some conversations also go through a socket to a
`DirectStream`. Either must end in `Broken` and nothing else. The messages that it gave must be the
first ones that the bytes hold, and what it sent must be whole frames that carry the request.
"""

import contextlib
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

from embank.rpc.direct import DirectStream
from embank.rpc.http2 import Broken, Exchange
from embank_protos.wire.buffers import Buffers
from tests.fuzz.mutations import mutate_bytes

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_PREFACE_BYTES = 24
_FIRST_WINDOW = 65_535
_PATH = "/embank.v1.ShardService/LookupStream"
_PATTERN = bytes(range(251)) * 400
_PEER_SECONDS = 60


def _conversation(choices):
    """A healthy server's frames, as lists of type, flags, stream and body, and its messages."""
    messages = [_PATTERN[: choices.pick((5, 0, 1, 300, 40_000))] for _ in range(choices.below(4))]
    data = b"".join(struct.pack(">BI", 0, len(message)) + message for message in messages)
    settings = struct.pack(
        ">HIHI", 4, choices.pick((2**20, 0, 100)), 5, choices.pick((2**14, 2**20))
    )
    frames = [[_SETTINGS, 0, 0, settings], [_HEADERS, 4, 1, b"\x88"]]
    healthy = (
        [_PING, 0, 0, b"12345678"],
        [_SETTINGS, 1, 0, b""],
        [_WINDOW_UPDATE, 0, 0, (50_000).to_bytes(4)],
        [_WINDOW_UPDATE, 0, 1, (50_000).to_bytes(4)],
        [_GO_AWAY, 0, 0, struct.pack(">II", 1, 0)],
    )
    while data:
        size = choices.pick((len(data), len(data) // 2 + 1, 3, 1, 0))
        frames.append([_DATA, 0, 1, data[:size]])
        data = data[size:]
        if choices.one_in(2):
            frames.append(list(choices.pick(healthy)))
    if choices.one_in(4):
        frames.append(list(choices.pick(([_RESET, 0, 1, bytes(4)], [_HEADERS, 5, 1, b""]))))
    return frames, messages


def _mutate_frame(choices, frames):
    at = choices.below(len(frames))
    frame = frames[at]
    match choices.below(7):
        case 0:
            frame[0] = choices.below(12)
        case 1:
            frame[1] ^= 1 << choices.below(8)
        case 2:
            frame[2] = choices.integer(frame[2]) % 2**32
        case 3:
            frames.insert(choices.below(len(frames)), list(frame))
        case 4:
            frames.insert(choices.below(len(frames)), frames.pop(at))
        case _:
            frame[3] = mutate_bytes(choices, frame[3][:16]) + frame[3][16:]


def _encode(frames):
    return b"".join(
        len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body
        for kind, flags, stream, body in frames
    )


def _decode(data):
    """The frames, of which the last may be cut short."""
    frames = []
    while len(data) >= 9:
        end = 9 + int.from_bytes(data[:3])
        frames.append((*struct.unpack(">BBI", data[3:9]), data[9:end]))
        data = data[end:]
    return frames


def _messages_in(data):
    """The gRPC messages of stream 1, up to the first padded frame or compressed message."""
    carried = b""
    for kind, flags, stream, body in _decode(data):
        if kind == _DATA and flags & 8:
            break
        if kind == _DATA and stream == 1:
            carried += body
    messages = []
    while carried[:1] == b"\0" and len(carried) >= (end := 5 + int.from_bytes(carried[1:5])):
        messages.append(carried[5:end])
        carried = carried[end:]
    return messages


def _check_sent(sent, request, heard):
    frames = _decode(sent[_PREFACE_BYTES:])
    assert {kind for kind, *_ in frames} <= {_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE}
    carried = b"".join(body for kind, _, _, body in frames if kind == _DATA)
    assert (struct.pack(">BI", 0, len(request)) + request).startswith(carried)
    granted = sum(
        int.from_bytes(body) % 2**31
        for kind, _, stream, body in _decode(heard)
        if kind == _WINDOW_UPDATE and stream == 0
    )
    assert len(carried) <= _FIRST_WINDOW + granted, "it sent more than the peer allowed"


def _through_the_parser(choices, data, request):
    exchange = Exchange("peer", _PATH, ())
    exchange.send(Buffers([request], len(request)))
    with contextlib.suppress(Broken):
        while data:
            piece = data[: choices.pick((len(data), 1, 2, 9, 10, 100, 20_000))]
            data = data[len(piece) :]
            filled = min(len(piece), len(exchange.wanted))
            exchange.wanted[:filled] = piece[:filled]
            exchange.received(filled, memoryview(piece)[filled:])
            while exchange.release():
                pass
    return [bytes(message) for message in exchange.messages], exchange.outgoing.joined()


def _serve(listener, data):
    """Returns what the client sent."""
    sent = b""
    connection, _ = listener.accept()
    # A client that has given up closes its socket while bytes are still on their way.
    with connection, contextlib.suppress(ConnectionError):
        connection.settimeout(_PEER_SECONDS)
        connection.sendall(data)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while piece := connection.recv(1 << 20):
            sent += piece
    return sent


def _through_a_socket(choices, data, request, listener, threads):
    peer = threads.submit(_serve, listener, data)
    messages = []
    with contextlib.suppress(Broken):
        stream = DirectStream(f"127.0.0.1:{listener.getsockname()[1]}", _PATH, ())
        with contextlib.closing(stream):
            stream.send([Buffers([request], len(request))])
            if choices.one_in(2):
                stream.tick()
            try:
                while True:
                    messages.append(bytes(stream.receive()))
            finally:
                assert not stream.usable()
    return messages, peer.result()


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    def run(choices):
        mutations = choices.pick((1, 1, 0, 2, 4))
        on_a_socket = choices.one_in(4)
        request = _PATTERN[: choices.pick((10, 100_000))]
        frames, messages = _conversation(choices)
        raw_mutations = choices.below(mutations + 1)
        for _ in range(mutations - raw_mutations):
            _mutate_frame(choices, frames)
        data = _encode(frames)
        for _ in range(raw_mutations):
            size = choices.pick((100, len(data)))
            data = mutate_bytes(choices, data[:size]) + data[size:]

        got, sent = _through_the_parser(choices, data, request)
        assert mutations or got == messages, "a healthy stream lost a message"
        results = [(got, sent)]
        if on_a_socket:
            results.append(_through_a_socket(choices, data, request, listener, threads))
        for got, sent in results:
            assert got == _messages_in(data)[: len(got)], "it gave a message that was not sent"
            _check_sent(sent, request, data)
        outcomes["OK" if results[0][0] == messages else "broken"] += 1

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as threads:
        listener.settimeout(_PEER_SECONDS)
        yield run
