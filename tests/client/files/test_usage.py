"""Admission and eviction go on after a load as if there had been no checkpoint."""

import dataclasses
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import embank
from embank.files.checkpoint import planning
from embank.files.checkpoint.folder import drafting, opened
from embank.files.checkpoint.manifest import Manifest
from embank_protos.placement import shards_of
from tests.client.files.contents import contents, manifest_of
from tests.client.files.counting import COUNTER, push, stored
from tests.harness.waiting import eventually

VERSION_3 = Path(__file__).with_name("version_3")


def saved_ages(folder):
    chunks = manifest_of(folder)["tables"][0]["chunks"]
    files = [safetensors.numpy.load_file(folder / chunk["name"]) for chunk in chunks]
    return {id: age for f in files for id, age in zip(f["ids"].tolist(), f["age"], strict=True)}


def rewrite(folder, files, edit):
    """Replace the tensors in the `chunks` or `waiting` of the only table, with valid checksums."""
    with opened(folder) as manifest:
        (table,) = manifest.tables
    with drafting(folder) as draft:
        new = {"chunks": [], "waiting": []}
        for kind, saved in new.items():
            for file in getattr(table, kind):
                tensors = safetensors.numpy.load_file(folder / file.name)
                tensors |= edit(tensors) if kind == files else {}
                saved.append(draft.add("safetensors", safetensors.numpy.save(tensors)))
        draft.publish(Manifest([dataclasses.replace(table, **new)], None))


@pytest.mark.parametrize("shards", [None, 1])
def test_training_with_checkpoints_gives_the_bits_of_training_without(client, tmp_path, shards):
    options = {"dim": 2, "optimizer": embank.optim.Adam(), "seed": 1, "dtype": "float16"}
    options |= {"admit_after": 3, "max_rows": 40, "expire_after": 1e6, "shards": shards}
    tables = [client.create_table(name, **options) for name in ("plain", "saved")]
    rng = np.random.default_rng(0)
    for step in range(120):
        ids = rng.integers(-60, 60, 12)
        gradient = rng.normal(size=(12, 2))
        client.push(*(table.gradient(ids, gradient) for table in tables))
        if step % 15 == 0:
            client.save(tmp_path, tables=["saved"])
            client.load(tmp_path)
            found = contents(client)
            assert found["saved"] == found["plain"]
    assert tables[1].info().rows == 40


@pytest.mark.parametrize("shards", [None, 2])
def test_each_id_needs_just_its_missing_pushes_on_other_shards(client, small, tmp_path, shards):
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 45_000)  # Several pieces on `small`.
    had = np.arange(len(ids)) % 4
    table = client.create_table("t", admit_after=4, shards=shards, **COUNTER)
    for count in range(3):
        push(table, ids[had > count])
    client.save(tmp_path)
    small.load(tmp_path)
    small.save(tmp_path)
    assert len(manifest_of(tmp_path)["tables"][0]["waiting"]) > 3
    client.load(tmp_path)
    for more in range(1, 5):
        push(table, ids)
        np.testing.assert_array_equal(table.contains(ids), had + more >= 4)


def spread_over_all_shards(folder):
    with opened(folder) as manifest:
        (table,) = manifest.tables
    with drafting(folder) as draft:
        chunks = [draft.add("safetensors", (folder / f.name).read_bytes()) for f in table.chunks]
        spec = dataclasses.replace(table.spec, shards=None)
        draft.publish(Manifest([dataclasses.replace(table, spec=spec, chunks=chunks)], None))


def test_other_shards_evict_the_least_recently_updated_rows(client, small, tmp_path):
    table = client.create_table("t", max_rows=90, shards=1, **COUNTER)
    push(table, np.arange(90))
    order = np.random.default_rng(1).permutation(90)
    for id in order:
        push(table, [id])
    client.save(tmp_path)
    spread_over_all_shards(tmp_path)
    small.load(tmp_path)
    table = small.table("t")
    queues = [order[shards_of(order, 3) == shard].tolist() for shard in range(3)]
    for id in range(1000, 1045):
        push(table, [id])
        queues[shards_of(np.array([id]), 3)[0]].append(id)
        assert stored(table) == sorted(id for queue in queues for id in queue[-30:])


def test_a_load_that_must_evict_loses_the_oldest_rows(client, small, tmp_path):
    ids = np.arange(1000)
    ids = ids[shards_of(ids, 3) == 0][:60]  # One of three shards gets them all.
    table = client.create_table("t", max_rows=60, shards=1, **COUNTER)
    table.write(ids, np.stack([ids, ids], axis=1))
    order = np.random.default_rng(1).permutation(ids)
    for id in order:
        push(table, [id])
    client.save(tmp_path)
    spread_over_all_shards(tmp_path)
    small.load(tmp_path, allow_eviction=True)
    assert stored(small.table("t")) == sorted(order[-20:])
    np.testing.assert_array_equal(small.table("t").read(order[-20:])[:, 0], order[-20:] - 1)


