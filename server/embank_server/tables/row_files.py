"""The files in which a shard's disk tables keep their rows, and when each may go.

A *row file* belongs to one table, and is only appended to. It has no head and no frames: a row's
*address* is the file's number and the row's number in it. Snapshots hold addresses in the place of
rows, so the files that count are those that the listed snapshot names.

Invariants:

1. What a listed snapshot names is on the disk, and never changes. A snapshot syncs the files before
   it is listed, and a file that was there at the start is not written again.
2. A file is removed only once a snapshot is listed at whose moment no table had a row in it.
3. An address is never given out twice while the process lives.
"""

import contextlib
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Collection
from pathlib import Path

from embank_kernels.dtypes import UINT8, Array
from embank_kernels.errors import DataLoss
from embank_protos.folders import sync_folder
from embank_server.tables.backing import Room

NUMBER_SHIFT = 32  # An address is `number << NUMBER_SHIFT | row`.
_NAME = re.compile(r"rows-([0-9]{10})")
_logger = logging.getLogger(__name__)


class RowFile:
    """An open row file. It closes when it is collected, so a reader outlasts its removal."""

    def __init__(self, path: Path, number: int, is_new: bool) -> None:
        self.path = path
        self.number = number
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL if is_new else os.O_RDWR
        self.descriptor = os.open(path, flags, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.bytes = self.synced_bytes = os.fstat(self.descriptor).st_size
        self.live_bytes = 0  # Of the rows whose addresses a table has.
        self.is_new = is_new  # Whether this process has made it.
        self.is_open = is_new  # Whether rows may still be added.
        self.is_damaged = False

    def append(self, rows: Array) -> None:
        """Add stored rows at the end. After an `OSError`, none of them counts."""
        rest = rows.reshape(-1).view(UINT8).data
        offset = self.bytes
        try:
            while rest:
                written = os.pwrite(self.descriptor, rest, offset)
                rest = rest[written:]
                offset = offset + written
        except OSError:
            try:
                os.ftruncate(self.descriptor, self.bytes)
            except OSError:  # What is left counts as dead rows, which a purge must see.
                self.bytes = offset
                self.is_open = False
            raise
        self.bytes = offset

    def damaged(self, problem: str) -> DataLoss:
        """Mark the file as damaged, log that once, and return the error to raise."""
        if not self.is_damaged:
            _logger.error("%s is damaged: %s", self.path, problem)
        self.is_damaged = True
        return DataLoss(f"{self.path} is damaged: {problem}")


class RowFiles:
    """The row files of one data folder. Thread-safe."""

    def __init__(self, folder: Path, key: int) -> None:
        """`key` seeds each row's checksum, so that another folder's file is refused."""
        self.key = key % 2**63
        # After recovery, these two are `FreeSpace.require` and `FreeSpace.spare_bytes`.
        self.require_room: Callable[[int, Room], None] = lambda size, room: None
        self.spare_bytes: Callable[[], int] = lambda: 0
        self.by_number: dict[int, RowFile] = {}  # It is replaced, never changed.
        self.sync_failure = ""
        self._folder = folder
        self._lock = threading.Lock()
        self._last_number = max(self._on_disk(), default=0)

    def create(self) -> RowFile:
        with self._lock:
            self._last_number += 1
            return self._add(self._last_number, is_new=True)

    def open(self, number: int) -> RowFile:
        """Open a file that a snapshot names. Only one table may have rows in it."""
        with self._lock:
            if number in self.by_number:
                raise self.by_number[number].damaged("the snapshot gives it to two tables")
            try:
                return self._add(number, is_new=False)
            except FileNotFoundError:
                path = self._path(number)
                raise DataLoss(f"{path} is missing, but the shard's data needs it") from None

    def sync(self) -> None:
        """Sync all that has been appended, and the folder's entries. A failure is permanent."""
        if self.sync_failure:
            raise OSError(self.sync_failure)
        files = self.by_number.values()
        for file in files:
            if (size := file.bytes) > file.synced_bytes:
                try:
                    getattr(os, "fdatasync", os.fsync)(file.descriptor)
                except OSError as error:
                    # The system may have dropped the pages, and would let a second sync succeed.
                    self.sync_failure = (
                        f"{file.path} could not be synced ({error.strerror}), so the shard takes "
                        "no snapshot until it is restarted"
                    )
                    raise OSError(self.sync_failure) from None
                file.synced_bytes = size
        if files:
            sync_folder(self._folder)

    def remove(self, files: Collection[RowFile]) -> None:
        for file in files:
            file.path.unlink(missing_ok=True)
            with self._lock:
                self.by_number = {n: kept for n, kept in self.by_number.items() if kept is not file}

    def remove_unnamed(self) -> None:
        """Remove the files that no snapshot names, once recovery has opened those that one does."""
        for number in self._on_disk() - self.by_number.keys():
            self._path(number).unlink()

    def remove_new(self) -> None:
        """Remove the files that this process has made, after its recovery has failed."""
        with contextlib.suppress(OSError):
            self.remove([file for file in self.by_number.values() if file.is_new])

    def _add(self, number: int, is_new: bool) -> RowFile:
        file = RowFile(self._path(number), number, is_new)
        self.by_number = {**self.by_number, number: file}
        return file

    def _path(self, number: int) -> Path:
        return self._folder / f"rows-{number:010d}"

    def _on_disk(self) -> set[int]:
        names = (_NAME.fullmatch(path.name) for path in self._folder.iterdir())
        return {int(name[1]) for name in names if name}
