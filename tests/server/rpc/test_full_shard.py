"""What still works when a shard's tables leave calls only their least allowance."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter
from tests.harness.counter import COUNTER
from tests.harness.loopback import channel_to
from tests.harness.processes import metric

MIB = 1 << 20
ANY_ID = {**COUNTER, "rows": None}


@pytest.fixture(scope="module")
def cluster(device_name):
    options = ["--max-bytes-in-flight=4MiB", "--memory-limit=100MiB"]
    with embank.LocalCluster(1, device=device_name, options=options) as cluster:
        yield cluster


@pytest.fixture
def send(cluster):
    """Sends a change on a stream, from one registered client."""
    with channel_to(cluster.addresses[0]) as channel:
        stream = channel.stream_stream("/embank.v1.ShardService/ChangeStream")

        def send(request, payload=None):
            frames = (
                message.joined() for message in (payload or PayloadWriter()).messages(request)
            )
            return pb.ChangeResponse.FromString(next(stream(frames)))

        send.client = send(pb.ChangeRequest(register=pb.Register())).client
        describe = channel.unary_unary("/embank.v1.ShardService/Describe")
        request = pb.DescribeRequest(name="t").SerializeToString()
        send.table = lambda: pb.DescribeResponse.FromString(describe(request)).tables[0].id
        yield send


def fill(client, leaving):
    used = sum(client.table(name).info().bytes for name in client.tables())
    rows = (100 * MIB - used - leaving) // 1024
    client.create_table("ballast", rows=rows, dim=256, optimizer=None)


def test_a_repeat_that_no_longer_fits_is_answered_as_a_repeat(client, send):
    table, count = client.create_table("t", **{**COUNTER, "dim": 1024}), 33 << 10
    request, payload = pb.ChangeRequest(client=send.client, number=1), PayloadWriter()
    payload.add(request.push_batch.blocks.values, np.ones(count << 10, np.float32).view(np.uint8))
    lines = [np.uint64(send.table()).view(np.int64), pb.QUERY_KIND_SUM, count, count, -1, -1]
    payload.add(request.push_batch.batch.spans, np.array(lines, np.int64)[:, None])
    payload.add(request.push_batch.batch.ids, np.zeros(count, np.int32))
    assert not send(request, payload).HasField("failure")
    fill(client, leaving=0)
    again = send(request, payload)
    assert (again.repeated, again.failure.message) == (True, "")
    request.number = 2
    assert send(request, payload).failure.reason == pb.REASON_RESOURCE_EXHAUSTED
    assert table.read(0)[0] == -count


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_largest_piece_that_release_0_1_writes_fits(client, send, dtype):
    count = 16 * MIB // (8 + np.dtype(dtype).itemsize)
    table = client.create_table("t", rows=count, dim=1, dtype=dtype, optimizer=None)
    fill(client, leaving=0)
    request, payload = pb.ChangeRequest(client=send.client, number=1), PayloadWriter()
    request.write.table = send.table()
    payload.add(request.write.rows.ids, np.arange(count))
    payload.add(request.write.rows.values, np.ones((count, 1), dtype))
    assert send(request, payload).failure.message == ""
    assert table.read(count - 1)[0] == 1


def push_as_ranks(cluster, ranks, count):
    """Each rank pushes ids of its own. Returns for each whether that was accepted."""

    def push(rank):
        with embank.connect(cluster.addresses, rank=rank) as own:
            table = own.table("t")
            try:
                table.push(rank * count + np.arange(count), np.ones((count, 1)))
            except embank.ResourceExhausted as refusal:
                refusal.abandon()
                return False
            return True

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(push, range(ranks)))


def test_a_step_with_more_new_ids_than_could_be_placed_at_once_ends(client, cluster):
    table = client.create_table("t", **ANY_ID, update=embank.Sync(8, "sum"))
    assert push_as_ranks(cluster, 8, 250_000) == [True] * 8
    assert table.info().rows == 2_000_000
    assert (table.read(np.arange(0, 2_000_000, 999)) == -1).all()


def test_a_table_that_must_place_them_at_once_refuses_early_so_the_step_ends(client, cluster):
    table = client.create_table("t", **ANY_ID, expire_after=1e6, update=embank.Sync(8, "sum", 60))
    accepted = sum(push_as_ranks(cluster, 8, 250_000))
    assert 2 <= accepted < 8
    assert table.info().rows == accepted * 250_000


def test_a_lookup_that_is_run_again_counts_its_ids_once(client, cluster):
    table = client.create_table("t", **{**ANY_ID, "dim": 64})
    ids = np.arange(20_000).reshape(200, 100)

    def look_up(_):
        for _ in range(5):
            table.embedding_bag(ids)
            table.candidate_softmax(np.ones((200, 64)), ids)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(look_up, range(4)))
    counted = metric(cluster.metrics_urls, "embank_ids_looked_up_total", table="t")
    assert counted == 4 * 5 * 2 * ids.size
