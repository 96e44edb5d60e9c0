"""Data folders of format version 5: a target in the middle of a move, and what a step syncs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.codecs.modes import Sync, encode_mode
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.status import Moved
from embank_protos.codecs.usage import Waiting, encode_waiting
from embank_protos.v1.move_pb2 import Barrier, Move, Origin, Receive, Site
from embank_protos.wire.payload import PayloadWriter
from embank_server.disk import frames
from embank_server.state.move import HeldByAMove
from tests.server.disk.format_versions import versions

MOVE = 77
DENSE, BOUNDED, DISCARDED = range(1, 4)
OLD, NEW, OLDEST = (
    Site(cluster=name, shards=[{"addresses": [f"{name}.test:7070"], "epoch": 5, "position": 6}])
    for name in ("old", "new", "oldest")
)


def step(shard, kind, move=MOVE, **fields):
    shard.send(move=Move(step=kind, id=move, **fields))


def begin(shard, kind, move=MOVE, **fields):
    step(shard, kind, move, sources=OLD, targets=NEW, max_pause=5, **fields)


def receive(shard, table, ids, value=None, times=None, pushes=None):
    message, payload, ids = Receive(), PayloadWriter(), np.array(ids, np.int64)
    part = message.parts.add(table=table)
    if pushes:
        encode_waiting(part.waiting, payload, Waiting(ids, np.full(len(ids), pushes, np.uint8)))
    elif value is None:
        payload.add(part.removed, ids)
    else:
        encode_chunk(part.rows, payload, Chunk(ids, np.full((len(ids), 2), value, "f4"), {}))
    if times:
        payload.add(part.update_times, np.array(times, np.float64))
    shard.send(payload, receive=message, to={"move": MOVE})


def fill(shard):
    """What the stored folders were given."""
    begin(shard, Move.STEP_BEGIN, 1)
    step(shard, Move.STEP_STEER, 1, push_interval=0.5)
    step(shard, Move.STEP_FREEZE, 1, attempt=1, sources=OLD)
    step(shard, Move.STEP_THAW, 1, attempt=1)
    step(shard, Move.STEP_ABORT, 1)
    begin(shard, Move.STEP_RECEIVE, origins=[Origin(move=2, site=OLDEST)])
    shard.move = MOVE
    shard.create(DENSE, ready=False)
    shard.create(BOUNDED, ready=False, rows=None, admit_after=2, max_rows=3)
    shard.create(DISCARDED, ready=False)
    shard.move = 0
    receive(shard, DENSE, [1, 2], 7)
    receive(shard, BOUNDED, [10, 11, 12, 13, 14], 8, times=[-1, -5, -2, -3, -4])
    receive(shard, BOUNDED, [12])
    receive(shard, BOUNDED, [20], pushes=1)
    step(shard, Move.STEP_DISCARD, tables=[DISCARDED])
    step(shard, Move.STEP_SYNC)


def check_goes_on(shard):
    assert shard.state.tables[BOUNDED].index.count == 4
    rate = encode_hyperparameters({"lr": 2.0})
    arrivals = [
        Move.Arrival(table=DENSE, mode=encode_mode(Sync(2)), hyperparameters=rate),
        Move.Arrival(table=BOUNDED),
    ]
    barrier = Barrier(tables=[DENSE], step=9, left=[1], ranks=[0], trainers=[100])
    step(shard, Move.STEP_SEAL, attempt=2, arrivals=arrivals, barriers=[barrier])
    step(shard, Move.STEP_COMMIT, attempt=2)
    assert [origin.site for origin in shard.state.move.stored.origins] == [OLDEST, OLD]
    assert shard.read(BOUNDED, [10, 11, 12, 13, 14]) == [8, 0, 0, 8, 8]
    shard.push(BOUNDED, [20])
    assert shard.read(BOUNDED, [10, 13, 14, 20]) == [8, 8, 0, -1]
    shard.push(DENSE, [1], step=9)
    assert shard.read(DENSE, [1, 2]) == [5, 7]


@pytest.mark.parametrize("name", ["log", "snapshot"])
def test_folders_of_format_version_5_open(start, folder, name):
    """These files hold what `fill` made when the format was new. Never write them again."""
    shutil.copytree(Path(__file__).with_name("version5") / name, folder)
    assert versions(folder)[name] == 5
    with start() as shard:
        check_goes_on(shard)


def test_a_shard_that_never_restarted_goes_on_alike(start):
    with start() as shard:
        fill(shard)
        check_goes_on(shard)


def test_a_folder_has_its_old_version_again_once_a_move_is_over(start, folder):
    with start() as shard:
        shard.create(DENSE)
        begin(shard, Move.STEP_BEGIN)
        shard.disk.snapshot()
        assert versions(folder)["snapshot"] == 5
        step(shard, Move.STEP_ABORT)
        shard.disk.snapshot()
        assert versions(folder) == {"manifest": 1, "log": 1, "snapshot": 1}


@pytest.mark.parametrize("last", [Move.STEP_FREEZE, Move.STEP_COMMIT])
def test_a_power_cut_forgets_neither_a_freeze_nor_a_commit(start, folder, monkeypatch, last):
    synced = {}

    def sync_data(file):
        status = os.fstat(file)
        synced[status.st_ino] = status.st_size

    monkeypatch.setattr(frames, "sync_data", sync_data)
    with start() as shard:
        shard.create(DENSE)
        begin(shard, Move.STEP_BEGIN)
        shard.push(DENSE, [1])
        shard.disk._log.switch(shard.disk.folder.add_log()).close()  # A snapshot has begun.
        shard.push(DENSE, [1])
        step(shard, Move.STEP_FREEZE, attempt=1, sources=OLD)
        if last == Move.STEP_COMMIT:
            step(shard, Move.STEP_COMMIT, attempt=1, targets=NEW)
        before = shard.state.move.stored
    for log in folder.glob("log-*"):
        os.truncate(log, synced[log.stat().st_ino])
    with start() as shard:
        assert shard.state.move.stored == before
        assert shard.read(DENSE, [1]) == [-2]
        with pytest.raises(Moved if last == Move.STEP_COMMIT else HeldByAMove, match="new"):
            shard.push(DENSE, [1])


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Move.STEP_SEAL, {"arrivals": [{"table": DENSE}]}, "each of the target's tables"),
        (
            Move.STEP_SEAL,
            {"arrivals": [{"table": DENSE}, {"table": BOUNDED}], "barriers": [{"tables": [DENSE]}]},
            "needs the mode Sync",
        ),
        (Move.STEP_COMMIT, {}, "does not suit the phase receiving"),
        (Move.STEP_FREEZE, {"attempt": 1}, "does not suit the phase receiving"),
        (Move.STEP_FINISH, {}, "does not suit the phase receiving"),
        (Move.STEP_DISCARD, {"move": 5, "tables": [DENSE]}, "is not in move"),
        (Move.STEP_RECEIVE, {"move": 5}, "in another move"),
        (Move.STEP_SYNC, {"sources": {"shards": [{"addresses": ["a\nb"]}]}}, "address"),
        (99, {}, "does not know"),
    ],
)
def test_a_wrong_step_changes_nothing(start, kind, fields, message):
    with start() as shard:
        fill(shard)
        before = shard.contents(), shard.state.move.stored
        with pytest.raises(InvalidArgument, match=message):
            step(shard, kind, **fields)
        np.testing.assert_equal((shard.contents(), shard.state.move.stored), before)
