"""A checkpoint's folder, and how a save replaces the checkpoint atomically.

The manifest lists a checkpoint's files, and files that it does not list mean nothing. A save:

1. writes and syncs its files, the new manifest too, under names with a new random token;
2. syncs the folder, renames the manifest over the old one, and syncs the folder again;
3. removes the files of other tokens, unless a load is reading the folder.

The rename is the commit point. Invariant: at any moment, also after a crash, every file that the
manifest lists is whole and on the disk. No file is changed after it is written, and what a killed
save leaves behind is removed by the next one.
"""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

import xxhash

from embank.files.atomic import file_errors, new_file
from embank.files.checkpoint import locks
from embank.files.checkpoint.manifest import (
    FILE_NAME,
    Manifest,
    SavedFile,
    checksum,
    damaged,
    decode_manifest,
    encode_manifest,
)
from embank_kernels.errors import DataLoss, NotFound
from embank_protos.folders import make_folder, sync_folder

MANIFEST = "manifest.embank.json"


class Draft:
    """The files of a save, which are no part of the checkpoint until `publish`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token = secrets.token_hex(8)
        self._names: list[str] = []
        self._published = False

    def add(self, suffix: str, *parts: bytes | memoryview) -> SavedFile:
        name = f"embank-{self._token}-{len(self._names):06}.{suffix}"
        digest = xxhash.xxh3_64()
        self._names.append(name)
        with file_errors("write", self._folder / name), new_file(self._folder / name) as file:
            for part in parts:
                digest.update(part)
                file.write(part)
        return SavedFile(name, sum(map(len, parts)), digest.hexdigest())

    def take_back(self, files: list[SavedFile]) -> None:
        """Remove files that the manifest will not list after all."""
        self._remove([file.name for file in files])

    def publish(self, manifest: Manifest) -> None:
        staged = self._folder / self.add("manifest", encode_manifest(manifest)).name
        sync_folder(self._folder)
        # Set first, or an interrupt just after the rename would discard the checkpoint's files.
        self._published = True
        try:
            staged.replace(self._folder / MANIFEST)
        except OSError:
            self._published = not staged.exists()
            raise
        sync_folder(self._folder)
        self._remove_older_files()

    def discard(self) -> None:
        if not self._published:
            self._remove(self._names)

    def _remove_older_files(self) -> None:
        # What a load is still reading, or cannot be removed now, goes with the next save.
        with contextlib.suppress(OSError), locks.removing(self._folder):
            names = {path.name for path in self._folder.iterdir()}.difference(self._names)
            self._remove([name for name in names if FILE_NAME.fullmatch(name)])

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Waits for another save to the folder. Unless it is published, the draft leaves nothing."""
    with file_errors("save to", folder):
        make_folder(folder)
        with locks.saving(folder):
            draft = Draft(folder)
            try:
                yield draft
            finally:
                draft.discard()


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Manifest]:
    """The checkpoint as it is now, whose files stay until the block ends."""
    with file_errors("load from", folder), locks.reading(folder):
        path = folder / MANIFEST
        if not path.is_file():
            raise NotFound(f"there is no checkpoint in {folder}: it has no {MANIFEST}")
        yield decode_manifest(path.read_bytes(), path)


def check_size(folder: Path, saved: SavedFile) -> None:
    path = folder / saved.name
    with file_errors("read", path):
        if not path.is_file():
            raise DataLoss(f"{path} is missing, but the checkpoint's manifest lists it")
        if (size := path.stat().st_size) != saved.bytes:
            raise damaged(path, f"it has {size} bytes, but was saved with {saved.bytes}")


def read_file(folder: Path, saved: SavedFile) -> bytes:
    check_size(folder, saved)
    path = folder / saved.name
    with file_errors("read", path):
        data = path.read_bytes()
    if checksum(data) != saved.xxh3_64:
        raise damaged(path, "its checksum does not match")
    return data
