"""The client's own HTTP/2, against grpcio's server and real shards."""

import contextlib
import gc
import math
import os
import resource
import signal
import socket
import struct
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import embank
from embank.rpc import direct, http2, streams
from embank.rpc.call import CHANGE, LOOKUP
from embank.rpc.channel import ChannelStream
from embank.rpc.direct import DirectStream
from embank.rpc.http2 import Broken
from embank_protos.limits import MAX_MESSAGE_BYTES
from embank_protos.wire.buffers import Buffers
from embank_protos.wire.grpc_options import SERVER_OPTIONS
from tests.client.rpc.going_direct import go_direct
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards, metric
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

NARROW = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1000),
    ("grpc.http2.max_frame_size", 16384),
]


@contextlib.contextmanager
def served(handler, options=(), metadata=()):
    methods = {"Call": grpc.stream_stream_rpc_method_handler(handler)}
    handlers = [grpc.method_handlers_generic_handler("Test", methods)]
    options = list({**dict(SERVER_OPTIONS), **dict(options)}.items())
    server = grpc.server(ThreadPoolExecutor(2), handlers, options=options)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with contextlib.closing(DirectStream(address, "/Test/Call", metadata)) as stream:
            yield stream
    finally:
        server.stop(0).wait()


def echo(requests, _):
    yield from requests


def message(*parts):
    return Buffers(list(parts), len(b"".join(parts)))


@pytest.mark.parametrize("options", [(), NARROW], ids=["usual", "narrow"])
def test_messages_of_any_size_and_number_of_parts_come_back(options, monkeypatch):
    rng = np.random.default_rng(0)
    # Less than the test moves, so that it hangs unless the windows are opened again.
    monkeypatch.setattr(http2, "_LARGEST_WINDOW", 1 << 20)
    monkeypatch.setattr(http2, "_WINDOW_STEP", 1 << 19)
    with served(echo, options) as stream:
        for size in (0, 1, 9, 16379, 16380, 32768, 65536, 300_000, 5_000_000, 3):
            data = rng.integers(0, 256, size, np.uint8)
            for parts in (1, 3, 2000):
                pieces = np.split(data, np.sort(rng.integers(0, size + 1, parts - 1)))
                stream.send([message(*pieces), message(b"", b"next")])
                assert bytes(stream.receive()) == data.tobytes()
                assert bytes(stream.receive()) == b"next"
                assert stream.usable()


def test_a_long_request_leaves_while_its_caller_is_elsewhere():
    arrived = threading.Event()

    def note(requests, _):
        for number, request in enumerate(requests):
            if number == 3:
                arrived.set()
                yield request[:3]

    with served(note, NARROW) as stream:
        stream.send([message(bytes([n]) * (4 << 20)) for n in range(4)])
        assert arrived.wait(60)
        assert bytes(stream.receive()) == b"\3\3\3"


@pytest.mark.parametrize("length", [1, 126, 127, 128, 254, 255, 4103])
def test_metadata_of_any_length_arrives(length):
    def tell(requests, context):
        yield dict(context.invocation_metadata())["authorization"].encode()
        yield from requests

    with served(tell, metadata=[("authorization", "x" * length)]) as stream:
        assert bytes(stream.receive()) == b"x" * length


def test_an_answer_is_read_though_the_stream_has_ended():
    with served(lambda requests, _: iter([next(requests)])) as stream:
        stream.send([message(b"last")])
        eventually(lambda: stream.tick() or stream._broken, "the stream's end")
        assert bytes(stream.receive()) == b"last"
        with pytest.raises(Broken):
            stream.receive()
        assert not stream.usable()


def test_a_refusal_breaks_the_stream():
    def refuse(requests, context):
        next(requests)
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")

    with served(refuse) as stream:
        stream.send([message(b"request")])
        with pytest.raises(Broken):
            stream.receive()


