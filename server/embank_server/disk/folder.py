"""A data folder: its lock, and the manifest that says whose it is and which files count.

The manifest names one snapshot, any earlier ones that it builds on, and the consecutive logs that
follow it. It is the folder's commit point, and is replaced atomically: written under another name,
synced, and renamed. A snapshot takes these steps:

1. `add_log` creates the next log and lists it. The shard switches to it at the snapshot's moment.
2. `start_snapshot` opens a `.partial` file, which is written while changes go to the new log.
3. `adopt_snapshot` syncs and renames it, and lists it with its segments and the new log alone.
4. `remove_unlisted` removes the older files.

Invariant: a file is on the disk before the manifest lists it, and is removed only after the
manifest has stopped listing it. A crash at any step so leaves a complete history, and at worst some
unlisted files, which the next start removes.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

from embank_kernels.checks import as_integer
from embank_kernels.errors import DataLoss, InvalidArgument, Unavailable
from embank_protos.folders import make_folder, sync_folder
from embank_server.disk import frames
from embank_server.disk.frames import FrameReader, FrameWriter, Head, damaged

_PREFIXES = {frames.LOG: "log", frames.SNAPSHOT: "snapshot"}
_DATA_FILE = re.compile(r"(log|snapshot)-[0-9]{10,}")
_PARTIAL = ".partial"
_MOST_FILES = 2**62


@dataclasses.dataclass(frozen=True)
class Manifest:
    shard: int
    shards: int
    cluster: str = ""  # from --cluster; a name that a client gave is in the log or the snapshot
    snapshot: int = 0  # Snapshot n is the state just before log n. 0 is the empty shard: no file.
    logs: int = 0  # how many, numbered from `snapshot` on
    segments: tuple[int, ...] = ()  # Earlier snapshots, rising, with rows that this one lacks.
    # By the id of each table that it has only part of: the first segment that counts.
    since: dict[int, int] = dataclasses.field(default_factory=dict)

    def segments_for(self, since: dict[int, int]) -> tuple[int, ...]:
        """The segments that the next snapshot needs, if this is its `since`."""
        first = min(since.values(), default=_MOST_FILES)
        return tuple(number for number in (*self.segments, self.snapshot) if number >= first)

    @property
    def log_numbers(self) -> range:
        return range(self.snapshot, self.snapshot + self.logs)


class Folder:
    """Locked until `close` or the end of the process. One thread at a time may change it."""

    def __init__(self, path: Path, shard: int, shards: int) -> None:
        self.path = path
        self._manifest_path = path / "manifest"
        make_folder(path)
        self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self._take_lock()
            self._open(shard, shards)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    def file(self, kind: bytes, number: int) -> Path:
        return self.path / f"{_PREFIXES[kind]}-{number:010d}"

    def bytes_of_snapshots(self, numbers: Collection[int]) -> int:
        return sum(self.file(frames.SNAPSHOT, number).stat().st_size for number in numbers)

    def read(self, kind: bytes, number: int) -> FrameReader:
        reader = FrameReader(self.file(kind, number), kind)
        if (reader.head.folder, reader.head.number) != (self.id, number):
            raise damaged(reader.path, "it comes from another data folder, or had another name")
        return reader

    def add_log(self) -> FrameWriter:
        """Create the next log, sync it, and list it in the manifest."""
        number = self.manifest.log_numbers.stop
        log = FrameWriter(self.file(frames.LOG, number), Head(frames.LOG, self.id, number))
        try:
            log.sync()
            sync_folder(self.path)
            self.update(dataclasses.replace(self.manifest, logs=self.manifest.logs + 1))
        except OSError:
            log.close()
            raise
        return log

    def sync_logs(self) -> None:
        """Sync the listed logs, from any thread. One that has gone is in a synced snapshot."""
        for number in self.manifest.log_numbers:
            with (
                contextlib.suppress(FileNotFoundError),
                self.file(frames.LOG, number).open("r+b", buffering=0) as log,
            ):
                frames.sync_data(log.fileno())

    def start_snapshot(self, number: int) -> FrameWriter:
        """A file for the state just before the log with this number."""
        path = self.file(frames.SNAPSHOT, number).with_suffix(_PARTIAL)
        return FrameWriter(path, Head(frames.SNAPSHOT, self.id, number))

    def adopt_snapshot(self, snapshot: FrameWriter, since: dict[int, int]) -> None:
        """List a finished snapshot, with the last log and the segments that `since` needs."""
        self._publish(snapshot)
        old = self.manifest
        last = old.log_numbers[-1]
        segments = old.segments_for(since)
        self.update(dataclasses.replace(old, snapshot=last, logs=1, segments=segments, since=since))

    def update(self, manifest: Manifest) -> None:
        fields = dataclasses.asdict(manifest)
        version = frames.SIXTH_VERSION
        if not manifest.segments:
            del fields["segments"], fields["since"]
            version = frames.FIRST_VERSION
        text = json.dumps(fields).encode()
        self.write_small(self._manifest_path.name, frames.MANIFEST, text, version)
        self.manifest = manifest

    def write_small(
        self, name: str, kind: bytes, text: bytes, version: int = frames.FIRST_VERSION
    ) -> None:
        """Replace a file of one frame, atomically. One thread at a time for each name."""
        file = FrameWriter(
            (self.path / name).with_suffix(_PARTIAL), Head(kind, self.id, 0, version)
        )
        try:
            file.append(text)
            self._publish(file)
        finally:
            file.close()

    def read_small(self, name: str, kind: bytes) -> bytes | None:
        """What `write_small` wrote, or None if it never did in this folder."""
        if not (self.path / name).exists():
            return None
        reader = FrameReader(self.path / name, kind)
        text = _only_frame(reader)
        return text if reader.head.folder == self.id else None

    def remove_unlisted(self, needed: Collection[Path] = ()) -> list[Path]:
        """Remove unlisted logs and snapshots, except the `needed` ones, which it returns."""
        unlisted = self._unlisted()
        for path in unlisted:
            if path not in needed:
                path.unlink()
        return [path for path in unlisted if path in needed]

    def _publish(self, file: FrameWriter) -> None:
        file.sync()
        file.path.replace(file.path.with_suffix(""))
        sync_folder(self.path)

    def _unlisted(self) -> list[Path]:
        listed = {self.file(frames.LOG, number) for number in self.manifest.log_numbers}
        snapshots = (*self.manifest.segments, self.manifest.snapshot)
        listed.update(self.file(frames.SNAPSHOT, number) for number in snapshots)
        return [
            path
            for path in sorted(self.path.iterdir())
            if _DATA_FILE.fullmatch(path.name.removesuffix(_PARTIAL)) and path not in listed
        ]

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(
                f"the data folder {self.path} is in use by another shard; each needs its own"
            ) from None

    def _open(self, shard: int, shards: int) -> None:
        if not self._manifest_path.exists():
            if any(_DATA_FILE.fullmatch(path.name) for path in self.path.iterdir()):
                raise DataLoss(f"{self._manifest_path} is missing, but the shard's data needs it")
            self.id = secrets.randbits(64)
            self.update(Manifest(shard, shards))
            return
        reader = FrameReader(self._manifest_path, frames.MANIFEST)
        text = _only_frame(reader)
        self.id = reader.head.folder
        self.manifest = _decode_manifest(reader.path, text)
        if (self.manifest.shard, self.manifest.shards) != (shard, shards):
            raise InvalidArgument(
                f"the data folder {self.path} belongs to shard {self.manifest.shard} of "
                f"{self.manifest.shards}, but this is shard {shard} of {shards}; to change the "
                "number of shards, start new ones on empty folders, and run `embank reshard`"
            )
        following = self.file(frames.LOG, self.manifest.log_numbers.stop)
        # A crash in `add_log` may leave an unlisted log, but never one that has records.
        if following.exists() and following.stat().st_size > frames.HEAD_BYTES:
            raise damaged(reader.path, f"it is older than {following.name}")


def _only_frame(reader: FrameReader) -> bytes:
    found = list(reader)
    if len(found) != 1 or reader.torn:
        raise damaged(reader.path, "it has the wrong length")
    return found[0].fields


def _decode_manifest(path: Path, fields: bytes) -> Manifest:
    try:
        manifest = Manifest(**json.loads(fields))
        for name in ("shard", "shards", "snapshot", "logs"):
            as_integer(name, getattr(manifest, name), 0, _MOST_FILES)
        str.encode(manifest.cluster)  # It must be text that protobuf can carry.
        return _with_checked_segments(manifest)
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(path, f"it is not a manifest: {error}") from None


def _with_checked_segments(manifest: Manifest) -> Manifest:
    """Check the segments, and undo what JSON does to them: lists, and keys that are text."""
    last = manifest.snapshot - 1
    segments = tuple(as_integer("a segment", number, 1, last) for number in manifest.segments)
    since = {int(table): number for table, number in dict.items(manifest.since)}
    if list(segments) != sorted(set(segments)) or not set(since.values()) <= set(segments):
        raise ValueError("its segments must rise, and `since` must name some of them")
    return dataclasses.replace(manifest, segments=segments, since=since)
