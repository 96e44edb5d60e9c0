"""A chain of deltas loads as a full checkpoint of the same moment does."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import embank
from embank.files.checkpoint import save as saving
from embank.files.checkpoint.chain import opened_chain
from embank.files.checkpoint.reading import saved_rows, saved_waiting
from embank.files.checkpoint.source import Source
from embank.files.progress import Meter
from embank_protos.placement import shards_of
from embank_server.tables.tracker import LEAST_REMOVED
from tests.client.files.contents import contents, files, manifest_of
from tests.client.files.counting import COUNTER, push, stored
from tests.harness.processes import Shards

VERSION_4 = Path(__file__).with_name("version_4")
KINDS = [
    {"rows": 60},
    {"rows": 60, "dtype": "bfloat16", "shards": 1},
    {},
    {"admit_after": 2},
    {"max_rows": 24, "admit_after": 2, "expire_after": 1e6},
]


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def size_of(folder):
    return sum(map(len, files(folder).values()))


def usage(folder):
    """By table: its waiting ids with their counts, and its rows' ages."""
    meter, found = Meter(None, "", 0), {}
    with opened_chain(folder) as (manifest, _):
        for table in manifest.tables:
            waiting, ages = {}, {}
            for ids, pushes in saved_waiting(folder, table, meter):
                waiting.update(zip(ids.tolist(), pushes.tolist(), strict=True))
            for chunk, some in saved_rows(folder, table, meter, check=True):
                ages.update(() if some is None else zip(chunk.ids.tolist(), some, strict=True))
            found[table.spec.name] = waiting, ages
    return found


def eviction_order(ages, shard):
    """For each row of this shard of two, how many different ages are younger."""
    ids = np.array(sorted(ages), np.int64)
    own = np.array([ages[id] for id in ids[shards_of(ids, 2) == shard]])
    return np.unique(own.round(7), return_inverse=True)[1].tolist()


def change_something(client, rng, serial):
    name = rng.choice(client.tables())
    table, ids = client.table(name), rng.integers(60, size=6)
    match rng.integers(24):
        case 0:
            client.create_table(f"new{serial}", **COUNTER).write(ids, np.ones((6, 2)))
        case 1 if len(client.tables()) > len(KINDS):
            client.drop_table(name)
        case 2:
            client.rename_table(name, f"renamed{serial}")
        case 3:
            table.set_hyperparameters(lr=rng.random())
        case 4:
            client.parameter("bias").push(rng.normal(size=(3, 2)))
        case 5 | 6:
            table.write(ids, rng.normal(size=(6, 2)))
        case 7 | 8 | 9:
            table.delete(ids)
        case _:
            table.push(ids, rng.normal(size=(6, 2)))


@pytest.mark.parametrize("seed", range(2))
def test_a_chain_holds_what_a_full_save_does(client, small, tmp_path, seed):
    rng = np.random.default_rng(seed)
    for number, kind in enumerate(KINDS):
        client.create_table(f"t{number}", dim=2, optimizer=embank.optim.Adam(), **kind)
    client.create_parameter("bias", np.zeros((3, 2), np.float32), optimizer=embank.optim.Adam())
    parent = None
    for turn in range(6):
        for step in range(60 if turn == 0 else 25):
            change_something(client, rng, 100 * turn + step)
        folder = tmp_path / str(turn)
        client.save(folder, track=True, since=parent, extra=bytes([turn]))
        client.save(tmp_path / "full")
        chain, full = usage(folder), usage(tmp_path / "full")
        assert chain.keys() == full.keys()
        for name, (waiting, ages) in full.items():
            assert (chain[name][0], chain[name][1].keys()) == (waiting, ages.keys())
            for shard in range(2):
                assert eviction_order(chain[name][1], shard) == eviction_order(ages, shard)
        parent = folder
    assert manifest_of(folder)["version"] == 4
    expected = contents(client)
    assert client.load(folder) == bytes([5])
    assert contents(client) == expected
    small.load(tmp_path / "full", allow_eviction=True)
    resharded = contents(small)
    small.load(folder, allow_eviction=True)
    for name, bits in contents(small).items():  # Among equally old rows, either may be evicted.
        assert bits == resharded[name] or full[name][1]


@pytest.mark.parametrize("kind", [{"rows": 50_000}, {}, {"max_rows": 60_000}], ids=str)
def test_changing_a_hundredth_writes_under_a_fiftieth(client, tmp_path, kind):
    table = client.create_table("t", dim=16, optimizer=embank.optim.Adagrad(), **kind)
    table.push(np.arange(50_000), np.ones((50_000, 16)))
    client.save(tmp_path / "a", track=True)
    table.push(np.random.default_rng(0).choice(50_000, 500, replace=False), np.ones((500, 16)))
    client.save(tmp_path / "b", since=tmp_path / "a")
    row_bytes = 2 * 16 * 4
    assert 500 * row_bytes < size_of(tmp_path / "b") < 0.02 * 50_000 * row_bytes