def test_ages_are_seconds_since_the_last_update_on_any_shard(client, small, tmp_path):
    table = client.create_table("t", expire_after=1e6, **COUNTER)
    before_push = time.monotonic()
    push(table, np.arange(12))
    after_push = time.monotonic()
    time.sleep(0.3)
    before_save = time.monotonic()
    client.save(tmp_path)
    first = saved_ages(tmp_path)
    assert before_save - after_push <= min(first.values())
    assert max(first.values()) <= time.monotonic() - before_push
    before_load = time.monotonic()
    small.load(tmp_path)
    small.save(tmp_path)
    meanwhile = time.monotonic() - before_load
    second = saved_ages(tmp_path)
    assert all(0 <= second[id] - first[id] <= meanwhile for id in range(12))


def test_rows_expire_by_their_saved_ages(client, small, tmp_path):
    push(client.create_table("t", expire_after=5000, **COUNTER), np.arange(12))
    client.save(tmp_path)
    rewrite(tmp_path, "chunks", lambda saved: {"age": np.where(saved["ids"] % 2, 4999.9, 4000)})
    small.load(tmp_path)
    table = small.table("t")
    eventually(lambda: table.info().rows <= 6, "rows to expire", 30)
    assert stored(table) == [0, 2, 4, 6, 8, 10]


def test_rows_that_were_updated_during_the_save_keep_their_order(client, tmp_path):
    table = client.create_table("t", max_rows=4, shards=1, **COUNTER)
    push(table, np.arange(4))
    client.save(tmp_path)
    rewrite(tmp_path, "chunks", lambda saved: {"age": 100.0 * saved["ids"] - 250})
    client.load(tmp_path)
    push(table, [7, 8])
    assert stored(table) == [0, 1, 7, 8]


@pytest.mark.parametrize(
    ("files", "tensors", "why"),
    [
        ("chunks", {"age": np.array([np.nan])}, r"age\[0\] is nan"),
        ("chunks", {"age": np.ones(1, np.float32)}, "age is"),
        ("waiting", {"pushes": np.array([2], np.uint8)}, "must be from 1 to 1"),
        ("waiting", {"pushes": np.array([0], np.uint8)}, "must be from 1 to 1"),
    ],
)
def test_impossible_usage_is_refused_before_anything_changes(client, tmp_path, files, tensors, why):
    table = client.create_table("t", admit_after=2, max_rows=8, **COUNTER)
    push(table, [1, 2])
    push(table, [1])
    client.save(tmp_path)
    rewrite(tmp_path, files, lambda _: tensors)
    push(table, [2])
    with pytest.raises(embank.DataLoss, match=why):
        client.load(tmp_path)
    assert stored(table) == [1, 2]


def test_counts_that_do_not_fit_in_memory_are_refused_before_anything_changes(client, tmp_path):
    push(client.create_table("t", admit_after=2, **COUNTER), np.arange(100_000))
    client.save(tmp_path)
    with (
        embank.LocalCluster(options=["--memory-limit=1MiB"]) as cluster,
        embank.connect(cluster.addresses) as tiny,
        pytest.raises(embank.ResourceExhausted, match=r"needs 2.003 MiB.*nothing was changed"),
    ):
        tiny.load(tmp_path)


def test_counts_beyond_a_shards_bound_give_a_warning(client, tmp_path, monkeypatch):
    push(client.create_table("t", admit_after=2, **COUNTER), np.arange(30))
    client.save(tmp_path)
    monkeypatch.setattr(planning, "MOST_WAITING", 10)
    with pytest.warns(UserWarning, match="loses the admission counts of 10 ids"):
        client.load(tmp_path)


def test_a_checkpoint_takes_version_3_only_with_a_count_or_an_age(client, tmp_path):
    counted = client.create_table("counted", admit_after=2, **COUNTER)
    timed = client.create_table("timed", max_rows=8, **COUNTER)
    for table, version in [(counted, 3), (counted, 1), (timed, 3)]:
        push(table, [5])
        client.save(tmp_path)
        assert manifest_of(tmp_path)["version"] == version


def test_version_3_loads(small):
    """Never write these files again.

    The table has admit_after=3, max_rows=4 and shards=1. Rows 10 to 13 were written as their ids,
    and had a push of ones in the order 12, 10, 13, 11. Id -1 has had one push, and id -2 two.
    """
    small.load(VERSION_3)
    table = small.table("t")
    for expected in ([-2, 10, 11, 13], [-2, -1, 11, 13]):
        push(table, [-1, -2])
        assert stored(table) == expected
    assert table.read([-2, -1, 11, 13])[:, 0].tolist() == [-2, -1, 10, 12]
