"""A trainer that stops within a large call, and calls that the shard has no memory for."""

import contextlib
import queue
import socket

import grpc
import numpy as np
import pytest

import embank
from embank.cli.scrape import scrape
from embank.rpc.http2 import Exchange
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter
from tests.harness.counter import COUNTER
from tests.harness.loopback import channel_to
from tests.harness.waiting import eventually

MIB = 1 << 20
SERVICE = "/embank.v1.ShardService"
IDS, ONES = np.arange(8192), np.ones((8192, 256), np.float32)  # 8 MiB


@pytest.fixture(scope="module")
def cluster(device_name):
    """Calls have 128 MiB, and the 8 MiB that the table leaves."""
    options = ["--max-bytes-in-flight=16MiB", "--memory-limit=16MiB"]
    with embank.LocalCluster(1, device=device_name, options=options) as cluster:
        yield cluster


@pytest.fixture
def table(client):
    return client.create_table("t", **{**COUNTER, "rows": 8192, "dim": 256})


def in_flight(cluster):
    return scrape(cluster.metrics_urls[0]).total("embank_in_flight_bytes")


def until_in_flight(cluster, holds):
    eventually(
        lambda: holds(in_flight(cluster)),
        lambda: f"the bytes in flight to change from {in_flight(cluster)}",
    )


@contextlib.contextmanager
def stalled_request(cluster, size):
    """Announces a request, and sends none of it."""
    frames = queue.SimpleQueue()
    frames.put(pb.ChangeRequest(payload_size=size).SerializeToString())
    with channel_to(cluster.addresses[0]) as channel:
        call = channel.stream_stream(f"{SERVICE}/ChangeStream")(iter(frames.get, None))
        until_in_flight(cluster, lambda held: held == size)
        yield call
        frames.put(None)
    until_in_flight(cluster, lambda held: held == 0)


def test_others_go_past_a_request_that_does_not_come(cluster, table):
    with stalled_request(cluster, 64 * MIB) as stalled:
        table.push(IDS, ONES)
        assert (table.read(IDS) == -1).all()
        assert not stalled.done()


def test_a_request_that_does_not_come_is_ended_when_others_need_its_memory(cluster, table):
    with stalled_request(cluster, 130 * MIB) as stalled:
        table.push(IDS, ONES)
        assert stalled.code() is grpc.StatusCode.CANCELLED
    assert (table.read(IDS) == -1).all()


def test_others_go_past_an_answer_that_is_not_read(cluster, table):
    with channel_to(cluster.addresses[0]) as channel:
        described = channel.unary_unary(f"{SERVICE}/Describe")(
            pb.DescribeRequest(name="t").SerializeToString()
        )
    request, payload = pb.LookupRequest(), PayloadWriter()
    table_id = pb.DescribeResponse.FromString(described).tables[0].id
    query = request.queries.add(table=table_id, kind=pb.QUERY_KIND_ROWS)
    payload.add(query.bags.ids, np.zeros(12 << 10, np.int32))
    for _ in range(6):
        request.queries.append(query)
    exchange = Exchange(cluster.addresses[0], f"{SERVICE}/LookupStream", ())
    exchange.send(payload.messages(request)[0])
    exchange.release()
    host, port = cluster.addresses[0].split(":")
    with socket.create_connection((host, int(port))) as unread:
        unread.sendall(exchange.outgoing.joined())
        until_in_flight(cluster, lambda held: held > 84 * MIB)
        table.push(IDS, ONES)
        assert (table.read(IDS) == -1).all()
        assert in_flight(cluster) > 84 * MIB
    until_in_flight(cluster, lambda held: held == 0)


def test_a_call_that_can_never_fit_is_refused_and_changes_nothing(client, table):
    wide = client.create_table("wide", dim=256, optimizer=embank.optim.SGD())
    many = np.arange(140 << 10)
    refusal = "only 136 MiB is left for calls; send smaller batches"
    with pytest.raises(embank.ResourceExhausted, match=refusal):
        wide.embedding_bag(many[:, None])
    with pytest.raises(embank.ResourceExhausted, match=refusal) as failure:
        wide.push(many, np.ones((len(many), 256), np.float32))
    failure.value.abandon()
    assert wide.info().rows == 0
    table.push(IDS, ONES)
    assert (table.read(IDS) == -1).all()
