"""The form of every file in a data folder: a head, and then frames, all under checksums.

The head says which kind of file this is, in which version, and of which folder. A frame is a
header, small fields and a large payload. The header holds the two sizes and their content's
checksum, and has a checksum of its own, seeded by the head and the frame's offset. So a damaged
size is never followed, and a frame that is intact but misplaced is noticed.

A file has the lowest version that can express what it holds, so that an older release opens all it
can. Each begins as version 1, and `raise_version` rewrites its head before anything newer goes in.
The seed leaves the version out, so the frames stay valid. The head lies within one sector, which a
disk writes whole or not at all: after any crash it is the old or the new one.

Otherwise files are only appended to, so a crash can leave just the last frame incomplete. The
reader tells that from damage: a frame is torn if the file ends within it, or has only zeros from
its start on.

Invariant: the reader yields only frames whose every byte was verified. It stops quietly only at a
torn end, and raises `DataLoss` for anything else.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from embank_kernels.dtypes import UINT8
from embank_kernels.errors import DataLoss, InvalidArgument

FIRST_VERSION = 1
# Adds tables with `shards`, and the records `push_batch` and `set_many_hyperparameters`.
SECOND_VERSION = 2
THIRD_VERSION = 3  # Adds the record `restore`.
# Adds the records `delete`, `purge` and `rename_table`, and snapshots of tables with holes.
FOURTH_VERSION = 4
# Adds the records `move` and `receive`, and snapshots of a shard in a move, or of a table with more
# positions than its share of `max_rows`.
FIFTH_VERSION = 5
SIXTH_VERSION = 6  # Adds manifests with segments.
SEVENTH_VERSION = 7  # Adds tables with a `storage`, and row files.
LATEST_VERSION = SEVENTH_VERSION
MANIFEST = b"EMBKMAN\n"
LOG = b"EMBKLOG\n"
SNAPSHOT = b"EMBKSNP\n"

_HEAD = struct.Struct("<8sQQQ")  # kind, version, folder, number
_HEADER = struct.Struct("<QQQ")  # size of the fields, size of the payload, checksum of both
_CHECKSUM = struct.Struct("<Q")
HEAD_BYTES = _HEAD.size + _CHECKSUM.size
HEADER_BYTES = _HEADER.size + _CHECKSUM.size
_BLOCK_BYTES = 1 << 20


class Head(NamedTuple):
    kind: bytes
    folder: int  # random for each data folder
    number: int
    version: int = FIRST_VERSION


class Frame(NamedTuple):
    fields: bytes
    payload: memoryview


def damaged(path: Path, problem: str) -> DataLoss:
    return DataLoss(f"{path} is damaged: {problem}. Nothing in the folder has been changed")


@contextlib.contextmanager
def blaming(path: Path, frame_start: int) -> Iterator[None]:
    """Report a refusal of a frame as damage, with the byte to cut at."""
    try:
        yield
    except InvalidArgument as error:
        raise damaged(path, f"the frame at byte {frame_start} is wrong: {error}") from None


def sync_data(file: int) -> None:
    getattr(os, "fdatasync", os.fsync)(file)


def _checksum(data: bytes, seed: int = 0) -> bytes:
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(data, seed % 2**64))


def _encode_head(head: Head) -> bytes:
    fields = _HEAD.pack(head.kind, head.version, head.folder, head.number)
    return fields + _checksum(fields)


def _seed(head: Head) -> int:
    """With its offset added, this seeds a header's checksum, so that a misplaced frame fails it."""
    first = _encode_head(head._replace(version=FIRST_VERSION))
    return int.from_bytes(first[_HEAD.size :], "little")


class FrameWriter:
    """Appends to a file, with no buffer of its own. One thread at a time, except for `sync`."""

    def __init__(self, path: Path, head: Head, size: int | None = None) -> None:
        """Start the file anew. With `size`, truncate it to that size and append from there."""
        self.path = path
        self.head = head
        self.size = size or 0
        self._seed = _seed(head)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            self.cut(self.size)
            if size is None:
                self._write([memoryview(_encode_head(head))])
        except OSError:
            self.close()
            raise

    def append(self, fields: bytes, payload: Sequence[memoryview] = ()) -> None:
        """`payload` is views of bytes. After an `OSError`, part of the frame may be in the file."""
        body = xxhash.xxh3_64(fields)
        for part in payload:
            body.update(part)
        header = _HEADER.pack(len(fields), sum(map(len, payload)), body.intdigest())
        header += _checksum(header, self._seed + self.size)
        self._write([memoryview(header + fields), *payload])

    def raise_version(self, version: int) -> None:
        """Give the file at least this version. It is on the disk before any later frame can be."""
        if version <= self.head.version:
            return
        head = self.head._replace(version=version)
        if os.pwrite(self._file, _encode_head(head), 0) != HEAD_BYTES:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        self.sync()
        self.head = head

    def cut(self, size: int) -> None:
        os.ftruncate(self._file, size)
        self.size = size

    def sync(self) -> None:
        sync_data(self._file)

    def close(self) -> None:
        os.close(self._file)

    def _write(self, parts: list[memoryview]) -> None:
        end = self.size
        for part in parts:
            while part:
                written = os.pwrite(self._file, part, end)
                part = part[written:]
                end += written
        self.size = end


class FrameReader:
    """Raises `DataLoss` for any damage but an incomplete last frame, which sets `torn`."""

    def __init__(self, path: Path, kind: bytes) -> None:
        self.path = path
        self.end = HEAD_BYTES  # of the last whole frame read
        self.torn = False
        try:
            with path.open("rb") as file:
                encoded = file.read(HEAD_BYTES)
        except FileNotFoundError:
            raise DataLoss(f"{path} is missing, but the shard's data needs it") from None
        fields = encoded[: _HEAD.size]
        checksum = encoded[_HEAD.size :]
        if _checksum(fields) != checksum:
            raise damaged(path, f"its first {HEAD_BYTES} bytes fail their checksum")
        found, version, folder, number = _HEAD.unpack(fields)
        if not FIRST_VERSION <= version <= LATEST_VERSION:
            raise InvalidArgument(
                f"{path} has format version {version}, but this embank reads up to "
                f"{LATEST_VERSION}; start the shard with the embank that wrote it, or a later one"
            )
        if found != kind:
            raise damaged(path, "it is another kind of file")
        self.head = Head(kind, folder, number, version)
        self._seed = _seed(self.head)

    def __iter__(self) -> Iterator[Frame]:
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(self.end)
            while len(header := file.read(HEADER_BYTES)) == HEADER_BYTES:
                sizes = header[: _HEADER.size]
                checksum = header[_HEADER.size :]
                if _checksum(sizes, self._seed + self.end) != checksum:
                    # A power cut can leave a file extended, with zeros for the unwritten data.
                    rest = iter(lambda: file.read(_BLOCK_BYTES), b"")
                    if any(header) or any(block.strip(b"\0") for block in rest):
                        raise damaged(
                            self.path, f"the header at byte {self.end} fails its checksum"
                        )
                    break
                fields_size, payload_size, expected = _HEADER.unpack(sizes)
                end = self.end + HEADER_BYTES + fields_size + payload_size
                if end > size:
                    break
                frame = Frame(file.read(fields_size), np.empty(payload_size, UINT8).data)
                file.readinto(frame.payload)
                body = xxhash.xxh3_64(frame.fields)
                body.update(frame.payload)
                if body.intdigest() != expected:
                    raise damaged(self.path, f"the frame at byte {self.end} fails its checksum")
                self.end = end
                yield frame
            self.torn = self.end < size
