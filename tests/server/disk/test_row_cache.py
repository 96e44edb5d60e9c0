"""Tables behind the row cache hold the bits of tables in memory, whatever the cache does."""

import threading

import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from embank_server.disk import snapshot
from embank_server.tables import cached_storage
from embank_server.tables.table import Table
from tests.harness.remnants import names_found
from tests.server.disk import cached_work as work
from tests.server.disk.driving import Driven


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    work.as_if_large(monkeypatch)
    monkeypatch.setattr(cached_storage, "PIECE_BYTES", 1024)


@pytest.fixture
def model(tmp_path, device_name):
    with Driven(tmp_path / "model", device_name) as shard:
        work.create_tables(shard, "memory")
        yield shard


def file_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("rows-*"))


@pytest.mark.parametrize("storage", ["disk", "host"])
def test_restarts_with_other_cache_sizes_keep_every_bit(start, model, storage):
    seeds = iter(range(10**6))
    for life, cache in enumerate([4096, 1, 1 << 20, 300, 20_000, 2000]):
        with start(row_cache=cache) as shard:
            if not life:
                work.create_tables(shard, storage)
            assert work.rows_of(shard) == work.rows_of(model)
            for number in range(50):
                seed = next(seeds)
                work.change(shard, seed)
                work.change(model, seed)
                lines = sum(c.lines * c.line_bytes for _, c in shard.state.row_cache.tables)
                assert lines <= cache
                if number % 20 == 5 + life:
                    work.compact(shard)
                if number % 15 == 2 * life:
                    assert shard.disk.snapshot()
            assert work.rows_of(shard) == work.rows_of(model)


@pytest.mark.parametrize("storage", ["disk", "host"])
def test_changes_spills_and_compaction_during_a_snapshot_stay_out_of_it(
    start, model, monkeypatch, storage
):
    seeds, write_section = iter(range(10**6)), snapshot.write_section

    def change_both(shard):
        seed = next(seeds)
        work.change(shard, seed)
        work.change(model, seed)

    def write_and_change(file, section):
        write_section(file, section)
        if section.kind == "rows" and not busy.locked():
            with busy:
                change_both(shard)
                work.compact(shard)

    busy = threading.Lock()
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(snapshot, "write_section", write_and_change)
    for life in range(3):
        with start(row_cache=6000) as shard:
            if not life:
                work.create_tables(shard, storage)
            assert work.rows_of(shard) == work.rows_of(model)
            for _ in range(2):
                for _ in range(15):
                    change_both(shard)
                assert shard.disk.snapshot()
    with start(row_cache=6000) as shard:
        assert work.rows_of(shard) == work.rows_of(model)


@pytest.mark.parametrize("storage", ["disk", "host"])
def test_a_row_that_changes_while_it_is_fetched_does_not_come_back_stale(start, storage):
    with start(row_cache=2 * 27) as shard:  # Two lines.
        shard.create(1, storage=storage)
        if not (cache := shard.state.tables[1].cache):
            pytest.skip("a host table on a CPU is in memory")
        for id in range(4):
            shard.push(1, [id])
        fetched = cache.fetch(np.array([0, 1, 7]))
        shard.delete(1, [1])
        for id in (0, 7, 2, 3, 4, 5, 6):
            shard.push(1, [id])
        with shard.state.device.call():
            cache.admit(fetched, shard.state.lock.exclusive)
        assert shard.read(1, [0, 1, 7]) == [-2, 0, -1]


def test_rows_that_were_never_written_take_no_disk_and_no_time(start, folder):
    with start(row_cache=4096, memory_limit=64 << 20) as shard:
        shard.create(1, rows=2_000_000, dim=65_536, storage="disk")  # 488 GiB.
        shard.push(1, [1_999_999])
        assert shard.read(1, [5, 1_999_999]) == [0, -1]
        assert file_bytes(folder) == 4 * 65_536 + 16


def test_files_stay_under_three_times_the_table_and_go_with_it(start, folder):
    rng, row_bytes = np.random.default_rng(0), 4 * 64
    with start(row_cache=100 * row_bytes) as shard:
        shard.create(1, rows=1000, dim=64, storage="disk")
        for _ in range(300):
            shard.push(1, rng.integers(1000, size=50))
            work.compact(shard)
            if shard.disk._is_due():
                assert shard.disk.snapshot()
            assert file_bytes(folder) < 3 * 1000 * row_bytes
        assert shard.state.tables[1].backing.traffic.compacted_bytes > 0
        shard.drop(1)
        assert shard.disk._is_due()
        assert shard.disk.snapshot()
        assert not list(folder.glob("rows-*"))


