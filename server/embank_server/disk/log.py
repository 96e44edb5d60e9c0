"""The log on disk: one frame for each change."""

import logging
import struct
from collections.abc import Callable
from typing import NamedTuple

from embank_kernels.errors import Error, Internal
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import shard_pb2 as pb
from embank_server.disk.folder import Folder
from embank_server.disk.frames import (
    FIFTH_VERSION,
    FIRST_VERSION,
    FOURTH_VERSION,
    HEAD_BYTES,
    HEADER_BYTES,
    SECOND_VERSION,
    SEVENTH_VERSION,
    THIRD_VERSION,
    Frame,
    FrameWriter,
)
from embank_server.disk.free_space import FreeSpace
from embank_server.state.record import DiskCounts, Record
from embank_server.tables.write_errors import write_error

_STAMP = struct.Struct("<QQd")  # epoch, position, time
# Other changes are small, and a user needs them to connect and to drop tables on a full disk.
_NEED_ROOM = ("push", "push_batch", "write", "restore", "receive", "create_table")
_SMALL_DELETE_BYTES = 256 << 10  # A delete with no more payload counts as one of those.
_SINCE_SECOND_VERSION = ("push_batch", "set_many_hyperparameters")
_SINCE_FOURTH_VERSION = ("delete", "purge", "rename_table")
_BOOKMARK_BYTES = 16 << 20
_logger = logging.getLogger(__name__)


class Bookmark(NamedTuple):
    """Where the record after `position` is, unless it went to a later log."""

    position: int
    log: int
    offset: int = HEAD_BYTES


def decode_record(frame: Frame) -> Record:
    epoch, position, time = _STAMP.unpack_from(frame.fields)
    request = pb.ChangeRequest.FromString(frame.fields[_STAMP.size :])
    return Record(epoch, position, time, request, frame.payload)


def position_of(frame: Frame) -> int:
    position: int = _STAMP.unpack_from(frame.fields)[1]
    return position


def version_of(frame: Frame) -> int:
    """The lowest format version that knows this record."""
    request = decode_record(frame).request
    return _version_for(request.WhichOneof("change"), request)


def _version_for(kind: str | None, request: pb.ChangeRequest) -> int:
    """The lowest format version of a log that holds this change."""
    if kind == "create_table" and decode_spec(request.create_table.spec).needs_late_format:
        return SEVENTH_VERSION
    if kind in ("move", "receive"):
        return FIFTH_VERSION
    if kind in _SINCE_FOURTH_VERSION:
        return FOURTH_VERSION
    if kind == "restore":
        return THIRD_VERSION
    has_shards = kind == "create_table" and request.create_table.spec.HasField("shards")
    return SECOND_VERSION if has_shards or kind in _SINCE_SECOND_VERSION else FIRST_VERSION


class DiskLog:
    """Used by one change at a time."""

    def __init__(
        self, file: FrameWriter, folder: Folder, room: FreeSpace, counts: DiskCounts, fsync: bool
    ) -> None:
        self.file = file
        self._folder = folder
        self.refusal: str | None = None  # Why no record can be kept any more.
        self._room = room
        self._counts = counts
        self._fsync = fsync
        self.listeners: tuple[Callable[[], None], ...] = ()  # They hear of each record.
        self.begin(Bookmark(0, file.head.number), 0)

    def begin(self, first: Bookmark, position: int) -> None:
        """Say where the listed logs begin, and the position of their last record."""
        self.position = position
        self.bookmarks = [first]  # In order.
        self._add_bookmark()
        self.start = self.bookmarks[-1]  # Where this process began to write to `file`.

    def switch(self, file: FrameWriter) -> FrameWriter:
        """Go on in a new log, and return the old one."""
        last = self.file
        self.file = file
        self._add_bookmark()
        self.start = self.bookmarks[-1]
        return last

    def forget_before(self, start: Bookmark) -> None:
        """Drop the bookmarks before `start`, whose logs a snapshot has replaced."""
        del self.bookmarks[: self.bookmarks.index(start)]

    def sync_ahead(self) -> None:
        try:
            self._folder.sync_logs()
        except OSError as error:
            raise Internal(f"the shard cannot sync its log: {error.strerror}") from None

    def append(self, record: Record, synced: bool = False) -> None:
        if self.refusal:
            raise Internal(self.refusal)
        stamp = _STAMP.pack(record.epoch, record.position, record.time)
        fields = stamp + record.request.SerializeToString()
        size = HEADER_BYTES + len(fields) + len(record.payload)
        kind = record.request.WhichOneof("change")
        if kind == "create_table":
            self._room.measure()
        free_payload = _SMALL_DELETE_BYTES if kind == "delete" else 0
        if kind in _NEED_ROOM or len(record.payload) > free_payload:
            self._room.require(size)
        start = self.file.size
        try:
            self.file.raise_version(_version_for(kind, record.request))
            self.file.append(fields, [record.payload])
            if self._fsync:
                self.file.sync()
            elif synced:
                self._folder.sync_logs()
        except OSError as error:
            raise self._take_back(start, error) from None
        self._counts.log_bytes += size
        self._counts.log_bytes_written += size
        self.position = record.position
        if self.file.size >= self._next_bookmark:
            self._add_bookmark()
        for listener in self.listeners:
            listener()

    def _add_bookmark(self) -> None:
        self.bookmarks.append(Bookmark(self.position, self.file.head.number, self.file.size))
        self._next_bookmark = self.file.size + _BOOKMARK_BYTES

    def _take_back(self, start: int, error: OSError) -> Error:
        """Remove what was written of a record, which the next one must not follow."""
        problem = f"the shard cannot write to its log in --data-dir: {error.strerror}"
        _logger.error("cannot write to %s: %s", self.file.path, error.strerror)
        try:
            self.file.cut(start)
            if self._fsync:
                self.file.sync()
        except OSError:
            self.refusal = f"{problem}; it takes no more changes until it is restarted"
            return Internal(self.refusal)
        return write_error(problem, error)
