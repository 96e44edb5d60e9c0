"""What a restarted shard holds, and which folders it refuses."""

import shutil
from pathlib import Path

import pytest

import embank
from embank_server.disk import frames
from embank_server.tables.counts import Counts
from tests.server.disk import driving
from tests.server.disk.driving import DENSE, check_went_on, fill, go_on


@pytest.fixture(params=["log", "snapshot"])
def keep(request):
    """Leaves a shard's state in the log alone, or in a snapshot alone."""

    def keep(shard):
        assert request.param == "log" or shard.disk.snapshot()

    return keep


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_shard_comes_back_with_all_that_it_held(start, keep):
    with start() as first:
        fill(first)
        keep(first)
    with start() as second:
        assert second.contents() == first.contents()
        go_on(second)
        check_went_on(second)
    with start() as third:
        assert third.contents() == second.contents()


def test_a_push_sent_again_after_a_restart_is_not_applied_again(start, keep):
    with start() as first:
        first.create(1)
        first.push(1, [0])
        keep(first)
    with start() as second:
        second.client, second.number = first.client, first.number - 1
        assert second.push(1, [0])
        assert second.read(1, [0]) == [-1]


def test_the_serving_clock_goes_on_from_where_it_was(start, keep):
    with start() as first:
        first.state.start_clock(5000.0)
        first.create(1)
        keep(first)
    with start() as second:
        assert 5000 <= second.state.now() < 5300


def test_recovery_counts_nothing_into_metrics(start):
    with start() as first:
        fill(first)
    with start() as second:
        for table in second.state.all_tables():
            assert (table.counts, table.stats.recent()) == (Counts(), None)
        assert second.counts.log_bytes_written == 0
        assert second.counts.log_bytes == first.counts.log_bytes_written > 0


def test_lower_limits_on_calls_and_clients_do_not_change_what_is_replayed(start, keep):
    with start() as first:
        fill(first)
        keep(first)
    with start(max_call_bytes=1, max_clients=1) as second:
        assert second.contents()["tables"] == first.contents()["tables"]
        assert list(second.state.clients.last) == [first.client]
        with pytest.raises(embank.ResourceExhausted, match="--max-call-bytes"):
            second.push(DENSE, [0])


def test_too_low_a_memory_limit_stops_the_start_and_loses_nothing(start, keep):
    with start() as first:
        first.create(1, rows=100_000)
        keep(first)
    with pytest.raises(embank.ResourceExhausted, match=r'does not fit.*"t1".*--memory-limit'):
        start(memory_limit=100_000)
    with start() as second:
        assert second.contents() == first.contents()


def test_a_folder_in_use_is_refused(start):
    with start(), pytest.raises(embank.Unavailable, match="in use by another shard"):
        start()


@pytest.mark.parametrize(("shard", "shards"), [(0, 2), (1, 3)])
def test_a_folder_of_another_shard_number_or_count_is_refused(start, shard, shards):
    with start(shard=1, shards=2):
        pass
    with pytest.raises(embank.InvalidArgument, match="belongs to shard 1 of 2"):
        start(shard=shard, shards=shards)


@pytest.mark.parametrize(
    ("by_flag", "by_client"), [("blue", ""), ("", "blue")], ids=["flag", "client"]
)
def test_a_folder_keeps_its_cluster(start, keep, by_flag, by_client):
    with start(cluster=by_flag) as first:
        first.register(by_client)
        keep(first)
    with pytest.raises(embank.InvalidArgument, match="belongs to cluster 'blue'"):
        start(cluster="green")
    with start() as second:
        assert second.state.cluster == "blue"


def test_a_path_that_is_no_folder_is_refused(start, folder):
    folder.write_text("notes")
    with pytest.raises(embank.Unavailable, match="cannot use the data folder"):
        start()


def test_other_files_in_the_folder_are_left_alone(start, folder):
    (folder / "lost+found").mkdir(parents=True)
    (folder / "log-book").write_text("notes")
    with start() as shard:
        shard.create(1)
        assert shard.disk.snapshot()
    assert {"lost+found", "log-book"} <= {path.name for path in folder.iterdir()}


