"""What a delete leaves in the log and in snapshots."""

import concurrent.futures
import contextlib
import os

import numpy as np
import pytest

import embank
from embank import optim
from embank_protos.codecs.modes import Sync
from embank_server.disk import frames, snapshot
from tests.server.disk.faults import FaultyShard
from tests.server.disk.format_versions import versions

ANY_ID = {
    "plain": {},
    "admitting": {"admit_after": 2},
    "evicting": {"max_rows": 40},
    "all": {"admit_after": 2, "max_rows": 40, "expire_after": 1e9},
}


def test_a_resend_gets_the_same_count_also_after_a_restart_or_a_snapshot(start):
    def resend(shard):
        shard.client, shard.number = first.client, number
        return shard.delete(1, [1, 2, 2, 9])

    with start() as first:
        first.create(1, rows=None)
        first.write(1, [1, 2, 3], 1.0)
        number = first.number
        assert resend(first) == 2
        first.client = 0
        first.write(1, [1], 5.0)
        writer = first.client
        first.client = next(iter(first.state.clients.counts))
        assert writer != first.client
        assert resend(first) == 2
    with start() as second:
        assert resend(second) == 2
        assert second.disk.snapshot()
    with start() as third:
        assert resend(third) == 2
        assert third.read(1, [1, 2, 3]) == [5, 0, 1]
        third.push(1, [3])
        assert not third.state.clients.counts


def test_a_delete_whose_answer_is_lost_in_a_crash_returns_its_count(tmp_path):
    with (
        contextlib.closing(FaultyShard([f"--data-dir={tmp_path}"])) as shard,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        shard.start()
        with embank.connect(shard.address) as client:
            table = client.create_table("t", dim=2, optimizer=None)
            table.write([1, 2, 3], np.ones((3, 2)))
            assert shard.stop() == 0
            shard.start("before the answer")
            deleted = pool.submit(table.delete, [1, 2, 9])
            shard.wait_for_fault()
            shard.start()
            assert deleted.result() == 2
            assert table.contains([1, 2, 3]).tolist() == [False, False, True]


def test_the_counts_of_forgotten_clients_go_too(start):
    with start(max_clients=2) as shard:
        shard.create(1)
        for _ in range(5):
            shard.register()
            shard.delete(1, [0])
        assert shard.state.clients.counts.keys() == shard.state.clients.last.keys()


def test_a_snapshot_has_version_4_only_while_a_table_has_holes(start, folder):
    with start() as shard:
        shard.create(1)
        shard.create(2, rows=None, max_rows=4)
        shard.create(3, rows=None)
        for table in (1, 2, 3):
            shard.write(table, [1, 2], 1.0)
        shard.delete(1, [1])
        shard.delete(2, [1])
        assert versions(folder)["log"] == 4
        assert shard.disk.snapshot()
        assert versions(folder)["snapshot"] == 1
        shard.delete(3, [1])
        assert shard.disk.snapshot()
        assert versions(folder)["snapshot"] == 4
        shard.push(3, [7])
        assert shard.disk.snapshot()
    assert set(versions(folder).values()) == {1}


def test_deletes_during_a_snapshot_are_in_the_log_alone(start, folder, monkeypatch):
    rng = np.random.default_rng(0)
    tables = dict(enumerate([{"rows": 200}, *({"rows": None, **o} for o in ANY_ID.values())], 1))

    def train():
        for table in tables:
            first.push(table, rng.integers(200, size=rng.integers(30)), rng.normal())
            first.write(table, rng.integers(200, size=3), rng.normal())
            first.delete(table, rng.integers(200, size=rng.integers(30)))

    def train_and_catch_up(running):
        if next(turns, None) is not None:
            train()
        catch_up(running)

    turns = iter(range(20))
    catch_up = snapshot.Snapshot._catch_up
    with start() as first:
        for table, options in tables.items():
            first.create(table, optimizer=optim.Adam(), dtype="float16", **options)
        for _ in range(15):
            train()
        moment = first.contents_without_sizes()
        monkeypatch.setattr(snapshot, "_PIECE_BYTES", 1024)
        monkeypatch.setattr(snapshot.Snapshot, "_catch_up", train_and_catch_up)
        assert first.disk.snapshot()
        assert first.contents_without_sizes() != moment
    with start() as second:
        assert second.contents_without_sizes() == first.contents_without_sizes()
    os.truncate(folder / "log-0000000001", frames.HEAD_BYTES)
    with start() as third:
        assert third.contents_without_sizes() == moment


@pytest.mark.parametrize("options", ANY_ID.values(), ids=ANY_ID)
def test_room_is_used_again_on_a_full_shard(start, options):
    with start(memory_limit=1 << 20) as shard:
        shard.create(1, rows=None, dim=8192, **options)
        with pytest.raises(embank.ResourceExhausted, match="memory-limit"):
            [shard.write(1, [id], 1.0) for id in range(100)]
        table = shard.state.tables[1]
        stored, size = table.index.count, table.bytes
        for turn in range(1, 4):
            assert shard.delete(1, [turn, 10 + turn]) == 2
            for _ in range(options.get("admit_after", 1)):
                shard.push(1, [-turn, -10 - turn])
            assert shard.read(1, [0, turn, -turn]) == [1, 0, -1]
        assert table.index.count == stored
        assert table.bytes - size < 100  # Two counts for admission.


def test_held_gradients_lose_the_ids_and_their_memory(start):
    with start() as first:
        first.create(1, rows=None, mode=Sync(2, reduce="sum"))
        for rank in range(2):
            first.join_steps(1, rank)
        first.push(1, [1, 2], 1.0, rank=0, step=0)
        first.push(1, [1], 2.0, rank=0, step=1)
        assert first.delete(1, [1]) == 0
        assert first.state.memory.used == 8 + 2 * 4  # One id, and its gradient.
        assert first.disk.snapshot()
    with start() as second:
        assert second.contents() == first.contents()
        second.push(1, [1, 2], 4.0, rank=1, step=0)
        second.push(1, [], rank=1, step=1)
        assert second.read(1, [1, 2]) == [-4, -5]
        assert second.state.tables[1].updates == 2
