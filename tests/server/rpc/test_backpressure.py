"""Limits on memory and on calls in progress."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from tests.harness.loopback import channel_to

SPEC = {
    "rows": 4096,
    "dim": 256,
    "optimizer": embank.optim.SGD(1.0),
    "init": embank.init.Constant(0),
}
IDS, ONES = np.arange(4096), np.ones((4096, 256), np.float32)  # 4 MiB


@pytest.fixture(scope="module")
def cluster(device_name):
    options = ["--max-bytes-in-flight=1MiB", "--max-call-bytes=6MiB", "--memory-limit=40MiB"]
    with embank.LocalCluster(1, device=device_name, options=options) as cluster:
        yield cluster


@pytest.mark.parametrize("update", [embank.Async(), embank.Sync(8, "sum")], ids=["async", "sync"])
def test_under_overload_trainers_wait_and_health_checks_answer(client, cluster, update):
    pytest.importorskip("grpc_health")
    table = client.create_table("t", **SPEC, update=update)

    def train(rank):
        with embank.connect(cluster.addresses, rank=rank) as own:
            for _ in range(4):
                own.push(own.lookup(embank.Rows(own.table("t"), IDS))[0].gradient(ONES))

    with (
        ThreadPoolExecutor(8) as threads,
        channel_to(cluster.addresses[0]) as channel,
    ):
        futures = [threads.submit(train, rank) for rank in range(8)]
        while not all(future.done() for future in futures):
            answer = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
            assert answer == b"\x08\x01"  # SERVING
    assert [future.result() for future in futures] == [None] * 8
    assert (table.read(IDS) == -32).all()


def test_held_gradients_count_as_memory_and_a_refused_push_can_be_retried(client, cluster):
    table = client.create_table("t", **SPEC, update=embank.Sync(2, "sum"))
    client.create_table("ballast", rows=34 * 1024, dim=256, optimizer=None)
    with (
        embank.connect(cluster.addresses, rank=0) as a,
        embank.connect(cluster.addresses, rank=1) as b,
    ):
        with pytest.raises(embank.ResourceExhausted, match="--memory-limit") as failure:
            a.table("t").push(IDS, ONES)
        a.drop_table("ballast")
        other = b.push_async(b.table("t").gradient(IDS, ONES))
        failure.value.retry()
        other.result()
    assert (table.read(IDS) == -2).all()


def test_a_lookup_or_push_past_the_limit_is_refused_but_reads_and_writes_have_none(client):
    table = client.create_table("t", **{**SPEC, "rows": 8192})
    ids, ones = np.arange(8192), np.ones((8192, 256), np.float32)
    for call in (lambda: table.push(ids, ones), lambda: client.lookup(embank.Rows(table, ids))):
        with pytest.raises(embank.ResourceExhausted, match=r"limit is 6 MiB \(--max-call-bytes\)"):
            call()
    table.write(ids, ones)
    table.push(IDS, ONES)
    assert table.read(ids).sum() == ONES.size


def test_rows_that_a_small_request_would_expand_to_count_against_the_limit(client, cluster):
    table = client.create_table("t", **{**SPEC, "rows": None}, update=embank.Sync(1))
    bag = np.arange(100_000)[None]
    with pytest.raises(embank.ResourceExhausted, match=r"unknown ids.*--max-call-bytes"):
        table.embedding_bag(bag)
    client.create_table("dense", **{**SPEC, "rows": 8192}, update=embank.Sync(2))
    with embank.connect(cluster.addresses, rank=0) as own:
        gradient = own.table("dense").embedding_bag(bag[:, :8192]).gradient(ONES[:1])
        with pytest.raises(embank.ResourceExhausted, match="held for its step"):
            own.push(gradient)
