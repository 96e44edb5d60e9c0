"""Creating, opening, reading, writing and dropping tables."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank.changes.gradient import table_gradient_of
from embank.init import Constant, Normal, Uniform
from embank.optim import SGD, Rprop
from embank.session import Session
from embank.tables import bulk, stages


def at_once(*calls):
    """Each call's result or error."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        try:
            return call()
        except embank.Error as error:
            return error

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))


def test_a_table_is_listed_described_and_dropped(client, cluster, table_storage, device_name):
    table = client.create_table("a/b.c-d", rows=1000, dim=8, optimizer=Rprop(lr=0.5))
    info = client.table("a/b.c-d").info()
    assert client.tables() == ["a/b.c-d"]
    is_cached = table_storage == "disk" or (table_storage == "host" and device_name != "cpu")
    size = 1000 * (12 if is_cached else 8 * 4 * 3)
    assert (info.rows, info.dim, info.dtype, info.bytes) == (1000, 8, "float32", size)
    assert info.storage == table_storage
    assert (sum(info.rows_per_shard), len(info.rows_per_shard)) == (1000, len(cluster.addresses))
    assert max(info.rows_per_shard) - min(info.rows_per_shard) <= 1
    assert (info.hyperparameters["lr"], info.update) == (0.5, embank.Async())
    client.drop_table("a/b.c-d")
    assert client.tables() == []
    for call in (table.info, lambda: table.read([0]), lambda: client.drop_table("a/b.c-d")):
        with pytest.raises(embank.NotFound, match=r"a/b\.c-d"):
            call()


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_table_may_have_fewer_rows_than_shards(client, rows):
    table = client.create_table("t", rows=rows, dim=1, optimizer=SGD(1.0), init=Constant(3))
    table.push(range(rows), np.ones((rows, 1)))
    scanned = sorted(
        (id, row[0]) for ids, values in table.scan() for id, row in zip(ids, values, strict=True)
    )
    assert scanned == [(id, 2) for id in range(rows)]


def test_first_values_depend_on_the_seed_and_not_on_the_shards(clusters):
    def first(shards, name, **options):
        with embank.connect(clusters(shards).addresses) as client:
            rows = client.create_table(name, rows=99, dim=5, optimizer=None, **options).read(
                range(99)
            )
            client.drop_table(name)
        return rows.tobytes()

    assert first(1, "a") == first(3, "a") != first(3, "b")
    assert first(1, "a", seed=7) == first(3, "b", seed=7) != first(3, "b", seed=8)


def test_a_write_sets_what_is_given_and_the_last_repeat_wins(client):
    table = client.create_table("t", rows=6, dim=2, optimizer=Rprop(lr=0.5), init=Constant(1))
    table.write([[4, 2], [4, 0]], np.arange(8).reshape(2, 2, 2))
    table.write([2], state={"prev": [[7, 8]]})
    assert table.read([4, 2, 0, 1]).tolist() == [[4, 5], [2, 3], [6, 7], [1, 1]]
    state = table.state([2, 4])
    assert state["prev"].tolist() == [[7, 8], [0, 0]]
    assert (state["step_size"] == 0.5).all()
    assert (table.read([]).shape, table.read(3).shape) == ((0, 2), (2,))
    assert table.contains([[0, 5]]).tolist() == [[True, True]]


@pytest.mark.parametrize(
    ("values", "state", "message"),
    [
        ([[1], [np.nan]], None, r"values\[1, 0\] is nan"),
        ([[1], [70000]], None, "is inf as float16"),
        ([[1]], None, "shape"),
        ([[1], [1]], {"velocity": [[1], [1]]}, "no slot 'velocity'; the slots are"),
        ([[1], [1]], {"prev": [[1], [np.inf]]}, "prev"),
    ],
)
def test_a_bad_write_changes_nothing(client, values, state, message):
    table = client.create_table(
        "t", rows=3, dim=1, optimizer=Rprop(), init=Constant(5), dtype="float16"
    )
    with pytest.raises(embank.InvalidArgument, match=message):
        table.write([0, 1], values, state=state)
    assert (table.read(range(3)) == 5).all()