@pytest.mark.parametrize("rows", [300, None])
def test_a_purge_leaves_no_copy_of_a_deleted_row(start, folder, rows):
    versions = [np.float32(1234.5678 + number) for number in range(3)]
    rare = {value: np.full(2, value) for value in versions}
    with start(row_cache=1000) as shard:
        shard.create(1, rows=rows, storage="disk")
        for value in versions:
            shard.write(1, [7], value)
            shard.write(1, np.arange(100, 300), 1.0)
            assert shard.disk.snapshot()
            assert value in names_found(folder, rare)
        shard.delete(1, [7])
        shard.send(purge=pb.Purge())
        assert shard.disk.snapshot()
        assert not names_found(folder, rare)
    with start() as shard:
        assert shard.read(1, [7, 100, 299]) == [0, 1, 1]


def test_a_purge_that_comes_as_a_snapshot_begins_is_not_taken_for_done(start, monkeypatch):
    def purge_and_add_log():
        shard.send(purge=pb.Purge())
        return add_log()

    with start(row_cache=100) as shard:
        shard.create(1, storage="disk")
        shard.push(1, np.arange(8))
        add_log = shard.disk.folder.add_log
        with monkeypatch.context() as patch:
            patch.setattr(shard.disk.folder, "add_log", purge_and_add_log)
            assert shard.disk.snapshot()
        assert shard.disk.purged() < shard.state.purges.due
        assert shard.disk.snapshot()
        assert shard.disk.purged() == shard.state.purges.due


def test_small_tables_get_all_that_they_need_and_large_ones_share_the_rest(start):
    with start(row_cache=27 * 1000) as shard:
        for id, rows in enumerate([10_000, 100, 50_000], 1):
            shard.create(id, rows=rows, storage="disk")
            shard.push(id, np.arange(min(rows, 900)))
        assert [cache.lines for _, cache in shard.state.row_cache.tables] == [450, 100, 450]
        assert [shard.read(id, [99]) for id in (1, 2, 3)] == [[-1]] * 3


def test_the_cache_counts_against_the_memory_limit_only_while_a_table_uses_it(start):
    with start(row_cache=6000, memory_limit=10_000) as shard:
        shard.create(1, rows=600)
        with pytest.raises(embank.ResourceExhausted, match=r"the row cache \(--row-cache\)"):
            shard.create(2, storage="disk")
        shard.drop(1)
        shard.create(3, rows=100, storage="disk")
        shard.create(4, rows=100, storage="disk")
        assert shard.state.memory.used == 6000 + 200 * 12
        shard.drop(3)
        shard.drop(4)
        assert shard.state.memory.used == 0


def test_a_table_is_refused_if_the_caches_memory_is_taken_while_it_is_made(start, monkeypatch):
    def allocate_late(table, *arguments, **options):
        shard.state.drop(1)
        shard.state.memory.reserved += 5000
        allocate(table, *arguments, **options)

    allocate = Table.allocate
    with start(row_cache=6000, memory_limit=10_000) as shard:
        shard.create(1, storage="disk")
        monkeypatch.setattr(Table, "allocate", allocate_late)
        with pytest.raises(embank.ResourceExhausted, match="with the row cache"):
            shard.create(2, storage="disk")


def test_host_tables_are_bounded_by_the_hosts_memory(start, device_name):
    if device_name == "cpu":
        pytest.skip("a host table on a CPU is in memory")
    with start(row_cache=1000) as shard:
        shard.state.row_cache.host_limit = 8 * 100
        with pytest.raises(embank.ResourceExhausted, match="of the host's memory"):
            shard.create(1, rows=101, storage="host")
        shard.create(2, rows=None, storage="host")
        shard.push(2, np.arange(100))
        with pytest.raises(embank.ResourceExhausted, match="of the host's memory"):
            shard.push(2, [0, 100])
        assert shard.read(2, [0, 100]) == [-1, 0]
