"""`rename_table`: what a table keeps, what is refused, and what becomes of pushes."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import embank
from embank import optim
from embank.cli.app import app
from embank.client import session_of
from embank.init import Constant
from embank.tables import bulk, stages
from embank.tables.catalog import Catalog
from tests.harness.held_renames import (
    ALL_DROPPED,
    ALL_SWITCHED,
    BEGUN,
    FIRST_SWITCHED,
    rename_and_die,
    rename_slowly,
)
from tests.harness.processes import metric
from tests.harness.waiting import eventually

IDS, ONES = np.arange(12), np.ones((12, 2))
on_three_shards = pytest.mark.parametrize("cluster", [3], indirect=True)


def create(client, name, value, **options):
    options = {"rows": 12, "dim": 2, "optimizer": optim.SGD(lr=1.0)} | options
    return client.create_table(name, init=Constant(value), **options)


def values(table):
    return np.unique(table.read(IDS)).tolist()


def contents(client):
    return {name: values(client.table(name)) for name in client.tables()}


def stored(client):
    """Each shard's names, at any stage."""
    shards = session_of(client).cluster.describe(all_tables=True)
    return [sorted(info.spec.name for info in shard.tables) for shard in shards]


@pytest.fixture
def other(cluster):
    with embank.connect(cluster.addresses) as other:
        yield other


@pytest.mark.parametrize("shards", [None, 2])
def test_a_table_keeps_all_but_its_name(client, shards):
    options = {"dim": 2, "optimizer": optim.Adagrad(), "shards": shards}
    table = client.create_table("old", update=embank.Async(max_staleness=5), **options)
    table.push(IDS[:6], ONES[:6])
    table.set_hyperparameters(lr=0.5)
    rows, state, info = table.read(IDS), table.state(IDS), table.info()
    client.rename_table("old", "new")
    renamed = client.create_table("new", **options)  # Though its seed is that of "old".
    assert client.tables() == ["new"]
    np.testing.assert_array_equal(renamed.read(IDS), rows)
    np.testing.assert_array_equal(renamed.state(IDS)["sum"], state["sum"])
    assert vars(renamed.info()) == vars(info) | {"name": "new"}
    with pytest.raises(embank.AlreadyExists, match="seed is"):
        client.create_table("new", seed=1, **options)


def test_handles_of_the_old_name_never_work_again(client, other):
    handles = {client: create(client, "old", 1), other: other.table("old")}
    client.rename_table("old", "new")
    for _ in range(2):
        for table in handles.values():
            with pytest.raises(embank.NotFound, match="renamed"):
                table.read(IDS)
            with pytest.raises(embank.NotFound):
                table.write(IDS, ONES * 9)
            with pytest.raises(embank.NotFound) as caught:
                table.push(IDS, ONES)
            with contextlib.suppress(embank.InvalidArgument):  # If nothing was sent.
                caught.value.abandon()
        if client.tables() == ["new"]:
            client.rename_table("new", "old")
    assert contents(client) == {"old": [1]}


def test_what_is_refused_changes_nothing(client):
    create(client, "a", 1)
    create(client, "b", 2)
    create(client, "wide", 3, dim=3)
    create(client, "half", 4, dtype="float16")
    client.create_parameter("p", ONES[:1], optimizer=None)
    for old, new, replace, kind, message in [
        ("a", "b", False, embank.AlreadyExists, '"b" already exists, and replace is False'),
        ("c", "b", True, embank.NotFound, 'no table or parameter "c"'),
        ("a", "a", True, embank.InvalidArgument, "must differ"),
        ("a", "no spaces", False, embank.InvalidArgument, "the name is 'no spaces'"),
        (None, "c", False, embank.InvalidArgument, "the name is None"),
        ("a", "b", "no", embank.InvalidArgument, "replace is 'no'"),
        ("wide", "b", True, embank.InvalidArgument, "dim 3.*cannot replace.*dim 2"),
        ("half", "b", True, embank.InvalidArgument, "float16.*cannot replace.*float32"),
        ("p", "b", True, embank.InvalidArgument, 'parameter "p".*cannot replace table "b"'),
    ]:
        with pytest.raises(kind, match=message):
            client.rename_table(old, new, replace=replace)
    assert contents(client) == {"a": [1], "b": [2], "wide": [3], "half": [4]}


def test_a_parameter_replaces_one_of_its_shape(client, other):
    client.create_parameter("old", ONES, optimizer=None)
    client.create_parameter("turned", ONES.T, optimizer=None)
    served = other.create_parameter("new", ONES * 0, optimizer=None)
    with pytest.raises(embank.InvalidArgument, match=r"shape \(2, 12\)"):
        client.rename_table("turned", "new", replace=True)
    client.rename_table("old", "new", replace=True)
    np.testing.assert_array_equal(served.read(), ONES)


