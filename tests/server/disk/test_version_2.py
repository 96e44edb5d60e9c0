"""Format version 2: tables on some shards across restarts, and which files take that version."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import embank
from embank.init import Constant
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.v1 import shard_pb2 as pb
from embank_server.disk import frames
from tests.harness.processes import Shards
from tests.server.disk.format_versions import versions


def set_many(shard, lr):
    one = pb.SetHyperparameters(table=1, values=encode_hyperparameters({"lr": lr}))
    shard.send(set_many_hyperparameters=pb.SetManyHyperparameters(tables=[one]))


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_tables_come_back_on_their_shards(tmp_path, device_name, end):
    kinds = [{"rows": 20}, {}, {"max_rows": 50, "admit_after": 2, "expire_after": 1e6}]
    ids, ones = np.arange(20), np.ones((20, 2))
    flags = [f"--data-dir={tmp_path}/{{shard}}", f"--device={device_name}"]
    with Shards(3, flags) as shards, embank.connect(shards.addresses) as client:
        options = {"dim": 2, "optimizer": embank.optim.SGD(lr=1.0), "init": Constant(0)}
        tables = [
            client.create_table(f"t{number}/{count}", shards=count, **options, **kind)
            for number, kind in enumerate(kinds)
            for count in (1, 2)
        ]
        for _ in range(2):
            client.push(*(table.gradient(ids, ones) for table in tables))
        before = [table.info().rows_per_shard for table in tables]
        for shard in range(3):
            getattr(shards, end)(shard)
        expected = {"log": 2} if end == "kill" else {"log": 1, "snapshot": 2}
        assert versions(tmp_path / "0") == {"manifest": 1, **expected}
        for shard in range(3):
            shards.start(shard)
        assert [table.info().rows_per_shard for table in tables] == before
        client.push(*(table.gradient(ids, ones) for table in tables))
        assert [np.unique(t.read(ids)).tolist() for t in tables] == [[-3]] * 4 + [[-2]] * 2


def test_a_log_takes_version_2_with_its_first_new_record_and_keeps_the_earlier_ones(start, folder):
    with start() as shard:
        shard.create(1)
        shard.push(1, [0])
        assert versions(folder) == {"manifest": 1, "log": 1}
    with start() as shard:
        set_many(shard, 0.5)
        assert versions(folder) == {"manifest": 1, "log": 2}
    with start() as shard:
        shard.push(1, [0])
        assert versions(folder) == {"manifest": 1, "log": 2}
    with start() as shard:
        assert shard.read(1, [0]) == [-1.5]
        assert shard.disk.snapshot()
    assert versions(folder) == {"manifest": 1, "log": 1, "snapshot": 1}


def test_a_table_that_asks_for_shards_takes_version_2_until_it_is_dropped(start, folder):
    with start() as shard:
        shard.create(1, shards=4)
        assert versions(folder)["log"] == 2
        assert shard.disk.snapshot()
        assert versions(folder)["snapshot"] == 2
        shard.drop(1)
        assert shard.disk.snapshot()
    assert set(versions(folder).values()) == {1}


def test_no_new_record_is_written_until_the_new_head_is_synced(start, folder, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with start() as shard:
        shard.create(1)
        (log,) = folder.glob("log-*")
        size = log.stat().st_size
        with monkeypatch.context() as patch:
            patch.setattr(frames.FrameWriter, "sync", fail)
            with pytest.raises(embank.Internal, match="cannot write to its log"):
                set_many(shard, 0.5)
        assert log.stat().st_size == size
    with start() as shard:  # As after a crash between the head and the record.
        shard.push(1, [0])
        assert shard.read(1, [0]) == [-1]


@pytest.mark.parametrize("name", ["log", "snapshot"])
def test_folders_of_format_version_2_open(folder, device_name, name):
    """Never write these files again.

    Both tables began at 0 with SGD(lr=1), had one `push_batch` of ones to ids 0 to 5, and then got
    lr=0.5 from a `set_many_hyperparameters`.
    """
    shutil.copytree(Path(__file__).with_name("version2") / name, folder)
    assert versions(folder / "shard-0")[name] == 2
    with (
        embank.LocalCluster(2, device=device_name, data_dir=folder) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        for table, rows in [(client.table("dense"), [6, 0]), (client.table("open"), [0, 6])]:
            table.push(np.arange(6), np.ones((6, 2)))
            assert (table.read(np.arange(6)) == -1.5).all()
            assert table.info().rows_per_shard == rows
