"""Machine code on disk, named by its content. Any failure here only costs a compilation.

What is in the cache gets executed, so only this user or root may have written it. The folder and
each file must belong to one of them, and be writable by nobody else. Both are checked once they are
open, and files are opened through the folder's descriptor. So whoever can write to a parent can
move the folder away, but can put nothing in its place.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_path, variable

_DIGEST_BYTES = 32
_MOST_BYTES = 256 << 20
_BYTES_BETWEEN_TRIMS = 4 << 20
_OWN_FILE = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}\.tmp")

_logger = logging.getLogger(__name__)
_bytes_until_trim = 0  # A process's first store trims, or short processes never would.


def load(key: str) -> bytes | None:
    try:
        with _open_folder() as folder:
            # O_NONBLOCK, or opening a named pipe would wait for good.
            descriptor = os.open(key, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with _closing(descriptor):
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or not _is_private(status):
                return None
            content = os.read(descriptor, status.st_size)
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if content[:_DIGEST_BYTES] == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    """Write an entry atomically, so that processes may race."""
    global _bytes_until_trim
    name = f"{secrets.token_hex(16)}.tmp"
    with contextlib.suppress(OSError), _open_folder() as folder:
        if _bytes_until_trim <= 0:
            _bytes_until_trim = _BYTES_BETWEEN_TRIMS
            _trim(folder)
        _bytes_until_trim -= len(code)
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(name, key, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            raise


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _trim(folder: int) -> None:
    """Delete the files that were used longest ago, until the rest fit in `_MOST_BYTES`."""
    files = []
    for name in filter(_OWN_FILE.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            status = os.lstat(name, dir_fd=folder)
            files.append((max(status.st_atime, status.st_mtime), status.st_size, name))
    total = 0
    for _, size, name in sorted(files, reverse=True):
        total += size
        if total > _MOST_BYTES:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


def _path() -> Path:
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # A container's user may have no home.
        base = Path(tempfile.gettempdir())
    folder = variable("EMBANK_CACHE_DIR") or base / "embank"
    try:
        return read_path("its folder", folder) / "kernels"
    except InvalidArgument as error:
        raise _refusal(Path(folder), str(error)) from None


@contextlib.contextmanager
def _open_folder() -> Iterator[int]:
    """The cache's descriptor. Raises `OSError` if it cannot be made, or cannot be trusted."""
    path = _path()
    for part in (*reversed(path.parents), path):
        if not os.path.lexists(part):
            part.mkdir(mode=0o700, exist_ok=True)  # `parents=True` would leave them to the umask.
        elif part.is_symlink() and not _is_ours(part.lstat()):
            raise _refusal(path, f"{part} is a link that another user made")
    with _closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
        status = os.fstat(folder)
        if not _is_ours(status):
            raise _refusal(path, "it belongs to another user")
        if not _is_private(status):
            raise _refusal(path, "its group or others may write to it")
        yield folder


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid())


def _is_private(status: os.stat_result) -> bool:
    """An access control list that lets anyone else write shows in the group's bits."""
    return _is_ours(status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _refusal(path: Path, reason: str) -> PermissionError:
    _warn_once(path, reason)
    return PermissionError(reason)


@functools.lru_cache(maxsize=8)
def _warn_once(path: Path, reason: str) -> None:
    _logger.warning(
        "the kernel cache %s is not used, because %s, so every process compiles its own kernels; "
        "delete the folder, or set EMBANK_CACHE_DIR to one that only this user may write to",
        path,
        reason,
    )
