"""What arrives on the new shards: every kind of table, also while tables come and go."""

import time

import numpy as np
import pytest

import embank
from embank import optim
from embank.resharding import pump
from embank_protos.placement import shards_of
from embank_server.tables.tracker import LEAST_REMOVED
from tests.harness.moves import COUNTING, Trainers, move, phases
from tests.harness.waiting import eventually

KINDS = {
    "dense": {"rows": 500, "dim": 5, "optimizer": optim.Rprop()},
    "any": {"dim": 3, "optimizer": optim.Adam()},
    "half": {"dim": 8, "optimizer": optim.Adagrad(0.1), "dtype": "bfloat16"},
    "double": {"rows": 500, "dim": 2, "optimizer": optim.SGD(0.1), "dtype": "float64"},
    "admitting": {"dim": 2, "optimizer": optim.SGD(0.1), "admit_after": 3},
    "bounded": {"dim": 2, "optimizer": optim.RowwiseAdagrad(0.1), "max_rows": 5000},
    "placed": {"dim": 4, "optimizer": optim.SGD(0.1), "shards": 1},
    "two": {"rows": 500, "dim": 4, "optimizer": optim.SGD(0.1), "shards": 2},
    "auto": {"rows": 500, "dim": 4, "optimizer": optim.SGD(0.1), "shards": "auto"},
    "run/stale": {"dim": 1, "optimizer": optim.SGD(0.1), "update": embank.Async(max_staleness=9)},
}
IDS = np.arange(500)


class Model:
    """The same seeded work, on a cluster that moves and on one that does not."""

    def __init__(self, client):
        self.client = client
        self.random = np.random.default_rng(0)
        self.tables = [client.create_table(name, **kind) for name, kind in KINDS.items()]
        self.bias = client.create_parameter("bias", np.ones((7, 300)), optimizer=optim.Adam())
        self.frozen = client.create_table("frozen", dim=2, optimizer=None)

    def work(self):
        random = self.random
        for table in self.tables:
            table.push(random.choice(IDS, 200), random.normal(size=(200, table.dim)))
            table.delete(random.choice(IDS, 20))
            table.write(random.choice(IDS, 5), random.normal(size=(5, table.dim)))
            table.set_hyperparameters(lr=random.uniform(0.01, 0.1))
        self.bias.push(random.normal(size=(7, 300)))
        self.frozen.write(random.choice(IDS, 5), random.normal(size=(5, 2)))

    def contents(self):
        found = {"bias": self.bias.read(), **self.bias.state(), "frozen": self.frozen.read(IDS)}
        for table in self.tables:
            info = table.info()
            found[table.name] = table.read(IDS).tobytes(), table.contains(IDS), table.state(IDS)
            found[table.name, "info"] = info.rows, info.hyperparameters, info.update
        return found


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_every_kind_of_table_goes_on_as_if_it_had_not_moved(start, monkeypatch):
    monkeypatch.setattr(pump, "_PAGE_BYTES", 4096)  # So that tables take many pages.
    still, two, three, one = start(1), start(2), start(3), start(1)
    with embank.connect(still.addresses) as reference, embank.connect(two.addresses) as client:
        expected, moved = Model(reference), Model(client)

        def work():
            expected.work()
            moved.work()

        work()
        for old, new in (two, three), (three, one):
            move(old, new, {"begin": work, "copy": work, "level": work})
            np.testing.assert_equal(moved.contents(), expected.contents())
            work()
            if new is three:
                holders = [np.count_nonzero(t.info().rows_per_shard) for t in moved.tables[6:9]]
                assert holders == [1, 2, 1]
        one.kill(0)
        one.start(0)
        np.testing.assert_equal(moved.contents(), expected.contents())


def test_counts_are_exact_from_two_shards_to_three_to_one_under_load(start):
    two, three, one = start(2), start(3), start(1)
    with Trainers(two.addresses, count=3) as trainers:
        move(two, three)
        trainers.wait_for_more()
        move(three, one)
    assert (phases(two), phases(three), phases(one)) == (["retired"] * 2, ["retired"] * 3, ["none"])
    for shards in (two, three, one):
        with embank.connect(shards.addresses) as late:
            trainers.assert_exact(late)


def test_tables_that_are_made_dropped_loaded_and_renamed_meanwhile_arrive_as_they_end(
    start, tmp_path
):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client:
        for value, name in enumerate(["dropped", "loaded", "fresh", "served"]):
            client.create_table(name, **COUNTING).write(IDS, np.full((500, 1), value))
        client.save(tmp_path / "saved", tables=["loaded"])
        loaded, served = client.table("loaded"), client.table("served")
        loaded.push(IDS, np.ones((500, 1)))

        def change():
            client.drop_table("dropped")
            client.load(tmp_path / "saved")
            client.rename_table("fresh", "served", replace=True)

        def create():
            client.create_table("late", **COUNTING).write([7], [[7]])

        move(old, new, {"copy": change, "level": create})
        assert client.tables() == ["late", "loaded", "served"]
        assert (loaded.read(IDS) == 1).all()
        assert (served.read(IDS) == 2).all()
        assert client.table("late").read([7]) == 7
        # A renamed table has kept its seed, and is still found to be the one that is asked for.
        assert client.create_table("served", **COUNTING).read([0]) == 2