@pytest.fixture
def chain(client, tmp_path):
    """Folders a, b and c. At the end "t" has the rows 1 to 8 but 3, and "u" has the row 0."""
    table, other = (client.create_table(name, **COUNTER) for name in "tu")
    push(table, range(8))
    push(other, [0])
    client.save(tmp_path / "a", track=True)
    push(table, [1, 8])
    table.delete([0, 2])
    client.save(tmp_path / "b", since=tmp_path / "a")
    push(table, [1, 2, 2])
    table.delete([3])
    client.save(tmp_path / "c", since=tmp_path / "b")
    return tmp_path


def check_last(table):
    assert stored(table) == [1, 2, 4, 5, 6, 7, 8]
    assert table.read([1, 2, 4, 8])[:, 0].tolist() == [-3, -2, -1, -1]


def test_only_a_delta_takes_version_4(client, chain):
    assert [manifest_of(chain / name)["version"] for name in "abc"] == [1, 4, 4]
    client.create_table("new", **COUNTER)
    client.save(chain / "d", since=chain / "c", tables=["new"])
    assert manifest_of(chain / "d")["version"] == 1
    assert "parent" not in manifest_of(chain / "d")


def test_a_chain_takes_the_arguments_of_any_load(small, three_shards, chain):
    with embank.connect(three_shards.addresses, namespace="other") as other:
        other.load(chain / "c", tables=["t"], rename={"t": "v"}, table_options={"shards": 1})
        assert other.tables() == ["v"]
        check_last(other.table("v"))
    target = small.create_table("t", rows=9, dim=2, optimizer=None, init=embank.init.Constant(9))
    small.load(chain / "c", tables=["t"], rows_only=True)
    assert target.read(range(9))[:, 0].tolist() == [9, -3, -2, 9, -1, -1, -1, -1, -1]


def test_a_delta_in_a_namespace_goes_on_from_short_names(client, two_shards, tmp_path):
    with embank.connect(two_shards.addresses, namespace="run") as run:
        push(run.create_table("t", **COUNTER), [1, 2])
        run.save(tmp_path / "a", track=True)
        push(run.table("t"), [2])
        run.save(tmp_path / "b", since=tmp_path / "a")
    assert manifest_of(tmp_path / "b")["tables"][0]["delta"]["base"] == "t"
    client.load(tmp_path / "b")
    assert client.table("t").read([1, 2])[:, 0].tolist() == [-1, -2]


def test_a_chain_moves_as_a_whole_and_is_found_through_a_link(small, chain, tmp_path_factory):
    moved = shutil.move(chain, tmp_path_factory.mktemp("moved") / "chain")
    link = tmp_path_factory.mktemp("links") / "latest"
    link.symlink_to(Path(moved) / "c")
    small.load(link)
    check_last(small.table("t"))


def test_two_deltas_may_have_one_parent(client, small, chain):
    client.save(chain / "b", since=chain / "a")
    small.load(chain / "b")
    check_last(small.table("t"))


@pytest.mark.parametrize("fault", ["missing", "replaced", "altered", "without a file"])
def test_a_faulty_ancestor_is_named_before_anything_changes(client, chain, fault):
    ancestor = chain / "a"
    chunk = ancestor / manifest_of(ancestor)["tables"][1]["chunks"][0]["name"]
    match fault:
        case "missing":
            shutil.rmtree(ancestor)
        case "replaced":
            client.save(ancestor, track=True)
        case "altered":
            chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
        case "without a file":
            chunk.unlink()
    push(client.table("t"), [50])
    before = contents(client)
    for options in ({}, {"rows_only": True}):
        with pytest.raises(embank.DataLoss, match=str(ancestor)):
            client.load(chain / "c", **options)
    assert contents(client) == before
    if fault != "altered":  # A save reads no chunk of an ancestor.
        with pytest.raises(embank.DataLoss, match=str(ancestor)):
            client.save(chain / "d", since=chain / "c")
        assert not (chain / "d").exists()


@pytest.mark.parametrize("name", ["a", "c", "link", "b/../b"])
def test_a_save_does_not_replace_an_ancestor(client, chain, name):
    (chain / "link").symlink_to(chain / "b")
    before = files(chain / name)
    with pytest.raises(embank.InvalidArgument, match="cannot replace it"):
        client.save(chain / name, since=chain / "c")
    assert files(chain / name) == before


def test_wrong_arguments_are_refused(client, chain):
    client.save(chain / "plain")
    for error, text, options in [
        (embank.InvalidArgument, "without track=True", {"since": chain / "plain"}),
        (embank.NotFound, "nowhere", {"since": chain / "nowhere"}),
        (embank.InvalidArgument, "since", {"since": 3}),
        (embank.InvalidArgument, "track", {"track": "yes"}),
    ]:
        with pytest.raises(error, match=text):
            client.save(chain / "d", **options)


def test_a_replaced_table_is_saved_in_full_with_a_warning(client, small, chain):
    client.load(chain / "a", tables=["t"])
    with pytest.warns(UserWarning, match=r'every row of table "t" on shards \[0, 1\], since'):
        client.save(chain / "d", since=chain / "c")
    assert ["delta" in table for table in manifest_of(chain / "d")["tables"]] == [False, True]
    small.load(chain / "d")
    assert contents(small) == contents(client)


