"""The arbiter for members on one machine: a folder, where a rename is the compare-and-swap.

    shard-0/VERSION     an empty marker, whose name is the current version
    shard-0.VERSION     the record of that version, which never changes

A swap writes its record, and then renames the marker from the old version to the new. Of two such
renames only one finds the old name. The first swap renames a whole folder into place, which fails
if one with a marker is there. No lock is taken, so a paused member never holds up the other.
"""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from embank_kernels.errors import Unavailable
from embank_protos.folders import make_folder, sync_folder
from embank_server.arbiters.base import Entry

_LOST_THE_RACE = (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST)
_RETRY_SECONDS = 0.002


class FolderArbiter:
    def __init__(self, folder: Path, shard: int) -> None:
        self._markers = folder.absolute() / f"shard-{shard}"
        self._synced_version = ""
        self.label = f"file://{self._markers}"

    def read(self, timeout: float) -> Entry:
        deadline = time.monotonic() + timeout
        with self._failures_as_unavailable():
            while (entry := self._try_to_read()) is None:
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"the arbiter {self.label} must hold one file, which names a record; "
                        "delete that folder, and the members will write a new record"
                    )
                time.sleep(_RETRY_SECONDS)
            return entry

    def swap(self, version: str, text: str, timeout: float) -> bool:
        successor = secrets.token_hex(12)
        with self._failures_as_unavailable():
            self._write_record(successor, text)
            if version:
                stored = _rename(self._markers / version, self._markers / successor)
            else:
                stored = self._place_first_marker(successor)
            if not stored:
                self._record(successor).unlink(missing_ok=True)
                return False
            self._sync(successor)
            if version:
                self._record(version).unlink(missing_ok=True)
            return True

    def _try_to_read(self) -> Entry | None:
        """The current entry, or `None` if a swap got in the way."""
        try:
            names = os.listdir(self._markers)
        except FileNotFoundError:
            return Entry("", None)
        try:
            if not names:
                # A listing may miss a file that is being renamed, but `rmdir` does not.
                self._markers.rmdir()
                return Entry("", None)
            if len(names) > 1:
                return None
            text = self._record(names[0]).read_bytes().decode(errors="replace")
        except OSError as error:
            if error.errno in _LOST_THE_RACE:
                return None
            raise
        self._sync(names[0])  # The writer may have stopped before it did.
        return Entry(names[0], text)

    def _record(self, version: str) -> Path:
        return self._markers.with_name(f"{self._markers.name}.{version}")

    def _write_record(self, version: str, text: str) -> None:
        make_folder(self._markers.parent)
        with self._record(version).open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self._markers.parent)

    def _place_first_marker(self, version: str) -> bool:
        prepared = self._record(f"{version}.new")
        prepared.mkdir()
        (prepared / version).touch()
        sync_folder(prepared)
        if _rename(prepared, self._markers):
            return True
        (prepared / version).unlink()
        prepared.rmdir()
        return False

    def _sync(self, version: str) -> None:
        if version != self._synced_version:
            sync_folder(self._markers)
            sync_folder(self._markers.parent)
            self._synced_version = version

    @contextlib.contextmanager
    def _failures_as_unavailable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"the arbiter {self.label} cannot be used: {error}") from error


def _rename(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno in _LOST_THE_RACE:
            return False
        raise
    return True
