"""Runs that share a cluster, each seeing only its own tables."""

import concurrent.futures
import contextlib
import json

import numpy as np
import pytest

import embank
from embank import optim
from embank.files.checkpoint import planning
from tests.client.cli.processes import run
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards, metric

ADAM = optim.Adam(lr=0.1)


@pytest.fixture
def cluster(clusters):
    return clusters(3)


@pytest.fixture
def within(client, cluster):
    """Connects in a namespace. `client` sees the whole cluster."""
    with contextlib.ExitStack() as stack:
        yield lambda name, **more: stack.enter_context(
            embank.connect(cluster.addresses, namespace=name, **more)
        )


def test_each_client_sees_its_own_tables_by_their_short_names(client, within):
    first, second = within("run"), within("run2")
    for value, each in enumerate([client, first, second]):
        each.create_table("t", **COUNTER).write(IDS, value * ONES)
    first.create_parameter("bias", [1.0, 2.0], optimizer=ADAM)
    first.table("t").push(IDS, -ONES)

    assert client.tables() == ["run/t", "run2/t", "t"]
    assert [client.table(name).read([0]).item() for name in client.tables()] == [2, 2, 0]
    assert (first.tables(), first.parameters(), second.parameters()) == (["t"], ["bias"], [])
    assert first.table("t").name == first.table("t").info().name == "t"
    assert first.parameter("bias").read().tolist() == [1, 2]
    assert (client.namespace, first.namespace) == (None, "run")

    first.drop_table("t")
    assert client.tables() == ["run2/t", "t"]
    for call in (first.table, first.drop_table, second.parameter):
        with pytest.raises(embank.NotFound, match=r'"run2/t" in namespace "run2?"'):
            call("run2/t")


def test_namespaces_nest_and_a_name_may_repeat_its_namespace(client, within):
    within("a/b/").create_table("t", **COUNTER)
    within("a").create_table("a/t", **COUNTER)
    client.create_table("a/", **COUNTER)
    assert client.tables() == ["a/", "a/a/t", "a/b/t"]
    assert within("a").tables() == ["a/t", "b/t"]
    assert within("a").create_table("a/t", **COUNTER).name == "a/t"


def test_the_variable_gives_the_namespace_unless_the_argument_does(client, within, monkeypatch):
    monkeypatch.setenv("EMBANK_NAMESPACE", "job-7\r\n")
    for namespace in (None, "other", ""):
        within(namespace).create_table("t", **COUNTER)
    assert client.tables() == ["job-7/t", "other/t", "t"]
    monkeypatch.setenv("EMBANK_NAMESPACE", "my run")
    with pytest.raises(embank.InvalidArgument, match=r"\$EMBANK_NAMESPACE is 'my run'"):
        within(None)
    monkeypatch.undo()


@pytest.mark.parametrize("namespace", ["/", " ", "a b", 'a"', "n" * 127, 7, False])
def test_a_bad_namespace_is_refused(within, namespace):
    with pytest.raises(embank.InvalidArgument, match=r"namespace is .* 1 to 126 letters"):
        within(namespace)


def test_first_values_do_not_depend_on_the_namespace(client, within):
    first, *others = (
        each.create_table("t", dim=8, optimizer=None).read(IDS)
        for each in (client, within("a"), within("b"))
    )
    assert first.std() > 0
    assert all(np.array_equal(first, other) for other in others)


def test_the_shards_errors_use_short_names(within):
    own = within("run", rank=0)
    with pytest.raises(embank.ResourceExhausted, match='table "huge"'):
        own.create_table("huge", rows=2**45, dim=64, optimizer=None)
    table = own.create_table("t", **COUNTER, update=embank.Sync(2, timeout=0.1))
    with pytest.raises(embank.StepTimeout, match='table "t": ') as failure:
        table.push(IDS, ONES)
    failure.value.abandon()
    with pytest.raises(embank.AlreadyExists, match=r'table "t" already exists, and dim is 1,'):
        own.create_table("t", **COUNTER | {"dim": 2})
    own.drop_table("t")


def test_two_sync_jobs_with_the_same_names_and_ranks_do_not_meet(client, within):
    def train(namespace, rank, gradient):
        table = within(namespace, rank=rank).create_table("t", **COUNTER, update=embank.Sync(2))
        table.push(IDS, gradient * ONES)

    jobs = [("a", 0, 1), ("b", 0, 10), ("a", 1, 3), ("b", 1, 30)]
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(lambda job: train(*job), jobs))
    assert [client.table(name).read([0]).item() for name in ("a/t", "b/t")] == [-2, -20]


