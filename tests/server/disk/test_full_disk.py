"""A disk that fills up or fails costs pushes, and never data."""

import errno

import numpy as np
import pytest

import embank
from embank_server.disk.folder import Folder
from embank_server.disk.frames import FrameWriter

MEBIBYTE = 1 << 20
ROWS = np.arange(256)  # With dim=1024, a mebibyte.


def push_until_refused(shard):
    """Returns how many pushes were taken."""
    first = shard.number
    with pytest.raises(embank.ResourceExhausted, match="for its next snapshot"):
        [shard.push(1, ROWS) for _ in range(100)]
    return shard.number - first


def test_pushes_are_refused_while_a_snapshot_still_fits(start, disk):
    with start() as first:
        first.create(1, rows=256, dim=1024)
        pushes = push_until_refused(first)
        assert pushes > 0
        assert first.read(1, [0]) == [-pushes]
        assert first.disk._is_due()
        assert first.disk.snapshot()
        first.push(1, ROWS)
    with start() as second:
        assert second.read(1, [0]) == [-pushes - 1]


def test_a_client_can_still_register_and_drop_a_table(start, disk):
    with start() as shard:
        shard.create(1, rows=256, dim=1024)
        shard.create(2, rows=768, dim=1024)
        push_until_refused(shard)
        shard.register()
        shard.drop(2)
        shard.push(1, ROWS)
        assert list(shard.state.tables) == [1]


def test_rows_can_still_be_deleted(start, disk):
    with start() as first:
        first.create(1, rows=None, dim=1024)
        push_until_refused(first)
        disk.size -= disk.free() - MEBIBYTE // 2  # Others have taken most of the margin.
        assert first.delete(1, np.arange(1, 1 + 2**15)) == 255
    with start() as second:
        assert second.state.tables[1].index.count == 1


def test_a_table_whose_snapshot_would_not_fit_is_refused(start, disk):
    with start() as shard:
        with pytest.raises(embank.ResourceExhausted, match="for its next snapshot"):
            shard.create(1, rows=4096, dim=1024)
        assert shard.state.memory.used == 0
        shard.create(1)


def test_a_record_that_is_cut_short_by_a_full_disk_is_taken_back(start, disk, monkeypatch):
    with start() as first:
        first.create(1, rows=256, dim=1024)
        monkeypatch.setattr(Folder, "free_bytes", lambda _: 2**40)  # As under a quota.
        disk.size = MEBIBYTE
        with pytest.raises(embank.ResourceExhausted, match="No space left"):
            first.push(1, ROWS)
        assert not first.disk.snapshot()
        first.push(1, [0])
    with start() as second:
        assert second.read(1, [0, 1]) == [-1, 0]


def test_a_shard_starts_on_a_disk_with_no_space_at_all(start, disk):
    with start() as first:
        first.create(1)
        first.push(1, [0])
    disk.size = 0
    with start() as second:
        assert second.read(1, [0]) == [-1]


@pytest.mark.parametrize("fsync", [False, True])
def test_only_fsync_syncs_each_record_before_it_is_applied(start, monkeypatch, fsync):
    with start(fsync=fsync) as shard:
        shard.create(1)
        synced = []
        monkeypatch.setattr(
            FrameWriter, "sync", lambda f: synced.append((f.size, shard.read(1, [0])))
        )
        shard.push(1, [0])
        log_size = shard.disk._log.file.path.stat().st_size
        assert synced == ([(log_size, [0])] if fsync else [])


def test_after_a_sync_that_keeps_failing_the_shard_takes_no_changes(start, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    with start(fsync=True) as shard:
        shard.create(1)
        with monkeypatch.context() as patch:
            patch.setattr(FrameWriter, "sync", fail)
            with pytest.raises(embank.Error, match="Input/output error"):
                shard.push(1, [0])
        with pytest.raises(embank.Error, match="until it is restarted"):
            shard.push(1, [0])
        assert shard.read(1, [0]) == [0]
