"""An outage costs a pause if it ends in time, and otherwise an error that names its cause."""

import contextlib
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank.rpc.call import CHANGE, LOOKUP, Call
from embank_protos.v1 import shard_pb2 as pb
from tests.client.rpc.going_direct import go_direct
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.needs import REPOSITORY
from tests.harness.processes import Shards, metric
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

PAUSED = """
import sys, embank
print(flush=True)
client = embank.connect(sys.argv[1], rank=0, timeout=3)
print(flush=True)
client.table("t").push([0], [[1.0]])
"""


@pytest.fixture
def cluster(clusters):
    return clusters(2)


def lead_to(proxy, address):
    host, port = address.rsplit(":", 1)
    proxy._target = host, int(port)
    proxy.cut()


def test_a_trainers_own_pause_is_no_silence_of_the_shard(clusters):
    address = clusters(1).addresses[0]
    with Proxy(address) as proxy, embank.connect(address, rank=1) as client:
        table = client.create_table("t", **COUNTER, update=embank.Sync(2))
        empty = table.info().bytes
        proxy.refusing = True
        command = [sys.executable, "-c", PAUSED, proxy.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:

            def pause():
                trainer.send_signal(signal.SIGSTOP)
                time.sleep(3.3)
                trainer.send_signal(signal.SIGCONT)
                time.sleep(0.3)

            try:
                trainer.stdout.readline()
                time.sleep(0.2)
                pause()  # Within `connect`.
                proxy.refusing = False
                assert trainer.stdout.readline()
                eventually(lambda: table.info().bytes > empty, "the trainer's push")
                pause()
                table.push([0], [[1.0]])
                assert trainer.wait(60) == 0
                assert table.read(0) == -1
            finally:
                trainer.kill()
                client.drop_table("t")


@pytest.mark.parametrize("direct", ["1", "0"], ids=["direct", "channel"])
def test_another_shard_at_an_address_is_a_pause(client, cluster, monkeypatch, direct):
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", direct)
    first, second = cluster.addresses

    def refusals():
        return metric(
            cluster.metrics_urls[1:], "embank_rpc_duration_seconds_count", code="UNAVAILABLE"
        )

    with (
        Proxy(first) as proxy,
        embank.connect([proxy.address, second]) as own,
        ThreadPoolExecutor(3) as threads,
    ):
        table = own.create_table("t", **COUNTER)
        table.push(IDS, ONES)
        before = refusals()
        lead_to(proxy, second)
        calls = [
            threads.submit(table.push, IDS, ONES),
            threads.submit(table.read, IDS),
            threads.submit(own.tables),
        ]
        eventually(lambda: refusals() >= before + 6, "the wrong shard's refusals")
        assert not any(call.done() for call in calls)
        # Connections stay where they lead, as when DNS changes. The client must drop them itself.
        proxy._target = ("127.0.0.1", int(first.rsplit(":", 1)[1]))
        assert [call.result(60) for call in calls][2] == ["t"]
        assert (table.read(IDS) == -2).all()


def test_the_error_says_which_shard_answered(client, cluster, monkeypatch):
    # The worst case: each probe finds the wrong shard at work on its refusal.
    answered = Call._on_probe_answered
    working = pb.ProbeResponse(working=True).SerializeToString()
    monkeypatch.setattr(Call, "_on_probe_answered", lambda call, _: answered(call, working))
    first, second = cluster.addresses
    with Proxy(first) as proxy, embank.connect([proxy.address, second], timeout=1.5) as own:
        table = own.create_table("t", **COUNTER)
        lead_to(proxy, second)
        for call in (own.tables, lambda: table.push(IDS, ONES)):
            with pytest.raises(embank.Unavailable, match=r"shard 0 of 2.*shard 1 of 2") as failure:
                call()
            assert not isinstance(failure.value, embank.DataLoss)
        lead_to(proxy, first)
        failure.value.retry()
        assert (table.read(IDS) == -1).all()


def test_a_lone_shard_that_came_back_empty_and_was_renamed_has_lost_data():
    with Shards() as shards, embank.connect(shards.addresses, timeout=1.5) as client:
        table = client.create_table("t", **COUNTER)
        shards.kill(0)
        shards.start(0)
        with embank.connect(shards.addresses) as other:
            new = other.create_table("t", **COUNTER)
            with pytest.raises(embank.DataLoss, match="came back empty"):
                table.push(IDS, ONES)
            assert not new.read(IDS).any()


def test_a_broken_direct_stream_retires_its_idle_siblings(client):
    table = client.create_table("t", **COUNTER)
    go_direct(client, table)
    idle = client._session.cluster.connections[0].streams._direct
    siblings = list(idle[LOOKUP.path])
    for stream in idle[CHANGE.path]:
        stream.send = lambda _, stream=stream: stream.cancel()
    table.push(IDS, ONES)
    assert not any(sibling.usable() for sibling in siblings)
    assert (table.read(IDS) == -1).all()


def test_calls_find_a_shard_that_has_moved_to_another_ip(tmp_path):
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    trial = [*unshare, "ip", "link", "add", "type", "veth"]
    if not (shutil.which("unshare") and subprocess.run(trial, check=False).returncode == 0):
        pytest.skip("needs unshare, ip and the right to make network namespaces")
    command = [*unshare, sys.executable, "-m", "tests.client.rpc.moving_host", tmp_path, "15", "0"]
    subprocess.run(command, cwd=REPOSITORY, check=True)


class LimitingProxy(Proxy):
    """As nginx, it answers 413 once the body of a stream, with all its requests, passes 1 MiB."""

    def _requests(self, client, shard):
        sizes = {}
        with contextlib.suppress(OSError), client.makefile("rb") as frames:
            shard.sendall(frames.read(24))
            while len(header := frames.read(9)) == 9:
                body = frames.read(int.from_bytes(header[:3]))
                stream = int.from_bytes(header[5:])
                sizes[stream] = sizes.get(stream, 0) + len(body) * (header[3] == 0)
                if sizes[stream] > 1 << 20:
                    status = b"\x08\x03413"  # HPACK: ":status", and its value.
                    client.sendall(struct.pack(">IBI", len(status) << 8 | 1, 5, stream) + status)
                    client.shutdown(socket.SHUT_WR)
                    frames.read()
                    break
                shard.sendall(header + body)
        with contextlib.suppress(OSError):
            shard.shutdown(socket.SHUT_RDWR)


def test_a_proxys_limit_on_size_is_named_and_smaller_pushes_pass_it(client, cluster):
    first, second = cluster.addresses
    with LimitingProxy(first) as proxy, embank.connect([proxy.address, second]) as own:
        table = own.create_table("t", **{**COUNTER, "rows": 1 << 14, "dim": 64})
        for _ in range(5):
            table.push(np.arange(5000), np.ones((5000, 64)))
        assert (table.read(np.arange(5000)) == -5).all()
        with pytest.raises(embank.ResourceExhausted, match=r"HTTP 413.*docs/proxies\.md"):
            table.push(np.arange(1 << 14), np.ones((1 << 14, 64)))
