"""Data folders of format version 4: deletes, renames at each step, and a purge."""

import shutil
from pathlib import Path

import pytest

from embank import optim
from embank_protos.codecs.modes import Sync
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.v1.table_pb2 import Rename, RenameTable
from tests.server.disk.format_versions import versions

PLAIN, DENSE, BOUNDED, STEPPED, FRESH, SERVED, BEGUN = range(1, 8)
REPLACING = Rename(table=FRESH, old_name="t5", new_id=50, new_name="t6", replaces=SERVED)
RESERVING = Rename(table=BEGUN, old_name="t7", new_id=70, new_name="later")


def rename(shard, step, message):
    shard.send(rename_table=RenameTable(step=step, rename=message))


def fill(shard):
    """What the stored folders were given."""
    shard.create(PLAIN, rows=None)
    shard.create(DENSE, optimizer=optim.SGD(lr=1.0, momentum=0.5), dtype="float16")
    shard.create(BOUNDED, rows=None, admit_after=2, max_rows=3)
    shard.create(STEPPED, rows=None, mode=Sync(2, reduce="sum"))
    for table in (FRESH, SERVED, BEGUN):
        shard.create(table)
        shard.write(table, [0], table)
    for id in range(10, 16):
        shard.write(PLAIN, [id], id)
    shard.delete(PLAIN, [11, 13, 14])
    shard.push(PLAIN, [20])
    shard.push(DENSE, [1, 2])
    shard.delete(DENSE, [1])
    for id in (1, 2, 3):
        shard.write(BOUNDED, [id], id)
    shard.push(BOUNDED, [8, 9])
    shard.delete(BOUNDED, [2, 8])
    for rank in range(2):
        shard.join_steps(STEPPED, rank)
    shard.push(STEPPED, [1, 2], rank=0, step=0)
    shard.delete(STEPPED, [1])
    rename(shard, RenameTable.STEP_BEGIN, REPLACING)
    rename(shard, RenameTable.STEP_SWITCH, REPLACING)
    rename(shard, RenameTable.STEP_BEGIN, RESERVING)
    shard.send(purge=pb.Purge())
    shard.delete(PLAIN, [10, 99])


def check_goes_on(shard):
    state = shard.state
    ((shard.client, number),) = state.clients.last.items()
    shard.number = number - 1
    assert shard.delete(PLAIN, [10, 99]) == 1  # A resend.

    shard.push(PLAIN, [30, 31, 32, 33])
    assert state.tables[PLAIN].index.stored(0, 99)[0].tolist() == [30, 20, 12, 31, 32, 15, 33]
    assert shard.read(PLAIN, [10, 11, 12, 15, 20, 30]) == [0, 0, 12, 15, -1, -1]
    shard.push(DENSE, [1, 2])
    assert shard.read(DENSE, [1, 2]) == [-1, -2.5]
    shard.push(BOUNDED, [8, 9])
    assert shard.read(BOUNDED, [1, 2, 3, 8, 9]) == [1, 0, 3, 0, -1]
    shard.push(STEPPED, [1, 2], 4.0, rank=1, step=0)
    assert shard.read(STEPPED, [1, 2]) == [-4, -5]

    assert state.tables[SERVED].stage == table_pb2.STAGE_REPLACED
    assert state.tables[BEGUN].stage == table_pb2.STAGE_RENAMING
    rename(shard, RenameTable.STEP_SWITCH, RESERVING)
    assert shard.read(SERVED, [0]) == [SERVED]
    assert shard.read(state.named("t6").id, [0]) == [FRESH]
    assert shard.read(state.named("later").id, [0]) == [BEGUN]


@pytest.mark.parametrize("name", ["log", "snapshot"])
def test_folders_of_format_version_4_open(start, folder, name):
    """These files hold what `fill` made when the format was new. Never write them again."""
    shutil.copytree(Path(__file__).with_name("version4") / name, folder)
    assert versions(folder)[name] == 4
    with start() as shard:
        check_goes_on(shard)


def test_a_shard_that_never_restarted_goes_on_alike(start):
    with start() as shard:
        fill(shard)
        check_goes_on(shard)
