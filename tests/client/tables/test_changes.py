"""`Table.changes`: consumers that follow it end equal to the table."""

import threading

import numpy as np
import pytest

import embank
from embank import optim
from embank.init import Constant
from embank.tables import bulk
from tests.harness.processes import Shards
from tests.harness.waiting import eventually

COUNTING = {"dim": 2, "optimizer": optim.SGD(lr=1.0), "init": Constant(0)}
KINDS = {
    "plain": {},
    "admitting": {"admit_after": 2},
    "evicting": {"max_rows": 90},
    "placed": {"shards": 2},
    "rows": {"rows": 300},
    "sync": {"update": embank.Sync(1)},
}


def as_dict(pages):
    return {id: row[0] for ids, rows in pages for id, row in zip(ids.tolist(), rows, strict=True)}


def add(table, ids, amount=1):
    table.push(ids, np.full((len(ids), 2), -amount))


def now(table):
    changes = table.changes()
    list(changes)
    return changes.cursor


def answer(table, since):
    changes = table.changes(since)
    return changes.full, as_dict(changes), changes.deleted.tolist()


class Consumer:
    def __init__(self, table):
        self.table = table
        self.rows = {}
        self.cursor = None
        self.fulls = []

    def follow(self, after_a_page=lambda: True):
        """It stops halfway if `after_a_page` returns something false."""
        changes = self.table.changes(self.cursor)
        given = {}
        for page in changes:
            given |= as_dict([page])
            self.rows |= as_dict([page])
            if not after_a_page():
                return
        if changes.full:
            self.rows = given
        for id in changes.deleted.tolist():
            assert id not in given
            self.rows.pop(id, None)
        self.cursor = changes.cursor
        self.fulls.append(changes.full)


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(bulk, "_PIECE_ROWS", 16)


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_it_gives_just_what_changed_since_each_cursor(client, cluster, options, small_pages):
    with embank.connect(cluster.addresses, rank=0) as trainer:
        table = trainer.create_table("t", **COUNTING, **options)
        table.write(np.arange(40), np.ones((40, 2)))
        assert answer(table, None) == (True, as_dict(table.scan()), [])
        first = now(table)
        assert answer(table, first) == (False, {}, [])
        add(table, [1, 2, 2])
        table.write([3, 50], np.full((2, 2), 7))
        second = now(table)
        add(table, [1])
        table.delete([2, 4, 5, 299])
        table.write([5], np.full((1, 2), 9))
    reset, deleted = ({2: 0, 4: 0, 299: 0}, []) if "rows" in options else ({}, [2, 4])
    for _ in range(2):
        table = client.table("t")
        assert answer(table, second) == (False, {1: 3, 5: 9, **reset}, deleted)
        assert answer(table, first) == (False, {1: 3, 3: 7, 5: 9, 50: 7, **reset}, deleted)


def test_tables_that_are_pushed_together_are_tracked_apart_while_they_grow(client):
    tables = [client.create_table(f"t{number}", **COUNTING) for number in range(3)]
    cursors = {table: now(table) for table in tables[1:]}
    for turn in range(4):
        ids = {table: np.arange(8**turn * 100) * (n + 1) for n, table in enumerate(tables)}
        client.push(*(table.gradient(own, np.ones((len(own), 2))) for table, own in ids.items()))
        for table, cursor in cursors.items():
            changes = table.changes(cursor)
            given = np.concatenate([own for own, _ in changes])
            assert not changes.full
            assert np.array_equal(np.sort(given), ids[table])
            cursors[table] = changes.cursor


def test_expired_ids_are_among_the_deleted(client):
    table = client.create_table("t", **COUNTING, expire_after=0.05)
    cursor = now(table)
    add(table, [1, 2, 3])
    eventually(lambda: table.info().rows == 0, "the rows to expire")
    assert answer(table, cursor) == (False, {}, [1, 2, 3])


def test_a_consumer_that_missed_too_many_removals_gets_every_row(clusters):
    with embank.connect(clusters(1).addresses) as client:
        table = client.create_table("t", **COUNTING, max_rows=30_000)
        try:
            cursors = [now(table)]
            for turn in range(4):
                add(table, turn * 30_000 + np.arange(30_000))
                cursors.append(now(table))
            assert answer(table, cursors[0])[::2] == (True, [])
            assert answer(table, cursors[2])[::2] == (False, list(range(30_000, 90_000)))
        finally:
            client.drop_table("t")


def test_a_cursor_of_another_or_a_replaced_table_gives_every_row(client, tmp_path):
    table, other = (client.create_table(name, **COUNTING) for name in "ab")
    add(table, [1])
    cursor = now(table)
    assert answer(table, now(other)) == (True, {1: 1}, [])
    client.save(tmp_path / "saved")
    begun = table.changes()
    client.load(tmp_path / "saved")
    with pytest.raises(embank.NotFound):
        list(begun)
    assert answer(table, cursor) == (True, {1: 1}, [])


