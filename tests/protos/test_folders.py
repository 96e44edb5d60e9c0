import errno
import os

import pytest

from embank_protos.folders import make_folder, sync_folder


def test_the_parent_of_each_new_folder_is_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    make_folder(tmp_path / "a" / "b")
    assert sorted(synced) == sorted(path.stat().st_ino for path in (tmp_path, tmp_path / "a"))


def test_a_file_system_that_cannot_sync_folders_is_accepted_but_a_failing_one_is_not(
    tmp_path, monkeypatch
):
    codes = [errno.EINVAL, errno.EIO]

    def fsync(_):
        raise OSError(codes.pop(0), "refused")

    monkeypatch.setattr(os, "fsync", fsync)
    sync_folder(tmp_path)
    with pytest.raises(OSError, match=f"Errno {errno.EIO}"):
        sync_folder(tmp_path)
