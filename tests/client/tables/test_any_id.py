"""Tables without `rows`, on real shards."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank import init, optim
from tests.harness.needs import REPOSITORY
from tests.harness.waiting import eventually

EDGES = np.array([-(2**63), -1, 0, 2**63 - 1])
LIMIT = 4 << 20
ROW_BYTES = 4 * 256 + 20


def counting(client, name="t", dim=2, **options):
    """A table in which `add` raises rows by one from zero."""
    return client.create_table(
        name, dim=dim, optimizer=optim.SGD(lr=1.0), init=init.Constant(0.0), **options
    )


def ones(table, ids):
    return table.gradient(ids, np.full((len(ids), table.dim), -1, np.float32))


def add(client, table, ids):
    client.push(ones(table, ids))


def stored(table):
    return {
        int(id): row[0] for ids, rows in table.scan(7) for id, row in zip(ids, rows, strict=True)
    }


@pytest.fixture(scope="module")
def small_shard(device_name):
    with embank.LocalCluster(1, device=device_name, options=[f"--memory-limit={LIMIT}"]) as cluster:
        yield cluster


@pytest.fixture
def alone(small_shard):
    """A client of one shard with little memory."""
    with embank.connect(small_shard.addresses) as client:
        yield client
        for name in client.tables():
            client.drop_table(name)


@pytest.fixture
def ranks(small_shard, alone):
    clients = [embank.connect(small_shard.addresses, rank=rank) for rank in range(2)]
    yield clients
    for client in clients:
        client.close()


def step(ranks, ids):
    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(lambda client, own: add(client, client.table("t"), own), ranks, ids))


def test_the_furthest_ids_train_as_separate_rows(client):
    table = counting(client)
    for count in range(1, 5):
        add(client, table, EDGES[:count])
    assert table.read(EDGES)[:, 0].tolist() == [4, 3, 2, 1]
    assert stored(table) == dict(zip(EDGES.tolist(), [4, 3, 2, 1], strict=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_trains_to_the_bits_of_a_table_with_rows(client, dtype):
    tables = [
        client.create_table(
            f"t{rows}", dim=5, optimizer=optim.Adam(), seed=3, dtype=dtype, rows=rows
        )
        for rows in (None, 3000)
    ]
    rng = np.random.default_rng(0)
    for _ in range(10):
        ids, gradient = rng.integers(3000, size=(100, 4)), rng.normal(size=(100, 5))
        lookups = [table.embedding_bag(ids, mode="sum") for table in tables]
        assert lookups[0].values.tobytes() == lookups[1].values.tobytes()
        client.push(*(lookup.gradient(gradient) for lookup in lookups))
    ids = np.arange(3000)
    assert tables[0].read(ids).tobytes() == tables[1].read(ids).tobytes()
    np.testing.assert_equal(tables[0].state(ids), tables[1].state(ids))


def test_evaluation_adds_no_row(client):
    table = client.create_table("t", dim=4, optimizer=optim.Adagrad())
    add(client, table, [5])
    ids, query = np.arange(12).reshape(3, 4), np.ones((3, 4), np.float32)
    rows = table.read(ids)
    np.testing.assert_array_equal(table.embedding_bag(ids, mode="max").values, rows.max(axis=1))
    table.attention_bag(query, ids)
    table.candidate_softmax(query, ids)
    table.state(ids)
    assert table.info().rows == 1
    np.testing.assert_array_equal(table.contains(ids), ids == 5)


def test_multiples_of_1024_spread_over_four_shards(device_name):
    with (
        embank.LocalCluster(4, device=device_name) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        table = counting(client)
        add(client, table, 1024 * np.arange(-10_000, 10_000))
        assert table.info().rows_per_shard == pytest.approx([5000] * 4, rel=0.1)


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_unknown_id_reads_as_it_is_served_once_stored(client, dtype, master_weights):
    table = client.create_table(
        "t", dim=16, optimizer=optim.SGD(), dtype=dtype, master_weights=master_weights
    )
    ids = np.arange(2000)
    before = table.read(ids)
    table.push(ids, np.zeros((2000, 16)))
    assert table.contains(ids).all()
    assert table.read(ids).tobytes() == before.tobytes()


def test_unknown_zeros_hides_first_values_until_a_row_is_stored(client):
    table = client.create_table(
        "t", dim=2, optimizer=optim.SGD(lr=1.0), init=init.Constant(5.0), unknown="zeros"
    )
    add(client, table, [1])
    assert table.read([1, 2]).tolist() == [[6, 6], [0, 0]]
    assert table.embedding_bag([[1, 2]]).values.tolist() == [[3, 3]]


def test_the_kth_push_admits_an_id_and_a_write_always_does(client):
    table = counting(client, admit_after=3)
    add(client, table, [1, 1, 1, 2])
    add(client, table, [1, 2])
    assert stored(table) == {}
    add(client, table, [1, 3])
    table.write([4], [[7, 7]])
    add(client, table, [4])
    assert stored(table) == {1: 1, 4: 8}


def test_max_rows_is_divided_among_the_shards(client, cluster):
    table = counting(client, max_rows=100)
    for ids in np.arange(600).reshape(-1, 20):
        add(client, table, ids)
    assert table.info().rows_per_shard == {1: [100], 3: [34, 33, 33]}[len(cluster.addresses)]


def test_max_rows_below_the_number_of_shards_is_refused(clusters):
    with embank.connect(clusters(3).addresses) as client:
        with pytest.raises(embank.InvalidArgument, match=r"max_rows is 2.*at least 3"):
            counting(client, max_rows=2)
        assert client.tables() == []


def test_the_least_recently_updated_row_goes_and_starts_afresh(alone):
    table = alone.create_table("t", dim=2, optimizer=optim.Adagrad(), max_rows=3)
    first = table.read([2])
    for id in (1, 2, 3, 1):
        add(alone, table, [id])
    table.read([2])
    add(alone, table, [4])
    assert stored(table).keys() == {1, 3, 4}
    add(alone, table, [2, 3])
    assert stored(table).keys() == {2, 3, 4}
    assert table.state([2, 3])["sum"][:, 0].tolist() == [1, 2]
    np.testing.assert_allclose(table.read([2]), first + optim.Adagrad().lr, atol=1e-7)


def test_a_push_of_more_than_max_rows_is_refused(alone):
    table = counting(alone, max_rows=3)
    add(alone, table, [1, 2])
    with pytest.raises(embank.ResourceExhausted, match=r'"t": 4 rows.*max_rows=3') as refusal:
        add(alone, table, [2, 3, 4, 5])
    refusal.value.abandon()
    assert stored(table) == {1: 1, 2: 1}


def test_rows_that_are_not_updated_expire(alone):
    table = counting(alone, dim=1, expire_after=2.0)
    deadline = time.monotonic() + 60
    add(alone, table, np.arange(70_000))
    while table.info().rows > 1 and time.monotonic() < deadline:
        add(alone, table, [0])
        time.sleep(0.05)
    assert table.contains([0, 1]).tolist() == [True, False]
    assert table.info().rows == 1
    add(alone, table, [1])
    assert table.read([1]).tolist() == [[1]]


def test_the_whole_memory_limit_is_usable_and_then_only_new_rows_are_refused(alone):
    table = counting(alone, dim=256)
    rows = LIMIT // ROW_BYTES
    for ids in np.array_split(np.arange(rows), 9):
        add(alone, table, ids)
    with pytest.raises(embank.ResourceExhausted, match=r'rows to table "t".*limit') as refusal:
        add(alone, table, [0, -1])
    refusal.value.abandon()
    with pytest.raises(embank.ResourceExhausted):
        table.write([-1], np.ones((1, 256)))
    add(alone, table, [1])
    assert table.read([-1, 0, 1])[:, 0].tolist() == [0, 1, 2]
    assert table.info().rows == rows


def test_tables_that_fit_one_by_one_but_not_together_are_refused_whole(alone):
    tables = [counting(alone, name, dim=256) for name in "ab"]
    ids = np.arange(3000)
    with pytest.raises(embank.ResourceExhausted) as refusal:
        alone.push(*(ones(table, ids) for table in tables))
    refusal.value.abandon()
    assert [(table.info().rows, table.info().bytes) for table in tables] == [(0, 0)] * 2
    add(alone, tables[1], ids)
    assert tables[1].info().rows == 3000


def test_a_sync_step_counts_as_one_push_for_admission(alone, ranks):
    table = counting(alone, admit_after=2, update=embank.Sync(2, reduce="sum"))
    step(ranks, [[1, 2], [1]])
    assert stored(table) == {}
    step(ranks, [[1], [1, 2, 3]])
    assert stored(table) == {1: 2, 2: 1}


@pytest.mark.parametrize("first", [0, 1], ids=["held", "last"])
@pytest.mark.parametrize("max_rows", [None, 900])
def test_a_sync_rank_whose_rows_cannot_fit_is_refused_and_the_step_goes_on(
    alone, ranks, first, max_rows
):
    counting(alone, "ballast", dim=256, rows=2500)
    table = counting(alone, dim=256, max_rows=max_rows, update=embank.Sync(2, reduce="sum"))
    step(ranks, [np.arange(300), np.arange(300, 600)])
    empty = table.info().bytes
    own = [client.table("t") for client in ranks]
    with ThreadPoolExecutor(1) as pool:
        if first:
            waiting = pool.submit(add, ranks[1], own[1], [1])
            eventually(lambda: table.info().bytes != empty or waiting.done(), "a held gradient")
        with pytest.raises(embank.ResourceExhausted) as refusal:
            add(ranks[0], own[0], np.arange(1000, 2000 if first else 1920))
        refusal.value.abandon()
        if not first:
            waiting = pool.submit(add, ranks[1], own[1], [1])
        add(ranks[0], own[0], [1, 2])
        waiting.result()
    assert table.read([0, 1, 2, 1000])[:, 0].tolist() == [1, 3, 2, 0]
    assert table.info().rows == 600


def test_the_example_in_the_manual_runs(capsys):
    manual = (REPOSITORY / "docs" / "tables.md").read_text()
    exec(manual.split("```python\n")[1].split("```")[0], {})
    assert capsys.readouterr().out == "[-7] (1, 16)\n"
