"""Wrong address lists, lost answers, and shards that die, hang or come back empty."""

import pickle
import threading

import numpy as np
import pytest

import embank
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.local_pairs import paused
from tests.harness.loopback import free_port
from tests.harness.processes import Shards, metric
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually


@pytest.fixture(autouse=True, scope="module", params=["1", "0"], ids=["direct", "channel"])
def streams(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBANK_DIRECT_STREAMS", request.param)
        yield


@pytest.fixture
def cluster(clusters):
    return clusters(3)


@pytest.fixture
def proxy(cluster):
    with Proxy(cluster.addresses[1]) as proxy:
        proxy.addresses = [cluster.addresses[0], proxy.address, cluster.addresses[2]]
        yield proxy


@pytest.fixture(scope="module")
def pair(streams):
    with Shards(2, ["--max-clients=4"]) as shards:
        yield shards


def test_addresses_come_in_any_order_and_from_the_environment(client, cluster, monkeypatch):
    client.create_table("t", **COUNTER).write(IDS, IDS[:, None])
    monkeypatch.setenv("EMBANK_ADDRESSES", " , ".join(reversed(cluster.addresses)) + ",")
    for variable in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(variable, f"http://{cluster.addresses[0]}")  # It is no proxy.
    with embank.connect(timeout=10) as other:
        assert other.table("t").read(IDS)[:, 0].tolist() == IDS.tolist()


def test_connect_names_a_missing_doubled_or_foreign_shard(cluster, clusters, proxy, pair):
    a, b, c = cluster.addresses
    for addresses, message in [
        ([a, c], "missing shard 1"),
        ([a, b, b, c], "shard 1 of 3 is listed twice"),
        ([a, b, proxy.address], f"listed twice, as {b} and as {proxy.address}"),
        ([*clusters(1).addresses, b, c], rf"\({clusters(1).addresses[0]}\) is foreign"),
        ([], "no addresses"),
        (["7070"], "not HOST:PORT"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            embank.connect(addresses)
    embank.connect(pair.addresses).close()
    with embank.LocalCluster(2) as twin, pytest.raises(embank.InvalidArgument, match="foreign"):
        embank.connect([pair.addresses[0], twin.addresses[1]])


def test_connect_gives_up_on_a_shard_that_never_comes():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(embank.Unavailable, match=rf"{address} gave no answer in 0\.3 s"):
        embank.connect(address, timeout=0.3)


def test_a_push_whose_answer_is_dropped_is_applied_once(client, cluster, proxy):
    with embank.connect(proxy.addresses) as lossy:
        rprop = {**COUNTER, "optimizer": embank.optim.Rprop(lr=0.1)}
        table = lossy.create_table("t", **rprop)
        for _ in range(3):
            proxy.drop_next_answer()
            table.push(IDS, ONES)
        proxy.drop_next_answer()
        np.testing.assert_allclose(table.read(IDS), -(0.1 + 0.12 + 0.144), rtol=1e-6)
    assert proxy.dropped_answers == 4
    assert metric(cluster.metrics_urls, "embank_pushes_repeated_total", table="t") == 3


def failed_push(table, proxy):
    proxy.drop_next_answer(then_refuse=True)
    with pytest.raises(embank.Unavailable, match=r"shard 1 of 3 .* no answer") as failure:
        table.push(IDS, ONES)
    assert failure.value.applied_shards == (0, 2)
    return failure.value


def test_a_failed_push_blocks_later_ones_until_its_retry_finishes_it(client, proxy):
    with embank.connect(proxy.addresses, timeout=2) as lossy:
        table = lossy.create_table("t", **COUNTER)
        error = failed_push(table, proxy)
        for push in (lossy.push, lossy.push_async):
            with pytest.raises(embank.Error, match="earlier push is unfinished"):
                push(table.gradient(IDS, ONES))
        proxy.refusing = False
        lossy.create_table("other", **COUNTER).write(IDS, ONES)  # Other changes go on.
        error.retry()
        error.retry()
        table.push(IDS, ONES)
        assert (table.read(IDS) == -2).all()
        assert pickle.loads(pickle.dumps(error)).applied_shards == (0, 2)


def test_an_abandoned_push_stays_where_it_was_applied(client, proxy):
    with embank.connect(proxy.addresses, timeout=2) as lossy:
        table = lossy.create_table("t", **COUNTER)
        proxy.refusing = True
        proxy.cut()
        with pytest.raises(embank.Unavailable) as failure:
            table.push(IDS, ONES)
        failure.value.abandon()
        proxy.refusing = False
        table.push(IDS, ONES)
        assert sorted(table.read(IDS)[:, 0]) == [-2] * 8 + [-1] * 4
        with pytest.raises(embank.InvalidArgument, match="abandoned"):
            failure.value.retry()


def test_pushes_queued_behind_a_failure_go_with_its_retry(client, proxy):
    with embank.connect(proxy.addresses, timeout=2) as lossy:
        table = lossy.create_table("t", **COUNTER)
        proxy.drop_next_answer(then_refuse=True)
        futures = [lossy.push_async(table.gradient(IDS, ONES * 10**n)) for n in range(3)]
        with pytest.raises(embank.Unavailable, match="no answer") as failure:
            lossy.flush()
        assert all(isinstance(future.exception(), embank.Unavailable) for future in futures)
        proxy.refusing = False
        failure.value.retry()
        lossy.flush()
        assert (table.read(IDS) == -111).all()


def crowd_out(addresses):
    for _ in range(4):
        with embank.connect(addresses) as other:
            other.table("forgetful").write(IDS, None)


def test_an_idle_client_that_was_forgotten_goes_on_but_a_retry_is_refused(pair):
    with (
        Proxy(pair.addresses[1]) as proxy,
        embank.connect([pair.addresses[0], proxy.address], timeout=2) as client,
    ):
        table = client.create_table("forgetful", **COUNTER)
        crowd_out(pair.addresses)
        table.push(IDS, ONES)
        proxy.drop_next_answer(then_refuse=True)
        with pytest.raises(embank.Unavailable) as failure:
            table.push(IDS, ONES)
        crowd_out(pair.addresses)
        proxy.refusing = False
        for _ in range(2):
            with pytest.raises(embank.OutcomeUnknown, match="outcome unknown"):
                failure.value.retry()
        failure.value.abandon()
        table.push(IDS, ONES)
        assert (table.read(IDS) == -3).all()


def test_a_shard_that_hangs_gives_unavailable_and_the_push_is_applied_once(pair):
    with embank.connect(pair.addresses, timeout=2) as client:
        table = client.create_table("hanging", **COUNTER)
        with (
            paused(pair.processes[0]),
            pytest.raises(embank.Unavailable, match="shard 0 of 2") as failure,
        ):
            table.push(IDS, ONES)
        failure.value.retry()
        assert (table.read(IDS) == -1).all()


@pytest.mark.parametrize("shard", [0, 1])
def test_a_dead_shard_is_unavailable_and_an_empty_one_has_lost_data(pair, shard):
    name = f"lost{shard}"
    with embank.connect(pair.addresses, timeout=2) as client:
        table = client.create_table(name, **COUNTER)
        pair.kill(shard)
        with pytest.raises(embank.Unavailable, match=f"shard {shard} of 2 .*timeout="):
            table.read(IDS)
        pair.start(shard)
        with embank.connect(pair.addresses) as fresh:
            for _ in range(30):  # So that the new history is the longer one.
                fresh.create_table(f"busy{shard}", **COUNTER).push(IDS, ONES)
            for call in (lambda: fresh.table(name), lambda: fresh.create_table(name, **COUNTER)):
                with pytest.raises(embank.DataLoss, match=f"missing on shard {shard} of 2"):
                    call()
            for call in (lambda: table.read(IDS), lambda: table.push(IDS, ONES), table.info):
                with pytest.raises(embank.DataLoss, match=f"shard {shard} of 2"):
                    call()
            fresh.drop_table(name)
            assert not fresh.create_table(name, **COUNTER).read(IDS).any()


def test_closing_a_client_ends_its_waiting_calls(client, cluster):
    other = embank.connect(cluster.addresses, rank=0)
    errors = []
    table = other.create_table("t", **COUNTER, update=embank.Sync(2))
    empty = table.info().bytes

    def push():
        with pytest.raises(embank.Unavailable, match="closed") as failure:
            table.push(IDS, ONES)
        errors.append(failure.value)

    thread = threading.Thread(target=push)
    thread.start()
    eventually(lambda: table.info().bytes != empty, "a held gradient")
    other.close()
    thread.join()
    assert errors
    with pytest.raises(embank.Unavailable, match="closed"):
        table.read(IDS)


@pytest.mark.parametrize("timeout", [1e10, 10**400, float("inf")], ids=["1e10", "1e400", "inf"])
def test_a_timeout_may_be_as_long_as_one_likes(client, cluster, timeout):
    with embank.connect(cluster.addresses, timeout=timeout) as patient:
        assert patient.create_table("t", **COUNTER).read(0) == 0