def test_names_are_those_of_the_namespace_which_a_table_may_enter(cluster, client):
    create(client, "old", 1)
    create(client, "run/old", 2)
    with embank.connect(cluster.addresses, namespace="run") as inside:
        served = create(inside, "new", 3)
        inside.rename_table("old", "new", replace=True)
        assert contents(client) == {"old": [1], "run/new": [2]}
        rename_and_die(client, "old", "run/new", len(cluster.addresses))
        assert values(served) == [2]
        assert values(inside.table("new")) == values(served) == [1]
        with pytest.raises(embank.InvalidArgument, match="shorter name"):
            inside.rename_table("new", "n" * 126)
    assert contents(client) == {"run/new": [1]}


def gradients_of(client, table):
    """Functions that make every kind of gradient, from lookups that are made now."""
    query, bags = ONES[:1], IDS[None]
    found = [
        *client.lookup(embank.Bags(table, bags), embank.Rows(table, IDS)),
        *client.lookup(embank.Attention(table, query, bags), embank.Candidates(table, query, bags)),
        embank.Features({"f": table}).lookup(bags[None]),
    ]
    plain = table.gradient(IDS, ONES)
    return [
        *(lambda own=own: own.gradient(np.ones_like(own.values)) for own in found),
        lambda: plain,
        plain.coalesce,
        lambda: table.gradient(IDS, ONES) + plain,
        lambda: plain + table.gradient(IDS, ONES),
    ]


@pytest.mark.parametrize("has_followed", [False, True])
def test_gradients_of_the_replaced_table_never_land(client, other, has_followed):
    create(client, "old", 1)
    table = create(other, "new", 2)
    gradients = gradients_of(other, table)
    client.rename_table("old", "new", replace=True)
    if has_followed:
        assert values(table) == [1]
    else:
        failure = other.push_async(gradients[0]()).exception()
        assert isinstance(failure, embank.NotFound)
        with pytest.raises(embank.NotFound):
            failure.retry()
        failure.abandon()
    for gradient in gradients:
        with pytest.raises(embank.NotFound, match="a rename has since replaced"):
            other.push(gradient())
    assert values(table) == [1]
    for gradient in gradients_of(other, table):
        other.push(gradient())
    assert table.read(IDS).max() < -7


def test_the_backward_pass_reads_no_rows_of_the_other_table(client, other):
    create(client, "old", 1)
    table = create(other, "new", 2)
    bags, weights = IDS[None], np.ones((1, 12))
    found = [
        table.embedding_bag(bags, mode="sum", per_sample_weights=weights),
        table.attention_bag(ONES[:1], bags),
        table.candidate_softmax(ONES[:1], bags),
        embank.Features({"f": table}).lookup(bags[None], weights=weights[None]),
    ]
    client.rename_table("old", "new", replace=True)
    for own in found:
        with pytest.raises(embank.NotFound, match="a rename has since replaced"):
            own.input_gradient(np.ones_like(own.values))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_first_lookup_of_features_trains_a_table_that_replaced_a_frozen_one(
    client, other, is_async
):
    create(client, "old", 1, rows=20)
    tables = {"served": create(other, "new", 2, optimizer=None), "own": create(other, "own", 0)}
    features = embank.Features(tables, padding_idx={"served": -1})
    client.rename_table("old", "new", replace=True)
    ids = np.stack([IDS, IDS])
    found = features.lookup_async(ids).result() if is_async else features.lookup(ids)
    other.push(found.gradient(np.full((12, 4), 3.0)))
    assert contents(client) == {"new": [-2], "own": [-3]}


@pytest.mark.parametrize("rows", [20, None])
def test_the_first_call_may_have_ids_that_only_the_other_table_has(client, other, rows):
    table = create(other, "new", 0)
    features = embank.Features({"f": table})
    calls = [
        lambda: table.read([19]),
        lambda: table.embedding_bag([[19]]).values,
        lambda: table.attention_bag(ONES[:1], [[19]]).values,
        lambda: features.lookup([[19]]).values,
        lambda: table.top_k([1, 0], 1, exclude=iter([19]))[1],
    ]
    for call in calls:
        create(client, "old", 0)
        client.rename_table("old", "new", replace=True)
        assert values(table) == [0]
        with pytest.raises(embank.InvalidArgument, match="rows 0 to 11"):
            call()
        create(client, "old", 7, rows=rows).write([0], [[7, 7]])
        client.rename_table("old", "new", replace=True)
        assert np.unique(call()).tolist() == [7]


