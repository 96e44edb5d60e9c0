"""Arrays in .safetensors, .npy and .npz files, read some rows at a time and never unpickled."""

import contextlib
import lzma
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import safetensors
from numpy.lib import format as npy

from embank.files.atomic import file_errors
from embank.files.interchange.writers import IDS, WEIGHT, suffix_of
from embank.files.safetensors_header import Header, Tensor
from embank_kernels.dtypes import BFLOAT16, Array
from embank_kernels.errors import DataLoss, Error, InvalidArgument, about

_UNREADABLE = (
    ValueError,
    EOFError,
    SyntaxError,
    tokenize.TokenError,
    RuntimeError,  # From zipfile, for a password or an unknown compression.
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    safetensors.SafetensorError,
)
_NAMELESS_BFLOAT16 = np.dtype("V2")  # What `np.save` makes of it.


@dataclass(frozen=True)
class StoredArray:
    path: Path
    file: IO[bytes]
    start: int
    tensor: Tensor
    column_major: bool = False

    def rows(self, start: int, stop: int) -> Array:
        """In this machine's byte order and row-major, whatever the file's are."""
        dtype, (rows, *rest) = self.tensor
        count = min(stop, rows) - start
        width = math.prod(rest)
        with _read_errors(self.path):
            if self.column_major:
                array = np.empty((count, width), dtype)
                for column in range(width):
                    array[:, column] = self._elements(column * rows + start, count)
            else:
                array = self._elements(start * width, count * width)
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        return array.reshape(count, *rest).astype(native, copy=False)

    def _elements(self, first: int, count: int) -> Array:
        dtype = self.tensor.dtype
        # Only when needed, since a seek can turn off a zip member's checksum.
        if self.file.tell() != (position := self.start + first * dtype.itemsize):
            self.file.seek(position)
        return np.frombuffer(self.file.read(count * dtype.itemsize), dtype, count)


class StoredRows(NamedTuple):
    weight: StoredArray
    ids: StoredArray | None


@contextlib.contextmanager
def open_rows(path: Path, key: str | None) -> Iterator[StoredRows]:
    opener = {".safetensors": _open_safetensors, ".npy": _open_npy, ".npz": _open_npz}
    with contextlib.ExitStack() as files:
        open_format = opener[suffix_of(path)]
        with _read_errors(path):
            weight, *ids = open_format(path, key, files)
        yield StoredRows(weight, ids[0] if ids else None)


def _open_safetensors(
    path: Path, key: str | None, files: contextlib.ExitStack
) -> list[StoredArray]:
    file = files.enter_context(path.open("rb"))
    header = Header(file, path.stat().st_size)
    safetensors.safe_open(path, "numpy")  # The format's own verdict on the whole file.
    found = [header.find(name) for name in _choose(header.keys, key)]
    return [StoredArray(path, file, start, tensor) for tensor, start in found]


def _open_npy(path: Path, key: str | None, files: contextlib.ExitStack) -> list[StoredArray]:
    if key is not None:
        raise InvalidArgument(f"the key is {key!r}, but a .npy file has one array and no keys")
    return [_npy_array(path, files.enter_context(path.open("rb")), path.stat().st_size)]


def _open_npz(path: Path, key: str | None, files: contextlib.ExitStack) -> list[StoredArray]:
    archive = files.enter_context(zipfile.ZipFile(path))
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    arrays = []
    for member in (members[name] for name in _choose(list(members), key)):
        array = _npy_array(path, files.enter_context(archive.open(member)), member.file_size)
        if array.column_major:  # Reading rows takes many seeks, each of which decompresses.
            unpacked = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(array.file, unpacked)
            array = StoredArray(path, unpacked, 0, array.tensor, column_major=True)
        arrays.append(array)
    return arrays


def _npy_array(path: Path, file: IO[bytes], size: int) -> StoredArray:
    major, minor = npy.read_magic(file)
    if major not in (1, 2, 3):
        raise ValueError(f"its .npy version is {major}.{minor}")
    # Version 3 differs from 2 only in the encoding of fields' names.
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    if dtype.hasobject:
        raise InvalidArgument("it holds Python objects, which are never unpickled; save floats")
    tensor = Tensor(BFLOAT16 if dtype == _NAMELESS_BFLOAT16 else dtype, shape)
    if min(shape, default=0) < 0 or size != file.tell() + tensor.bytes:
        raise ValueError(f"an array has {size - file.tell()} bytes for {shape} of {tensor.dtype}")
    return StoredArray(path, file, file.tell(), tensor, column_major)


def _choose(keys: list[str], key: str | None) -> list[str]:
    """The key of the rows, and that of their ids if the file has them."""
    others = [name for name in keys if name != IDS]
    if key is None and (WEIGHT in keys or len(others) == 1):
        key = WEIGHT if WEIGHT in keys else others[0]
    if key is None or key not in keys:
        problem = "--key must pick a tensor" if key is None else f"there is no tensor {key!r}"
        raise InvalidArgument(f"{problem}; the keys are {sorted(keys)}")
    return [key, IDS] if IDS in keys and (key == WEIGHT or others == [key]) else [key]


@contextlib.contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    with file_errors("read", path):
        try:
            yield
        except Error as error:
            raise about(str(path), error) from None
        except _UNREADABLE as error:
            raise DataLoss(f"{path} is damaged, or is no {path.suffix} file: {error}") from None
