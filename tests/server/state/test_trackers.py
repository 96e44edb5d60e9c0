"""What tracking costs is bounded, and ends by itself."""

import threading

import numpy as np
import pytest

from embank_kernels.records import Field
from embank_protos.codecs.modes import Sync
from embank_protos.v1 import shard_pb2 as pb
from embank_server.changes import step_end
from embank_server.state import trackers
from embank_server.tables import tracker
from tests.harness.memory import peak_bytes
from tests.harness.waiting import eventually
from tests.server.disk.driving import Driven


@pytest.fixture
def shard(tmp_path, device_name, monkeypatch):
    monkeypatch.setattr(trackers, "_POLL_SECONDS", 0.01)
    with Driven(tmp_path, device_name, memory_limit=1 << 20) as shard:
        yield shard
        shard.state.clear()


def start_round(shard, id):
    return shard.state.trackers.start_round(shard.state.tables[id])


def changed_ids(shard, id, since):
    table = shard.state.tables[id]
    start_round(shard, id)
    positions, _ = table.tracker.changed(since, 0, 10**9, 10**9)
    return sorted(table.index.ids_at(positions).tolist())


def test_tracking_leaves_updates_to_the_kernels(shard, monkeypatch):
    shard.create(1, rows=None)
    shard.push(1, [0])
    cursor = start_round(shard, 1)
    monkeypatch.setattr(shard.state.tables[1], "place", None)
    shard.push(1, [0, 5, 9])
    assert changed_ids(shard, 1, cursor) == [0, 5, 9]


def test_a_step_that_ends_in_pieces_is_tracked(shard, monkeypatch):
    monkeypatch.setattr(step_end, "_PIECE_BYTES", 4096)
    shard.create(1, rows=None, mode=Sync(3))
    cursor = start_round(shard, 1)
    for rank in range(3):
        shard.join_steps(1, rank)
    for rank in range(2):
        shard.push(1, 100 * rank + np.arange(200), rank=rank, step=0)
    assert changed_ids(shard, 1, cursor) == []
    shard.send(leave=pb.Leave(table=1, rank=2, trainer=102))
    assert changed_ids(shard, 1, cursor) == list(range(300))


def test_forgotten_cursors_take_no_memory_and_stay_exact(shard):
    def rounds():
        for number in range(300):
            shard.push(1, [number])
            start_round(shard, 1)

    shard.create(1, rows=1000)
    first = start_round(shard, 1)
    rounds()
    middle = start_round(shard, 1)
    assert peak_bytes(lambda: [start_round(shard, 1) and None for _ in range(2000)]) < 40_000
    shard.push(1, [999])
    assert changed_ids(shard, 1, first) == [*range(300), 999]
    assert changed_ids(shard, 1, middle) == [999]


def test_only_the_latest_removed_ids_are_kept(shard, monkeypatch):
    monkeypatch.setattr(tracker, "LEAST_REMOVED", 2000)
    shard.create(1, rows=None, max_rows=700)
    cursors = []
    for turn in range(20):
        cursors.append(start_round(shard, 1))
        shard.write(1, turn * 700 + np.arange(700), 1.0)
    own = shard.state.tables[1].tracker
    assert own.bytes < 8 * 4000
    assert not own.knows(cursors[-5])
    assert own.knows(cursors[-2])
    assert own.removed(cursors[-2], 1000).tolist() == list(range(17 * 700, 17 * 700 + 1000))


def test_tracking_stops_once_no_cursor_is_young_enough(shard, monkeypatch):
    shard.create(1, rows=None)
    table = shard.state.tables[1]
    before = set(threading.enumerate())
    cursor = start_round(shard, 1)
    (thread,) = set(threading.enumerate()) - before
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "KEPT_SECONDS", 0.0)
        thread.join(60)
    assert not thread.is_alive()
    assert (table.tracker, table.index.on_removal, table.record[Field.CHANGED]) == (None, None, 0)
    shard.push(1, [1])
    start_round(shard, 1)
    assert not table.tracker.knows(cursor)


def test_trackers_give_way_to_rows(shard, monkeypatch):
    monkeypatch.setattr(trackers, "_LEAST_BYTES", 0)
    for id in (1, 2):
        shard.create(id, rows=20_000)
        start_round(shard, id)
    first, second = shard.state.all_tables()
    shard.create(3, rows=72_000)  # It leaves room for one of the trackers.
    eventually(lambda: first.tracker is None, "the first tracker to go", seconds=60)
    assert second.tracker
    assert not second.tracker.gave(start_round(shard, 1))
    assert first.tracker is None
