"""Sync and Async, with trainers that leave, die and come back."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank import Async, Sync
from tests.harness import trainers
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import metric
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

HELD_BYTES = len(IDS) * (8 + 4)  # A held gradient has an int64 and a float32 for each id.
two_shards = pytest.mark.parametrize("cluster", [2], indirect=True)


@pytest.fixture
def rank(client, cluster):
    """Connects as a rank, and opens table "t"."""
    with contextlib.ExitStack() as clients:

        def connect(number, **options):
            own = clients.enter_context(embank.connect(cluster.addresses, rank=number, **options))
            return own, own.table("t")

        yield connect


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def finish(processes):
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.parametrize(("reduce", "expected"), [("mean", [-2, -1, 0]), ("sum", [-6, -3, 0])])
def test_a_step_is_one_update_on_all_ranks_gradients(client, rank, reduce, expected):
    client.create_table("t", **COUNTER, update=Sync(3, reduce))
    (_, a), (_, b), (_, c) = rank(0), rank(1), rank(2)
    together(lambda: a.push([0, 1], [[1], [3]]), lambda: b.push([0], [[5]]), lambda: c.push([], []))
    assert a.read([0, 1, 2])[:, 0].tolist() == expected


def test_ranks_are_summed_first_and_added_in_rank_order(client, rank):
    client.create_table("t", **COUNTER, update=Sync(3, "sum"))
    gradients = [[[2.0**24]], [[1], [1]], [[1]]]
    futures = []
    for number in (2, 1, 0):
        own, table = rank(number)
        futures.append(
            own.push_async(table.gradient([5] * len(gradients[number]), gradients[number]))
        )
        time.sleep(0.05)
    assert [future.result() for future in futures] == [None] * 3
    assert table.read(5) == -(np.float32(2**24) + np.float32(2) + np.float32(1))


@two_shards
def test_four_trainer_processes_follow_one_on_the_joined_batch_and_repeat_bit_for_bit(
    client, cluster
):
    finish([trainers.launch("regress", cluster.addresses, number) for number in range(4)])
    alone = trainers.regression_table(client, "alone")
    for step in range(trainers.STEPS):
        trainers.regression_step(client, alone, step, range(4))
    first, second = (client.table(name).read(range(trainers.ROWS)) for name in ("first", "second"))
    np.testing.assert_allclose(first, alone.read(range(trainers.ROWS)), atol=1e-5)
    assert first.tobytes() == second.tobytes()


def test_uneven_numbers_of_batches_finish_round_after_round(client, rank):
    client.create_table("t", **COUNTER, update=Sync(3))

    def train(number, rounds):
        own, table = rank(number)
        for batches in rounds[:-1]:
            for _ in range(batches):
                table.push(IDS, ONES * 6 * (number + 1))
            table.leave()
        for _ in range(rounds[-1]):
            table.push(IDS, ONES * 6 * (number + 1))
        own.close()

    together(lambda: train(0, [1, 0, 2]), lambda: train(1, [2, 1, 1]), lambda: train(2, [3, 1, 1]))
    means = [12, 15, 18] + [15] + [12, 6]  # noqa: RUF005
    assert (client.table("t").read(IDS) == -sum(means)).all()


def test_a_step_that_times_out_names_the_ranks_and_discards_nothing(client, rank, cluster):
    client.create_table("t", **COUNTER, update=Sync(3, "sum", timeout=0.3))
    (_, a), (b_client, b) = rank(0), rank(1)
    with contextlib.suppress(KeyError), embank.connect(cluster.addresses, rank=2) as crashing:
        crashing.table("t")
        raise KeyError  # A trainer that ends by an exception does not leave.
    with pytest.raises(embank.StepTimeout, match="ranks 1, 2 did not push step 0") as first:
        a.push(IDS, ONES)
    with pytest.raises(embank.StepTimeout, match="rank 2 did not") as second:
        b_client.push(b.gradient(IDS, ONES * 10))
    with pytest.raises(embank.StepTimeout, match="rank 2 did not"):
        first.value.retry()
    assert not a.read(IDS).any()
    rank(2)[1].push(IDS, ONES * 100)
    first.value.retry()
    second.value.retry()
    assert (a.read(IDS) == -111).all()


def test_waiting_for_a_step_outlasts_the_clients_timeout(client, rank):
    client.create_table("t", **COUNTER, update=Sync(2, "sum"))
    (a_client, a), (_, b) = rank(0, timeout=2), rank(1)
    waiting = a_client.push_async(a.gradient(IDS, ONES))
    time.sleep(3)
    b.push(IDS, ONES)
    waiting.result()
    assert (a.read(IDS) == -2).all()


@two_shards
def test_a_trainer_killed_between_two_shards_is_named_and_resumes_in_step(client, cluster, rank):
    client.create_table("t", **COUNTER, update=Sync(2, "sum"))
    own, table = rank(0)

    def tell(process, number):
        print(number, file=process.stdin, flush=True)

    with Proxy(cluster.addresses[1]) as proxy:
        doomed = trainers.launch("obey", [cluster.addresses[0], proxy.address], 1)
        tell(doomed, 10)
        table.push(IDS, ONES)
        assert doomed.stdout.readline() == "pushed\n"
        proxy.refusing = True
        proxy.cut()
        empty = table.info().bytes
        tell(doomed, 100)
        eventually(lambda: table.info().bytes > empty, "a held gradient")
        doomed.kill()
        doomed.communicate()
    client.create_table("t", **COUNTER, update=Sync(2, "sum", timeout=0.3))
    with pytest.raises(embank.StepTimeout, match="rank 1 did not push step 1") as failure:
        table.push(IDS, ONES)
    assert failure.value.applied_shards == (0,)
    client.create_table("t", **COUNTER, update=Sync(2, "sum"))
    back = trainers.launch("obey", cluster.addresses, 1)
    tell(back, 100)
    tell(back, 1000)
    failure.value.retry()
    own.push(table.gradient(IDS, ONES))
    back.communicate()
    assert (table.read(IDS) == -1113).all()


def test_a_restarted_rank_fences_its_predecessor_and_goes_on_after_its_push(client, rank):
    client.create_table("t", **COUNTER, update=Sync(2, "sum", timeout=0.3))
    (_, old), (new_client, new), (_, other) = rank(0), rank(0), rank(1)
    with pytest.raises(embank.StepTimeout) as failure:
        old.push(IDS, ONES)
    failure.value.abandon()
    client.create_table("t", **COUNTER, update=Sync(2, "sum"))
    before = new.info().bytes
    ahead = new_client.push_async(new.gradient(IDS, ONES * 10))
    eventually(lambda: new.info().bytes == before + HELD_BYTES, "a held gradient")
    with pytest.raises(embank.PermissionDenied, match="another client has taken rank 0"):
        old.push(IDS, ONES * 1000)
    other.push(IDS, ONES * 100)
    assert (other.read(IDS) == -101).all()
    other.push(IDS, ONES * 100)
    ahead.result()
    assert (other.read(IDS) == -211).all()


@two_shards
def test_a_leave_that_reached_one_shard_is_finished_by_the_restarted_rank(client, cluster, rank):
    client.create_table("t", **COUNTER, update=Sync(2, "sum"))
    _, other = rank(1)
    with Proxy(cluster.addresses[1]) as proxy:
        dying = embank.connect([cluster.addresses[0], proxy.address], rank=0, timeout=2)
        table = dying.table("t")
        together(lambda: table.push(IDS, ONES), lambda: other.push(IDS, ONES))
        proxy.refusing = True
        proxy.cut()
        with pytest.raises(embank.Unavailable), dying:
            table.leave()
    back, table = rank(0)
    next_round = back.push_async(table.gradient(IDS, ONES * 100))
    other.push(IDS, ONES * 10)
    assert (other.read(IDS) == -12).all()
    other.leave()
    other.push(IDS, ONES * 100)
    next_round.result()
    assert (other.read(IDS) == -212).all()


def test_a_push_deposits_all_its_tables_before_it_waits(client, rank):
    for name in ("t", "u"):
        client.create_table(name, **COUNTER, update=Sync(2, "sum"))
    (a, at), (b, bt) = rank(0), rank(1)
    au, bu = a.table("u"), b.table("u")
    together(
        lambda: a.push(at.gradient(IDS, ONES), au.gradient(IDS, ONES)),
        lambda: b.push(bu.gradient(IDS, ONES), bt.gradient(IDS, ONES)),
    )
    assert (at.read(IDS) + au.read(IDS) == -4).all()


def test_a_missing_or_wrong_rank_is_refused(client, rank, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    client.create_table("t", **COUNTER, update=Sync(1))
    with pytest.raises(embank.InvalidArgument, match=r"needs a rank: .*\$RANK"):
        rank(None)[1].push(IDS, ONES)
    with pytest.raises(embank.InvalidArgument, match=r"rank is 1, but Sync\(1\) has ranks 0 to 0"):
        rank(1)[1].push(IDS, ONES)
    monkeypatch.setenv("RANK", "0")
    rank(None)[1].push(IDS, ONES)
    assert (client.table("t").read(IDS) == -1).all()


@pytest.mark.filterwarnings("ignore:.*update mode")
def test_a_change_of_mode_applies_what_is_held_and_open_tables_follow(client, rank):
    client.create_table("t", **COUNTER)
    own, table = rank(0)
    client.create_table("t", **COUNTER, update=Sync(2, "sum"))
    empty = table.info().bytes
    waiting = own.push_async(table.gradient(IDS, ONES))
    eventually(lambda: table.info().bytes == empty + HELD_BYTES, "a held gradient")
    assert client.create_table("t", **COUNTER).info().update == Sync(2, "sum")
    for update in (Sync(1), Async()):
        client.create_table("t", **COUNTER, update=update)
        waiting.result()
        table.push(IDS, ONES)
    assert (table.read(IDS) == -3).all()


def test_a_stale_gradient_is_dropped_and_counted(client, cluster):
    table = client.create_table("t", **COUNTER, update=Async(max_staleness=2))
    gradients = [table.embedding_bag(IDS[:, None]).gradient(ONES * 10**n) for n in range(4)]
    for gradient in (*gradients, gradients[0].coalesce(), table.gradient(IDS, ONES * 10_000)):
        client.push(gradient)
    assert (table.read(IDS) == -10_111).all()
    dropped = metric(cluster.metrics_urls, "embank_pushes_stale_total", table="t")
    assert dropped == 2 * len(cluster.addresses)


def test_background_pushes_keep_their_order_with_other_changes(client):
    table = client.create_table("t", **COUNTER)
    for lr in (1, 10, 100):
        table.set_hyperparameters(lr=lr)
        futures = [client.push_async(table.gradient(IDS, ONES)) for _ in range(9)]
    client.flush()
    assert all(future.done() for future in futures)
    lookups = [client.lookup_async(embank.Rows(table, IDS)) for _ in range(20)]
    assert all((lookup.result()[0].values == -999).all() for lookup in lookups)


@two_shards
def test_64_clients_at_once_apply_every_push_exactly_once(client, cluster):
    spec = {**COUNTER, "rows": 16, "dim": trainers.CROWD + 1}
    tables = [
        client.create_table("sync", **spec, update=Sync(trainers.CROWD, "sum")),
        client.create_table("async", **spec),
    ]
    finish(
        [
            trainers.launch("crowd", cluster.addresses, first, first + 16)
            for first in range(0, 64, 16)
        ]
    )
    expected = -trainers.CROWD_STEPS * np.array([1] * trainers.CROWD + [trainers.CROWD])
    for table in tables:
        assert (table.read(range(16)) == expected).all()


def test_a_push_is_not_repeated_when_a_table_is_loaded_during_its_step(client, rank, tmp_path):
    client.create_table("t", **COUNTER, update=Sync(2))
    other = client.create_table("other", **COUNTER)
    client.save(tmp_path, tables=["t"])
    own, table = rank(0)
    waiting = own.push_async(table.gradient(IDS, ONES), own.table("other").gradient(IDS, ONES))
    eventually(lambda: other.read(IDS).all(), "the other table's update")
    client.load(tmp_path)
    with pytest.raises(embank.NotFound, match="during its step") as failure:
        waiting.result()
    failure.value.abandon()
    assert (other.read(IDS) == -1).all()


@two_shards
def test_the_push_after_an_abandoned_one_reaches_every_shard(client, cluster):
    client.create_table("t", **COUNTER, update=Sync(1))
    with (
        Proxy(cluster.addresses[1]) as proxy,
        embank.connect([cluster.addresses[0], proxy.address], rank=0, timeout=2) as lossy,
    ):
        table = lossy.table("t")
        table.push(IDS, ONES)
        proxy.refusing = True
        proxy.cut()
        with pytest.raises(embank.Unavailable) as failure:
            table.push(IDS, ONES * 10)
        with pytest.raises(embank.Unavailable, match="earlier push is unfinished"):
            table.set_hyperparameters(lr=2)
        failure.value.abandon()
        proxy.refusing = False
        table.push(IDS, ONES * 100)
        assert sorted(table.read(IDS)[:, 0]) == [-111] * 6 + [-101] * 6


def test_a_futures_callback_may_abandon_its_push(client, rank):
    client.create_table("t", **COUNTER, update=Sync(2, timeout=0.3))
    own, table = rank(0)
    futures = [own.push_async(table.gradient(IDS, ONES)) for _ in range(2)]
    for future in futures:
        future.add_done_callback(lambda done: done.exception().abandon())
    assert all(isinstance(future.exception(), embank.StepTimeout) for future in futures)
