"""etcd and Kubernetes behind a network that misbehaves."""

import socket
import threading
import time

import pytest

from embank_kernels.errors import Unavailable
from tests.harness.arbiters import NETWORKED
from tests.harness.loopback import free_port
from tests.harness.waiting import eventually
from tests.server.arbiters.relays import answering, relaying, serving, silent

PATIENCE = 30


@pytest.fixture(params=NETWORKED)
def place(request, arbiters):
    return arbiters(request.param).place()


def test_reads_and_swaps_share_one_connection(place):
    with serving(relaying(place.server.port)) as relay:
        arbiter = place.open(port=relay.port)
        assert relay.accepted == 0
        for text in "abc":
            assert arbiter.swap(arbiter.read(PATIENCE).version, text, PATIENCE)
        assert relay.accepted == 1


def test_a_connection_that_was_closed_meanwhile_is_replaced(place):
    connections = []

    def handle(connection):
        connections.append(connection)
        relaying(place.server.port)(connection)

    with serving(handle) as relay:
        arbiter = place.open(port=relay.port)
        arbiter.read(PATIENCE)
        connections[0].shutdown(socket.SHUT_RDWR)
        assert arbiter.swap("", "stored", PATIENCE) is True


def test_a_silent_server_is_left_at_the_timeout(place):
    left = threading.Event()
    with serving(lambda connection: (silent(connection), left.set())) as server:
        with pytest.raises(Unavailable, match=f"127.0.0.1:{server.port}: no answer in time"):
            place.open(port=server.port).read(0.2)
        assert left.wait(PATIENCE)


def test_the_timeout_ends_an_answer_that_trickles(arbiters):
    left = threading.Event()

    def trickle(connection):
        try:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n")
            while True:
                connection.sendall(b" ")
                time.sleep(0.01)
        finally:
            left.set()

    with serving(trickle) as server:
        with pytest.raises(Unavailable, match="no answer in time"):
            arbiters("etcd").place().open(port=server.port).read(0.3)
        assert left.wait(PATIENCE)


def test_the_timeout_ends_name_resolution_and_nothing_is_sent_later(place, monkeypatch):
    resolve, may_answer = socket.getaddrinfo, threading.Event()
    arbiter = place.open()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda *a, **k: may_answer.wait() and resolve(*a, **k))
        with pytest.raises(Unavailable, match="no answer in time"):
            arbiter.swap("", "late", 0.1)
        may_answer.set()
        eventually(lambda: "arbiter" not in [t.name for t in threading.enumerate()], "its thread")
    assert place.read() is None


def test_proxy_variables_are_ignored(place, monkeypatch):
    with serving(silent) as proxy:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert place.read() is None
        assert proxy.accepted == 0


def test_a_redirect_is_not_followed(arbiters):
    with serving(silent) as elsewhere:
        moved = f"HTTP/1.1 307 Moved\r\nLocation: http://127.0.0.1:{elsewhere.port}/\r\n\r\n"
        with serving(answering(moved.encode())) as server, pytest.raises(Unavailable, match="307"):
            arbiters("etcd").place().open(port=server.port).read(PATIENCE)
        assert elsewhere.accepted == 0


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"\x1b[2J not HTTP\r\n\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n<html>",
        b"HTTP/1.1 200 OK\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\n\r\n" + b"[" * 100_000,
        b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"header": {"revision": "1"}',
        b'HTTP/1.1 503 No\r\n\r\n{"message": "two\\nlines"}',
    ],
    ids=lambda answer: repr(answer[:40]),
)
def test_a_strange_answer_is_neither_a_missing_record_nor_a_refused_swap(arbiters, answer):
    with serving(answering(answer)) as server:
        arbiter = arbiters("etcd").place().open(port=server.port)
        for call in (lambda: arbiter.read(PATIENCE), lambda: arbiter.swap("", "x", PATIENCE)):
            with pytest.raises(Unavailable) as failure:
                call()
            assert str(failure.value).isprintable()


def test_a_closed_port_is_named(place):
    port = free_port()
    with pytest.raises(Unavailable, match=f"127.0.0.1:{port}: .*refused"):
        place.open(port=port).read(PATIENCE)
