"""Snapshots that have only the rows that changed, and the segments that they build on."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import embank
from embank import optim
from embank_protos.codecs.modes import Sync
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1.table_pb2 import Rename, RenameTable
from embank_server.disk import increments, snapshot
from tests.harness.processes import Shards, metric
from tests.harness.remnants import names_found
from tests.server.disk.format_versions import versions

ROWS = 20_000
DENSE, PLAIN, BOUNDED, STEPPED, HALF = range(1, 6)


@pytest.fixture
def all_tables_are_large(monkeypatch):
    monkeypatch.setattr(increments, "_LEAST_TABLE_BYTES", 0)


def snapshots(folder):
    return sorted(folder.glob("snapshot-*"))


def written(shard):
    before = shard.counts.snapshot_bytes_written
    assert shard.disk.snapshot()
    return shard.counts.snapshot_bytes_written - before


def create_large(shard, id, **options):
    shard.create(id, dim=16, optimizer=optim.Adagrad(1.0), **{"rows": ROWS} | options)
    shard.write(id, np.arange(ROWS), 1.0)


@pytest.mark.parametrize(
    "options", [{}, {"rows": None}, {"rows": None, "max_rows": ROWS}], ids=["rows", "any", "evicts"]
)
def test_changing_a_hundredth_of_a_table_writes_under_two_hundredths(start, options):
    random = np.random.default_rng(0)

    def change(shard):
        shard.push(1, random.choice(ROWS, ROWS // 100, replace=False))
        assert written(shard) < 0.02 * whole

    with start() as first:
        create_large(first, 1, **options)
        whole = written(first)
        change(first)
        change(first)
    with start() as second:
        assert second.contents() == first.contents()
        change(second)  # Also after a restart.
    with start() as third:
        assert third.contents() == second.contents()


def test_the_files_stay_within_twice_the_table_however_it_changes(start, folder):
    random = np.random.default_rng(0)
    with start() as shard:
        create_large(shard, 1)
        whole = written(shard)
        sizes = []
        for share in [0.1] * 12 + [0.4] * 3 + [0.7]:
            shard.push(1, random.choice(ROWS, int(ROWS * share), replace=False))
            sizes.append(written(shard))
            assert sum(path.stat().st_size for path in snapshots(folder)) < 1.6 * whole
        assert sum(sizes[:12]) < 4 * whole
        assert len(snapshots(folder)) == 1
        create_large(shard, 2)
        written(shard)
        shard.drop(1)
        written(shard)
        assert sum(path.stat().st_size for path in snapshots(folder)) < 1.1 * whole


def work(shard, random, steps):
    """Every kind of change to rows, on a few of each table's."""
    ids = random.integers(200, size=random.integers(1, 6))
    table = random.choice([DENSE, PLAIN, BOUNDED, HALF])
    kind = random.integers(6)
    if kind == 0:
        shard.delete(table, ids)
    elif kind == 1:
        shard.write(table, ids, random.normal())
    elif kind == 2:
        shard.push(table, ids + (200 if table in (PLAIN, BOUNDED) else 0), random.normal())
    elif kind == 3:
        step, rank = divmod(next(steps), 2)
        shard.push(STEPPED, ids, random.normal(), rank=rank, step=step)
    else:
        shard.push(table, ids, random.normal())


def fill(shard):
    shard.create(DENSE, rows=200, optimizer=optim.Rprop())
    shard.create(PLAIN, rows=None, optimizer=optim.Adam())
    shard.create(BOUNDED, rows=None, max_rows=150, admit_after=2)
    shard.create(STEPPED, rows=None, mode=Sync(2))
    shard.create(HALF, rows=200, dtype="bfloat16", optimizer=optim.RowwiseAdagrad())
    for table in (PLAIN, BOUNDED, STEPPED):
        shard.write(table, np.arange(150), 1.0)
    for rank in range(2):
        shard.join_steps(STEPPED, rank)


@pytest.mark.usefixtures("all_tables_are_large")
@pytest.mark.parametrize("seed", range(4))
def test_random_changes_failures_and_restarts_lose_nothing(start, folder, monkeypatch, seed):
    """Changes also come while a snapshot is written."""
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 256)
    monkeypatch.setattr(snapshot, "_SEARCHED_AT_ONCE", 37)
    monkeypatch.setattr(increments, "_MOST_BYTES_TO_TABLES", 12)
    random, steps = np.random.default_rng(seed), iter(range(10_000))
    catch_up = snapshot.Snapshot._catch_up

    def meanwhile(self):
        if random.random() < 0.2:
            work(shard, random, steps)
        if random.random() < 0.01:
            raise OSError(errno.EIO, "Input/output error")
        catch_up(self)

    monkeypatch.setattr(snapshot.Snapshot, "_catch_up", meanwhile)
    with start() as shard:
        fill(shard)
    most_files = 0
    for _ in range(10):
        before = shard.contents_without_sizes()
        with start() as shard:
            assert shard.contents_without_sizes() == before
            for _ in range(4):
                for _ in range(5):
                    work(shard, random, steps)
                shard.disk.snapshot()
                most_files = max(most_files, len(snapshots(folder)))
    assert most_files > 3


