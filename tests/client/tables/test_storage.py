"""Tables with a `storage`, through real shards: the bits of tables in memory, and every feature."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank import optim
from embank.cli.scrape import scrape
from tests.client.cli.processes import run
from tests.harness.moves import move
from tests.harness.processes import Shards, metric

IDS, DIM = np.arange(400), 6
KINDS = {
    "dense": {"rows": len(IDS), "optimizer": optim.Rprop()},
    "half": {"rows": len(IDS), "optimizer": optim.Adam(), "dtype": "float16"},
    "rough": {"optimizer": optim.SGD(0.5), "dtype": "bfloat16", "master_weights": False},
    "zeros": {"optimizer": optim.RowwiseAdagrad(), "unknown": "zeros", "dtype": "float64"},
    "evicting": {"optimizer": optim.Adagrad(), "max_rows": 200, "admit_after": 2},
    "placed": {"rows": len(IDS), "optimizer": optim.Adagrad(), "shards": 1},
}
storages = pytest.mark.parametrize("where", ["disk", "host"])


@pytest.fixture(scope="module")
def shards(tmp_path_factory, device_name):
    flags = [f"--data-dir={tmp_path_factory.mktemp('shards')}/{{shard}}", "--row-cache=40KB"]
    with Shards(2, [*flags, f"--device={device_name}", "--snapshot-after=200KB"]) as shards:
        yield shards


@pytest.fixture
def own_client(shards):
    with embank.connect(shards.addresses) as client:
        yield client
        for name in client.tables():
            client.drop_table(name)


def twins(client, storage, **options):
    """For each kind, a table in memory and one with that storage."""
    return [
        [
            client.create_table(f"{each}/{name}", dim=DIM, seed=1, storage=each, **kind, **options)
            for name, kind in KINDS.items()
        ]
        for each in ("memory", storage)
    ]


def contents(table):
    return table.read(IDS), table.state(IDS), table.contains(IDS)


def train(client, tables, seed, steps=4):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        ids, values = rng.integers(len(IDS), size=90), rng.normal(size=(90, DIM))
        client.push(*(table.gradient(ids, values) for table in tables))


@storages
def test_every_call_gives_the_bits_of_a_table_in_memory(own_client, where):
    def use(tables):
        rng = np.random.default_rng(0)
        features = embank.Features({table.name: table for table in tables})
        for _ in range(6):
            found = features.lookup(rng.integers(len(IDS), size=(len(tables), 20, 4)))
            own_client.push(found.gradient(rng.normal(size=found.values.shape)))
            yield found.values
        for table in tables:
            bags, queries = rng.integers(len(IDS), size=(9, 5)), rng.normal(size=(9, DIM))
            changes = table.changes()
            yield sorted(id for ids, _ in changes for id in ids.tolist())
            for lookup in (
                table.embedding_bag(bags, mode="max"),
                table.attention_bag(queries, bags),
                table.candidate_softmax(queries, bags),
            ):
                own_client.push(lookup.gradient(rng.normal(size=lookup.values.shape)))
                yield lookup.values
            table.write(bags[0], queries[:5])
            yield table.delete(bags[1])
            yield tuple(table.top_k(queries, 7))
            yield list(table.changes(changes.cursor)), list(table.scan(150)), contents(table)

    in_memory, cached = twins(own_client, where)
    for expected, found in zip(use(in_memory), use(cached), strict=True):
        np.testing.assert_equal(found, expected)


def test_a_table_that_grows_takes_no_row_from_another_in_the_same_push(own_client):
    options = {"dim": 64, "optimizer": optim.SGD(1), "init": embank.init.Constant(0)}
    settled = own_client.create_table("settled", rows=250, storage="disk", **options)
    growing = own_client.create_table("growing", storage="disk", **options)
    ids, ones = np.arange(250), np.ones((250, 64))
    for step in range(3):
        own_client.push(settled.gradient(ids, ones), growing.gradient(ids + 250 * step, ones))
    assert (settled.read(ids) == -3).all()
    assert (growing.read(np.arange(750)) == -1).all()


@storages
def test_sync_steps_over_more_rows_than_the_cache_has(shards, own_client, where):
    def rank(number):
        with embank.connect(shards.addresses, rank=number) as client:
            for tables in twins(client, where, update=embank.Sync(2)):
                train(client, tables, number, steps=3 + number)
                for table in tables:
                    table.leave()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(rank, range(2)))
    for expected, found in zip(*twins(own_client, where), strict=True):
        np.testing.assert_equal(contents(found), contents(expected))


@storages
def test_trainers_that_share_hot_and_cold_rows_lose_no_push(shards, own_client, where):
    options = {"dim": 64, "optimizer": optim.SGD(1.0), "init": embank.init.Constant(0)}
    table = own_client.create_table("t", rows=3000, storage=where, **options)

    def trainer(seed):
        rng, counts = np.random.default_rng(seed), np.zeros(3000)
        with embank.connect(shards.addresses) as client:
            own = client.table("t")
            for _ in range(60):
                ids = (rng.random(100) ** 3 * 3000).astype(np.int64)
                seen = own.read(ids)
                assert (seen == seen[:, :1]).all()
                assert (-seen[:, 0] >= counts[ids]).all()
                own.push(ids, np.ones((100, 64)))
                np.add.at(counts, ids, 1)
        return counts

    with ThreadPoolExecutor(4) as threads:
        counts = sum(threads.map(trainer, range(4)))
    np.testing.assert_array_equal(table.read(np.arange(3000))[:, 0], -counts)


@storages
def test_a_checkpoint_keeps_the_storage_unless_the_load_gives_another(own_client, tmp_path, where):
    in_memory, cached = twins(own_client, where)
    train(own_client, [*in_memory, *cached], 0)
    own_client.save(tmp_path / "first", tables=cached, track=True)
    train(own_client, [*in_memory, *cached], 1)
    own_client.save(tmp_path / "second", tables=cached, since=tmp_path / "first")
    for options in ({}, {"storage": "memory"}, {"storage": where}):
        train(own_client, cached, 2)
        own_client.load(tmp_path / "second", table_options=options)
        for expected, found in zip(in_memory, cached, strict=True):
            assert found.info().storage == options.get("storage", where)
            np.testing.assert_equal(contents(found), contents(expected))


def test_lookup_async_brings_rows_in_and_the_metrics_say_so(shards, own_client):
    def total(name):
        return metric(shards.metrics_urls, f"embank_{name}", table="t")

    table = own_client.create_table("t", rows=4000, dim=DIM, optimizer=optim.SGD(1), storage="disk")
    for ids in np.arange(4000).reshape(8, -1):
        table.write(ids, np.ones((500, DIM)))
    assert 80_000 < total("row_file_live_bytes") <= total("row_file_written_bytes_total") <= 160_000
    assert 0 < total("row_cache_bytes") <= total("row_cache_limit_bytes") <= 2 * 40_000
    cold = np.arange(100)
    own_client.lookup_async(embank.Rows(table, cold)).result()
    assert (total("row_cache_hits_total"), total("row_cache_misses_total")) == (0, 100)
    assert total("row_file_read_bytes_total") == 100 * (4 * DIM + 16)
    table.push(cold, np.ones((100, DIM)))
    assert (total("row_cache_hits_total"), total("row_cache_misses_total")) == (100, 100)
    own_client.drop_table("t")
    assert scrape(shards.metrics_urls[0]).total("embank_row_cache_hits_total") is None


def test_the_commands_show_and_change_the_storage(shards, own_client, tmp_path):
    def output_of(*words):
        done = run(*words, "--addresses", ",".join(shards.addresses))
        assert done.returncode == 0, done.stderr
        return done.stdout

    own_client.create_table("t", rows=10, dim=DIM, optimizer=None)
    own_client.save(tmp_path)
    output_of("load", tmp_path, "--storage", "Disk")
    assert "on disk" in output_of("status")


def test_what_cannot_be_kept_is_refused_before_anything_changes(own_client, clusters, tmp_path):
    with pytest.raises(embank.InvalidArgument, match='but must be "memory", "disk" or "host"'):
        own_client.create_table("t", dim=DIM, optimizer=None, storage="ssd")
    own_client.create_table("t", rows=10, dim=DIM, optimizer=None, storage="disk")
    with pytest.raises(embank.AlreadyExists, match="storage is disk, not memory"):
        own_client.create_table("t", rows=10, dim=DIM, optimizer=None)
    own_client.save(tmp_path)
    with embank.connect(clusters(1).addresses) as client:
        with pytest.raises(embank.InvalidArgument, match="has no --data-dir"):
            client.create_table("t", dim=DIM, optimizer=None, storage="disk")
        table = client.create_table("t", rows=10, dim=DIM, optimizer=None)
        table.write([0], np.ones((1, DIM)))
        with pytest.raises(embank.InvalidArgument, match="has no --data-dir"):
            client.load(tmp_path)
        assert (table.read([0]) == 1).all()
        client.drop_table("t")


def test_a_load_counts_host_rows_with_the_others_on_a_cpu(own_client, tmp_path):
    for storage in ("memory", "host"):
        own_client.create_table(storage, rows=600, dim=256, optimizer=None, storage=storage)
    own_client.save(tmp_path)
    with (
        embank.LocalCluster(1, options=["--memory-limit=1MiB"]) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        with pytest.raises(embank.ResourceExhausted, match="nothing was changed"):
            client.load(tmp_path)
        assert not client.tables()
        for _ in range(2):
            client.load(tmp_path, tables=["host"])


@pytest.mark.parametrize("how", ["load", "rows_only", "import"])
def test_rows_that_have_no_room_on_the_disk_are_refused_first(
    own_client, tmp_path, monkeypatch, how
):
    def describe_with_a_short_disk(*arguments, **options):
        shards = describe(*arguments, **options)
        for shard in shards:
            if shard.HasField("storage"):
                shard.storage.free_disk_bytes = 500 * 20  # A row of 8 bytes takes 24 in its file.
        return shards

    table = own_client.create_table("t", rows=1000, dim=2, optimizer=None, storage="disk")
    own_client.save(tmp_path / "saved")
    table.export(tmp_path / "t.npy")
    table.write([0], [[7, 7]])
    describe = own_client._session.cluster.describe
    monkeypatch.setattr(
        type(own_client._session.cluster), "describe", staticmethod(describe_with_a_short_disk)
    )
    calls = {
        "load": lambda: own_client.load(tmp_path / "saved"),
        "rows_only": lambda: own_client.load(tmp_path / "saved", rows_only=True),
        "import": lambda: own_client.import_table("t", tmp_path / "t.npy"),
    }
    with pytest.raises(embank.ResourceExhausted, match="in the --data-dir"):
        calls[how]()
    assert table.read([0]).tolist() == [[7, 7]]


def test_what_the_cache_holds_does_not_count_against_the_size_of_a_call(tmp_path, device_name):
    flags = ["--row-cache=1B", "--max-call-bytes=100KB"]
    with (
        embank.LocalCluster(1, device=device_name, data_dir=tmp_path, options=flags) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        one = embank.init.Constant(1)
        table = client.create_table("t", rows=999, dim=64, optimizer=None, init=one, storage="disk")
        bag = np.arange(999)[None]
        assert (table.embedding_bag(bag, mode="sum").values == 999).all()
        assert np.allclose(table.candidate_softmax(np.ones((1, 64)), bag).values, 1 / 999)


def test_a_damaged_row_reaches_the_trainer_as_data_loss(tmp_path, device_name):
    flags = [f"--data-dir={tmp_path}", "--row-cache=1B", f"--device={device_name}"]
    with Shards(1, flags) as shards, embank.connect(shards.addresses) as client:
        table = client.create_table("t", rows=9, dim=DIM, optimizer=optim.SGD(1), storage="disk")
        table.write([3], np.ones((1, DIM)))
        (path,) = tmp_path.glob("rows-*")
        path.write_bytes(path.read_bytes().replace(b"\x3f", b"\x3e", 1))
        for call in (lambda: table.read([3]), lambda: table.top_k(np.ones((1, DIM)), 1)):
            with pytest.raises(embank.DataLoss, match=path.name):
                call()
        assert metric(shards.metrics_urls, "embank_row_files_damaged") == 1
        table.write([3], np.full((1, DIM), 2))
        assert (table.read([3]) == 2).all()


@storages
def test_a_replica_and_a_move_keep_every_bit(tmp_path, device_name, where):
    def flags(name, cache):
        folder = f"--data-dir={tmp_path}/{name}/{{shard}}"
        return [folder, f"--row-cache={cache}", f"--device={device_name}", "--memory-limit=256MiB"]

    def check(client):
        for expected, found in zip(in_memory, cached, strict=True):
            found = client.table(found.name)
            assert found.info().storage == where
            np.testing.assert_equal(contents(found), contents(expected))

    with Shards(1, flags("old", "20KB")) as old, embank.connect(old.addresses) as client:
        in_memory, cached = twins(client, where)
        train(client, [*in_memory, *cached], 0)
        client.purge()  # So the replica begins with a full copy.
        train(client, [*in_memory, *cached], 1)
        following = [*flags("replica", "3KB"), f"--replica-of={old.addresses[0]}"]
        with Shards(1, following) as replica, embank.connect(replica.addresses) as reader:
            train(client, [*in_memory, *cached], 2)
            client.purge()  # It waits for the replica.
            check(reader)
            assert metric(replica.metrics_urls, "embank_full_copies_total") == 1
            replica.kill(0)
            replica.start(0)
            check(reader)
        with Shards(2, flags("new", "5KB")) as new:
            more = {"copy": lambda: train(client, [*in_memory, *cached], 3)}
            move(old, new, after=more, allow_eviction=True)
            train(client, [*in_memory, *cached], 4)
            check(client)