def test_300_megabytes_are_written_read_and_pushed_as_one_update(client):
    rows, dim = 300_000, 250
    table = client.create_table("t", rows=rows, dim=dim, optimizer=SGD(1.0), init=Constant(0))
    ids = np.random.default_rng(0).permutation(rows)
    values = np.arange(rows * dim, dtype=np.int32).reshape(rows, dim).view(np.float32)
    table.write(ids, values)
    assert np.array_equal(table.read(ids), values)
    some = ids[:50_000]
    table.push(some, values[: len(some)])
    assert not client.lookup(embank.Rows(table, some))[0].values.any()
    assert {info.updates for info in client._catalog.describe("t")} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0}, "dim is 0"),
        ({"dim": 65_537}, "from 1 to 65536"),
        ({"dim": 2.5}, "integer"),
        ({"rows": -1}, "rows is -1"),
        ({"dtype": "int16"}, "float32, float64, float16, bfloat16, int8"),
        ({"optimizer": Rprop}, "must be an instance"),
        ({"init": "normal"}, "embank.init"),
        ({"init": Uniform(0, 1e6), "dtype": "float16"}, "do not fit"),
        ({"max_rows": 5}, "without rows"),
        ({"update": "sync"}, "embank.Sync"),
        ({"name": "a b"}, "letters"),
        ({"name": "x" * 129}, "1 to 128"),
        ({"name": "a\n"}, "letters"),
    ],
)
def test_a_bad_spec_is_refused(client, options, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        client.create_table(**{"name": "t", "rows": 4, "dim": 2, "optimizer": None, **options})
    assert client.tables() == []


@pytest.mark.parametrize("rows", [10**11, 2**62])
def test_a_table_too_large_for_memory_is_refused_and_leaves_nothing(client, rows):
    with pytest.raises(embank.ResourceExhausted, match="--memory-limit"):
        client.create_table("t", rows=rows, dim=64, optimizer=Rprop())
    assert client.create_table("t", rows=3, dim=1, optimizer=None).info().rows == 3


def test_an_equal_spec_opens_the_table_and_another_names_the_difference(client):
    spec = {"rows": 4, "dim": 2, "optimizer": SGD(lr=1)}
    table = client.create_table("t", **spec)
    table.write([0], [[5, 5]])
    table.set_hyperparameters(lr=0.5)
    again = client.create_table("t", **{**spec, "optimizer": SGD(lr=1.0)})
    assert (again.read(0).tolist(), again.info().hyperparameters["lr"]) == ([5, 5], 0.5)
    for change, message in [
        ({"dim": 3}, "dim is 2, not 3"),
        ({"optimizer": SGD(lr=0.5)}, "lr is 1.0, not 0.5"),
        ({"optimizer": Rprop()}, "optimizer is SGD, not Rprop"),
        ({"init": Normal(std=1)}, "init is"),
        ({"exist_ok": False}, "exist_ok"),
    ]:
        with pytest.raises(embank.AlreadyExists, match=message):
            client.create_table("t", **{**spec, **change})


def test_clients_that_race_with_different_specs_leave_exactly_one_table(client, cluster):
    with embank.connect(cluster.addresses) as other:
        for round in range(20):
            outcomes = at_once(
                lambda: client.create_table(f"t{round}", rows=9, dim=2, optimizer=None),  # noqa: B023
                lambda: other.create_table(f"t{round}", rows=9, dim=3, optimizer=None),  # noqa: B023
            )
            (winner,) = (outcome for outcome in outcomes if isinstance(outcome, embank.Table))
            assert sum(isinstance(outcome, embank.AlreadyExists) for outcome in outcomes) == 1
            assert other.table(f"t{round}").read(range(9)).shape == (9, winner.dim)


def test_a_late_push_never_lands_in_a_table_made_anew(client, cluster):
    spec = {"rows": 6, "dim": 1, "optimizer": SGD(1.0), "init": Constant(0)}
    late = client.create_table("t", **spec).gradient(range(6), np.ones((6, 1)))
    with embank.connect(cluster.addresses) as other:
        other.drop_table("t")
        new = other.create_table("t", **spec)
        with pytest.raises(embank.NotFound, match='"t" has been dropped') as failure:
            client.push(late)
        assert failure.value.applied_shards == ()
        with pytest.raises(embank.NotFound):
            failure.value.retry()
        failure.value.abandon()
        assert not new.read(range(6)).any()


class Died(BaseException):
    pass


def die(*_):
    raise Died


def test_another_client_finishes_a_half_done_create(client, cluster, monkeypatch):
    with monkeypatch.context() as patch, embank.connect(cluster.addresses) as dying:
        patch.setattr(stages, "complete", die)
        with pytest.raises(Died):
            dying.create_table("t", rows=7, dim=1, optimizer=None, init=Constant(2))
    assert client.tables() == []
    assert client.table("t").read(range(7)).sum() == 14


def test_another_client_finishes_a_half_done_drop(client, cluster, monkeypatch):
    client.create_table("t", rows=7, dim=1, optimizer=None)
    set_stage = stages._set_stage
    with monkeypatch.context() as patch, embank.connect(cluster.addresses) as dying:
        patch.setattr(stages, "_set_stage", lambda *args: die(set_stage(*args)))
        with pytest.raises(Died):
            dying.drop_table("t")
    assert client.create_table("t", rows=7, dim=2, optimizer=None).read(range(7)).shape == (7, 2)


def test_a_parameter_whose_creator_died_gets_the_next_creators_whole_value(
    client, cluster, monkeypatch
):
    write = bulk.write
    with monkeypatch.context() as patch, embank.connect(cluster.addresses) as dying:
        patch.setattr(bulk, "write", lambda s, t, rows: die(write(s, t, rows.take(slice(1)))))
        with pytest.raises(Died):
            dying.create_parameter("p", np.ones(1024), optimizer=None)
    with embank.connect(cluster.addresses, timeout=2) as other:
        assert (other.create_parameter("p", np.full(1024, 2.0), optimizer=None).read() == 2).all()


def test_eight_threads_pushing_to_the_same_rows_lose_no_update(client, cluster):
    table = client.create_table("t", rows=32, dim=4, optimizer=SGD(1.0), init=Constant(0))
    ids, ones = np.arange(32), np.ones((32, 4))

    def share_the_client():
        for _ in range(50):
            client.push(table.embedding_bag(ids[:, None]).gradient(ones))

    def connect_anew():
        with embank.connect(cluster.addresses) as own:
            same = own.table("t")
            for _ in range(50):
                same.push(ids, ones)

    assert at_once(*[share_the_client, connect_anew] * 4) == [None] * 8
    assert (table.read(ids) == -400).all()


@pytest.mark.parametrize("changes", range(1, 9))
def test_a_load_that_dies_at_any_point_keeps_the_name_and_open_tables(
    client, cluster, changes, tmp_path, monkeypatch
):
    table = client.create_table("t", rows=7, dim=1, optimizer=None, init=Constant(2))
    client.save(tmp_path)
    table.write([0], [[9]])
    change = Session.change
    count = itertools.count(1)

    def change_then_die(*args):
        responses = change(*args)
        return die() if next(count) == changes else responses

    with monkeypatch.context() as patch, embank.connect(cluster.addresses) as dying:
        patch.setattr(Session, "change", change_then_die)
        with pytest.raises(Died):
            dying.load(tmp_path)
    assert client._catalog.describe("t")[0]
    with embank.connect(cluster.addresses) as other:
        other.load(tmp_path)
    assert (table.read(range(7)) == 2).all()


@pytest.mark.parametrize("method", ["push", "push_async"])
def test_a_push_to_a_table_that_is_being_dropped_fails(client, cluster, method, monkeypatch):
    gradient = client.create_table("t", rows=7, dim=1, optimizer=SGD()).gradient([1], [[1]])
    set_stage = stages._set_stage
    with monkeypatch.context() as patch, embank.connect(cluster.addresses) as dying:
        patch.setattr(stages, "_set_stage", lambda *args: die(set_stage(*args)))
        with pytest.raises(Died):
            dying.drop_table("t")
    same_table = embank.Table(client._session, table_gradient_of(gradient).table)
    gradient += same_table.gradient(range(7), np.ones((7, 1)))
    with pytest.raises(embank.NotFound):
        getattr(client, method)(gradient).result()
    with pytest.raises(embank.NotFound) as failure:
        client.flush()
    failure.value.abandon()


@pytest.mark.filterwarnings("ignore:load replaces")
def test_what_was_made_before_a_load_of_another_width_is_refused(client, tmp_path):
    client.create_table("t", rows=9, dim=64, optimizer=SGD())
    client.save(tmp_path)
    client.drop_table("t")
    table = client.create_table("t", rows=9, dim=32, optimizer=SGD())
    (lookup,) = client.lookup(embank.Rows(table, np.arange(4096) % 9))
    old = lookup.gradient(lookup.values)
    client.load(tmp_path)
    new = table.gradient([0], np.ones((1, 64)))
    for call in (
        lambda: lookup.gradient(lookup.values),
        lambda: client.push(old),
        lambda: new + old,
    ):
        with pytest.raises(embank.InvalidArgument, match="a load has since made them 64"):
            call()
