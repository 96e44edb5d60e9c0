"""Keeping a shard in its data folder: recover, log, and take snapshots when they are due.

A background thread takes a snapshot when the log has grown long, when that would free room that the
disk needs, or when a purge asks for one. A failed one is retried with exponential backoff.

A snapshot's *moment* is one hold of the exclusive lock, in which the shard switches to a new log.
The snapshot is the state just before that log, and is written while changes go on. Then the row
files are synced, the manifest lists the snapshot, and the files that it replaces are removed.

Invariant: until the manifest lists a snapshot, the old files still give the whole state. So a
snapshot may fail or be abandoned at any point.
"""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from embank_kernels.cpu.batched.stashing import compile_stashing
from embank_kernels.errors import Unavailable
from embank_protos.codecs.sites import TARGET_PHASES
from embank_protos.codecs.status import MemberMissing
from embank_protos.folders import sync_folder
from embank_protos.limits import size_text
from embank_server.disk.compaction import Compaction
from embank_server.disk.folder import Folder
from embank_server.disk.frames import FIRST_VERSION, HEAD_BYTES, Frame, FrameWriter
from embank_server.disk.free_space import FreeSpace
from embank_server.disk.increments import Increments
from embank_server.disk.log import Bookmark, DiskLog
from embank_server.disk.recovery import Recovery
from embank_server.disk.row_purge import RowPurge
from embank_server.disk.sections import END, capture, write_section
from embank_server.disk.snapshot import Abandoned, Snapshot
from embank_server.disk.tails import Tails
from embank_server.shard import Shard
from embank_server.state.claims import StillWanted
from embank_server.state.state import State
from embank_server.tables.row_files import RowFiles

_LEAST_LOG_BYTES = 64 << 20
_LOG_TO_SNAPSHOT = 2  # So snapshots add at most half to what the log writes.
_RECORD_BYTES = 4096  # A smaller record is no quicker to replay, so it counts as this much.
_LEAST_GAIN_BYTES = 1 << 20
_POLL_SECONDS = 0.05
# The target of a move would write rows that the next round replaces, and then slow the trainers
# just as they all arrive. So a long log starts no snapshot until it has served for this long.
_SECONDS_AFTER_A_MOVE = 10.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 300.0
_logger = logging.getLogger(__name__)


