"""Disk tables through kills, power cuts, damage and failed writes."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from tests.fuzz.data_folders import join_file, split_file
from tests.server.disk import cached_work as work
from tests.server.disk.driving import Driven

ROWS, DIM = 100, 6
STORED_BYTES = 8 + 4 * DIM + 8


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    work.as_if_large(monkeypatch)


class Crashes:
    """What a crash would leave of a folder, after each of the operations on its files."""

    def __init__(self, folder, patch):
        self.folder = folder
        self.images = {}  # The least and the most changes that each may hold.
        self.acknowledged = self.sent = 0
        self._files = {}  # By inode. They stay open, so that no inode is used again.
        self._synced_names, self._synced_bytes = self._names(), {}
        for inode in self._synced_names.values():
            self._synced_bytes[inode] = self._bytes(inode)
        for name in ("open", "pwrite", "ftruncate", "unlink", "replace", "fsync", "fdatasync"):
            patch.setattr(os, name, self._watched(name, getattr(os, name)))

    def close(self):
        for file in self._files.values():
            file.close()

    def _watched(self, name, operation):
        def watched(*arguments, **options):
            result = operation(*arguments, **options)
            names = self._names()
            if name.endswith("sync"):
                status = os.fstat(arguments[0])
                if stat.S_ISDIR(status.st_mode):
                    self._synced_names = names
                else:
                    self._synced_bytes[status.st_ino] = self._bytes(status.st_ino)
            self._keep({name: self._bytes(inode) for name, inode in names.items()})  # A kill.
            for kept in (names, self._synced_names):  # Power cuts.
                self._keep({name: self._synced_bytes.get(n, b"") for name, n in kept.items()})
            return result

        return watched

    def _keep(self, image):
        key = tuple(sorted(image.items()))
        most = self.images.get(key, (0, self.sent))[1]
        self.images[key] = self.acknowledged, most

    def _names(self):
        names = {path.name: path.stat().st_ino for path in self.folder.iterdir()}
        for name, inode in names.items():
            if inode not in self._files:
                self._files[inode] = (self.folder / name).open("rb", buffering=0)
        return names

    def _bytes(self, inode):
        return os.pread(self._files[inode].fileno(), 1 << 24, 0)


def test_a_kill_or_a_power_cut_at_any_file_operation_loses_nothing(start, folder, tmp_path):
    with start(row_cache=3000, fsync=True) as shard, pytest.MonkeyPatch.context() as patch:
        work.create_tables(shard, "disk")
        for seed in range(100, 160):
            work.change(shard, seed)
        assert shard.disk.snapshot()
        states, crashes = [work.rows_of(shard)], Crashes(folder, patch)
        for seed in range(24):
            crashes.sent += 1
            if seed == 18:
                shard.send(purge=pb.Purge())
            else:
                work.change(shard, seed)
            crashes.acknowledged += 1
            states.append(work.rows_of(shard))
            if seed % 8 == 1:
                work.compact(shard)
            if seed % 8 == 4:
                assert shard.disk.snapshot()
        assert any(t.backing.traffic.compacted_bytes for t in shard.state.all_tables())
    crashes.close()
    assert len(crashes.images) > 150
    for number, (image, (least, most)) in enumerate(crashes.images.items()):
        copy = tmp_path / "copy"
        copy.mkdir()
        for name, data in image:
            (copy / name).write_bytes(data)
        with Driven(copy, row_cache=[500, 3000, 1 << 20][number % 3]) as shard:
            assert work.rows_of(shard) in states[least : most + 1], number
            in_use = {file.path for file in shard.state.row_cache.files.by_number.values()}
            assert set(copy.glob("rows-*")) == in_use
        shutil.rmtree(copy)


@pytest.fixture
def row_file(start, folder):
    """Of a stopped shard. It has row i of a table as its row i, and each value of that is i."""
    with start(row_cache=1 << 20) as shard:
        shard.create(1, rows=ROWS, dim=DIM, storage="disk")
        for id in range(ROWS):
            shard.write(1, [id], id)
        assert shard.disk.snapshot()
    (path,) = folder.glob("rows-*")
    assert path.stat().st_size == ROWS * STORED_BYTES
    return path


def flip(path, byte):
    with path.open("r+b") as file:
        value = os.pread(file.fileno(), 1, byte)[0]
        os.pwrite(file.fileno(), bytes([value ^ 0x10]), byte)


def test_each_flipped_byte_of_a_row_is_data_loss_that_names_the_file(start, row_file):
    message = f"id 5 is lost, since {row_file} is damaged: the row at byte {5 * STORED_BYTES} fails"
    with start(row_cache=1) as shard:
        for byte in range(5 * STORED_BYTES, 6 * STORED_BYTES):
            flip(row_file, byte)
            with pytest.raises(embank.DataLoss, match=message):
                shard.read(1, [4, 5])
            with pytest.raises(embank.DataLoss, match=message):
                shard.push(1, [4, 5])
            assert shard.read(1, [4, 6]) == [4, 6]
            flip(row_file, byte)
        assert shard.read(1, [5]) == [5]


@pytest.mark.parametrize("byte", [0, 12], ids=["in its position", "in its values"])
def test_a_damaged_row_is_never_compacted_into_a_sound_one_and_can_be_deleted(
    start, row_file, byte
):
    flip(row_file, 5 * STORED_BYTES + byte)
    with start(row_cache=1) as shard:
        shard.push(1, np.arange(10, ROWS))
        shard.send(purge=pb.Purge())
        while not shard.disk.purge_failure:
            assert shard.disk.snapshot()
        assert f"id 5 is lost, since {row_file}" in shard.disk.purge_failure
        assert not shard.counts.log_bytes
        assert not shard.disk._is_due()
    with start(row_cache=1) as shard:
        assert shard.disk.purged() == 0
        with pytest.raises(embank.DataLoss, match=row_file.name):
            shard.read(1, [5])
        shard.delete(1, [5])
        assert shard.disk.snapshot()
        assert shard.disk.purged() == shard.state.history.mark.position
        assert not row_file.exists()
        assert shard.read(1, [4, 5, 6, 10]) == [4, 0, 6, 9]


@pytest.mark.parametrize("fault", ["missing", "cut", "empty"])
def test_a_start_names_a_row_file_that_is_missing_or_short(start, folder, row_file, fault):
    if fault == "missing":
        row_file.unlink()
    else:
        os.truncate(row_file, ROWS * STORED_BYTES - 1 if fault == "cut" else 0)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(embank.DataLoss, match=row_file.name):
        start()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("address", [2**32 + 6, 2**32 + ROWS, 2**33, 5, -1])
def test_a_sealed_snapshot_with_a_wrong_address_gives_no_wrong_row(
    start, folder, row_file, address
):
    (path,) = folder.glob("snapshot-*")
    head, frames = split_file(path.read_bytes())
    right, wrong = (np.int64(each).tobytes() for each in (2**32 + 5, address))
    path.write_bytes(join_file(head, [[f, payload.replace(right, wrong)] for f, payload in frames]))
    with pytest.raises(embank.DataLoss, match=str(folder)), start() as shard:
        shard.read(1, [5])


def test_another_shards_row_file_is_refused(start, row_file, tmp_path):
    with Driven(tmp_path / "other") as other:
        other.create(1, rows=ROWS, dim=DIM, storage="disk")
        other.write(1, np.arange(ROWS), 1.0)
        assert other.disk.snapshot()
    shutil.copy(tmp_path / "other" / row_file.name, row_file)
    with start() as shard, pytest.raises(embank.DataLoss, match=row_file.name):
        shard.read(1, [0])


def test_a_spill_that_fails_halfway_changes_nothing(start, monkeypatch):
    def fail_halfway(file, data, offset):
        if Path(f"/dev/fd/{file}").resolve().name.startswith("rows-"):
            pwrite(file, data[: len(data) // 2], offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, data, offset)

    pwrite = os.pwrite
    with start(row_cache=10 * 27) as shard:
        shard.create(1, rows=ROWS, storage="disk")
        shard.push(1, np.arange(10))
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", fail_halfway)
            with pytest.raises(embank.ResourceExhausted, match="cannot write rows"):
                shard.push(1, [0, 50])
            shard.push(1, [0])
            assert not shard.disk.snapshot()
        assert shard.disk.snapshot()
        shard.push(1, [0, 51])
    with start() as shard:
        assert shard.read(1, [0, 1, 50, 51]) == [-3, -1, 0, -1]


def test_a_failed_spill_that_cannot_be_cut_off_does_not_block_a_purge(start, folder, monkeypatch):
    def fail_halfway(file, data, offset):
        if len(data) < 2 * STORED_BYTES:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pwrite(file, data[: len(data) - STORED_BYTES - 1], offset)

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    pwrite = os.pwrite
    with start(row_cache=1 << 20) as shard:
        shard.create(1, rows=ROWS, dim=DIM, storage="disk")
        shard.push(1, np.arange(10))
        assert shard.disk.snapshot()
        (first_file,) = folder.glob("rows-*")
        shard.push(1, np.arange(5))
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", fail_halfway)
            patch.setattr(os, "ftruncate", fail)
            with pytest.raises(embank.Internal, match="cannot write rows"):
                shard.state.tables[1].cache.addresses(np.arange(5))
        shard.send(purge=pb.Purge())
        assert shard.disk.snapshot()
        assert shard.disk.purged() == shard.state.purges.due
        assert not first_file.exists()
        assert shard.read(1, [4, 5, 10]) == [-2, -1, 0]


def test_after_a_failed_sync_no_snapshot_relies_on_the_file(start, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with start(row_cache=1) as shard:
        shard.create(1, storage="disk")
        shard.push(1, [0, 1])
        with monkeypatch.context() as patch:
            patch.setattr(os, "fdatasync", fail)
            with pytest.raises(OSError, match="could not be synced"):
                shard.state.row_cache.files.sync()
        assert not shard.disk.snapshot()
        shard.push(1, [0])
    with start() as shard:
        assert shard.disk.snapshot()
        assert shard.read(1, [0, 1]) == [-2, -1]
