"""Durable and atomic writes to the caller's disk, which fail with embank's errors."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from embank_kernels import errors
from embank_kernels.dtypes import UINT8, Array
from embank_kernels.spellings import read_path
from embank_protos.folders import sync_folder

PathLike: TypeAlias = str | os.PathLike[str]

_ERRORS: dict[int | None, type[errors.Error]] = {
    errno.ENOENT: errors.NotFound,
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), errors.ResourceExhausted),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), errors.PermissionDenied),
    **dict.fromkeys(
        (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
        errors.InvalidArgument,
    ),
}


def as_path(path: object) -> Path:
    return read_path("path", path)


@contextlib.contextmanager
def file_errors(verb: str, path: Path) -> Iterator[None]:
    """Turn the system's errors into embank's: `cannot VERB PATH: why`."""
    try:
        yield
    except OSError as error:
        kind = _ERRORS.get(error.errno, errors.Unavailable)
        raise kind(f"cannot {verb} {path}: {error.strerror or error}") from error


def raw_bytes(array: Array) -> memoryview:
    """The elements in row-major order. Python's buffers know no bfloat16, hence the view."""
    return array.ravel().view(UINT8).data


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Create a file with the umask's mode, and fsync it when the block ends."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file, and rename it to `path` only once it is whole and synced."""
    partial = path.with_name(f".embank-{secrets.token_hex(8)}.partial")
    try:
        with new_file(partial) as file:
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)
