"""Snapshots hold one moment, whatever happens while they are written."""

import errno
import itertools
import os

import numpy as np
import pytest

import embank
from embank import optim
from embank_kernels.records import Field
from embank_protos.codecs.modes import Sync
from embank_server.changes.push import Push
from embank_server.disk import frames, increments, snapshot
from embank_server.disk.stash import Stash
from tests.harness.memory import warm_peak_bytes
from tests.harness.waiting import eventually
from tests.server.disk.driving import fill


@pytest.fixture
def meanwhile(monkeypatch):
    """Takes something to do each time that a snapshot has copied a few rows."""
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 256)

    def install(action):
        def act_and_catch_up(running):
            action()
            catch_up(running)

        catch_up = snapshot.Snapshot._catch_up
        monkeypatch.setattr(snapshot.Snapshot, "_catch_up", act_and_catch_up)

    return install


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("waiting_bytes", [0, 1000, 1 << 20])
def test_changes_during_a_snapshot_are_in_the_log_alone(
    start, folder, meanwhile, monkeypatch, waiting_bytes
):
    monkeypatch.setattr(snapshot, "_MOST_WAITING_BYTES", waiting_bytes)
    rng = np.random.default_rng(0)

    def train():
        first.push(1, rng.integers(100, size=9), rng.normal())
        first.write(1, rng.integers(100, size=2), rng.normal())
        first.push(2, rng.integers(200, size=9), rng.normal())
        first.write(3, rng.integers(10**9, size=40), rng.normal())

    with start() as first:
        first.create(1, rows=100, optimizer=optim.Rprop(), dtype="float16")
        first.create(2, rows=None, optimizer=optim.Adam(), max_rows=40, admit_after=2)
        first.create(3, rows=None, optimizer=None)
        for _ in range(20):
            train()
        moment = first.contents()
        turns = iter(range(60))
        meanwhile(lambda: next(turns, None) is None or train())
        assert first.disk.snapshot()
        assert first.contents() != moment
        used = sum(table.bytes for table in first.state.all_tables())
        assert first.state.memory.used == used
        assert not any(table.watcher for table in first.state.all_tables())
    with start() as second:
        assert second.contents() == first.contents()
    os.truncate(folder / "log-0000000001", frames.HEAD_BYTES)
    with start() as third:
        assert third.contents() == moment


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_kernels_stash_are_those_of_the_moment(
    start, folder, meanwhile, monkeypatch, seed
):
    """Odd seeds have a snapshot before, so that this one wants only the changed rows."""
    rng = np.random.default_rng(seed)
    rows = 400
    steps = itertools.count()

    def train():
        for table, most in ((1, rows), (2, rows + 50), (3, rows + 50)):
            first.push(table, rng.integers(most, size=rng.choice([1, 3, 30])), rng.normal())
        step = next(steps)
        for rank in (0, 1):
            first.push(4, rng.integers(rows + 50, size=2), rng.normal(), rank, step)

    def train_and_edit():
        train()
        first.write(rng.choice([1, 2]), rng.integers(rows, size=1), rng.normal())
        first.delete(rng.choice([1, 3]), rng.integers(rows, size=1))

    def take(stash):
        taken.append(stash.count)
        return original(stash)

    taken = []
    original = Stash.take
    monkeypatch.setattr(Stash, "take", take)
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(increments, "_LEAST_TABLE_BYTES", 0)
    monkeypatch.setattr(increments, "_MOST_BYTES_TO_TABLES", 100)
    with start() as first:
        first.create(1, rows=rows, dim=3, optimizer=optim.Rprop(), dtype="bfloat16")
        first.create(2, rows=None, dim=5, optimizer=optim.Adam(), dtype="float64")
        first.create(3, rows=None, optimizer=optim.RowwiseAdagrad())
        first.create(4, rows=None, mode=Sync(2))
        for rank in (0, 1):
            first.join_steps(4, rank)
        for table in (2, 3, 4):
            first.write(table, rng.permutation(rows), 1.0)
        if seed % 2:
            assert first.disk.snapshot()
        for _ in range(12):
            train()
        moment = first.contents()
        meanwhile(train_and_edit)
        assert first.disk.snapshot()
        assert max(taken) > 1
        assert bool(first.disk.folder.manifest.segments) == bool(seed % 2)
        assert first.state.memory.reserved == 0
    with start() as second:
        assert second.contents() == first.contents()
    os.truncate(max(folder.glob("log-*")), frames.HEAD_BYTES)
    with start() as third:
        assert third.contents() == moment


@pytest.mark.parametrize(
    ("memory_limit", "with_stash"), [(1 << 30, [1, 2]), (100 << 20, [])], ids=["ample", "short"]
)
def test_a_stash_needs_a_table_without_free_positions_and_memory_to_spare(
    start, meanwhile, memory_limit, with_stash
):
    def look():
        tables = shard.state.all_tables()
        seen.update(table.id for table in tables if table.record[Field.STASH_ROOM])

    seen = set()
    with start(memory_limit=memory_limit) as shard:
        shard.create(1, rows=100)
        shard.create(2, rows=None)
        shard.create(3, rows=None)
        shard.create(4, rows=None, max_rows=100)
        shard.create(5, rows=100, storage="disk")
        for table in (2, 3, 4):
            shard.write(table, np.arange(100), 1.0)
        shard.delete(3, [7])
        meanwhile(look)
        assert shard.disk.snapshot()
        assert sorted(seen) == with_stash
        assert not any(table.record[Field.STASH_ROOM] for table in shard.state.all_tables())


