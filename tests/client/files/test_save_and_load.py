import concurrent.futures
from dataclasses import dataclass

import numpy as np
import pytest

import embank
from embank import expr, optim
from embank.tables import bulk
from embank_protos.placement import shards_of
from tests.client.files.contents import contents, files
from tests.harness.memory import peak_bytes


@dataclass(frozen=True)
class Signum(optim.Optimizer):
    lr: float = 0.01

    def init(self):
        return {"momentum": 0.0, "count": optim.PerRow(0)}

    def update(self, weight, grad, state):
        momentum, count = 0.9 * state["momentum"] + grad, state["count"] + 1
        step = self.lr * expr.sign(momentum) / count
        return weight - step, {"momentum": momentum, "count": count}


TABLES = {
    "rprop": {"rows": 2000, "optimizer": optim.Rprop()},
    "../master": {"rows": 50, "optimizer": optim.Adam(), "dtype": "bfloat16"},
    "/half": {"rows": 50, "optimizer": optim.SGD(0.1), "dtype": "float16", "master_weights": False},
    ".": {"optimizer": optim.RowwiseAdagrad(), "dtype": "float64", "seed": 2**64 - 1},
    "own": {"optimizer": Signum(), "update": embank.Async(max_staleness=0), "max_rows": 999},
}


def create(client):
    for name, arguments in TABLES.items():
        client.create_table(name, dim=33, **arguments)
    client.create_table("empty", dim=2, optimizer=None, init=embank.init.Constant(-0.0))
    client.create_parameter("dense", np.ones((7, 3, 100)), optimizer=optim.Adam())
    client.create_parameter("scalar", 2.5, optimizer=None)


def replay(client, steps):
    for step in steps:
        random = np.random.default_rng(step)
        for name, arguments in TABLES.items():
            ids = random.integers(0, 50, 30) * (1 if "rows" in arguments else -(2**57))
            client.table(name).push(ids, random.normal(size=(30, 33)))
        client.parameter("dense").push(random.normal(size=(7, 3, 100)))
        if step == 1:
            client.table("../master").set_hyperparameters(lr=0.0123, betas=(0.8, 0.9))
            client.table("own").set_hyperparameters(lr=1 / 3)


def test_a_replay_that_moves_from_two_shards_to_three_is_bit_equal(client, small, tmp_path):
    create(client)
    replay(client, range(4))
    client.save(tmp_path / "new" / "folder", extra=b"step 4")
    assert small.load(tmp_path / "new" / "folder") == b"step 4"
    create(small)  # The specs are still those of their creation.
    replay(client, range(4, 8))
    replay(small, range(4, 8))
    assert contents(small) == contents(client)
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.fixture
def table(client):
    table = client.create_table("t", rows=10, dim=2, optimizer=optim.SGD(lr=1.0))
    table.write(np.arange(10), np.zeros((10, 2)))
    return table


@pytest.mark.parametrize("extra", [None, b"", bytearray(b"\0\xff")])
def test_extra_comes_back_as_it_was(client, tmp_path, extra):
    client.save(tmp_path, extra=extra)
    assert client.load(str(tmp_path)) == extra


def test_save_flushes_and_open_tables_follow_a_load(client, two_shards, table, tmp_path):
    with embank.connect(two_shards.addresses) as other:
        theirs = other.table("t")
        for _ in range(3):
            client.push_async(table.gradient([4], [[1, 1]]))
        client.save(tmp_path)
        table.push([4], [[50, 50]])
        client.load(tmp_path)
        theirs.push([4], [[1, 1]])
        assert table.read([4]).tolist() == theirs.read([4]).tolist() == [[-4, -4]]


def test_only_the_chosen_tables_move(client, small, table, tmp_path):
    for name in "ab":
        client.create_table(name, rows=3, dim=1, optimizer=None)
    small.create_table("own", rows=3, dim=1, optimizer=None)
    client.save(tmp_path, tables=[table, "a"])
    with pytest.raises(embank.NotFound, match=r"""no "b"; it has \['a', 't'\]"""):
        small.load(tmp_path, tables=["a", "b"])
    small.load(tmp_path, tables=["t"])
    assert small.tables() == ["own", "t"]


@pytest.mark.filterwarnings("ignore:this changes the update mode")
def test_a_loaded_sync_table_is_ready_for_its_ranks(client, two_shards, small, tmp_path):
    spec = {"rows": 4, "dim": 1, "optimizer": optim.SGD(lr=1.0), "init": embank.init.Constant(0)}
    client.create_table("s", **spec, update=embank.Sync(2, "sum", timeout=20))
    with (
        embank.connect(two_shards.addresses, rank=0) as first,
        embank.connect(two_shards.addresses, rank=1) as second,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):
        tables = [first.table("s"), second.table("s")]

        def step():
            list(pool.map(lambda table: table.push([1], [[1]]), tables))

        step()
        first.save(tmp_path)
        step()
        first.load(tmp_path)
        step()
        assert tables[1].read([1]).item() == -4
    small.load(tmp_path)
    assert small.table("s").info().update == embank.Sync(2, "sum", timeout=20)
    resized = small.create_table("s", **spec, update=embank.Sync(5))
    small.load(tmp_path)
    assert resized.info().update == embank.Sync(5)


