"""Running programs go on after a move: their pushes, writes and every other call."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import embank
from embank import optim
from embank.changes.delivery import Delivery
from embank.resharding import ending
from embank.tables import renaming, stages
from embank_protos.placement import shards_of
from tests.client.resharding.endings import finish
from tests.harness.moves import COUNTING, move, phases, side
from tests.harness.processes import metric
from tests.harness.proxy import Proxy

IDS = np.arange(300)
ONES = np.ones((300, 1))


def across_a_move(old, new, call, monkeypatch):
    """Make a change whose part for shard 1 comes before the freeze, and for shard 0 after it."""
    send = Delivery.send
    is_split = threading.Event()
    is_frozen = threading.Event()

    def send_in_two(delivery, timeout=None):
        if threading.current_thread().name.startswith("caller") and not is_split.is_set():
            first = delivery._requests.pop(0)
            send(delivery, timeout)
            delivery._requests[0] = first
            is_split.set()
            assert is_frozen.wait(20)
        return send(delivery, timeout)

    monkeypatch.setattr(Delivery, "send", send_in_two)
    with ThreadPoolExecutor(1, "caller") as pool:
        calling = pool.submit(call)
        assert is_split.wait(20)
        move(old, new, {"freeze": is_frozen.set})
        return calling.result(20)


def test_a_push_that_one_old_shard_had_and_another_lacked_gives_the_same_bits(start, monkeypatch):
    kinds = {
        "sum": {"optimizer": optim.Adam(), "rows": 300},
        "max": {"optimizer": optim.SGD(0.3)},
        "mean": {"optimizer": optim.SGD(0.3, grad_clip=optim.ClipByNorm(0.5))},
    }
    random = np.random.default_rng(0)
    ids = random.integers(0, 300, (3, 64, 6))
    weights = np.concatenate([random.normal(size=(1, 64, 6)), np.ones((2, 64, 6))])
    gradient = random.normal(size=(64, 15))

    def prepare(client):
        tables = {name: client.create_table(name, dim=5, **kind) for name, kind in kinds.items()}
        found = embank.Features(tables, mode={name: name for name in kinds}).lookup(
            ids, None, weights
        )
        return lambda: client.push(found.gradient(gradient))

    still, old, new = start(1), start(2), start(3)
    with embank.connect(still.addresses) as reference, embank.connect(old.addresses) as client:
        prepare(reference)()
        across_a_move(old, new, prepare(client), monkeypatch)
        for name in kinds:
            moved, expected = client.table(name), reference.table(name)
            np.testing.assert_array_equal(moved.read(IDS), expected.read(IDS))
            np.testing.assert_equal(moved.state(IDS), expected.state(IDS))


def test_a_write_goes_on_only_for_the_rows_that_it_had_not_reached(start, monkeypatch):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client, embank.connect(old.addresses) as other:
        table = client.create_table("t", **COUNTING)
        pushed = other.table("t")
        forward = Delivery._forward

        def push_first(delivery):
            if delivery.responses:
                pushed.push(IDS, ONES)
            forward(delivery)

        monkeypatch.setattr(Delivery, "_forward", push_first)
        across_a_move(old, new, lambda: table.write(IDS, 5 * ONES), monkeypatch)
        np.testing.assert_array_equal(table.read(IDS)[:, 0], np.where(shards_of(IDS, 2), 4, 5))


def test_a_delete_counts_the_rows_of_both_clusters(start, monkeypatch):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", **COUNTING)
        table.write(IDS, ONES)
        assert across_a_move(old, new, lambda: table.delete(IDS[:250]), monkeypatch) == 250
        assert table.info().rows == 50


class Unfinished:
    """A push to three shards: 0 confirms it, 1 has it but its answer is lost, and 2 is down."""

    def __init__(self, old, proxy):
        self.addresses = [old.addresses[0], proxy.address, old.addresses[2]]
        self.client = embank.connect(self.addresses, timeout=1)
        self.table = self.client.create_table("t", **COUNTING)
        self.table.push(IDS, ONES)
        proxy.drop_next_answer(then_refuse=True)
        old.kill(2)
        with pytest.raises(embank.Unavailable) as failure:
            self.table.push(IDS, ONES)
        self.error = failure.value
        assert self.error.applied_shards == (0,)
        old.start(2)
        proxy.refusing = False


def test_a_push_that_is_retried_two_moves_later_counts_once(start):
    old, middle, last = start(3), start(2), start(1)
    with Proxy(old.addresses[1]) as proxy:
        push = Unfinished(old, proxy)
        move(old, middle)
        finish(old)
        assert set(push.table.read(IDS)[:, 0]) == {-1, -2}
        move(middle, last)
        for shard in range(3):  # Their client numbers outlast a snapshot and a kill.
            old.kill(shard)
            old.start(shard)
        push.error.retry()
        np.testing.assert_array_equal(push.table.read(IDS), -2 * ONES)
        push.table.push(IDS, ONES)
        np.testing.assert_array_equal(push.table.read(IDS), -3 * ONES)
        push.client.close()


def test_a_push_is_never_guessed_at_if_an_old_shard_is_removed_early(start):
    old, new = start(3), start(2)
    with Proxy(old.addresses[1]) as proxy:
        push = Unfinished(old, proxy)
        move(old, new)
        before = push.table.read(IDS)
        old.kill(2)
        with pytest.raises(embank.Unavailable, match="shard 2 of 3"):
            push.error.retry()
        np.testing.assert_array_equal(push.table.read(IDS), before)
        push.error.abandon()
        push.table.push(IDS, ONES)
        np.testing.assert_array_equal(push.table.read(IDS), before - 1)
        push.client.close()


def test_an_old_shard_that_has_forgotten_the_client_does_not_say_that_it_lacks_the_push(start):
    old, new = start(3, "--max-clients=8"), start(1)
    with Proxy(old.addresses[1]) as proxy:
        push = Unfinished(old, proxy)
        move(old, new)
        for _ in range(8):
            with side(old) as reached:
                ending.announce(reached.describe(0).move, reached, reached, print)
        before = push.table.read(IDS)
        with pytest.raises(embank.OutcomeUnknown):
            push.error.retry()
        np.testing.assert_array_equal(push.table.read(IDS), before)
        push.error.abandon()
        push.client.close()


@pytest.mark.filterwarnings("ignore:this changes the update mode")
@pytest.mark.parametrize("change", ["mode", "load"])
def test_the_rest_of_a_push_is_not_sent_whole_or_to_another_table(start, tmp_path, change):
    old, new = start(3), start(2)
    with Proxy(old.addresses[1]) as proxy:
        push = Unfinished(old, proxy)
        move(old, new)
        with embank.connect(new.addresses) as other:
            if change == "mode":
                other.create_table("t", update=embank.Sync(1), **COUNTING)
            else:
                other.save(tmp_path / "saved")
                other.load(tmp_path / "saved")
            before = push.table.read(IDS)
            with pytest.raises(embank.InvalidArgument if change == "mode" else embank.NotFound):
                push.error.retry()
            np.testing.assert_array_equal(push.table.read(IDS), before)
            if change == "mode":
                other.create_table("t", update=embank.Async(), **COUNTING)
                push.error.retry()
                np.testing.assert_array_equal(push.table.read(IDS), -2 * ONES)
        push.error.abandon()
        push.client.close()


def test_lookups_from_before_the_move_do_not_count_as_stale(start):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", update=embank.Async(max_staleness=2), **COUNTING)
        single = table.embedding_bag(IDS[:, None]).gradient(ONES)
        batched = embank.Features({"t": table}).lookup(IDS[None]).gradient(ONES)
        for _ in range(5):
            table.push(IDS, ONES)
        move(old, new)
        client.push(single)
        client.push(batched)
        client.push(single + table.embedding_bag(IDS[:, None]).gradient(ONES))
        np.testing.assert_array_equal(table.read(IDS), -9 * ONES)
        late = single + table.embedding_bag(IDS[:, None]).gradient(ONES)
        for _ in range(3):
            table.push(IDS, ONES)
        client.push(late)
        np.testing.assert_array_equal(table.read(IDS), -12 * ONES)


def test_whichever_call_first_meets_the_move_goes_on(start, tmp_path):
    sparse = scipy.sparse.csr_array(np.eye(3))
    np.save(tmp_path / "rows.npy", ONES.astype(np.float32))
    calls = {
        "read": lambda c, t: t.read(IDS).sum() == 300,
        "timed": lambda c, t: c.lookup(embank.Rows(t, IDS), timeout=20)[0].values.sum() == 300,
        "async": lambda c, t: c.lookup_async(embank.Rows(t, IDS)).result()[0].values.sum() == 300,
        "attention": lambda c, t: t.attention_bag([[1]], IDS[None]).values == pytest.approx(1),
        "top_k": lambda c, t: t.top_k([1], 300)[0].tolist() == IDS.tolist(),
        "scan": lambda c, t: sum(len(ids) for ids, _ in t.scan()) == 300,
        "changes": lambda c, t: sum(len(ids) for ids, _ in t.changes()) == 300,
        "info": lambda c, t: len(t.info().rows_per_shard) == 2,
        "softmax": lambda c, t: c.sparse_softmax(sparse).values.sum() == 3,
        "tables": lambda c, t: "read" in c.tables(),
        "open": lambda c, t: c.table("read").read([0]) == 1,
        "create": lambda c, t: c.create_table("new", exist_ok=False, **COUNTING).info().rows == 0,
        "drop": lambda c, t: c.drop_table("drop") or "drop" not in c.tables(),
        "rename": lambda c, t: c.rename_table("rename", "to") or c.table("to").read([0]) == 1,
        "lr": lambda c, t: t.set_hyperparameters(lr=2.0) or t.info().hyperparameters["lr"] == 2,
        "queued": lambda c, t: (
            c.push_async(t.gradient(IDS, ONES)).result() or not t.read(IDS).any()
        ),
        "save": lambda c, t: c.save(tmp_path / "late", tables=iter(["save"])) is None,
        "load": lambda c, t: c.load(tmp_path / "early", tables=["load"]) or t.read([0]) == 1,
        "export": lambda c, t: t.export(tmp_path / "t.npz") or len(np.load(tmp_path / "t.npz")),
        "import": lambda c, t: c.import_table("in", tmp_path / "rows.npy").read([0]) == 1,
    }
    old, new = start(3), start(2)
    clients = {name: embank.connect(old.addresses) for name in calls}
    tables = {name: client.create_table(name, **COUNTING) for name, client in clients.items()}
    for table in tables.values():
        table.write(IDS, ONES)
    clients["load"].save(tmp_path / "early")
    move(old, new)
    for name, call in calls.items():
        with clients[name]:
            assert call(clients[name], tables[name]), name
    assert metric(old.metrics_urls, "embank_move_forwarded_calls_total") >= len(calls)


def test_a_save_begins_again_and_scans_fail_loudly_if_the_tables_move_under_them(start, tmp_path):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client, embank.connect(old.addresses) as other:
        table = client.create_table("t", **COUNTING)
        table.write(IDS, IDS[:, None])
        client.save(tmp_path / "full", track=True)
        scans = [table.scan(10), other.table("t").scan(10), table.changes()]
        for scan in scans:
            next(scan)
        followed = table.changes()
        list(followed)
        moves = iter([lambda: move(old, new)])

        def progress(_, done, total):
            if done:
                next(moves, lambda: None)()

        client.save(tmp_path / "during", progress=progress)
        for scan in scans:
            with pytest.raises(embank.Unavailable, match="moved"):
                list(scan)
        assert table.changes(since=followed.cursor).full
        with pytest.warns(UserWarning, match="has every row .* moved to other shards"):
            client.save(tmp_path / "delta", since=tmp_path / "full")
        client.load(tmp_path / "during", rename={"t": "back"})
        np.testing.assert_array_equal(client.table("back").read(IDS)[:, 0], IDS)


def push_ones(table):
    table.push(IDS, ONES)


def test_pickles_and_forked_children_from_before_and_after_find_the_tables(start):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client:
        tables = [client.create_table(f"t{n}", shards=n, **COUNTING) for n in (1, 9)]
        before = pickle.dumps(tables)
        move(old, new)

        def in_a_child(method, function, argument):
            child = multiprocessing.get_context(method).Process(target=function, args=(argument,))
            child.start()
            child.join(60)
            assert child.exitcode == 0

        in_a_child("fork", push_ones, tables[0])  # The parent has not followed yet.
        push_ones(tables[1])
        after = pickle.dumps(tables)
    for table in pickle.loads(before):
        push_ones(table)
    old.close()
    del table
    with embank.connect(new.addresses) as client:
        table = client.table("t1")
        in_a_child("fork", push_ones, copy.copy(table))
        assert (table.read(IDS) == -3).all()
    assert (pickle.loads(after)[1].read(IDS) == -2).all()


def test_one_old_shard_is_enough_to_forward_a_trainer_that_starts_later(start, caplog):
    old, new = start(2), start(1)
    with embank.connect(old.addresses) as client:
        client.create_table("t", **COUNTING).write(IDS, ONES)
    move(old, new)
    finish(new)
    old.kill(0)
    with embank.connect(old.addresses) as late:
        assert (late.table("t").read(IDS) == 1).all()
    assert f"moved to {new.addresses[0]}" in caplog.text


@pytest.mark.parametrize("flags", [[], ["--cluster=named"]])
def test_clients_and_finish_refuse_new_shards_that_have_lost_their_data(start, flags):
    old, new = start(1), start(2, *flags)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", **COUNTING)
        move(old, new)
        new.kill(1)
        (new.folder / "1").rename(new.folder / "lost")
        new.start(1)
        with pytest.raises(embank.DataLoss):
            table.read(IDS)
        for shards, force in (old, False), (new, False), (new, True):
            with pytest.raises(embank.DataLoss):
                finish(shards, force)
        assert phases(old) == ["retired"]


def test_a_renamed_table_that_is_unpickled_after_the_client_has_followed_takes_a_push(start):
    old, new = start(1), start(2)
    with embank.connect(old.addresses) as client:
        client.create_table("first", **COUNTING)
        client.rename_table("first", "t")
        pickled_client, pickled_table = pickle.dumps(client), pickle.dumps(client.table("t"))
    move(old, new)
    with pickle.loads(pickled_client) as worker:
        assert worker.tables() == ["t"]
        pickle.loads(pickled_table).push(IDS, ONES)
        assert (worker.table("t").read(IDS) == -1).all()


def test_a_creation_or_a_rename_that_has_succeeded_is_not_begun_again(start, monkeypatch):
    old, middle, new = start(1), start(2), start(1)
    with embank.connect(old.addresses) as client, ThreadPoolExecutor(1) as pool:

        def then_move(owner, name, *sides):
            function = getattr(owner, name)

            def moving(*arguments):
                monkeypatch.undo()
                result = function(*arguments)
                move(*sides)
                pool.submit(client.tables).result()  # Another thread follows.
                return result

            monkeypatch.setattr(owner, name, moving)

        served = client.create_table("served", **COUNTING)
        then_move(stages, "complete", old, middle)
        client.create_table("next", exist_ok=False, **COUNTING).push(IDS, ONES)
        then_move(renaming, "finish", middle, new)
        client.rename_table("next", "served", replace=True)
        assert (served.read(IDS) == -1).all()