def test_ticks_answer_pings(monkeypatch):
    pings = []
    control = http2.Exchange._control

    def note(self, kind, *rest):
        if kind == http2._PING:
            pings.append(kind)
        control(self, kind, *rest)

    monkeypatch.setattr(http2.Exchange, "_control", note)
    with served(echo, [("grpc.keepalive_time_ms", 50)]) as stream:
        # A server sends no ping while its last is unanswered.
        eventually(lambda: stream.tick() or len(pings) > 4, "five pings")
        assert stream.usable()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("step", ["take", "received"])
def test_an_interruption_after_a_system_call_breaks_the_stream(monkeypatch, step, interruption):
    def interrupt(*_):
        raise interruption

    arrived = []
    with served(lambda requests, _: (arrived.append(r) or r for r in requests)) as stream:
        exchange = stream._exchange
        assert stream.usable()
        if step == "take":
            exchange.outgoing = type("Stuck", (Buffers,), {"take": interrupt})([], 0)
        else:
            monkeypatch.setattr(exchange, "received", interrupt)
        with pytest.raises(interruption):
            stream.send([message(b"once")]) or stream.receive()
        eventually(lambda: arrived, "the request")
        stream.tick()
        assert not stream.usable()
    assert arrived == [b"once"]


def test_a_signal_handler_may_close_the_stream_that_it_interrupts():
    def hold(requests, _):
        next(requests)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        yield from requests

    with served(hold) as stream:
        usual = signal.signal(signal.SIGUSR1, lambda *_: stream.close())
        try:
            stream.send([message(b"request")])
            with pytest.raises(Broken):
                stream.receive()
        finally:
            signal.signal(signal.SIGUSR1, usual)
        assert stream._socket.fileno() < 0