@pytest.mark.parametrize("call", ["read", "state", "write", "delete"])
def test_a_call_in_pieces_ends_on_one_table(client, other, monkeypatch, call):
    create(client, "old", 1, rows=None, optimizer=optim.Adam()).write(IDS, ONES)
    table = create(other, "new", 2, rows=None, optimizer=optim.Adagrad())
    monkeypatch.setattr(bulk, "_PIECE_ROWS", 4)
    split = bulk.Split
    pieces = itertools.count()

    def rename_before_the_second_piece(*arguments):
        if next(pieces) == 1:
            client.rename_table("old", "new", replace=True)
        return split(*arguments)

    monkeypatch.setattr(bulk, "Split", rename_before_the_second_piece)
    if call == "read":
        assert values(table) == [1]
    elif call == "state":
        assert table.state(IDS).keys() == client.table("new").state(IDS).keys() != {"sum"}
    elif call == "write":
        table.write(IDS, ONES * 5)
        assert values(table) == [5]
    else:
        assert table.delete(IDS) == 12
        assert table.info().rows == 0


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_held_push_gets_not_found_and_the_steps_start_again(cluster, client, name):
    sync = embank.Sync(2, reduce="sum")
    create(client, "old", 1, update=sync)
    create(client, "new", 2, update=sync)
    idle = client.table(name).info().bytes
    with embank.connect(cluster.addresses, rank=0) as first:
        waiting = first.push_async(first.table(name).gradient(IDS, ONES * 100))
        eventually(lambda: client.table(name).info().bytes > idle, "a held gradient")
        client.rename_table("old", "new", replace=True)
        assert isinstance(waiting.exception(60), embank.NotFound)
        waiting.exception().abandon()
        assert client.table("new").info().bytes == idle
        with embank.connect(cluster.addresses, rank=1) as second:
            first.push_async(first.table("new").gradient(IDS, ONES))
            second.table("new").push(IDS, ONES)
            first.flush()
    assert contents(client) == {"new": [-1]}


@on_three_shards
def test_a_table_that_is_being_replaced_takes_no_changes(client, other):
    create(client, "old", 1)
    table = create(other, "new", 2)
    rename_and_die(client, "old", "new", ALL_SWITCHED - 1)
    with pytest.raises(embank.NotFound, match="a rename is replacing it"):
        table.write(IDS, ONES * 2)
    with pytest.raises(embank.NotFound, match="a rename is replacing it") as caught:
        table.push(IDS, ONES)
    assert values(other.table("new")) == [1]
    with pytest.raises(embank.NotFound):
        caught.value.retry()
    caught.value.abandon()
    assert values(table) == [1]


@on_three_shards
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("next_call", ["rename", "open", "create", "drop", "save", "load"])
def test_the_next_call_finishes_a_rename_that_was_cut_short(
    client, other, tmp_path, replace, next_call
):
    client.save(tmp_path / "new", tables=[create(client, "new", 3)])
    for changes in range(BEGUN, ALL_DROPPED if replace else ALL_SWITCHED):
        client.drop_table("new")
        create(client, "old", 1)
        if replace:
            create(client, "new", 2)
        rename_and_die(client, "old", "new", changes, replace)
        expected = 1
        if next_call == "rename":
            other.rename_table("old", "new", replace=replace)
        elif next_call == "open":
            other.table("new")
        elif next_call == "create":
            create(other, "new", 1)
        elif next_call == "drop":
            other.drop_table("new")
            assert stored(client) == [[]] * 3
            expected = values(create(other, "new", 4))[0]
        elif next_call == "save":
            other.save(tmp_path / "all")
            other.drop_table("new")
            other.load(tmp_path / "all")
        else:
            with pytest.warns(UserWarning, match="init"):
                other.load(tmp_path / "new")
            expected = 3
        assert stored(client) == [["new"]] * 3
        assert contents(client) == {"new": [expected]}


@on_three_shards
def test_what_is_left_of_an_earlier_rename_does_not_pass_for_this_one(client):
    create(client, "old", 1)
    create(client, "new", 2)
    rename_and_die(client, "old", "new", ALL_SWITCHED)
    create(client, "old", 3)
    client.rename_table("old", "new", replace=True)
    assert contents(client) == {"new": [3]}
    assert stored(client) == [["new"]] * 3


