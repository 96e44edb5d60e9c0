"""Format version 7: tables with a `storage` or of int8, and row files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from embank import optim
from tests.server.disk.format_versions import versions

DENSE, OPEN, HOST, CODED = range(1, 5)
TINY_CACHE = 200


def fill(shard):
    """What the stored folders were given, with `TINY_CACHE`."""
    shard.protocol = 1
    shard.create(DENSE, rows=20, dim=3, optimizer=optim.Adam(1.0), dtype="float16", storage="disk")
    shard.create(OPEN, rows=None, max_rows=10, storage="disk")
    shard.create(HOST, storage="host")
    shard.create(CODED, optimizer=None, dtype="int8")
    shard.push(DENSE, np.arange(10))
    for id in range(12):
        shard.write(OPEN, [id], id)
    shard.delete(OPEN, [5])
    shard.push(HOST, [1])
    shard.write(CODED, [2], 2.5)


@pytest.mark.parametrize("name", ["log", "snapshot"])
def test_folders_of_format_version_7_open(start, folder, name):
    """Their files hold what `fill` made when the format was new. Never write them."""
    shutil.copytree(Path(__file__).with_name("version7") / name, folder)
    assert versions(folder)[name] == 7
    assert name == "log" or list(folder.glob("rows-*"))
    with start(row_cache=TINY_CACHE) as shard:
        shard.push(DENSE, [9])
        assert shard.read(DENSE, [0, 9, 10]) == [-1, -2, 0]
        assert shard.read(OPEN, [1, 2, 5, 11]) == [0, 2, 0, 11]
        assert shard.read(HOST, [0, 1]) == [0, -1]
        with shard.state.device.call():
            (row,) = shard.state.tables[CODED].read(np.array([2]), slots=False).values
        assert row[-8:].view(np.float32).tolist() == [0, 2.5]  # Its scale and its offset.


@pytest.mark.parametrize("options", [{"storage": "disk"}, {"storage": "host"}, {"dtype": "int8"}])
def test_files_have_version_7_only_while_a_table_needs_it(start, folder, options):
    with start() as shard:
        shard.protocol = 1
        shard.create(1, optimizer=None, **options)
        shard.write(1, [0], 1.0)
        assert versions(folder)["log"] == 7
        assert shard.disk.snapshot()
        assert versions(folder)["snapshot"] == 7
        shard.drop(1)
        assert shard.disk.snapshot()
    assert versions(folder) == {"manifest": 1, "log": 1, "snapshot": 1}
