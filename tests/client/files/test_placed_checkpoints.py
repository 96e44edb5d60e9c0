"""Checkpoints, import and export of tables that are on only some of the shards."""

from pathlib import Path

import numpy as np
import pytest

import embank
from embank import optim
from embank.init import Constant
from tests.client.files.contents import contents, manifest_of

VERSION_2 = Path(__file__).with_name("version_2")
IDS = np.arange(30)
ONES = np.ones((30, 2))


def create(client, name, shards, **options):
    options = {"rows": 30, "dim": 2, "optimizer": optim.SGD(lr=1.0), "init": Constant(0)} | options
    return client.create_table(name, shards=shards, **options)


def holders(table):
    return np.flatnonzero(table.info().rows_per_shard).tolist()


def test_tables_load_on_another_number_of_shards_and_keep_what_they_asked_for(
    client, small, tmp_path
):
    asked = {"one": 1, "two": 2, "three": 3, "auto": "auto", "all": None}
    for name, shards in asked.items():
        rows = None if name == "two" else 30
        table = create(small, name, shards, rows=rows, optimizer=optim.Adam())
        table.set_hyperparameters(lr=0.5)
        table.push(IDS, np.random.default_rng(0).standard_normal((30, 2)))
    expected = contents(small)
    for source, target, counts in [
        (small, client, [1, 2, 2, 1, 2]),
        (client, small, [1, 2, 3, 1, 3]),
    ]:
        source.save(tmp_path)
        for name in asked:
            source.drop_table(name)
        target.load(tmp_path)
        assert contents(target) == expected
        assert [len(holders(target.table(name))) for name in asked] == counts


def test_loaded_tables_spread_evenly(client, small, tmp_path):
    for number in range(6):
        create(client, f"t{number}", 1)
    client.save(tmp_path)
    small.load(tmp_path)
    assert sorted(holders(small.table(name)) for name in small.tables()) == [
        [shard] for shard in (0, 0, 1, 1, 2, 2)
    ]


@pytest.mark.parametrize("shards", [1, "auto"])
def test_a_table_stays_where_the_one_that_it_replaces_is(small, tmp_path, shards):
    create(small, "first", 1)
    table = create(small, "t", shards)
    small.drop_table("first")
    small.save(tmp_path)
    small.load(tmp_path)
    assert holders(table) == [1]


@pytest.mark.filterwarnings("ignore:load replaces")
def test_auto_is_placed_afresh_over_a_table_of_another_size(client, small, tmp_path):
    create(client, "t", "auto", rows=None).write(IDS, ONES)
    client.save(tmp_path)
    create(small, "t", "auto")
    small.load(tmp_path)
    assert holders(small.table("t")) == [0, 1, 2]


@pytest.mark.parametrize(("before", "after"), [(None, 1), (1, None), (1, 2), (2, 1)])
@pytest.mark.parametrize("first_call", ["lookup", "push", "scan", "read", "write"])
@pytest.mark.filterwarnings("ignore:load replaces")
def test_open_handles_follow_a_load_that_moves_the_table(
    client, small, three_shards, tmp_path, before, after, first_call
):
    create(client, "t", after).write(IDS, ONES)
    client.save(tmp_path)
    other, table = create(small, "other", 1), create(small, "t", before)
    features = embank.Features({"other": other, "t": table})
    ids = np.stack([IDS, IDS])
    gradient = features.lookup(ids).gradient(np.ones((30, 4)))
    with embank.connect(three_shards.addresses) as loader:
        loader.load(tmp_path)
    if first_call == "lookup":
        assert (features.lookup(ids)["t"] == 1).all()
    elif first_call == "scan":
        assert sum(values.sum() for _, values in table.scan()) == ONES.sum()
    elif first_call == "read":
        assert (table.read(IDS) == 1).all()
    elif first_call == "write":
        table.write(IDS, ONES)
    small.push(gradient)
    assert features.lookup(ids).values.tolist() == [[-1, -1, 0, 0]] * 30
    assert len(holders(table)) == (after or 3)


def test_a_table_too_large_for_its_shards_is_refused_before_anything_changes(
    client, small, tmp_path
):
    create(client, "t", 1, rows=5000, dim=1024, optimizer=None)
    client.save(tmp_path)
    kept = create(small, "t", None)
    with pytest.raises(embank.ResourceExhausted, match=r"shard 0 of 3.*nothing was changed"):
        small.load(tmp_path)
    assert kept.info().rows == 30


def test_auto_takes_more_shards_where_they_are_small(client, small, tmp_path):
    assert holders(create(client, "t", "auto", rows=750, dim=1024, optimizer=None)) == [0]
    client.save(tmp_path)
    small.load(tmp_path)
    assert holders(small.table("t")) == [0, 1]  # 3 MB, where an eighth of a shard is 2 MiB.


def test_a_full_table_loads_whole_on_another_cluster(client, small, tmp_path):
    create(client, "t", 1, rows=None, max_rows=30).write(IDS**3, ONES)
    client.save(tmp_path)
    small.load(tmp_path)
    assert contents(small) == contents(client)


@pytest.mark.parametrize("options", [{}, {"rows": None, "max_rows": 30}])
def test_rows_are_exported_and_imported(small, command, tmp_path, options):
    source, target = create(small, "source", 2, **options), create(small, "t", 1, **options)
    values = np.arange(60.0).reshape(30, 2)
    source.write(IDS, values)
    source.export(tmp_path / "rows.npz")
    command(small, "import", "t", tmp_path / "rows.npz")
    np.testing.assert_array_equal(target.read(IDS), values)


def test_an_import_beyond_max_rows_names_the_shard_that_holds_the_table(small, command, tmp_path):
    create(small, "first", 1)
    table = create(small, "t", 1, rows=None, max_rows=29)
    np.savez(tmp_path / "rows.npz", ids=IDS, weight=ONES)
    with pytest.raises(embank.ResourceExhausted, match="30 rows on shard 1 of 3"):
        command(small, "import", "t", tmp_path / "rows.npz")
    assert table.info().rows == 0


def test_only_a_checkpoint_with_shards_has_version_2(client, tmp_path):
    for name, shards, version in [("spread", None, 1), ("placed", 1, 2), ("wide", 9, 2)]:
        client.save(tmp_path, tables=[create(client, name, shards)])
        assert manifest_of(tmp_path)["version"] == version


def test_version_2_loads_and_trains_on(small):
    """Each began at 0 and had one push of ones to ids 0 to 5. Never write the folder again."""
    small.load(VERSION_2)
    for name, shards, rows, count in [
        ("one", 1, 6, 1),
        ("two", 2, None, 2),
        ("auto", "auto", 6, 1),
    ]:
        table = create(small, name, shards, rows=rows)
        table.push(IDS[:6], ONES[:6])
        assert (table.read(IDS[:6]) == -2).all()
        assert len(holders(table)) == count
