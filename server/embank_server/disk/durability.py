"""Keeping a shard in its data folder: recover, log, and take snapshots when they are due."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from embank_kernels.errors import Unavailable
from embank_protos.limits import size_text
from embank_server.disk.folder import Folder
from embank_server.disk.frames import FIRST_VERSION, FrameWriter
from embank_server.disk.free_space import FreeSpace
from embank_server.disk.log import DiskLog
from embank_server.disk.recovery import Recovery
from embank_server.disk.snapshot import Abandoned, Snapshot
from embank_server.shard import Shard

_LEAST_LOG_BYTES = 64 << 20
_LOG_TO_SNAPSHOT = 2  # So snapshots add at most half to what the log writes.
_RECORD_BYTES = 4096  # A smaller record is no quicker to replay, so it counts as this much.
_LEAST_GAIN_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 300.0
_logger = logging.getLogger(__name__)


class Durability:
    """Making one recovers the shard, which then logs its changes until `close`."""

    def __init__(self, shard: Shard, path: Path, stopping: Callable[[], bool]) -> None:
        self._shard, self._state, self._counts = shard, shard.state, shard.disk_counts
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="embank-snapshot", daemon=True)
        config = shard.state.config
        with _usable(path), contextlib.ExitStack() as on_failure:
            self._folder = Folder(path, config.shard, config.shards)
            on_failure.callback(self._folder.close)
            self._recover(stopping)
            on_failure.pop_all()

    def start(self) -> None:
        """Take snapshots in the background from now on."""
        self._thread.start()

    def close(self, snapshot: bool = True) -> None:
        """Take a last snapshot, so that the next start has no log to replay."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        self._closing.clear()
        # The serving clock moves without changes, but only expiry depends on it.
        expiring = any(table.spec.expire_after for table in self._state.all_tables())
        # A crash can leave a log that has the version of a record which it never got.
        raised = self._log.file.head.version > FIRST_VERSION
        if snapshot and (self._counts.log_bytes or expiring or raised):
            self.snapshot()
        with self._state.changing:
            self._log.refusal = "the shard has stopped"
        self._log.file.close()
        self._folder.close()

    def snapshot(self) -> bool:
        """Take one now, from one thread at a time. A failure is reported, and loses nothing."""
        started = time.monotonic()
        try:
            self._take_snapshot()
        except Abandoned:
            return False
        except Exception as error:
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
        _logger.info("took a snapshot of %s in %.2f s", size_text(self._snapshot_bytes), seconds)
        return True

    def _recover(self, stopping: Callable[[], bool]) -> None:
        state, folder, started = self._state, self._folder, time.monotonic()
        recovery = Recovery(self._shard, folder, stopping)
        recovery.run()
        folder.remove_unlisted()
        if state.config.cluster and not folder.manifest.cluster:
            folder.update(dataclasses.replace(folder.manifest, cluster=state.config.cluster))
        self._room = FreeSpace(folder, state)
        self._log = DiskLog(recovery.resume_log(), self._room, self._counts, state.config.fsync)
        self._shard.log = self._log
        self._snapshot_bytes = recovery.snapshot_bytes
        self._snapshot_position = state.history.mark.position - recovery.records
        self._counts.log_bytes = recovery.log_bytes
        self._counts.recovery_seconds = time.monotonic() - started
        _logger.info(
            "recovered %d tables from %s in %.2f s, with %d changes from the log",
            *(len(state.tables), folder.path, self._counts.recovery_seconds, recovery.records),
        )

    def _watch(self) -> None:
        pause = _POLL_SECONDS
        while not self._closing.wait(pause):
            if self._is_due() and not self.snapshot():
                pause = min(max(2 * pause, _FIRST_RETRY_SECONDS), _LAST_RETRY_SECONDS)
            else:
                pause = _POLL_SECONDS

    def _is_due(self) -> bool:
        log_bytes, room = self._counts.log_bytes, self._room
        if not log_bytes or self._shard.broken:
            return False
        try:
            spare = room.spare_bytes()
        except OSError:  # The attempt will report it.
            return True
        records = self._state.history.mark.position - self._snapshot_position
        usual = max(_LEAST_LOG_BYTES, _LOG_TO_SNAPSHOT * room.snapshot_bytes)
        if max(log_bytes, records * _RECORD_BYTES) >= (self._state.config.snapshot_after or usual):
            return True
        # On a disk that is filling up, a snapshot is the way to give back the space of the log.
        gain = log_bytes + self._snapshot_bytes - self._state.memory.used
        return gain > max(spare, _LEAST_GAIN_BYTES)

    def _take_snapshot(self) -> None:
        state, folder = self._state, self._folder
        self._check_wanted()
        if not self._room.fits_snapshot():
            raise OSError(
                f"it needs up to {size_text(self._room.snapshot_bytes)}, but the disk has "
                f"{size_text(folder.free_bytes())} free"
            )
        # The files are made first, so that under the lock there is nothing to wait for.
        idle_log = folder.add_log()
        try:
            with self._snapshot_file() as file, contextlib.ExitStack() as turn:
                turn.enter_context(state.changing)
                with state.lock.exclusive, state.device.call():
                    self._check_wanted()
                    snapshot = Snapshot(state, file)
                    idle_log, self._log.file = self._log.file, idle_log
                    position, replaced = state.history.mark.position, self._counts.log_bytes
                snapshot.write(self._check_wanted, let_changes_in=turn.close)
                folder.adopt_snapshot(file)
        finally:
            idle_log.close()
        self._snapshot_position, self._snapshot_bytes = position, file.size
        with state.changing:
            self._counts.log_bytes -= replaced

    @contextlib.contextmanager
    def _snapshot_file(self) -> Iterator[FrameWriter]:
        file = self._room.snapshot = self._folder.start_snapshot()
        try:
            yield file
        finally:
            file.close()
            file.path.unlink(missing_ok=True)  # A complete one has another name by now.
            self._room.snapshot = None

    def _check_wanted(self) -> None:
        # After either fault, the state and the log may disagree, and it is the log that is right.
        if self._closing.is_set() or self._shard.broken or self._log.refusal:
            raise Abandoned


@contextlib.contextmanager
def _usable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot use the data folder {path}: {error}") from None