def test_a_stash_counts_as_memory_until_its_table_is_written_and_never_as_disk(start, meanwhile):
    def look():
        in_snapshot.append(memory.used - in_tables)
        assert shard.disk._room.table_bytes == in_tables

    in_snapshot = []
    with start() as shard:
        memory = shard.state.memory
        shard.create(1, rows=80)
        shard.create(2, rows=80)
        in_tables = memory.used
        meanwhile(look)
        assert shard.disk.snapshot()
    one_stash = 10 * (2 * 4 + 16)  # An eighth of the rows, each with its position and id.
    assert list(dict.fromkeys(in_snapshot)) == [2 * one_stash, one_stash, 0]


def test_tables_may_come_and_go_during_a_snapshot(start, meanwhile):
    with start() as first:
        first.create(1, rows=20)
        first.create(2, rows=20)
        actions = iter([lambda: first.drop(2), lambda: first.create(3), lambda: first.drop(1)])
        meanwhile(lambda: next(actions, lambda: None)())
        assert first.disk.snapshot()
    with start() as second:
        assert second.contents() == first.contents()
        assert list(second.state.tables) == [3]


def test_a_snapshot_gives_way_to_the_drop_of_a_large_table(start, meanwhile, monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_WAITING_BYTES", 100)
    with start() as first:
        first.create(1, rows=100)
        meanwhile(lambda: first.drop(1))
        assert not first.disk.snapshot()
        assert first.disk.snapshot()
        assert first.counts.snapshot_failures == 0


def test_a_snapshot_replaces_the_older_files(start, folder):
    with start() as shard:
        shard.create(1)
        for _ in range(2):
            shard.push(1, [0])
            assert shard.disk.snapshot()
        assert (shard.counts.snapshots, shard.counts.log_bytes) == (2, 0)
    assert names(folder) == ["lock", "log-0000000002", "manifest", "snapshot-0000000002"]


@pytest.mark.parametrize("failing", ["write_section", "capture_rows"])
def test_a_failed_snapshot_loses_nothing_and_fails_no_push(
    start, folder, meanwhile, monkeypatch, failing
):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def push_into_the_failure():
        patch.setattr(snapshot, failing, fail)
        first.push(1, [99])

    with start() as first:
        first.create(1, rows=100)
        assert first.disk.snapshot()
        meanwhile(push_into_the_failure)
        with monkeypatch.context() as patch:
            assert not first.disk.snapshot()
        assert first.state.memory.reserved == 0
        first.push(1, [99])
        assert first.counts.snapshot_failures == 1
    assert not list(folder.glob("*.partial"))
    with start() as second:
        assert second.read(1, [99]) == [-2]


def test_a_broken_shard_takes_no_snapshot_and_is_mended_by_its_log(start, folder, monkeypatch):
    first = start()
    first.create(1)
    with monkeypatch.context() as patch:
        patch.setattr(Push, "apply", lambda *_: (first.state.drop(1), 1 / 0))
        with pytest.raises(embank.Error, match="failed halfway"):
            first.push(1, [0])
    first.disk.close()
    assert not list(folder.glob("snapshot-*"))
    with start() as second:
        assert second.read(1, [0]) == [-1]


def test_a_log_past_its_size_starts_a_snapshot_in_the_background(start):
    with start(snapshot_after=100_000) as shard:
        shard.create(1, dim=1000)
        assert not shard.disk._is_due()
        shard.disk.start()
        shard.push(1, [0] * 30)
        eventually(lambda: shard.counts.snapshots, "a snapshot")
        assert shard.counts.log_bytes == 0


@pytest.mark.parametrize(("waiting_bytes", "kept_out"), [(1 << 20, False), (100, True)])
def test_changes_wait_only_while_many_held_gradients_are_written(
    start, monkeypatch, waiting_bytes, kept_out
):
    def write_section(file, section):
        changes_wait[section.kind] = shard.state.changing.locked()
        original(file, section)

    changes_wait, original = {}, snapshot.write_section
    monkeypatch.setattr(snapshot, "_MOST_WAITING_BYTES", waiting_bytes)
    monkeypatch.setattr(snapshot, "write_section", write_section)
    with start() as shard:
        fill(shard)
        assert shard.disk.snapshot()
    assert (changes_wait["held"], changes_wait["rows"]) == (kept_out, False)


@pytest.mark.parametrize(("whole", "bits"), [(True, 1), (False, 2)])
def test_a_snapshot_of_narrow_rows_takes_bits_for_each(start, monkeypatch, whole, bits):
    """One bit marks a row as copied. Incremental snapshots add one that marks it as changed."""
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 1 << 18)
    with start(whole_snapshots=whole) as shard:
        shard.create(1, rows=1 << 22, dim=1, optimizer=None, dtype="float16")
        assert warm_peak_bytes(shard.disk.snapshot) < bits * (1 << 22) // 8 + 4 * (1 << 18)
