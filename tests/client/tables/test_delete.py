"""`Table.delete`, against a plain model."""

import concurrent.futures

import numpy as np
import pytest

import embank
from embank import optim
from embank.init import Constant
from embank.tables import bulk
from tests.harness.nearest_model import best_by_sorting
from tests.harness.processes import metric
from tests.harness.waiting import eventually

COUNTING = {"dim": 2, "optimizer": optim.SGD(lr=1.0), "init": Constant(0)}
KINDS = {
    "plain": {},
    "admitting": {"admit_after": 2},
    "evicting": {"max_rows": 10_000},
    "placed": {"shards": 2},
    "rows": {"rows": 300},
}
kinds = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def stored(table):
    pairs = [pair for ids, values in table.scan(50) for pair in zip(ids, values[:, 0], strict=True)]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@kinds
def test_pushes_and_deletes_follow_a_plain_model(client, options):
    rng = np.random.default_rng(0)
    table = client.create_table("t", **COUNTING, **options)
    rows = dict.fromkeys(range(options.get("rows", 0)), 0)
    pushes = {}
    for _ in range(40):
        ids = rng.choice(300, rng.integers(80), replace=False).tolist()
        table.push(ids, -np.ones((len(ids), 2)))
        for id in ids:
            pushes[id] = pushes.get(id, 0) + 1
            if pushes[id] >= options.get("admit_after", 1):
                rows[id] = rows.get(id, 0) + 1
        ids = rng.integers(300, size=rng.integers(60)).tolist()
        assert table.delete(ids) == len(rows.keys() & ids)
        for id in ids:
            pushes.pop(id, None)
            rows.pop(id, None)
            if "rows" in options:
                rows[id] = 0
    assert stored(table) == rows
    assert table.info().rows == len(rows)
    assert table.contains(np.arange(300)).tolist() == [id in rows for id in range(300)]
    assert table.read(np.arange(300))[:, 0].tolist() == [rows.get(id, 0) for id in range(300)]


@pytest.mark.parametrize("rows", [None, 20])
@pytest.mark.parametrize("optimizer", [optim.Adam(lr=0.1), None], ids=["adam", "frozen"])
def test_a_deleted_row_starts_again_as_one_that_was_never_touched(client, rows, optimizer):
    options = {"dim": 4, "rows": rows, "optimizer": optimizer, "dtype": "bfloat16", "seed": 1}
    table, fresh = (client.create_table(name, **options) for name in ("t", "fresh"))
    ids, ones = np.arange(10), np.ones((10, 4))
    table.write(ids, 3 * ones)
    if optimizer:
        table.push(ids, ones)
    assert table.delete(ids.reshape(2, 5)) == 10
    for _ in range(2):
        assert np.array_equal(table.read(ids), fresh.read(ids))
        np.testing.assert_equal(table.state(ids), fresh.state(ids))
        if optimizer:
            client.push(table.gradient(ids, ones), fresh.gradient(ids, ones))


@kinds
@pytest.mark.parametrize("metric_name", ["dot", "l2"])
def test_top_k_equals_numpy_with_deleted_rows(client, options, metric_name):
    rng = np.random.default_rng(0)
    table = client.create_table("t", dim=4, optimizer=None, init=Constant(0), **options)
    ids, rows = np.arange(300), rng.integers(-3, 4, (300, 4)).astype(np.float32)
    queries = rng.integers(-3, 4, (5, 4)).astype(np.float32)
    table.write(ids, rows)
    gone = rng.random(300) < 0.4
    table.delete(ids[gone])
    back = ids[gone][-20:]
    table.write(back, rows[back])
    gone[back] = False
    if "rows" in options:
        rows[gone] = 0
    else:
        ids, rows = ids[~gone], rows[~gone]
    for k in (7, 400):
        expected = best_by_sorting(queries, ids, rows, k, metric_name)
        np.testing.assert_equal(table.top_k(queries, k, metric=metric_name), expected)


@kinds
def test_a_checkpoint_has_no_deleted_row(client, tmp_path, options):
    table = client.create_table("t", **COUNTING, **options)
    table.write(np.arange(100), np.ones((100, 2)))
    table.delete(np.arange(0, 100, 3))
    before = stored(table)
    client.save(tmp_path / "saved")
    table.write([0], np.ones((1, 2)))
    client.load(tmp_path / "saved")
    assert stored(table) == before
    assert table.delete([1]) == 1  # The handle follows the load.


def test_a_delete_comes_after_the_queued_pushes(client):
    table = client.create_table("t", **COUNTING)
    for id in range(12):
        client.push_async(table.gradient([id], np.ones((1, 2))))
    assert table.delete(np.arange(12)) == 12
    client.flush()
    assert not stored(table)


def test_a_delete_between_a_lookup_and_its_push_moves_no_gradient_to_another_row(client):
    table = client.create_table("t", **COUNTING)
    table.write([1, 2], np.full((2, 2), 5))
    found = table.embedding_bag([[1], [2]], mode="sum")
    table.delete([1])
    table.write([3], np.full((1, 2), 9))
    client.push(found.gradient(np.ones((2, 2))))
    assert stored(table) == {1: -1, 2: 4, 3: 9}


def test_a_step_of_tables_that_are_pushed_together_goes_on_without_the_ids(client, cluster):
    mode = embank.Sync(2, reduce="sum")
    first, second = (client.create_table(name, update=mode, **COUNTING) for name in "ab")

    def step(trainer, value):
        tables = map(trainer.table, "ab")
        trainer.push(*(t.gradient(np.arange(6), np.full((6, 2), value)) for t in tables))

    def every_shard_waits():
        missing = metric(cluster.metrics_urls, "embank_sync_ranks_missing", table="a")
        return missing >= len(cluster.addresses)

    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        embank.connect(cluster.addresses, rank=0) as early,
        embank.connect(cluster.addresses, rank=1) as late,
    ):
        for turn in range(2):
            waiting = pool.submit(step, early, -1)
            eventually(every_shard_waits, "the early rank's push")
            assert not waiting.done()
            assert first.delete([0, 1, 2]) == 3 * turn
            step(late, -10)
            waiting.result()
    assert stored(first) == {0: 10, 1: 10, 2: 10, 3: 22, 4: 22, 5: 22}
    assert stored(second) == dict.fromkeys(range(6), 22)


def test_an_id_in_two_pieces_counts_once(client, monkeypatch):
    monkeypatch.setattr(bulk, "_DELETED_AT_ONCE", 4)
    table = client.create_table("t", rows=10, **COUNTING)
    assert table.delete(list(range(10)) * 3) == 10
    assert table.delete([]) == 0


def test_bad_ids_are_refused_and_nothing_is_removed(client):
    table = client.create_table("t", rows=10, **COUNTING)
    table.write([1], np.ones((1, 2)))
    for ids, message in [([1, 10], "0 to 9"), ([1, -1], "0 to 9"), ([1.5], "integer")]:
        with pytest.raises(embank.InvalidArgument, match=message):
            table.delete(ids)
    assert table.read([1]).all()
    client.drop_table("t")
    with pytest.raises(embank.NotFound):
        table.delete([1])
