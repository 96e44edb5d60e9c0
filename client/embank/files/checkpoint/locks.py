"""`flock` locks on a checkpoint's folder. The kernel frees those of a process that dies.

Saves exclude each other through a lock file. Loads share a lock on the folder itself, which a save
must get alone to remove old files. On a file system without locks, all go on unlocked.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_LOCK_FILE = "embank-save.lock"
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EBADF)


@contextlib.contextmanager
def saving(folder: Path) -> Iterator[None]:
    """One save at a time. It locks a file, since NFS shares no folder's lock between machines."""
    path = folder / _LOCK_FILE
    while True:
        with _locked(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, fcntl.LOCK_EX) as descriptor:
            # A save unlinks the file before it unlocks, so check that the path is still this file.
            try:
                if not os.path.samestat(os.fstat(descriptor), path.stat()):
                    continue
            except FileNotFoundError:  # The save that this one waited for has removed it.
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
            return


def reading(folder: Path) -> contextlib.AbstractContextManager[int]:
    """Keeps a save on this machine from removing files. It needs no right to write."""
    return _locked(folder, os.O_RDONLY | os.O_DIRECTORY, fcntl.LOCK_SH)


def removing(folder: Path) -> contextlib.AbstractContextManager[int]:
    """Raises `BlockingIOError` while a load reads the folder."""
    return _locked(folder, os.O_RDONLY | os.O_DIRECTORY, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def _locked(path: Path, flags: int, operation: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        _flock(descriptor, operation)
        try:
            yield descriptor
        finally:
            _flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough after a fork.
    finally:
        os.close(descriptor)


def _flock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