def test_a_load_that_does_not_fit_changes_nothing(client, small, tmp_path):
    for seed, each in enumerate((client, small)):
        each.create_table("a", rows=3, dim=1, optimizer=None, seed=seed)
    client.create_table("big", rows=50_000, dim=256, optimizer=None, init=embank.init.Constant(1))
    client.save(tmp_path)
    before = contents(small)
    with pytest.raises(embank.ResourceExhausted, match=r'"big" needs .* \(--memory-limit\)'):
        small.load(tmp_path)
    assert contents(small) == before


@pytest.mark.filterwarnings("ignore:load replaces")
def test_a_load_uses_the_memory_of_the_tables_it_replaces(client, small, tmp_path):
    for each, sizes in ((client, (30_000, 3)), (small, (3, 30_000))):
        for name, rows in zip("ab", sizes, strict=True):
            each.create_table(name, rows=rows, dim=256, optimizer=None)
    client.save(tmp_path)
    small.load(tmp_path)
    assert [small.table(name).info().rows for name in "ab"] == [30_000, 3]


def test_rows_beyond_max_rows_are_lost_only_on_request(client, small, tmp_path):
    ids = np.flatnonzero(shards_of(np.arange(90), 3) == 1)
    client.create_table("t", dim=1, optimizer=None, max_rows=60).write(ids, ids[:, None])
    client.save(tmp_path)
    with pytest.raises(embank.ResourceExhausted, match=r"30 rows on shard 1 .* max_rows=60 is 20"):
        small.load(tmp_path)
    with pytest.raises(embank.InvalidArgument, match="allow_eviction is 'no'"):
        small.load(tmp_path, allow_eviction="no")
    assert small.tables() == []
    small.load(tmp_path, allow_eviction=True)
    ((kept, values),) = small.table("t").scan()
    assert len(kept) == 20
    assert values.ravel().tolist() == kept.tolist()


def test_a_row_that_is_scanned_twice_counts_once_as_it_was_last(small, tmp_path):
    table = small.create_table("t", dim=4000, optimizer=None, max_rows=30)
    ids = np.flatnonzero(shards_of(np.arange(99), 3) == 0)

    def meet_twice(move):
        """The first row is evicted once it has been scanned, and comes back in the last place."""
        table.write(ids[:10], np.ones((10, 4000)))
        pieces = []

        def train(activity, done, total):
            pieces.append(done)
            if len(pieces) == 2:
                table.write(ids[10:19], np.ones((9, 4000)))
                table.write(ids[:1], np.full((1, 4000), 7))

        move(train)

    meet_twice(lambda train: small.save(tmp_path, progress=train))
    small.load(tmp_path)
    assert table.info().rows == 9
    assert table.read(ids[0])[0] == 7

    small.drop_table("t")
    table = small.create_table("t", dim=4000, optimizer=None, max_rows=30)
    meet_twice(lambda train: table.export(tmp_path / "t.npz", progress=train))
    with np.load(tmp_path / "t.npz") as file:
        assert len(file["ids"]) == 9
        assert file["weight"][file["ids"] == ids[0], 0].tolist() == [7]


def test_the_client_holds_a_few_pieces_and_never_the_table(client, command, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "_PIECE_BYTES", 1 << 19)
    monkeypatch.setattr("embank.files.interchange.importing._PIECE_ELEMENTS", 1 << 17)
    table = client.create_table("t", rows=32_768, dim=256, optimizer=None)
    for move in (
        lambda: client.save(tmp_path),
        lambda: client.load(tmp_path),
        lambda: table.export(tmp_path / "t.npz"),
        lambda: command(client, "import", "t", tmp_path / "t.npz"),
    ):
        assert peak_bytes(move) < table.info().bytes / 3


def test_progress_rises_to_its_total(client, table, tmp_path):
    reports = {}

    def record(activity, done, total):
        reports.setdefault(activity, []).append((done, total))

    client.save(tmp_path, progress=record)
    client.load(tmp_path, progress=record)
    assert list(reports) == ["saving", "checking", "loading"]
    for (start, total), *rest in reports.values():
        assert start == 0 < total
        assert rest == sorted(rest)
        assert rest[-1] == (total, total)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tables": "t"}, embank.InvalidArgument, "must be a list of names"),
        ({"tables": [3]}, embank.InvalidArgument, "the name is 3"),
        ({"tables": ["t", "typo"]}, embank.NotFound, '"typo"'),
        ({"extra": "text"}, embank.InvalidArgument, "extra is str"),
        ({"extra": 7}, embank.InvalidArgument, "extra is int"),
        ({"progress": True}, embank.InvalidArgument, "progress is True"),
    ],
)
def test_a_refused_save_leaves_the_checkpoint(client, table, tmp_path, arguments, error, message):
    client.save(tmp_path)
    before = files(tmp_path)
    with pytest.raises(error, match=message):
        client.save(tmp_path, **arguments)
    assert files(tmp_path) == before


def test_wrong_paths_are_named(client, tmp_path):
    (tmp_path / "file").write_text("mine")
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(embank.NotFound, match=str(folder)):
            client.load(folder)
    for path in (tmp_path / "file", "", None, "s3://bucket/folder"):
        for call in (client.save, client.load):
            with pytest.raises(embank.InvalidArgument, match=str(path) or "path"):
                call(path)
    assert files(tmp_path) == {"file": b"mine"}