@pytest.mark.usefixtures("all_tables_are_large")
def test_a_renamed_table_takes_no_rows_from_the_segments_of_another(start):
    with start() as first:
        for id in (1, 2):
            first.create(id, rows=1000)
            first.write(id, np.arange(1000), id)
        written(first)
        rename = Rename(table=1, old_name="t1", new_id=9, new_name="other")
        for step in (RenameTable.STEP_BEGIN, RenameTable.STEP_SWITCH):
            first.send(rename_table=RenameTable(step=step, rename=rename))
        written(first)
        first.push(9, [0])
        written(first)
    with start() as second:
        assert second.contents() == first.contents()


def test_the_rows_of_a_failed_snapshot_go_into_the_next(start, monkeypatch):
    with start() as first:
        create_large(first, 1)
        whole = written(first)
        first.push(1, [5])
        with monkeypatch.context() as patch:
            patch.setattr(snapshot, "write_section", lambda *_: 1 / 0)
            assert not first.disk.snapshot()
        first.push(1, [6])
        assert written(first) < whole / 100
    with start() as second:
        assert second.read(1, [4, 5, 6]) == pytest.approx([1, 0, 0], abs=1e-6)


def test_a_purge_leaves_no_segment(start, folder):
    rare = np.full(16, 0.7236415, np.float32)
    with start() as shard:
        create_large(shard, 1, rows=None)
        shard.write(1, [7], rare[0])
        written(shard)
        shard.delete(1, [7])
        written(shard)
        assert names_found(folder, {"row": rare})
        shard.send(purge=pb.Purge())
    with start() as shard:  # It had not been carried out.
        written(shard)
        assert not names_found(folder, {"row": rare})


def test_whole_snapshots_give_the_folder_its_old_version_again(start, folder):
    with start() as shard:
        create_large(shard, 1)
        written(shard)
        shard.push(1, [0])
        written(shard)
    assert versions(folder)["manifest"] == 6
    again = start(whole_snapshots=True)
    again.disk.close()
    assert versions(folder) == {"manifest": 1, "log": 1, "snapshot": 1}
    with start() as last:
        assert last.contents() == shard.contents()


@pytest.mark.parametrize("fault", ["flipped", "missing", "cut", "swapped"])
def test_a_damaged_segment_is_named(start, folder, fault):
    with start() as shard:
        create_large(shard, 1)
        for id in range(3):
            shard.push(1, [id])
            written(shard)
    oldest, middle, _ = snapshots(folder)
    data = bytearray(middle.read_bytes())
    if fault == "missing":
        middle.unlink()
    elif fault == "flipped":
        data[-100] ^= 1
        middle.write_bytes(data)
    else:
        middle.write_bytes(data[:-58] if fault == "cut" else oldest.read_bytes())
    with pytest.raises(embank.DataLoss, match=middle.name):
        start()


def test_a_follower_gets_one_whole_snapshot_of_the_segments(tmp_path):
    ids = np.arange(ROWS)
    with Shards(1, [f"--data-dir={tmp_path}/leader"]) as leader:
        with embank.connect(leader.addresses) as client:
            table = client.create_table("t", dim=16, optimizer=optim.Adagrad(1.0))
            for some in (ids, ids[::100], ids[::150]):
                table.push(some, np.ones((len(some), 16)))
                table.delete(some[:3])
                assert leader.stop(0) == 0
                leader.start(0)
            expected = table.read(ids), table.state(ids)
        assert len(snapshots(tmp_path / "leader")) == 3
        flags = [f"--data-dir={tmp_path}/replica", f"--replica-of={leader.addresses[0]}"]
        with Shards(1, flags) as replica, embank.connect(replica.addresses) as client:
            table = client.table("t")
            np.testing.assert_equal((table.read(ids), table.state(ids)), expected)
            assert metric(replica.metrics_urls, "embank_full_copies_total") == 1
        assert len(snapshots(tmp_path / "replica")) <= 2


def fill_with_segments(shard):
    """What the stored folder was given, with every table counted as large."""
    shard.create(DENSE, rows=200)
    shard.create(PLAIN, rows=None)
    shard.write(PLAIN, np.arange(200), 1.0)
    shard.disk.snapshot()
    shard.push(DENSE, [1, 2])
    shard.delete(PLAIN, [3])
    shard.disk.snapshot()
    shard.push(DENSE, [2])
    shard.write(PLAIN, [500, 501], 2.0)
    shard.disk.snapshot()


def test_a_folder_of_format_version_6_opens(start, folder):
    """Its files hold what `fill_with_segments` made when the format was new. Never write them."""
    shutil.copytree(Path(__file__).with_name("version6") / "segments", folder)
    assert (versions(folder)["manifest"], len(snapshots(folder))) == (6, 3)
    with start() as shard:
        assert shard.read(DENSE, [0, 1, 2]) == [0, -1, -2]
        assert shard.read(PLAIN, [2, 3, 500, 501]) == [1, 0, 2, 2]
        assert shard.state.tables[PLAIN].index.count == 201