@pytest.mark.parametrize(("source", "target"), [("a", "b"), ("a", ""), ("", "b"), ("a", "a")])
def test_a_checkpoint_loads_in_any_namespace_with_the_same_bits(within, tmp_path, source, target):
    saver, loader = within(source), within(target)
    table = saver.create_table("t", dim=4, optimizer=ADAM, shards=2, max_rows=100)
    table.push([1, -5], np.arange(8).reshape(2, 4))
    saver.create_parameter("bias", [1.5], optimizer=ADAM)
    ids = [1, -5, 999]  # The last has no row, so it reads as its first value.
    rows, state = table.read(ids), table.state(ids)
    saver.save(tmp_path, tables=[table, "bias"])
    table.push([1], np.ones((1, 4)))

    opened = loader.create_table("t", dim=4, optimizer=ADAM, shards=2, max_rows=100)
    loader.load(tmp_path)
    np.testing.assert_array_equal(opened.read(ids), rows)
    np.testing.assert_equal(opened.state(ids), state)
    assert loader.parameter("bias").read().tolist() == [1.5]
    assert np.array_equal(table.read(ids), rows) == (source == target)


def test_a_checkpoint_holds_one_namespace_or_the_whole_cluster(client, within, tmp_path):
    for value, namespace in enumerate("ab", 1):
        within(namespace).create_table("t", **COUNTER).write(IDS, value * ONES)
    within("b").create_table("more", **COUNTER)
    within("a").save(tmp_path / "one")
    client.save(tmp_path / "all")

    with pytest.raises(embank.NotFound, match='"t" does not exist in namespace "c"'):
        within("c").load(tmp_path / "one", rows_only=True)
    within("b").load(tmp_path / "one", rows_only=True)
    assert client.table("b/t").read([0]).item() == 1
    client.load(tmp_path / "all")
    assert within("b").table("t").read([0]).item() == 2
    with pytest.raises(embank.InvalidArgument, match='"t" was opened in namespace "a", but'):
        within("b").save(tmp_path / "mixed", tables=[within("a").table("t")])


def test_a_load_that_cannot_fit_changes_nothing(client, within, tmp_path, monkeypatch):
    client.create_table("a", **COUNTER)
    client.create_table("z" * 125, **COUNTER)
    client.save(tmp_path)
    for call in (lambda c: c.load(tmp_path), lambda c: c.create_table("z" * 125, **COUNTER)):
        with pytest.raises(embank.InvalidArgument, match=r'in namespace "run" .* at most 124'):
            call(within("run"))
    monkeypatch.setattr(planning, "MAX_TABLES", 3)
    with pytest.raises(embank.ResourceExhausted, match="there would be 4 tables"):
        within("r").load(tmp_path)
    assert client.tables() == ["a", "z" * 125]


def test_the_commands_obey_the_variable(client, within, cluster, tmp_path):
    def command(namespace, *arguments):
        addresses = " ".join(cluster.addresses)
        return run(*arguments, EMBANK_ADDRESSES=addresses, EMBANK_NAMESPACE=namespace)

    within("a").create_table("mine", **COUNTER).push(IDS, ONES)
    client.create_table("theirs", **COUNTER)
    assert metric(cluster.metrics_urls, "embank_rows_updated_total", table="a/mine") == len(IDS)

    report = json.loads(command("a", "status", "--json=true").stdout)
    assert (report["namespace"], [table["name"] for table in report["tables"]]) == ("a", ["mine"])
    view = command("a", "top", "--interval=0.1", "--timeout=60").stdout
    assert 'namespace "a"' in view
    assert "mine" in view
    assert "a/mine" not in view
    assert "theirs" not in view

    assert command("a", "save", tmp_path).returncode == 0
    assert 'no tables in namespace "b"' in command("b", "save", tmp_path).stderr
    assert command("b", "load", tmp_path, "--rows-only=false").returncode == 0
    assert command("b", "export", "mine", tmp_path / "t.npz").returncode == 0
    assert command("c", "import", "again", tmp_path / "t.npz").returncode == 0
    assert client.tables() == ["a/mine", "b/mine", "c/again", "theirs"]
    assert (client.table("c/again").read(IDS) == -1).all()


def test_a_lost_table_is_reported_in_its_own_namespace(tmp_path):
    with Shards(2) as shards:
        with embank.connect(shards.addresses, namespace="a") as client:
            client.create_table("t", **COUNTER)
        shards.kill(1)
        shards.start(1)
        addresses = ",".join(shards.addresses)
        status = run("status", "--timeout=60", EMBANK_ADDRESSES=addresses, EMBANK_NAMESPACE="a")
        assert (status.returncode, 'it lacks "t"' in status.stdout) == (1, True)
        with embank.connect(addresses, namespace="a") as client:
            with pytest.warns(UserWarning, match='table "t" is missing on shard 1'):
                client.tables()
            with pytest.raises(embank.DataLoss, match='table "t" is missing on shard 1'):
                client.save(tmp_path)
        with embank.connect(addresses, namespace="b") as client:
            client.create_table("t", **COUNTER)
            client.save(tmp_path)