class Durability:
    """Making one recovers the shard, which then logs its changes until `close`."""

    def __init__(self, shard: Shard, path: Path, stopping: Callable[[], bool]) -> None:
        self._shard = shard
        self._state = shard.state
        self._counts = shard.disk_counts
        self._closing = threading.Event()
        self._stopping = stopping
        self._writing = threading.Lock()  # Held while a snapshot is taken or received.
        self._is_copy_due = False  # A full copy is waiting, so a running snapshot gives up.
        self._put_off_until = 0.0
        self._failure = (0, "")  # The purge that was due when a snapshot last failed, and why.
        self._thread = threading.Thread(target=self._watch, name="embank-snapshot", daemon=True)
        config = shard.state.config
        with _usable(path), contextlib.ExitStack() as on_failure:
            self._folder = Folder(path, config.shard, config.shards)
            on_failure.callback(self._folder.close)
            self._rows = shard.state.row_cache.files = RowFiles(path, self._folder.id)
            on_failure.callback(self._rows.remove_new)
            self._increments = Increments(shard.state, self._folder)
            self._recover()
            on_failure.pop_all()
        self._state.purges.waits.append(self._wait_for_purge)

    @property
    def folder(self) -> Folder:
        return self._folder

    @property
    def logged(self) -> int:
        """The position of the last record, which may not have been applied yet."""
        return self._log.position

    @property
    def is_sound(self) -> bool:
        """False after a failed `apply` or log write. The state may then differ from the log."""
        return not (self._shard.broken or self._log.refusal)

    @property
    def purge_failure(self) -> str:
        """Why the last purge is not done, if its snapshot has failed or its round is stuck."""
        due, failure = self._failure
        return failure if due == self._state.purges.due > self._purged_position else ""

    def start(self) -> None:
        """Take snapshots in the background from now on."""
        self._thread.start()

    def close(self, snapshot: bool = True) -> None:
        """Take a last snapshot, so that the next start has no log to replay."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        self._compaction.close()
        self._closing.clear()
        # The serving clock moves without changes, but only expiry depends on it.
        expiring = any(table.spec.expire_after for table in self._state.all_tables())
        # A crash can leave a log that has the version of a record which it never got.
        raised = self._log.file.head.version > FIRST_VERSION
        must_merge = self._state.config.whole_snapshots and self._folder.manifest.segments
        if snapshot and (self._counts.log_bytes or expiring or raised or must_merge):
            self.snapshot()
        with self._state.changing:
            self._log.refusal = "the shard has stopped"
        self._log.file.close()
        self._folder.close()

    def snapshot(self) -> bool:
        """Take one now. A failure is reported, and loses nothing."""
        started = time.monotonic()
        due = self._state.purges.due
        try:
            with self._writing:
                written = self._take_snapshot()
        except Abandoned:
            return False
        except Exception as error:
            self._failure = (due, str(error))
            self._counts.snapshot_failures += 1
            _logger.error(
                "a snapshot failed, so the log in %s is kept: %s",
                self._folder.path,
                error,
                exc_info=not isinstance(error, OSError),
            )
            return False
        seconds = time.monotonic() - started
        self._counts.last_snapshot_seconds, self._counts.last_snapshot_time = seconds, time.time()
        self._counts.snapshots += 1
        self._counts.snapshot_bytes_written += written
        _logger.info("took a snapshot of %s in %.2f s", size_text(written), seconds)
        return True

    def replace(self, sections: Iterable[Frame], version: int) -> None:
        """Put another member's snapshot in the place of all data, once it is whole and synced.

        No change may be made meanwhile. An error from `sections`, or an `OSError`, leaves the data
        as it was, unless the shard is then `broken`.
        """
        folder = self._folder
        self._is_copy_due = True
        with self._writing:
            self._is_copy_due = False
            with self._snapshot_file(folder.manifest.log_numbers.stop) as file:
                file.raise_version(version)
                for frame in sections:
                    file.append(frame.fields, [frame.payload])
                if file.size == HEAD_BYTES:  # The other has no snapshot, and begins with nothing.
                    for section in (*capture(State(self._state.config, self._state.device)), END):
                        write_section(file, section)
                folder.add_log().close()
                self._shard.broken = True  # Until the state is what the folder holds.
                with self.tails.listing:
                    folder.adopt_snapshot(file, {})
            self._load_copy()

    def purged(self) -> int:
        """The position up to which every purge has been carried out."""
        position = self._state.history.mark.position
        return position if self._state.purges.due <= self._files_begin else self._files_begin

    def name_cluster(self, name: str) -> None:
        """Keep the name from --cluster, which is in no record."""
        if name and not self._folder.manifest.cluster:
            with self._writing:
                self._folder.update(dataclasses.replace(self._folder.manifest, cluster=name))
            self._state.cluster = self._state.cluster or name

    def _load_copy(self) -> None:
        """Replace the state in memory by the snapshot that `replace` has just listed."""
        state = self._state
        with state.changing, state.lock.exclusive:
            self._counts.is_loading_copy = True
            state.clear()
            self._rows.remove(list(self._rows.by_number.values()))  # The copy names none.
            recovery = Recovery(self._shard, self._folder, self._increments, self._stopping)
            recovery.run()
            self._log.switch(recovery.resume_log()).close()
            self._go_on_from(recovery)
        self._counts.is_loading_copy = False
        self._shard.broken = False
        self.tails.remove_unneeded()

    def _go_on_from(self, recovery: Recovery) -> None:
        """Reset what this class knows of the folder to what a recovery has found."""
        position = self._state.history.mark.position
        self._snapshot_bytes = recovery.snapshot_bytes
        self._snapshot_position = position - recovery.records
        # The listed snapshot has carried out every purge up to `_purged_position`. `_files_begin`
        # catches up with that once the files that the snapshot has replaced are gone.
        self._purged_position = 0 if self._state.purges.is_unfinished else self._snapshot_position
        self._files_begin = self._purged_position
        self._row_purge.forget()
        self._counts.log_bytes = recovery.log_bytes
        self._log.begin(Bookmark(self._snapshot_position, self._folder.manifest.snapshot), position)

    def _recover(self) -> None:
        state = self._state
        folder = self._folder
        started = time.monotonic()
        recovery = Recovery(self._shard, folder, self._increments, self._stopping)
        recovery.run()
        folder.remove_unlisted()
        self._rows.remove_unnamed()
        self.name_cluster(state.config.cluster)
        self._room = FreeSpace(folder, state)
        file = recovery.resume_log()
        self._log = DiskLog(file, folder, self._room, self._counts, state.config.fsync)
        self._shard.log = self._log
        self._rows.require_room = self._room.require
        self._rows.spare_bytes = self._room.spare_bytes
        self._row_purge = RowPurge(state, self._room)
        self._compaction = Compaction(state, self._rows, self._room)
        self.tails = Tails(folder, self._log, self._rows)
        self._go_on_from(recovery)
        self._counts.recovery_seconds = time.monotonic() - started
        _logger.info(
            "recovered %d tables from %s in %.2f s, with %d changes from the log",
            len(state.tables),
            folder.path,
            self._counts.recovery_seconds,
            recovery.records,
        )

    def _watch(self) -> None:
        pause = retry_at = 0.0
        while not self._closing.wait(_POLL_SECONDS):
            self._compaction.look()
            if self.tails.kept:
                self._tidy()
            has_new_purge = self._state.purges.due > max(self._purged_position, self._failure[0])
            if time.monotonic() < retry_at and not has_new_purge:
                continue
            if self._is_due() and not self.snapshot():
                pause = min(max(2 * pause, _FIRST_RETRY_SECONDS), _LAST_RETRY_SECONDS)
                retry_at = time.monotonic() + pause
            else:
                pause = 0.0

    def _tidy(self) -> None:
        """Remove the replaced files that followers no longer need."""
        with self._writing, contextlib.suppress(OSError):  # The next snapshot will report it.
            self.tails.tidy(self._room.spare_bytes())
            self._note_removals()

    def _note_removals(self) -> None:
        """Count purges as done once no replaced file is left."""
        if not self.tails.kept:
            sync_folder(self._folder.path)  # Or a power cut could bring purged files back.
            self._files_begin = self._purged_position

    def _wait_for_purge(self, position: int, _: Sequence[str], still_wanted: StillWanted) -> None:
        while self.purged() < position:
            if failure := self.purge_failure:
                raise MemberMissing(f"the snapshot that a purge needs has failed: {failure}")
            if not self.is_sound:
                raise MemberMissing("the shard takes no snapshot until it is restarted")
            time.sleep(_POLL_SECONDS)
            still_wanted()

    def _is_due(self) -> bool:
        """Whether to take a snapshot now."""
        log_bytes = self._counts.log_bytes
        room = self._room
        if self._shard.broken:
            return False
        if self._state.purges.due > self._purged_position and self._row_purge.is_worth_a_round:
            return True
        if not (log_bytes or self._rows.by_number):
            return False
        try:
            spare = room.spare_bytes()
        except OSError:  # The attempt will report it.
            return True
        records = self._state.history.mark.position - self._snapshot_position
        usual = max(_LEAST_LOG_BYTES, _LOG_TO_SNAPSHOT * room.snapshot_bytes)
        if self._state.move.stored.phase in TARGET_PHASES:
            self._put_off_until = time.monotonic() + _SECONDS_AFTER_A_MOVE
        size = max(log_bytes, records * _RECORD_BYTES)
        is_long = size >= (self._state.config.snapshot_after or usual)
        if is_long and time.monotonic() >= self._put_off_until:
            return True
        return self._has_spare_copies(spare) or self._is_disk_short(spare)

    def _has_spare_copies(self, spare_bytes: int) -> bool:
        """Whether rows of disk tables take too much room in dead files, or in a full copy."""
        if not self._rows.by_number:
            return False
        most = 2 * self._room.snapshot_bytes + _LEAST_GAIN_BYTES
        return self._snapshot_bytes > most or self._compaction.wants_snapshot(spare_bytes)

    def _is_disk_short(self, spare_bytes: int) -> bool:
        """Whether a whole snapshot would give back more room than the disk has to spare."""
        gain = self._counts.log_bytes + self._snapshot_bytes - self._room.table_bytes
        return gain > max(spare_bytes, _LEAST_GAIN_BYTES)

    def _take_snapshot(self) -> int:
        """Take a snapshot, and return the bytes written."""
        state = self._state
        folder = self._folder
        self._check_wanted()
        if self._rows.sync_failure:
            raise OSError(self._rows.sync_failure)
        if (due := state.purges.due) > self._purged_position:
            self._row_purge.run_round(self._compaction.wants_snapshot(0), self._check_wanted)
            self._failure = (due, self._row_purge.obstacle)
        if not self._room.fits_snapshot():
            raise OSError(
                f"it needs up to {size_text(self._room.snapshot_bytes)}, but the disk has "
                f"{size_text(folder.free_bytes())} free"
            )
        if state.device.name == "cpu":
            compile_stashing()
        # The files are made first, so that under the lock there is nothing to wait for.
        idle_log = folder.add_log()
        try:
            number = idle_log.head.number
            increment = self._increments.plan(number, self._is_disk_short(self._room.spare_bytes()))
            with self._snapshot_file(number) as file, contextlib.ExitStack() as turn:
                turn.enter_context(state.changing)
                with state.lock.exclusive, state.device.call():
                    self._check_wanted()
                    is_purging = state.purges.due > self._purged_position
                    must_be_whole = is_purging and self._row_purge.is_done
                    state.purges.is_unfinished = is_purging and not must_be_whole
                    dead = self._compaction.close_dead_files()
                    snapshot = Snapshot(state, file, increment.begin(must_be_whole))
                    idle_log = self._log.switch(idle_log)
                    start = self._log.start
                    replaced = self._counts.log_bytes
                snapshot.write(self._check_wanted, let_changes_in=turn.close)
                self._rows.sync()
                with self.tails.listing:
                    folder.adopt_snapshot(file, increment.since)
                    self._increments.adopt(increment)
                    self._log.forget_before(start)
        finally:
            idle_log.close()
        self._snapshot_position = start.position
        if not state.purges.is_unfinished:
            self._purged_position = start.position
        self._snapshot_bytes = file.size + folder.bytes_of_snapshots(folder.manifest.segments)
        with state.changing:
            self._counts.log_bytes -= replaced
        self._rows.remove(dead)
        self.tails.remove_unneeded()
        self._note_removals()
        return file.size

    @contextlib.contextmanager
    def _snapshot_file(self, number: int) -> Iterator[FrameWriter]:
        file = self._room.snapshot = self._folder.start_snapshot(number)
        try:
            yield file
        finally:
            file.close()
            file.path.unlink(missing_ok=True)  # A complete one has another name by now.
            self._room.snapshot = None

    def _check_wanted(self) -> None:
        if self._closing.is_set() or self._is_copy_due or not self.is_sound:
            raise Abandoned


@contextlib.contextmanager
def _usable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot use the data folder {path}: {error}") from None