def test_a_long_request_leaves_though_no_thread_can_be_started(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(direct, "_thread", types.SimpleNamespace(start_new_thread=refuse))
    with served(echo, NARROW) as stream:
        stream.send([message(bytes(1 << 20))])
        assert len(stream.receive()) == 1 << 20


def test_a_server_that_never_greets_gets_no_stream(monkeypatch):
    monkeypatch.setattr(direct, "_CONNECT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError):
        DirectStream(f"127.0.0.1:{silent.getsockname()[1]}", "/Test/Call", ())


def test_half_of_the_open_files_are_left_to_the_trainer(monkeypatch):
    monkeypatch.setattr(direct.resource, "getrlimit", lambda _: (5, 5))
    with pytest.raises(OSError, match="few files"), served(echo):
        pass


def test_a_shard_may_open_as_many_files_as_the_system_lets_it():
    command = ["sh", "-c", 'ulimit -S -n 200; exec "$0" -m embank_server "$@"', sys.executable]
    with Shards(command=command) as shards:
        soft, hard = resource.prlimit(shards.processes[0].pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 200


def frame(kind, flags, stream, body):
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


def read(data, step):
    exchange = http2.Exchange("host:1", "/Test/Call", ())
    for start in range(0, len(data), step):
        exchange.received(0, memoryview(data[start : start + step]))
    return [bytes(whole) for whole in exchange.messages]


@pytest.mark.parametrize("step", [1, 2, 7, 100])
def test_messages_may_share_and_span_frames_that_arrive_in_pieces(step):
    stream = b"".join(struct.pack(">BI", 0, len(text)) + text for text in (b"one", b"", b"three"))
    frames = [frame(0, 0, 1, stream[a:b]) for a, b in ((0, 2), (2, 2), (2, 15), (15, 99))]
    unknown = frame(99, 0, 0, b"to be ignored")
    assert read(frame(1, 4, 1, b"\x88") + unknown.join(frames), step) == [b"one", b"", b"three"]


@pytest.mark.parametrize(
    "data",
    [
        frame(0, 8, 1, bytes(6)),
        frame(0, 1, 1, bytes(5)),
        frame(0, 0, 3, bytes(5)),
        frame(0, 0, 1, struct.pack(">BI", 1, 0)),
        frame(0, 0, 1, struct.pack(">BI", 0, MAX_MESSAGE_BYTES + 1)),
        frame(1, 5, 1, b"\x88"),
        frame(3, 0, 1, bytes(4)),
        frame(4, 0, 0, bytes(5)),
        frame(7, 0, 0, bytes(8)),
        frame(7, 0, 0, struct.pack(">II", 1, 2)),
    ],
    ids="padded last foreign compressed long trailers reset settings goaway error".split(),  # noqa: SIM905
)
def test_anything_unusual_breaks_the_stream(data):
    with pytest.raises(Broken):
        read(data, 100)


def test_a_peer_that_goes_away_gracefully_may_still_answer():
    exchange = http2.Exchange("host:1", "/Test/Call", ())
    data = frame(7, 0, 0, struct.pack(">II", 1, 0)) + frame(0, 0, 1, b"\0\0\0\0\2ok")
    exchange.received(0, memoryview(data))
    assert (exchange.retiring, bytes(exchange.messages[0])) == (True, b"ok")


def test_calls_leave_the_channel_and_return_to_it_for_a_lost_answer(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("secret")
    with (
        Shards(1, [f"--token-file={tmp_path / 'token'}"]) as shards,
        Proxy(shards.addresses[0]) as proxy,
        embank.connect(proxy.address, token="secret") as client,
    ):
        table = client.create_table("t", **COUNTER)
        go_direct(client, table)
        sent = []
        send = ChannelStream.send
        monkeypatch.setattr(ChannelStream, "send", lambda *args: sent.append(send(*args)))
        table.push(IDS, ONES)
        assert (table.read(IDS) == -1).all()
        assert not sent
        proxy.drop_next_answer()
        table.push(IDS, ONES)
        assert (len(sent), proxy.dropped_answers) == (1, 1)
        assert (table.read(IDS) == -2).all()
        assert metric(shards.metrics_urls, "embank_pushes_repeated_total", table="t") == 1


def test_calls_that_are_sent_again_and_again_open_no_further_streams(client, monkeypatch):
    monkeypatch.setattr(streams, "_SECONDS_BETWEEN_OPENINGS", 0)
    go_direct(client, client.create_table("t", **COUNTER))
    own = client._session.cluster.connections[0].streams
    eventually(lambda: math.inf not in own._next_opening.values(), "the streams to open")
    before = dict(own._next_opening)
    for _ in range(5):
        own.keep(LOOKUP.path, own.take(LOOKUP.path, direct=False))
    client._session.cluster.watchdog.wait_for_jobs()
    assert own._next_opening == before


def test_calls_go_on_where_no_direct_stream_can_be_opened(client, cluster, monkeypatch):
    refused = []

    def refuse(address, _):
        refused.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket, "create_connection", refuse)
    with embank.connect(cluster.addresses) as other:
        table = other.create_table("t", **COUNTER)
        eventually(lambda: refused, "an attempt to connect")
        table.push(IDS, ONES)
        assert (table.read(IDS) == -1).all()


def test_the_environment_turns_direct_streams_off(client, cluster, monkeypatch):
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", "0")
    with embank.connect(cluster.addresses) as other:
        other.create_table("t", **COUNTER).push(IDS, ONES)
        assert not any(c.streams._next_opening for c in other._session.cluster.connections)
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", "never")
    with pytest.raises(embank.InvalidArgument, match="'never', but must be true or false"):
        embank.connect(cluster.addresses)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "forgotten"])
def test_a_client_leaves_no_socket(client, cluster, closed):
    other = embank.connect(cluster.addresses)
    go_direct(other, other.create_table("t", **COUNTER))
    connections = other._session.cluster.connections
    sockets = [weakref.ref(s._socket) for c in connections for s in c.streams._all_direct()]
    if closed:
        other.close()
    else:
        del other, connections

    def all_are_closed():
        gc.collect()
        return all(not s() or s().fileno() < 0 for s in sockets)

    eventually(all_are_closed, "the sockets to close")
    assert len(sockets) >= 2 * len(cluster.addresses)


def test_a_forked_child_leaves_its_parents_streams_alone(client):
    table = client.create_table("t", **COUNTER)
    go_direct(client, table)
    connections = client._session.cluster.connections
    own = [stream for c in connections for stream in c.streams._direct[CHANGE.path]]
    if not (child := os.fork()):
        try:
            table.push(IDS, ONES)
            client.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert all(stream.usable() for stream in own)
    assert (table.read(IDS) == -1).all()
