"""Machine code on disk, named by its content. Any failure here only costs a compilation."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def _folder() -> Path | None:
    """The cache, if it is this user's alone to write: what is in it gets executed."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:  # A container's user may have no home.
        base = Path(tempfile.gettempdir())
    folder = Path(os.environ.get("EMBANK_CACHE_DIR") or base / "embank") / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid in (0, os.getuid()) and not status.st_mode & 0o002 else None


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def load(key: str) -> bytes | None:
    folder = _folder()
    try:
        content = (folder / key).read_bytes() if folder else b""
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if content[:_DIGEST_BYTES] == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    """Write an entry atomically, so that processes may race."""
    if (folder := _folder()) is None:
        return
    with contextlib.suppress(OSError):
        descriptor, name = tempfile.mkstemp(dir=folder, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(name, folder / key)
        finally:
            Path(name).unlink(missing_ok=True)
