"""Disk tables on a disk that has little more room than they need."""

import contextlib

import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.remnants import names_found
from tests.server.disk import cached_work as work
from tests.server.disk.driving import Driven

MEBIBYTE = 1 << 20
ROWS, DIM = 4096, 1024  # 16 MiB.


def fill(shard, disk):
    disk.size = 1 << 40
    shard.create(1, rows=ROWS, dim=DIM, storage="disk")
    for ids in np.arange(ROWS).reshape(-1, 64):
        shard.push(1, ids)
    assert shard.disk.snapshot()


def tidy(shard):
    """What the shard's threads would do by themselves."""
    for _ in range(100):
        with contextlib.suppress(embank.ResourceExhausted):
            work.compact(shard)
        if not shard.disk._is_due():
            return
        assert shard.disk.snapshot()
    raise AssertionError("it never comes to rest")


def test_a_full_disk_refuses_a_push_whose_rows_need_a_spill(start, disk):
    wide = np.arange(64)  # With dim=1024 and Adam, 768 KiB. The log gets a third of that.
    options = {"rows": 4096, "dim": 1024, "optimizer": embank.optim.Adam(lr=1.0), "storage": "disk"}
    with start(row_cache=1 << 20) as shard:
        shard.create(1, **options)
        with pytest.raises(embank.ResourceExhausted, match="for its next snapshot"):
            [shard.push(1, wide + 64 * number) for number in range(64)]
        taken = shard.state.tables[1].updates
        expected = [-1] * taken + [0]
        assert taken > 2
        assert shard.read(1, 64 * np.arange(taken + 1)) == pytest.approx(expected, abs=1e-5)
    with start(row_cache=1 << 20) as shard:  # Its replay spills the same rows again.
        assert shard.read(1, 64 * np.arange(taken + 1)) == pytest.approx(expected, abs=1e-5)
        assert shard.disk.snapshot()
        shard.push(1, wide[:8])


def test_training_goes_on_since_compaction_has_room_kept_for_it(start, disk):
    rng, pushes, refusals = np.random.default_rng(0), np.ones(ROWS), 0
    with start(row_cache=MEBIBYTE // 2) as shard:
        fill(shard, disk)
        disk.size = 28 * MEBIBYTE
        for _ in range(150):
            ids = rng.choice(ROWS, 64, replace=False)
            try:
                shard.push(1, ids)
            except embank.ResourceExhausted:
                refusals += 1
                tidy(shard)
                shard.push(1, ids)
            pushes[ids] += 1
        assert refusals > 2
        assert shard.read(1, np.arange(ROWS)) == (-pushes).tolist()


def test_a_purge_goes_in_rounds_where_a_second_copy_has_no_room(start, folder, disk):
    secret = {"secret": np.full(2, 1234.5678, np.float32)}
    deleted = np.arange(0, ROWS, 100)
    with start(row_cache=MEBIBYTE // 2) as shard:
        shard.create(1, rows=ROWS, dim=DIM, storage="disk")
        disk.size = 1 << 40
        for ids in np.arange(ROWS).reshape(-1, 64):
            shard.write(1, ids, 1.0)
            shard.write(1, np.intersect1d(ids, deleted), 1234.5678)
        assert shard.disk.snapshot()
        disk.size = 25 * MEBIBYTE
        shard.delete(1, deleted)
        shard.send(purge=pb.Purge())
        assert shard.disk.snapshot()
        assert shard.disk.purged() < shard.state.purges.due
    with start(row_cache=MEBIBYTE // 2) as shard:
        assert shard.disk.purged() == 0
        assert names_found(folder, secret)
        tidy(shard)
        assert shard.disk.purged() == shard.state.history.mark.position
        assert not names_found(folder, secret)
        assert shard.read(1, [0, 1, ROWS - 1]) == [0, 1, 1]


def test_a_write_is_refused_if_its_rows_would_leave_a_snapshot_no_room(start, disk):
    disk.size = 30 * MEBIBYTE
    with start(row_cache=MEBIBYTE) as shard:
        shard.create(1, rows=ROWS, dim=DIM, storage="disk")
        with pytest.raises(embank.ResourceExhausted, match="for its next snapshot"):
            shard.write(1, np.arange(ROWS), 1.0)
        assert shard.state.tables[1].cache.lines * 4 * DIM <= MEBIBYTE
        shard.write(1, np.arange(ROWS // 2), 1.0)
        assert shard.disk.snapshot()
        assert shard.read(1, [0, ROWS - 1]) == [1, 0]


def test_a_follower_that_is_killed_after_a_full_copy_needs_no_more_room(start, disk, tmp_path):
    with start() as follower, Driven(tmp_path / "leader", row_cache=MEBIBYTE) as leader:
        fill(leader, disk)
        disk.size = 40 * MEBIBYTE
        with leader.disk.tails.open(None) as tail:
            follower.disk.replace(tail.sections(), 7)
    with start() as follower:
        assert follower.read(1, [0, ROWS - 1]) == [-1, -1]
        tidy(follower)
        assert disk.free() > 20 * MEBIBYTE