def test_after_a_rename_over_it_a_table_gives_every_row_of_the_other(client):
    served, fresh = (client.create_table(name, **COUNTING) for name in ("served", "fresh"))
    add(served, [1])
    add(fresh, [2])
    cursor = now(served)
    now(fresh)
    client.rename_table("fresh", "served", replace=True)
    assert answer(served, cursor) == (True, {2: 1}, [])
    cursor = now(served)
    add(served, [3])
    served.delete([2])
    assert answer(served, cursor) == (False, {3: 1}, [2])


def test_what_is_not_a_cursor_is_refused(client):
    table = client.create_table("t", **COUNTING)
    cursor = now(table)
    mistyped = cursor[:20] + ("A" if cursor[20] != "A" else "B") + cursor[21:]
    for junk in (
        "",
        "junk",
        "é",
        cursor[:-4],
        cursor[3:],
        mistyped,
        cursor * 2,
        7,
        cursor.encode(),
    ):
        with pytest.raises(embank.InvalidArgument, match=r"since is .* `cursor` string"):
            table.changes(junk)
    assert not table.changes(f"{cursor}\n").full


def test_the_cursor_is_withheld_until_all_rows_are_read(client, small_pages):
    table = client.create_table("t", **COUNTING)
    add(table, np.arange(100))
    changes = table.changes()
    first = next(changes)
    for name in ("cursor", "deleted"):
        with pytest.raises(embank.InvalidArgument, match="iterate to the end"):
            getattr(changes, name)
    assert as_dict([first, *changes]) == dict.fromkeys(range(100), 1)
    assert answer(table, changes.cursor) == (False, {}, [])


def test_consumers_keep_up_with_a_trainer_in_another_thread(client, small_pages):
    table = client.create_table("t", **COUNTING, max_rows=90)
    consumers = [Consumer(table) for _ in range(2)]
    ended = threading.Event()

    def follow(consumer):
        while not ended.is_set():
            consumer.follow()

    threads = [threading.Thread(target=follow, args=(consumer,)) for consumer in consumers]
    for thread in threads:
        thread.start()
    rng = np.random.default_rng(0)
    try:
        for _ in range(150):
            add(table, rng.integers(200, size=20))
            table.delete(rng.integers(200, size=10))
    finally:
        ended.set()
        for thread in threads:
            thread.join()
    for consumer in consumers:
        consumer.follow()
        assert consumer.rows == as_dict(table.scan())
        assert sum(consumer.fulls) == 1


def test_two_consumers_end_equal_to_the_table_through_changes_and_kills(
    tmp_path, device_name, small_pages
):
    rng = np.random.default_rng(0)

    def change():
        for table in tables:
            ids = rng.integers(300, size=rng.integers(1, 25))
            action = rng.choice(["push", "push", "write", "delete"])
            if action == "push":
                add(table, ids, rng.integers(1, 9))
            elif action == "write":
                table.write(ids, rng.normal(size=(len(ids), 2)))
            else:
                table.delete(ids)

    def restart():
        shard = rng.integers(2)
        shards.kill(shard)
        shards.start(shard)
        return True

    def disturb():
        if rng.random() < 0.2:
            change()
        return rng.random() > 0.03

    def check_equal(consumers):
        for consumer in consumers:
            consumer.follow()
            assert consumer.rows == as_dict(consumer.table.scan(300))

    (tmp_path / "write").write_text("w" * 32)
    (tmp_path / "read").write_text("r" * 32)
    flags = [
        f"--data-dir={tmp_path}/{{shard}}",
        f"--device={device_name}",
        "--snapshot-after=200KB",
    ]
    flags += [f"--token-file={tmp_path}/write", f"--read-token-file={tmp_path}/read"]
    with (
        Shards(2, flags) as shards,
        embank.connect(shards.addresses, token="w" * 32, rank=0) as trainer,
        embank.connect(shards.addresses, token="r" * 32) as reader,
    ):
        tables = [trainer.create_table(name, **COUNTING, **KINDS[name]) for name in KINDS]
        fast, slow = ([Consumer(reader.table(name)) for name in KINDS] for _ in range(2))
        for step in range(1, 81):
            change()
            for consumer in fast + slow if step % 9 == 0 else fast:
                consumer.follow(disturb)
            if step == 30:
                restart()
            if step == 60:  # Between two pages of an answer that is not full.
                add(tables[0], np.arange(100))
                once = iter([restart])
                fast[0].follow(lambda: next(once, lambda: True)())  # noqa: B023
                assert not fast[0].fulls[-1]
                assert fast[0].rows == as_dict(tables[0].scan())
            if step % 10 == 0:
                check_equal(fast)
        check_equal(fast + slow)
    assert [sum(consumer.fulls) for consumer in fast] == [3] * len(fast)
    assert not any(all(consumer.fulls) for consumer in slow)
