"""The change `restore`: what it refuses, and what a restart makes of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import embank
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.codecs.usage import Waiting, encode_waiting
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.wire.payload import PayloadWriter
from tests.server.disk.format_versions import versions

OPEN = {"rows": None, "admit_after": 3, "max_rows": 4, "ready": False}


def restore_rows(shard, ids, times, with_values=True):
    """Each row holds its id."""
    message, payload = pb.Restore(table=1), PayloadWriter()
    ids = np.array(ids, np.int64)
    values = np.stack([ids, ids], axis=1).astype(np.float32) if with_values else None
    encode_chunk(message.timed_rows.rows, payload, Chunk(ids, values, {}))
    payload.add(message.timed_rows.update_times, np.array(times, np.float64))
    shard.send(payload, restore=message)


def restore_waiting(shard, ids, pushes):
    message, payload = pb.Restore(table=1), PayloadWriter()
    waiting = Waiting(np.array(ids, np.int64), np.array(pushes, np.uint8))
    encode_waiting(message.waiting, payload, waiting)
    shard.send(payload, restore=message)


def make_ready(shard):
    shard.send(set_stage=pb.SetStage(table=1, stage=table_pb2.STAGE_READY))


def check_goes_on(shard, table):
    """Rows 12, 10, 13 and 11 are evicted in this order. Id -1 has had one push, and id -2 two."""
    for expected in ([-2, 10, 11, 13], [-2, -1, 11, 13]):
        shard.push(table, [-1, -2])
        assert sorted(shard.state.tables[table].index.stored(0, 4)[0]) == expected
    assert shard.read(table, [-2, -1]) == [-2, -1]


@pytest.mark.parametrize("snapshot", [False, True])
def test_restored_times_and_counts_outlast_a_restart(start, folder, snapshot):
    with start() as shard:
        shard.create(1, **OPEN)
        assert versions(folder)["log"] == 1
        restore_waiting(shard, [-1, -2, 10, -1], [2, 1, 2, 1])
        restore_rows(shard, [13, 9, 11, 9], [-90, -1, -10, -80])
        restore_rows(shard, [13, 8, 10, 12], [-20, -70, -30, -40])
        restore_waiting(shard, [-2, 12], [2, 2])
        make_ready(shard)
        assert shard.read(1, range(8, 14)) == [0, 0, 10, 11, 12, 13]
        assert shard.state.tables[1].index.waiting_below(0, 9)[0].ids.tolist() == [-1, -2]
        assert versions(folder)["log"] == 3
        if snapshot:
            assert shard.disk.snapshot()
            assert set(versions(folder).values()) == {1}
        before = shard.contents()
    with start() as shard:
        assert shard.contents()["tables"][0]["rows"] == before["tables"][0]["rows"]
        check_goes_on(shard, 1)


def test_a_time_to_come_stands_for_now(start):
    with start() as shard:
        shard.create(1, **OPEN)
        restore_rows(shard, [5], [1e300])
        assert shard.state.tables[1].index.update_times(np.array([0]))[0] <= shard.state.now()


@pytest.mark.parametrize(
    ("options", "send", "why"),
    [
        (OPEN, lambda s: restore_rows(s, [1], [np.inf]), "must be finite"),
        (OPEN, lambda s: restore_rows(s, [1], [0, 0]), "update_times has shape"),
        (OPEN, lambda s: restore_rows(s, [1], [0], with_values=False), "need values"),
        (OPEN, lambda s: restore_rows(s, range(5), [0] * 5), "share of max_rows"),
        (OPEN, lambda s: restore_waiting(s, [1], [3]), "must be from 1 to 2"),
        (
            OPEN | {"optimizer": embank.optim.Adagrad()},
            lambda s: restore_rows(s, [1], [0]),
            "slots",
        ),
        (OPEN | {"max_rows": None}, lambda s: restore_rows(s, [1], [0]), "keeps no times"),
        (OPEN | {"admit_after": 1}, lambda s: restore_waiting(s, [1], [1]), "no id waits"),
        (OPEN | {"ready": True}, lambda s: restore_rows(s, [1], [0]), "cannot be used"),
        ({"ready": False}, lambda s: restore_rows(s, [1], [0]), "neither admits nor evicts"),
    ],
)
def test_a_bad_restore_is_refused_and_not_logged(start, folder, options, send, why):
    with start() as shard:
        shard.create(1, **options)
        before = shard.contents()
        with pytest.raises(embank.Error, match=why):
            send(shard)
        assert shard.contents() == before
        assert versions(folder)["log"] == 1


def test_reading_the_waiting_ids_in_pieces_misses_none_while_others_are_admitted(start):
    rng = np.random.default_rng(0)
    with start() as shard:
        shard.create(1, rows=None, admit_after=2)
        shard.push(1, np.arange(200))
        index, unseen, below = shard.state.tables[1].index, set(range(200)), 0
        while True:
            waiting, below = index.waiting_below(below, 16)
            admitted = rng.choice(200, 10, replace=False)
            shard.push(1, admitted)
            unseen -= {*waiting.ids.tolist(), *admitted.tolist()}
            if not below:
                break
        assert not unseen


def test_a_log_of_format_version_3_opens(start, folder):
    """Never write these files again. They hold a load of tests/client/files/version_3."""
    shutil.copytree(Path(__file__).with_name("version3") / "log", folder)
    assert versions(folder)["log"] == 3
    with start() as shard:
        (table,) = shard.state.tables
        assert shard.read(table, [10, 11, 12, 13]) == [9, 10, 11, 12]
        check_goes_on(shard, table)
