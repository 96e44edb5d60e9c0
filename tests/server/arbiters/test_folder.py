"""A member that stops within a swap, and a folder that was tampered with."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from embank_kernels.errors import Unavailable
from embank_server.arbiters import open_arbiter
from embank_server.config import Config

PATIENCE = 30


def member(folder):
    return open_arbiter(Config(arbiter=f"file://{folder}"))


@pytest.mark.parametrize("has_record", [False, True])
@pytest.mark.parametrize("pause_at", range(4))
def test_a_member_paused_at_any_sync_holds_up_nobody(tmp_path, monkeypatch, has_record, pause_at):
    if has_record:
        member(tmp_path).swap("", "first", PATIENCE)
    version = member(tmp_path).read(PATIENCE).version
    paused, resumed, syncs, fsync = threading.Event(), threading.Event(), [], os.fsync

    def pausing(descriptor):
        syncs.append(descriptor)
        if len(syncs) == pause_at + 1:
            paused.set()
            resumed.wait(PATIENCE)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", pausing)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(member(tmp_path).swap, version, "slow", PATIENCE)
        assert paused.wait(PATIENCE)
        quick_won = member(tmp_path).swap(version, "quick", PATIENCE)
        assert member(tmp_path).read(PATIENCE).text == ("quick" if quick_won else "slow")
        assert not slow.done()
        resumed.set()
        assert slow.result() is not quick_won
    assert len(os.listdir(tmp_path)) == 2  # The marker's folder, and one record.


def test_a_marker_without_its_record_is_not_taken_for_no_record(tmp_path):
    member(tmp_path).swap("", "first", PATIENCE)
    (record,) = tmp_path.glob("shard-0.*")
    record.unlink()
    with pytest.raises(Unavailable, match="delete that folder"):
        member(tmp_path).read(0.05)
    (marker,) = (tmp_path / "shard-0").iterdir()
    marker.unlink()
    assert member(tmp_path).read(PATIENCE).text is None
    assert member(tmp_path).swap("", "second", PATIENCE)
