"""The tails of one data folder, and the replaced files that are kept for them."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from embank_server.disk import frames
from embank_server.disk.folder import Folder
from embank_server.disk.log import DiskLog
from embank_server.disk.tail import Tail
from embank_server.tables.row_files import RowFiles

_LEAST_SPARE_BYTES = 64 << 20


class Tails:
    """Thread-safe. Whoever changes which files the manifest lists holds `listing`."""

    def __init__(self, folder: Folder, log: DiskLog, rows: RowFiles) -> None:
        self._rows = rows
        self._folder = folder
        self._log = log
        self._open: tuple[Tail, ...] = ()
        self.listing = threading.RLock()
        self.kept: list[Path] = []  # No longer listed, and still on the disk.

    @contextlib.contextmanager
    def open(self, position: int | None) -> Iterator[Tail]:
        """A tail from at or before `position`, or from the snapshot if no log goes back so far."""
        with self.listing:
            bookmarks = self._log.bookmarks
            start = bookmarks[0]
            needs_snapshot = position is None or position < start.position
            if position is not None and not needs_snapshot:
                start = max(mark for mark in bookmarks if mark.position <= position)
            has_snapshot = needs_snapshot and self._folder.manifest.snapshot > 0
            tail = Tail(self._folder, self._log, self._rows, start, has_snapshot)
            self._set(*self._open, tail)
        try:
            yield tail
        finally:
            with self.listing:
                self._set(*(other for other in self._open if other is not tail))

    def needed(self) -> set[Path]:
        """The files that a tail is yet to read, listed or not."""
        folder = self._folder
        paths = set()
        for tail in self._open:
            if snapshot := tail.snapshot:
                paths.update(snapshot.paths)
            numbers = range(tail.log_number, folder.manifest.log_numbers.stop)
            paths.update(folder.file(frames.LOG, number) for number in numbers)
        return paths

    def remove_unneeded(self) -> None:
        with self.listing:
            self.kept = self._folder.remove_unlisted(self.needed())

    def tidy(self, spare_bytes: int) -> None:
        """Remove the kept files that tails have left, or all of them if the disk is short."""
        with self.listing:
            if spare_bytes < _LEAST_SPARE_BYTES:
                self.cut_behind(
                    "the leader's disk has no room for the files that it is yet to read"
                )
            self.remove_unneeded()

    def cut_behind(self, reason: str) -> None:
        """Cut the tails that need kept files."""
        with self.listing:
            first = self._folder.manifest.snapshot
            for tail in self._open:
                if tail.log_number < first:
                    tail.cut(reason)
            self._set(*(tail for tail in self._open if tail.log_number >= first))

    def _set(self, *tails: Tail) -> None:
        self._open = tails
        self._log.listeners = tuple(tail.wake for tail in tails)
