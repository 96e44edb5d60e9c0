"""Tables that are on only some of the shards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embank
from embank import optim
from embank.cli.scrape import scrape
from embank.init import Constant
from embank_kernels.dtypes import FLOAT32
from embank_protos.codecs.specs import encode_spec
from embank_protos.spec import TableSpec, default_seed
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from tests.harness.processes import Shards

ROWS, DIM = 60, 4
IDS = np.arange(ROWS)
SGD = optim.SGD(lr=1.0)
OPTIMIZERS = [optim.SGD(lr=0.1), optim.Adagrad(lr=0.1), optim.Adam(lr=0.1), optim.Rprop()]
WITH_AND_WITHOUT_ROWS = pytest.mark.parametrize("rows", [ROWS, None], ids=["rows", "any_id"])


@pytest.fixture
def cluster(clusters):
    return clusters(3)


def create(client, name, shards, **options):
    options = {"rows": ROWS, "dim": DIM, "optimizer": SGD, "init": Constant(0)} | options
    return client.create_table(name, shards=shards, **options)


def placements(client, name):
    """What each shard believes."""
    return [list(shard.tables[0].placement) for shard in client._session.cluster.describe(name)]


def holders(client, name):
    first, *others = placements(client, name)
    assert all(other == first for other in others)
    return first or list(range(1 + len(others)))


def send_create(client, shard, placement, shards, table=7):
    """As `create(client, "t", shards, optimizer=None)` sends it, to one shard."""
    spec = TableSpec(
        "t", DIM, ROWS, FLOAT32, True, Constant(0), default_seed("t"), None, shards=shards
    )
    message = pb.CreateTable(
        table=table, spec=encode_spec(spec), stage=table_pb2.STAGE_CREATING, placement=placement
    )
    client._session.change_each(pb.ChangeRequest(create_table=message), [shard])


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        (1, [60, 0, 0]),
        (np.int64(2), [30, 30, 0]),
        ("auto", [60, 0, 0]),
        *((shards, [20, 20, 20]) for shards in (3, 9, None)),
    ],
)
def test_a_table_is_on_as_many_shards_as_it_asks_for(client, shards, expected):
    info = create(client, "t", shards).info()
    assert (info.rows_per_shard, info.bytes) == (expected, ROWS * DIM * 4)


@pytest.mark.parametrize("shards", [0, -1, 2**16 + 1, 1.0, True, "all", "2", [0], np.arange(2)])
def test_a_bad_value_of_shards_is_refused(client, shards):
    with pytest.raises(embank.InvalidArgument, match=r'shards is .*from 1 to 65536, "auto" or'):
        create(client, "t", shards)
    assert client.tables() == []


@pytest.mark.parametrize(
    ("max_rows", "count"), [(1, 1), (2**22, 1), (2**22 + 1, 2), (2**62, 3), (None, 3)]
)
def test_auto_takes_a_shard_for_each_64_mib_and_all_if_there_is_no_bound(client, max_rows, count):
    create(client, "t", "auto", rows=None, max_rows=max_rows)
    assert len(holders(client, "t")) == count


@WITH_AND_WITHOUT_ROWS
@pytest.mark.parametrize("shards", [1, 2])
def test_equal_tables_spread_evenly(client, rows, shards):
    lopsided = create(client, "lopsided", None, rows=None, dim=1024)
    lopsided.write(np.arange(1000) ** 2, np.ones((1000, 1024)))
    for number in range(9):
        create(client, f"t{number}", shards, rows=rows)
    chosen = [shard for number in range(9) for shard in holders(client, f"t{number}")]
    assert np.bincount(chosen).tolist() == [3 * shards] * 3


@pytest.mark.parametrize("size", [{"rows": 2**19}, {"rows": None, "max_rows": 2**19}])
def test_small_tables_avoid_the_shard_of_a_large_one(client, size):
    create(client, "large", 1, **size)
    for number in range(4):
        create(client, f"t{number}", 1)
    assert [holders(client, f"t{number}") for number in range(4)] == [[1], [2], [1], [2]]


def test_a_table_goes_where_it_fits_and_leaves_no_trace_where_it_does_not(device_name):
    with (
        embank.LocalCluster(2, device=device_name, options=["--memory-limit=1MiB"]) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        create(client, "large", 1, rows=50_000)
        create(client, "small", 1)
        create(client, "smaller", 1)
        create(client, "another", 1, rows=50_000)
        assert [holders(client, name) for name in ("large", "another")] == [[0], [1]]
        with pytest.raises(embank.ResourceExhausted, match="--memory-limit"):
            create(client, "too_many", 1, rows=50_000)
        assert not any(shard.tables for shard in client._session.cluster.describe("too_many"))


def test_exist_ok_compares_what_was_asked_for(client):
    create(client, "t", "auto").write([0], np.ones((1, DIM)))
    assert create(client, "t", "auto").read([0]).all()
    for shards in (1, None):
        with pytest.raises(embank.AlreadyExists, match=f"shards is auto, not {shards}"):
            create(client, "t", shards)


def test_racing_creators_agree(cluster, client):
    def train(trainer):
        with embank.connect(cluster.addresses) as own:
            for number in np.random.default_rng(trainer).permutation(6):
                create(own, f"t{number}", 1).push(IDS, np.ones((ROWS, DIM)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(train, range(4)))
    for name in client.tables():
        assert len(holders(client, name)) == 1
        assert (client.table(name).read(IDS) == -4).all()


def test_a_client_that_finishes_anothers_create_keeps_its_placement(client):
    send_create(client, 0, [2], shards=1)
    assert create(client, "t", 1, optimizer=None).info().rows_per_shard == [0, 0, ROWS]


@pytest.mark.parametrize(
    ("placement", "shards", "message"),
    [
        ([3], 1, "from 0 to 2, rising"),
        ([1, 0], 2, "from 0 to 2, rising"),
        ([1, 1], 2, "from 0 to 2, rising"),
        ([0, 1, 2], "auto", "must be empty"),
        ([0, 1], 1, "asks for 1 of the 3"),
        ([], 2, "asks for 2 of the 3"),
        ([0], None, "asks for 3 of the 3"),
    ],
)
def test_a_shard_refuses_a_bad_placement(client, placement, shards, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        send_create(client, 0, placement, shards)


def test_a_shard_refuses_a_second_placement_for_one_table(client):
    send_create(client, 0, [2], shards=1, table=8)
    with pytest.raises(embank.InvalidArgument, match=r"is \[1\], but this shard was given \[2\]"):
        send_create(client, 0, [1], shards=1, table=8)


def trained_bits(client, shards, rows, optimizer):
    """The rows and slots of three tables after the same pushes, through `Features` and `Bags`."""
    options = {"rows": rows, "optimizer": optimizer, "init": embank.init.Normal(), "seed": 1}
    tables = {
        name: create(client, name, k, **options) for name, k in zip("abc", shards, strict=True)
    }
    features = embank.Features(tables, mode={"a": "sum", "b": "mean", "c": "max"})
    rng = np.random.default_rng(0)
    for _ in range(3):
        lengths = rng.integers(0, 9, (3, 16))
        found = features.lookup(rng.integers(0, ROWS, lengths.sum()), lengths)
        client.push(found.gradient(rng.standard_normal(found.values.shape)))
        bags = [embank.Bags(table, rng.integers(0, ROWS, (8, 5))) for table in tables.values()]
        client.push(
            *(each.gradient(rng.standard_normal((8, DIM))) for each in client.lookup(*bags))
        )
    arrays = [a for table in tables.values() for a in (table.read(IDS), *table.state(IDS).values())]
    for name in tables:
        client.drop_table(name)
    return [array.tobytes() for array in arrays]


@WITH_AND_WITHOUT_ROWS
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
def test_equal_pushes_give_equal_bits_on_any_placement(clusters, client, rows, optimizer):
    with embank.connect(clusters(1).addresses) as alone:
        expected = trained_bits(alone, [None] * 3, rows, optimizer)
    for shards in ([None] * 3, [1] * 3, [2] * 3, [1, None, 2], [2, "auto", 9]):
        assert trained_bits(client, shards, rows, optimizer) == expected, shards


@WITH_AND_WITHOUT_ROWS
@pytest.mark.parametrize("shards", [1, 2])
def test_lookups_and_their_gradients_agree_with_pytorch(client, rows, shards):
    create(client, "first", 1)  # So that shard 0 has no part of the others.
    placed, spread = create(client, "t", shards, rows=rows), create(client, "u", None, rows=rows)
    rng = np.random.default_rng(0)
    start = rng.standard_normal((ROWS, DIM)).astype(np.float32)
    ids = rng.integers(0, ROWS, (8, 5))
    queries, upstream = rng.standard_normal((2, 8, DIM)).astype(np.float32)
    placed.write(IDS, start)
    spread.write(IDS, start)
    weight = torch.tensor(start, requires_grad=True)
    scores = torch.einsum("bed,bd->be", weight[ids], torch.tensor(queries))
    attended = torch.einsum("be,bed->bd", scores.softmax(1), weight[ids])
    summed = weight[ids].sum(1)
    (attended + summed).backward(torch.tensor(upstream))

    gradients = []
    for table in (placed, spread):
        found = client.lookup(
            embank.Attention(table, queries, ids, scale=1.0),
            embank.Bags(table, ids, mode="sum"),
        )
        for lookup, expected in zip(found, (attended, summed), strict=True):
            np.testing.assert_allclose(lookup.values, expected.detach(), atol=1e-5)
            gradients.append(lookup.gradient(upstream))
    client.push(*gradients)
    for table in (placed, spread):
        np.testing.assert_allclose(table.read(IDS), start - weight.grad.numpy(), atol=1e-5)


@WITH_AND_WITHOUT_ROWS
@pytest.mark.parametrize("shards", [1, 2])
def test_rows_are_written_read_and_scanned(client, rows, shards):
    create(client, "first", 1)
    table = create(client, "t", shards, rows=rows, optimizer=optim.Adagrad())
    values = np.arange(ROWS * DIM, dtype=np.float32).reshape(ROWS, DIM)
    assert table.contains(IDS).tolist() == [rows is not None] * ROWS
    table.write(IDS, values, state={"sum": 2 * values})
    assert table.contains(IDS).all()
    np.testing.assert_array_equal(table.read(IDS), values)
    np.testing.assert_array_equal(table.state(IDS)["sum"], 2 * values)
    ids, scanned = map(np.concatenate, zip(*table.scan(7), strict=True))
    assert sorted(ids) == IDS.tolist()
    np.testing.assert_array_equal(scanned, values[ids])


@pytest.mark.parametrize("options", [{}, {"rows": None, "max_rows": 9, "admit_after": 2}])
def test_an_empty_entry_takes_no_memory_and_has_no_rows(cluster, client, options):
    table = create(client, "t", 1, **options)
    table.write(IDS[:9], np.ones((9, DIM)))
    shards = client._session.cluster.describe("t")
    assert [shard.memory_used_bytes for shard in shards] == [table.info().bytes, 0, 0]
    held = [scrape(url).total("embank_table_held", table="t") for url in cluster.metrics_urls]
    assert held == [1, 0, 0]
    table._ref.shards = (1, 2)  # Ask the shards that hold nothing.
    assert list(table.scan()) == []
    for call in (lambda: table.read([0]), lambda: table.write([0], np.ones((1, DIM)))):
        with pytest.raises(embank.InvalidArgument, match="belongs to shard 0"):
            call()


def test_max_rows_is_divided_among_the_shards_that_hold_the_table(client):
    table = create(client, "t", 2, rows=None, max_rows=9)
    for id in IDS:
        table.push([id], np.ones((1, DIM)))
    assert table.info().rows_per_shard == [5, 4, 0]
    create(client, "one", 1, rows=None, max_rows=1).push([5], np.ones((1, DIM)))
    with pytest.raises(embank.InvalidArgument, match="divided among 2 shards"):
        create(client, "few", 2, rows=None, max_rows=1)


def test_hyperparameters_change_on_a_table_that_shard_0_does_not_hold(client):
    create(client, "first", 1)
    table = create(client, "t", 1)
    table.set_hyperparameters(lr=0.5)
    table.push([0], np.ones((1, DIM)))
    assert (table.read([0]) == -0.5).all()
    assert table.info().hyperparameters["lr"] == 0.5


@WITH_AND_WITHOUT_ROWS
def test_two_ranks_step_together_and_one_goes_on_alone(cluster, client, rows):
    shards = {"a": 1, "b": 1, "c": 2, "d": None}

    def train(rank):
        with embank.connect(cluster.addresses, rank=rank) as own:
            update = embank.Sync(2, timeout=30)
            tables = [create(own, n, k, rows=rows, update=update) for n, k in shards.items()]
            tables.append(create(own, "async", 1, rows=rows))
            for _ in range(3 + rank):
                gradient = np.full((2, DIM), 1.0 + 2 * rank)
                own.push(*(table.gradient([0, 1 + rank], gradient) for table in tables))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, range(2)))
    for name in shards:
        assert client.table(name).read([0, 1, 2])[:, 0].tolist() == [-9, -1.5, -7.5]
    assert client.table("async").read([0, 1, 2])[:, 0].tolist() == [-15, -3, -12]


def test_training_goes_on_while_a_shard_that_holds_no_part_is_down(device_name):
    with (
        Shards(2, [f"--device={device_name}"]) as shards,
        embank.connect(shards.addresses, timeout=10) as client,
    ):
        create(client, "first", 1)
        table = create(client, "t", 1)
        shards.kill(0)
        found = embank.Features({"t": table}).lookup([IDS])
        client.push(found.gradient(np.ones((ROWS, DIM))))
        assert sum(values.sum() for _, values in table.scan()) == -ROWS * DIM
