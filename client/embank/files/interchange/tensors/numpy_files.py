"""The arrays of .npy and .npz files."""

import contextlib
import functools
import io
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from embank.files.interchange.source import read_errors
from embank.files.interchange.tensors.stored import Arrays, RawArray, StoredArray, unreadable
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import BFLOAT16
from embank_kernels.errors import Error, InvalidArgument

NAMELESS = ""  # The key of a file's one array.
_NAMELESS_BFLOAT16 = np.dtype("V2")  # What `np.save` makes of it.
_MOST_HEADER_BYTES = 1 << 14  # NumPy refuses a longer one, but only after reading it.


class _Header(NamedTuple):
    start: int
    tensor: Tensor
    column_major: bool


def open_npy(path: Path, files: contextlib.ExitStack) -> Arrays:
    file = files.enter_context(path.open("rb"))
    header = _read_header(file, path.stat().st_size)
    if header.tensor.dtype.hasobject:
        return {NAMELESS: _objects(header)}
    return {NAMELESS: RawArray(path, lambda: file, *header).stored()}


def open_npz(path: Path, files: contextlib.ExitStack) -> Arrays:
    archive = files.enter_context(zipfile.ZipFile(path))
    return {
        member.filename.removesuffix(".npy"): _member(path, archive, member, files)
        for member in archive.infolist()
    }


def _member(
    path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, files: contextlib.ExitStack
) -> StoredArray:
    try:
        with read_errors(path, ".npz file"), archive.open(member) as file:
            header = _read_header(file, member.file_size)
    except Error as error:
        return unreadable((), error)
    if header.tensor.dtype.hasobject:
        return _objects(header)

    @functools.cache
    def opened() -> IO[bytes]:
        packed = files.enter_context(archive.open(member))
        if not header.column_major:
            packed.read(header.start)
            return packed
        # Reading its rows takes many seeks, each of which would decompress.
        unpacked = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(packed, unpacked)
        return unpacked

    return RawArray(path, opened, *header).stored()


def _read_header(file: IO[bytes], size: int) -> _Header:
    head = io.BytesIO(file.read(_MOST_HEADER_BYTES))
    major, minor = npy.read_magic(head)
    if major not in (1, 2, 3):
        raise ValueError(f"its .npy version is {major}.{minor}")
    # Version 3 differs from 2 only in the encoding of fields' names.
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    try:
        shape, column_major, dtype = read_header(head)
    except (TypeError, MemoryError) as error:  # From Python's parser.
        raise ValueError(f"an array's header is malformed: {error}") from None
    tensor = Tensor(BFLOAT16 if dtype == _NAMELESS_BFLOAT16 else dtype, shape)
    start = head.tell()
    if min(shape, default=0) < 0 or not (dtype.hasobject or size == start + tensor.bytes):
        raise ValueError(f"an array has {size - start} bytes for {shape} of {tensor.dtype}")
    return _Header(start, tensor, column_major)


def _objects(header: _Header) -> StoredArray:
    fault = InvalidArgument(
        "it holds Python objects, which are never unpickled; save numbers, or strings as dtype=str"
    )
    return unreadable(header.tensor.shape, fault)