def test_a_table_that_is_dropped_in_the_middle_of_a_round_is_left_out(start, monkeypatch):
    monkeypatch.setattr(pump, "_PAGE_BYTES", 1024)
    old, new = start(1), start(2)
    with embank.connect(old.addresses) as client:
        for name in ("kept", "gone"):
            client.create_table(name, **COUNTING).write(IDS, IDS[:, None])
        send = pump.Pump._send

        def send_and_drop(self, parcel):
            send(self, parcel)
            if "gone" in client.tables():
                client.drop_table("gone")

        monkeypatch.setattr(pump.Pump, "_send", send_and_drop)
        move(old, new)
        assert client.tables() == ["kept"]
        np.testing.assert_array_equal(client.table("kept").read(IDS)[:, 0], IDS)


def test_a_removal_does_not_overtake_a_row_that_came_back(start, monkeypatch):
    old, new = start(1), start(2)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", **COUNTING)
        table.write(IDS, np.ones((500, 1)))
        copy_rows = pump.Pump._copy_rows
        values = iter([2, 3])

        def remove_and_store():
            table.delete(IDS[:300])
            table.write(IDS[:200], np.full((200, 1), next(values)))

        def between_removals_and_rows(self, tables):
            if self._sources.describe(0).move.attempt == 0 and tables[0].cursors:
                remove_and_store()
            copy_rows(self, tables)

        monkeypatch.setattr(pump.Pump, "_copy_rows", between_removals_and_rows)
        catch_up = embank.resharding.mover.Mover._catch_up

        def two_rounds(self):
            catch_up(self)
            remove_and_store()
            catch_up(self)

        monkeypatch.setattr(embank.resharding.mover.Mover, "_catch_up", two_rounds)
        move(old, new)
        np.testing.assert_array_equal(table.read(IDS)[:, 0], [3] * 200 + [0] * 100 + [1] * 200)
        assert table.info().rows == 400


def test_a_table_that_lost_more_rows_than_its_tracker_remembers_is_copied_again(start):
    old, new = start(1), start(2)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", **COUNTING)
        ids = np.arange(LEAST_REMOVED + 5000)
        table.write(ids, ids[:, None])
        move(old, new, {"level": lambda: table.delete(ids[100:])})
        assert table.info().rows == 100
        np.testing.assert_array_equal(table.read(ids[:100])[:, 0], ids[:100])


def test_a_full_table_moves_to_one_shard_though_it_is_overfull_on_the_way(start, monkeypatch):
    old, new = start(2), start(1)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", max_rows=100, **COUNTING)
        fresh = iter(np.arange(10_000).reshape(-1, 20))

        def push_new_ids():
            table.push(next(fresh), np.ones((20, 1)))

        for _ in range(6):
            push_new_ids()
        monkeypatch.setattr(pump, "_PAGE_BYTES", 200)
        send = pump.Pump._send
        held = []

        def send_and_evict(self, parcel):
            send(self, parcel)
            if self._shard == 0 and len(held) < 3:
                held.append(push_new_ids())

        def note_rows():
            held.append(sorted(np.concatenate([ids for ids, _ in table.scan()])))

        monkeypatch.setattr(pump.Pump, "_send", send_and_evict)
        move(old, new, {"level": note_rows})
        assert new.stop(0) == 0  # Its snapshot has more positions than `max_rows`.
        new.start(0)
        note_rows()
        assert held[-1] == held[-2]
        push_new_ids()
        assert table.info().rows == 100


def test_rows_beyond_a_share_of_max_rows_go_only_if_allowed_and_the_oldest_first(start):
    old, new = start(1), start(2)
    ids = np.flatnonzero(shards_of(np.arange(200), 2) == 0)[:60]
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", max_rows=100, **COUNTING)

        def write(some):
            for id in some:
                table.write([id], [[1]])

        write(ids[:45])
        with pytest.raises(
            embank.ResourceExhausted, match=r"60 rows .* --allow-eviction.* serving"
        ):
            move(old, new, {"copy": lambda: write(ids[45:])})
        with pytest.raises(embank.ResourceExhausted, match="--allow-eviction"):
            move(old, new, {"begin": lambda: pytest.fail("it began")})
        write(ids[:5])
        assert move(old, new, allow_eviction=True).evicted == {'table "t"': 10}
        np.testing.assert_array_equal(table.contains(ids), [True] * 5 + [False] * 10 + [True] * 45)


def test_rows_expire_by_their_ages_on_the_old_shards(start):
    new = start(2)
    time.sleep(1)  # So that the clocks differ.
    old = start(1)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", expire_after=3.0, **COUNTING)
        table.write(IDS[:100], np.ones((100, 1)))
        written = time.monotonic()
        time.sleep(2)
        table.write(IDS[100:], np.ones((400, 1)))
        move(old, new)
        eventually(lambda: not table.contains(IDS[:100]).any(), "the older rows to expire")
        assert time.monotonic() - written > 2.9
        assert table.contains(IDS[100:]).all()


def test_admission_counts_that_find_no_place_are_reported(start, monkeypatch):
    monkeypatch.setattr("embank.resharding.copier.MOST_WAITING", 400)
    old, new = start(2), start(1)
    with embank.connect(old.addresses) as client:
        client.create_table("t", admit_after=2, **COUNTING).push(IDS, np.ones((500, 1)))
    said = []
    move(old, new, say=said.append)
    assert said == ['table "t" loses the admission counts of 100 ids, which find no place']
