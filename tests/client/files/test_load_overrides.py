"""`load(rename=..., table_options=...)`, and the flags of `embank load` for them."""

import warnings

import numpy as np
import pytest

import embank
from tests.client.files.contents import contents, files

ADAM = embank.optim.Adam(0.1)
UNSEEN = [-5, 2**50]


@pytest.fixture
def saved(client, tmp_path):
    """A checkpoint of two tables and a parameter, which `client` still has."""
    rng = np.random.default_rng(0)
    users = client.create_table("users", dim=3, optimizer=ADAM, max_rows=600)
    items = client.create_table("items", rows=30, dim=3, optimizer=ADAM, shards=1)
    for table in (users, items):
        table.push(np.arange(30), rng.normal(size=(30, 3)))
    client.create_parameter("bias", [1.0, 2.0], optimizer=ADAM).push([3.0, 4.0])
    client.save(tmp_path)
    return tmp_path


def holders(client, name):
    return np.count_nonzero(client.table(name).info().rows_per_shard)


def test_renamed_tables_are_the_saved_ones_down_to_their_unseen_ids(client, small, saved):
    before, stored = contents(client), files(saved)
    small.load(saved, rename={"users": "people", "bias": "b"})
    assert contents(small) == {
        "people": before["users"],
        "items": before["items"],
        "b": before["bias"],
    }
    first_values = client.table("users").read(UNSEEN)
    np.testing.assert_array_equal(small.table("people").read(UNSEEN), first_values)
    assert files(saved) == stored


def test_a_copy_loads_beside_its_original(client, saved):
    before = contents(client)
    client.table("users").push([1], [[1, 1, 1]])
    after = contents(client)
    client.load(saved, tables=["users"], rename={"users": "yesterday"})
    assert contents(client) == after | {"yesterday": before["users"]}


def test_two_names_can_be_swapped(client, small, saved):
    before = contents(client)
    small.load(saved, rename={"users": "items", "items": "users"})
    assert contents(small) == before | {"users": before["items"], "items": before["users"]}


def test_rows_only_writes_into_the_table_of_the_new_name(client, small, saved):
    larger = small.create_table("films", rows=50, dim=3, optimizer=embank.optim.SGD())
    wanted = larger.read(np.arange(50))
    wanted[:30] = client.table("items").read(np.arange(30))
    small.load(saved, tables=["items"], rename={"items": "films"}, rows_only=True)
    np.testing.assert_array_equal(larger.read(np.arange(50)), wanted)
    assert small.tables() == ["films"]


def test_new_names_are_within_the_namespace(client, small, three_shards, saved):
    with embank.connect(three_shards.addresses, namespace="run") as run:
        with pytest.raises(embank.InvalidArgument, match='in namespace "run" it may have at most'):
            run.load(saved, rename={"users": "u" * 126})
        assert not contents(small)
        run.load(saved, tables=["users"], rename={"users": "people"})
        first_values = client.table("users").read(UNSEEN)
        np.testing.assert_array_equal(run.table("people").read(UNSEEN), first_values)
    assert contents(small) == {"run/people": contents(client)["users"]}


@pytest.mark.parametrize(("shards", "count"), [(2, 2), (None, 3), ("auto", 1), (9, 3)])
def test_shards_overrides_what_was_saved_and_open_tables_follow(
    client, small, saved, shards, count
):
    small.load(saved)
    items = small.table("items")
    with warnings.catch_warnings(action="error"):
        small.load(saved, table_options={"shards": shards})
    assert holders(small, "users") == holders(small, "items") == count
    assert contents(small) == contents(client)
    np.testing.assert_array_equal(items.read([7]), client.table("items").read([7]))
    small.create_table("items", rows=30, dim=3, optimizer=ADAM, shards=shards)


def test_bad_overrides_change_nothing(client, saved):
    client.table("items").push([1], [[1, 1, 1]])
    client.table("users").push([1], [[1, 1, 1]])
    before = contents(client)
    invalid, missing = embank.InvalidArgument, embank.NotFound
    for arguments, kind, message in [
        ({"rename": {"user": "u"}}, missing, r'no "user"; it has \[.*users'),
        ({"rename": {"users": "u"}, "tables": ["u"]}, missing, "are the saved names"),
        ({"rename": {"users": "items"}}, invalid, 'both "items" and "users" as "items"'),
        ({"rename": {"users": "x", "bias": "x"}}, invalid, 'both "bias" and "users" as "x"'),
        ({"rename": {"users": "items"}, "tables": ["items"]}, invalid, 'leaves "users" out'),
        ({"rename": {"users": "a b"}}, invalid, "rename: the name is 'a b'"),
        ({"rename": {"users": None}}, invalid, "rename: the name is None"),
        ({"rename": "users=u"}, invalid, "must map saved names to new ones"),
        ({"rename": {"users": "u"}, "rows_only": True}, missing, '"u" does not exist'),
        ({"table_options": {"dim": 3}}, invalid, "'dim', but .* only \"shards\""),
        ({"table_options": {"dim": 4}}, invalid, "table_options has 'dim'"),
        ({"table_options": {"shards": 0}}, invalid, "table_options: shards is 0"),
        ({"table_options": 2}, invalid, "table_options is 2"),
        ({"table_options": {"shards": 1}, "rows_only": True}, invalid, "only one of the two"),
    ]:
        with pytest.raises(kind, match=message):
            client.load(saved, **arguments)
        assert contents(client) == before


def test_the_command_takes_both(client, small, command, saved):
    command(small, "load", saved, "--rename", "users=u", "--rename=items = i", "--shards", "2")
    assert (small.tables(), holders(small, "u"), holders(small, "i")) == (["i", "u"], 2, 2)
    command(small, "load", saved, "--table", "items", "--rename", "items=i", "--shards", "all")
    assert holders(small, "i") == 3
    assert contents(small)["i"] == contents(client)["items"]
    for flags, message in [
        (["--rename=users"], "must be OLD=NEW"),
        (["--rename=users=a,items=b"], "repeat the flag"),
        (["--rename=users=a", "--rename=users=b"], "both 'a' and 'b'"),
        (["--shards=some"], "auto or all"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            command(small, "load", saved, *flags)