def test_a_table_that_took_the_name_of_another_is_still_a_delta(client, small, chain):
    client.rename_table("t", "u", replace=True)
    client.save(chain / "d", since=chain / "c")
    (table,) = manifest_of(chain / "d")["tables"]
    assert (table["delta"]["base"], table["chunks"]) == ("t", [])
    small.load(chain / "d")
    check_last(small.table("u"))


def test_a_restarted_shard_alone_gives_all_its_rows(small, tmp_path):
    ids = np.arange(100)
    with (
        Shards(2, [f"--data-dir={tmp_path}/{{shard}}"]) as shards,
        embank.connect(shards.addresses) as client,
    ):
        table = client.create_table("t", max_rows=1000, **COUNTER)
        push(table, ids)
        client.save(tmp_path / "a", track=True)
        table.delete(ids[:10])
        shards.kill(1)
        shards.start(1)
        with pytest.warns(UserWarning, match=r'"t" on shards \[1\]'):
            client.save(tmp_path / "b", since=tmp_path / "a")
        push(table, ids[5:15])
        client.save(tmp_path / "c", since=tmp_path / "b")
        small.load(tmp_path / "c")
        assert contents(small) == contents(client)
    assert size_of(tmp_path / "c") < size_of(tmp_path / "b") < size_of(tmp_path / "a")


def after_changed_rows(monkeypatch, action):
    def changed_rows(*arguments):
        yield from original(*arguments)
        action()

    original = Source.changed_rows
    monkeypatch.setattr(Source, "changed_rows", changed_rows)


def test_a_shard_that_forgets_during_the_save_gives_all_its_rows(client, tmp_path, monkeypatch):
    table = client.create_table("t", shards=1, **COUNTER)
    push(table, [-1, -2, -3])
    client.save(tmp_path / "a", track=True)
    push(table, [-1])
    many = np.arange(LEAST_REMOVED + 2000)
    after_changed_rows(monkeypatch, lambda: (push(table, many), table.delete([-2, *many])))
    with pytest.warns(UserWarning, match="every row"):
        client.save(tmp_path / "b", since=tmp_path / "a")
    assert len(files(tmp_path / "b")) == 2
    client.load(tmp_path / "b")
    assert stored(table) == [-3, -1]


def test_evictions_during_a_save_leave_a_chain_within_max_rows(client, tmp_path, monkeypatch):
    def start_round(source):
        tracking = original(source)
        push(table, [10, 11, 12, 13])  # They take the positions that the round has as changed.
        return tracking

    table = client.create_table("t", max_rows=4, shards=1, **COUNTER)
    push(table, range(4))
    client.save(tmp_path / "a", track=True)
    push(table, [0, 1])
    original = Source.start_round
    with monkeypatch.context() as patch:
        patch.setattr(Source, "start_round", start_round)
        client.save(tmp_path / "b", since=tmp_path / "a")
    client.save(tmp_path / "c", since=tmp_path / "b")
    client.load(tmp_path / "b")
    assert set(stored(table)) < {10, 11, 12, 13}
    client.load(tmp_path / "c")
    assert stored(table) == [10, 11, 12, 13]


def test_the_longest_chain_is_followed_by_a_full_save(client, chain, monkeypatch):
    monkeypatch.setattr(saving, "MOST_CHECKPOINTS", 3)
    with pytest.warns(UserWarning, match="ends a chain of 3"):
        client.save(chain / "d", since=chain / "c")
    client.save(chain / "e", since=chain / "d")
    assert "parent" not in manifest_of(chain / "d")
    assert manifest_of(chain / "e")["parent"]["path"] == "../d"


def test_the_command_tracks_and_saves_a_delta(client, small, command, tmp_path):
    table = client.create_table("t", rows=4, **COUNTER)
    command(client, "save", tmp_path / "a", "--track")
    push(table, [1])
    command(client, "save", tmp_path / "b", "--since", tmp_path / "a")
    checksum = manifest_of(tmp_path / "a")["xxh3_64"]
    assert manifest_of(tmp_path / "b")["parent"] == {"path": "../a", "xxh3_64": checksum}
    command(small, "load", tmp_path / "b")
    assert contents(small) == contents(client)


def test_version_4_loads(small):
    """Never write these files again.

    On two shards, "dense" (rows=6) and "old" (max_rows=100, admit_after=2) had ones written to the
    ids 0 to 5 before the parent was saved. Then each had a push of ones to the ids 1 and 2, "old"
    lost the ids 3 and 4, had a push to id 9 and was renamed to "open", and shard 1 was restarted.
    """
    assert small.load(VERSION_4 / "delta") == b"delta"
    assert small.tables() == ["dense", "open"]
    assert small.table("dense").read(range(6))[:, 0].tolist() == [1, 0, 0, 1, 1, 1]
    table = small.table("open")
    push(table, [9])
    assert stored(table) == [0, 1, 2, 5, 9]
    assert table.read([0, 1, 2, 5, 9])[:, 0].tolist() == [1, 0, 0, 1, -1]
