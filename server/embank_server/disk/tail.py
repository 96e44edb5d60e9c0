"""Reading a data folder's snapshot and log for a follower, while the shard writes on.

A tail names the oldest files that it still needs, and a snapshot that replaces them leaves them on
the disk until it has moved on. If the disk runs short the tail is cut instead, and its follower
starts again.

Invariant: a tail reads no record beyond the position that the log has published, so it never sees
one that is half written or will be taken back.
"""

import contextlib
import queue
from collections.abc import Iterator

from embank_kernels.errors import Unavailable
from embank_server.disk import frames
from embank_server.disk.folder import Folder
from embank_server.disk.frames import Frame, FrameReader
from embank_server.disk.full_copy import with_rows
from embank_server.disk.log import Bookmark, DiskLog, position_of
from embank_server.disk.segments import ListedSnapshot
from embank_server.tables.row_files import RowFiles


class Tail:
    """One thread reads it. `position` is that of the last record read."""

    def __init__(
        self, folder: Folder, log: DiskLog, rows: RowFiles, start: Bookmark, snapshot: bool
    ) -> None:
        """With `snapshot`, it begins with the listed snapshot, which comes just before `start`."""
        self._folder = folder
        self._log = log
        self.position = start.position
        self.log_number = start.log
        self.snapshot = ListedSnapshot(folder) if snapshot else None
        self._row_files = rows.by_number if snapshot else {}  # They stay open if they are removed.
        self._key = rows.key
        self._reader = self._reader_at(start)
        self._refusal: str | None = None
        self._wakes = queue.SimpleQueue[None]()
        self._is_waiting = False

    def sections(self) -> Iterator[Frame]:
        """The snapshot's frames, with the rows of disk tables in them."""
        assert self.snapshot
        sections = self._frames(self.snapshot)
        if self._row_files:
            sections = with_rows(sections, self._row_files, self._key)
        for frame in sections:
            yield frame
            self.check()
        self.snapshot = None
        self._row_files = {}

    def records(self, last: int) -> Iterator[Frame]:
        """The records up to position `last`, which the log must have published."""
        while self.position < last:
            for frame in self._frames(self._reader):
                if position_of(frame) != self.position + 1:
                    raise frames.damaged(self._reader.path, f"it lacks change {self.position + 1}")
                self.position += 1
                yield frame
                self.check()
                if self.position == last:
                    return
            self._reader = self._folder.read(frames.LOG, self.log_number + 1)
            self.log_number += 1

    def wait(self, seconds: float) -> None:
        """Wait until the log has a record that was not read, for at most so long."""
        self._is_waiting = True
        if self.position >= self._log.position:
            self._leave_finished_log()
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=seconds)
        self._is_waiting = False
        while not self._wakes.empty():
            self._wakes.get()
        self.check()

    def wake(self) -> None:
        if self._is_waiting:
            self._wakes.put(None)

    def cut(self, reason: str) -> None:
        """Make the reader fail with this reason. From any thread."""
        self._refusal = reason
        self.wake()

    def check(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def _leave_finished_log(self) -> None:
        """An idle tail must not keep a log that a snapshot has replaced."""
        start = self._log.start
        if start.log > self.log_number and start.position == self.position:
            self._reader = self._reader_at(start)
            self.log_number = start.log

    def _reader_at(self, start: Bookmark) -> FrameReader:
        reader = self._folder.read(frames.LOG, start.log)
        reader.end = start.offset
        return reader

    def _frames(self, reader: FrameReader | ListedSnapshot) -> Iterator[Frame]:
        try:
            yield from reader
        except OSError as error:
            self.check()  # Its files may be gone.
            raise Unavailable(f"cannot read {reader.path}: {error.strerror}") from None
