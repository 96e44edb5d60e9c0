"""Bringing a shard back: load its snapshot, and then replay its logs.

A record is replayed by the code that first applied it, with the time that the log holds in place of
the clock. A change depends only on the state, the request and that time, so replay rebuilds the
same rows, the same evictions and the same client numbers.

Invariant: the records' positions rise by one, from the snapshot's and across all logs. A gap, a
failed checksum, a frame that makes no sense or an incomplete snapshot stops the start. Only a torn
last record is dropped, because its change was never acknowledged.

`run` changes no file that counts, so a recovery that fails or is interrupted can be repeated. It
writes only row files that no snapshot names. `resume_log` makes the first other write.
"""

import contextlib
import dataclasses
import logging
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from embank_kernels.errors import Error, InvalidArgument, ResourceExhausted, about
from embank_server.disk import frames
from embank_server.disk.folder import Folder
from embank_server.disk.frames import Frame, FrameReader, FrameWriter, damaged
from embank_server.disk.increments import Increments
from embank_server.disk.log import decode_record
from embank_server.disk.section_checks import SectionChecks, check_time
from embank_server.disk.sections import END, restore
from embank_server.disk.segments import ListedSnapshot
from embank_server.shard import Shard
from embank_server.state.record import Record
from embank_server.tables.backing import Room

_NO_LIMIT = 2**63
_LEAST_FREE_BYTES = 4 << 20
_logger = logging.getLogger(__name__)


class Interrupted(Exception):
    """The shard was told to stop before it had recovered."""


class Recovery:
    def __init__(
        self, shard: Shard, folder: Folder, increments: Increments, stopping: Callable[[], bool]
    ) -> None:
        self._increments = increments
        self._shard = shard
        self._state = shard.state
        self._folder = folder
        self._stopping = stopping
        self._logs: list[FrameReader] = []
        self._served = 0.0  # The serving clock, in seconds, at the last change or snapshot.
        self.snapshot_bytes = self.log_bytes = self.records = 0

    def run(self) -> None:
        state = self._state
        manifest = self._folder.manifest
        config = self._state.config
        # What was accepted once is applied again, whatever the flags say now.
        state.config = dataclasses.replace(config, max_call_bytes=_NO_LIMIT)
        state.cluster = manifest.cluster
        self._logs = [self._folder.read(frames.LOG, number) for number in manifest.log_numbers]
        with self._using_any_room():
            if manifest.snapshot:
                self._load(ListedSnapshot(self._folder))
            self._increments.resume()
            for log in self._logs:
                self._replay(log)
        if config.cluster and state.cluster not in ("", config.cluster):
            raise InvalidArgument(
                f"the data folder {self._folder.path} belongs to cluster {state.cluster!r}, but "
                f"--cluster is {config.cluster!r}"
            )
        state.config = config
        state.cluster = state.cluster or config.cluster
        state.forget_counts()
        state.start_clock(self._served)

    def resume_log(self) -> FrameWriter:
        """After `run`: drop an incomplete last record, and open the log for the next one."""
        file = None
        for log in self._logs:
            if file:
                file.close()
            if log.torn:
                _logger.warning("%s ends in an incomplete record, which is dropped", log.path)
            file = FrameWriter(log.path, log.head, log.end)
            if self._state.config.fsync:  # The last process may have died before it synced.
                file.sync()
        return file or self._folder.add_log()

    def _load(self, snapshot: ListedSnapshot) -> None:
        checks = SectionChecks(self._state, snapshot.bytes, snapshot.version)
        complete = False
        for frame in snapshot:
            with snapshot.blaming():
                section = checks.section_of(frame)
            with self._step(snapshot.path):
                restore(self._state, section)
            if section.kind == "shard":
                self._served = section.values["time"]
            complete = section.kind == END.kind
        if not complete:
            raise snapshot.broken_off()
        try:
            checks.check_indexes()
        except InvalidArgument as error:
            raise damaged(snapshot.path, str(error)) from None
        self.snapshot_bytes = snapshot.bytes

    @contextlib.contextmanager
    def _using_any_room(self) -> Iterator[None]:
        """Let recovery write rows into the disk's reserved room.

        If the disk runs short, the row files that the snapshot does not name are removed early. By
        then all that it names are open: a snapshot writes rows only if it is a full copy, and that
        is the oldest of the listed ones, which is read last.
        """
        files = self._state.row_cache.files
        assert files

        def make_room(size: int, _: Room) -> None:
            if self._folder.free_bytes() < size + _LEAST_FREE_BYTES:
                files.remove_unnamed()

        usual = files.require_room
        files.require_room = make_room
        try:
            yield
        finally:
            files.require_room = usual

    def _replay(self, log: FrameReader) -> None:
        for frame in log:
            start = log.end - frames.HEADER_BYTES - len(frame.fields) - len(frame.payload)
            with frames.blaming(log.path, start):
                record = checked_record(frame)
            due = self._state.history.mark.position + 1
            if record.position != due:
                raise damaged(
                    self._cut_short_before(log).path,
                    f"change {due} is missing, since {log.path.name} goes on at {record.position}",
                )
            with self._step(log.path):
                self._shard.replay(record)
            self._served = record.time
            self.records += 1
        self.log_bytes += log.end - frames.HEAD_BYTES

    def _cut_short_before(self, log: FrameReader) -> FrameReader:
        """The log to blame for a gap: the last earlier one with records, or else the first."""
        for earlier in reversed(self._logs[: self._logs.index(log)]):
            if earlier.end > frames.HEAD_BYTES:
                return earlier
        return self._logs[0]

    @contextlib.contextmanager
    def _step(self, path: Path) -> Iterator[None]:
        """Bracket one section or record: stop if asked to, and name the file in any error."""
        if self._stopping():
            raise Interrupted
        try:
            yield
        except ResourceExhausted as error:
            raise about(f"the data in {self._folder.path} does not fit", error) from None
        except Error as error:
            raise about(f"{path} cannot be applied", error) from None


def checked_record(frame: Frame) -> Record:
    """Decode a frame of the log. The request in it is checked when it is replayed."""
    try:
        record = decode_record(frame)
    except (struct.error, DecodeError):
        raise InvalidArgument("its fields are not a mark, a time and a ChangeRequest") from None
    check_time("its time", record.time)
    return record
