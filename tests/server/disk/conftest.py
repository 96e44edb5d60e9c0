import errno
import functools
import os

import pytest

from embank_server.disk.folder import Folder
from tests.server.disk.driving import Driven


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(folder, device_name):
    """Starts a shard in this process, on the test's folder."""
    return functools.partial(Driven, folder, device_name)


@pytest.fixture
def disk(folder, monkeypatch):
    """Holds the folder on a disk of `disk.size` bytes."""

    class Disk:
        size = 12 << 20

        def free(self):
            return self.size - sum(path.stat().st_size for path in folder.iterdir())

    def write(file, data, offset):
        if disk.free() <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, data[: disk.free()], offset)

    disk, pwrite = Disk(), os.pwrite
    monkeypatch.setattr(Folder, "free_bytes", lambda _: disk.free())
    monkeypatch.setattr(os, "pwrite", write)
    return disk