def test_a_last_record_cut_anywhere_is_dropped(start, folder):
    with start() as shard:
        shard.create(1, optimizer=None)
        shard.write(1, [0], 1.0)
        (log,) = folder.glob("log-*")
        whole = log.stat().st_size
        shard.write(1, [0], 2.0)
    data = log.read_bytes()
    for size in range(whole, len(data)):
        log.write_bytes(data[:size])
        with start() as shard:
            assert shard.read(1, [0]) == [1]
            shard.write(1, [1], 3.0)
    with start() as shard:
        assert shard.read(1, [0, 1]) == [1, 3]


def test_zeros_after_the_last_record_are_dropped(start, folder):
    with start() as first:
        first.create(1)
    with next(folder.glob("log-*")).open("ab") as log:
        log.write(bytes(5000))
    with start() as second:
        assert second.contents() == first.contents()


@pytest.fixture
def every_file(start, folder):
    """A manifest, a snapshot and two logs, as a kill in the next snapshot leaves them."""
    with start() as shard:
        shard.create(1, rows=2, optimizer=None)
        assert shard.disk.snapshot()
        shard.write(1, [0], 1.0)
        shard.disk._log.file.close()
        shard.disk._log.file = shard.disk._folder.add_log()
        shard.write(1, [1], 2.0)
    with start() as shard:
        assert shard.read(1, [0, 1]) == [1, 2]


MANIFEST, SNAPSHOT = "manifest", "snapshot-0000000001"
FIRST_LOG, LAST_LOG = "log-0000000001", "log-0000000002"


@pytest.mark.usefixtures("every_file")
class TestDamage:
    def refused(self, start, folder, name):
        before = files(folder)
        with pytest.raises(embank.DataLoss, match=f"^{folder / name} is"):
            start()
        assert files(folder) == before

    @pytest.mark.parametrize("name", [MANIFEST, SNAPSHOT, FIRST_LOG, LAST_LOG])
    def test_a_flipped_bit_in_any_byte_stops_the_start(self, start, folder, name):
        data = (folder / name).read_bytes()
        for place in range(len(data)):
            flipped = bytearray(data)
            flipped[place] ^= 1 << place % 8
            (folder / name).write_bytes(flipped)
            self.refused(start, folder, name)

    @pytest.mark.parametrize("name", [MANIFEST, SNAPSHOT, FIRST_LOG])
    def test_a_file_cut_anywhere_stops_the_start(self, start, folder, name):
        data = (folder / name).read_bytes()
        for size in range(len(data)):
            (folder / name).write_bytes(data[:size])
            self.refused(start, folder, name)

    @pytest.mark.parametrize("name", [MANIFEST, SNAPSHOT, FIRST_LOG, LAST_LOG])
    def test_a_missing_file_stops_the_start(self, start, folder, name):
        (folder / name).unlink()
        self.refused(start, folder, name)

    def test_a_file_under_another_name_stops_the_start(self, start, folder):
        shutil.copy(folder / FIRST_LOG, folder / LAST_LOG)
        self.refused(start, folder, LAST_LOG)

    def test_a_file_from_another_folder_stops_the_start(self, start, folder, tmp_path):
        with driving.Driven(tmp_path / "other") as other:
            assert other.disk.snapshot()
        shutil.copy(tmp_path / "other" / SNAPSHOT, folder)
        self.refused(start, folder, SNAPSHOT)

    def test_logs_cut_back_to_before_the_damage_start_again(self, start, folder):
        for name in (FIRST_LOG, LAST_LOG):
            (folder / name).write_bytes((folder / name).read_bytes()[: frames.HEAD_BYTES])
        with start() as shard:
            assert shard.read(1, [0, 1]) == [0, 0]


def test_a_later_format_is_refused_by_its_version(start, folder):
    folder.mkdir()
    later = frames.LATEST_VERSION + 1
    frames.FrameWriter(folder / "manifest", frames.Head(frames.MANIFEST, 1, 0, later)).close()
    with pytest.raises(embank.InvalidArgument, match=f"manifest has format version {later}"):
        start()


@pytest.mark.parametrize("name", ["log", "snapshot"])
def test_folders_of_format_version_1_open(start, folder, name):
    """These files hold what `fill` made when the format was new. Never write them again."""
    shutil.copytree(Path(__file__).with_name("version1") / name, folder)
    with start() as shard:
        go_on(shard)
        check_went_on(shard)