@on_three_shards
@pytest.mark.parametrize("rival", [("b", "c"), ("a", "d"), ("c", "a"), ("c", "d"), ("b", "a")])
def test_a_rival_at_any_step_leaves_what_one_order_of_the_two_would(client, other, rival):
    def in_order(*renames):
        tables = {"a": [1], "b": [2], "c": [3]}
        for old, new in renames:
            if old in tables:
                tables[new] = tables.pop(old)
        return tables

    for changes in range(BEGUN - 1, ALL_DROPPED):
        for name, (value,) in in_order().items():
            create(client, name, value)

        def interfere(count):
            if count == changes:  # noqa: B023
                with contextlib.suppress(embank.NotFound):
                    other.rename_table(*rival, replace=True)

        with contextlib.suppress(embank.NotFound):
            rename_slowly(client, "a", "c", interfere)
        order = [rival, ("a", "c")] if changes < BEGUN else [("a", "c"), rival]
        assert stored(client) == [sorted(in_order(*order))] * 3
        assert contents(client) == in_order(*order)
        for name in client.tables():
            client.drop_table(name)


@on_three_shards
def test_of_renamers_that_want_one_name_one_gets_it(cluster, client):
    start = threading.Barrier(4)

    def rename(number):
        with embank.connect(cluster.addresses) as own:
            create(own, f"t{number}", number)
            start.wait(60)
            with contextlib.suppress(embank.AlreadyExists):
                own.rename_table(f"t{number}", "wanted")
                return True

    with ThreadPoolExecutor(4) as threads:
        (winner,) = np.flatnonzero(list(threads.map(rename, range(4))))
    losers = {f"t{number}": [number] for number in range(4) if number != winner}
    assert contents(client) == losers | {"wanted": [winner]}


@on_three_shards
def test_a_drop_that_looked_before_the_rename_began_is_refused(client, other):
    create(client, "old", 1)
    create(client, "new", 2)
    rename_and_die(client, "old", "new", FIRST_SWITCHED)
    shards = session_of(other).cluster.describe(all_tables=True)
    for id in {info.id for shard in shards for info in shard.tables}:
        with pytest.raises(embank.InvalidArgument, match="is being renamed"):
            stages.drop(session_of(other), id)
    assert contents(other) == {"new": [1]}


def test_a_save_holds_a_table_that_is_renamed_while_it_lists_them(
    client, other, tmp_path, monkeypatch
):
    create(client, "old", 1)
    find = Catalog.find

    def rename_first(catalog, name):
        monkeypatch.setattr(Catalog, "find", find)
        other.rename_table("old", "new")
        return find(catalog, name)

    monkeypatch.setattr(Catalog, "find", rename_first)
    client.save(tmp_path)
    client.drop_table("new")
    client.load(tmp_path)
    assert contents(client) == {"new": [1]}


def test_a_save_whose_table_is_replaced_fails_and_keeps_the_former_checkpoint(
    client, other, tmp_path, monkeypatch
):
    create(client, "new", 2)
    client.save(tmp_path)
    create(client, "old", 1)
    pages = bulk.pages

    def rename_first(*arguments, **options):
        other.rename_table("old", "new", replace=True)
        return pages(*arguments, **options)

    monkeypatch.setattr(bulk, "pages", rename_first)
    with pytest.raises(embank.NotFound, match="renamed"):
        client.save(tmp_path)
    client.drop_table("new")
    client.load(tmp_path)
    assert contents(client) == {"new": [2]}


def test_counters_start_from_zero_under_the_new_label(cluster, client):
    create(client, "old", 1, rows=30).push(IDS, ONES)
    create(client, "new", 2)
    client.rename_table("old", "new", replace=True)
    urls = cluster.metrics_urls
    assert metric(urls, "embank_table_rows", table="old") == 0
    assert metric(urls, "embank_table_rows", table="new") == 30
    assert metric(urls, "embank_rows_updated_total", table="new") == 0


@on_three_shards
def test_status_names_a_rename_that_was_cut_short_and_the_command_finishes_it(cluster, client):
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--addresses", ",".join(cluster.addresses)])

    create(client, "new", 2)
    for changes in range(BEGUN, ALL_DROPPED):
        create(client, "old", changes)
        assert "--replace is not given" in str(run("rename", "old", "new").exception)
        rename_and_die(client, "old", "new", changes)
        status = run("status")
        assert status.exit_code == 0
        assert ("old (renaming)" if changes < ALL_SWITCHED else "new (replaced)") in status.stdout
        assert run("rename", "old", "new", "--replace").stdout == 'renamed "old" to "new"\n'
        assert contents(client) == {"new": [changes]}
