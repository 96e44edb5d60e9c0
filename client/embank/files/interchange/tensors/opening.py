"""Opening a file of arrays, whichever kind it is."""

import contextlib
import zipfile
from pathlib import Path

import safetensors
from numpy.lib import format as npy

from embank.files.interchange.source import listing, quoted, read_errors
from embank.files.interchange.tensors.numpy_files import open_npy, open_npz
from embank.files.interchange.tensors.stored import Arrays, RawArray, unreadable
from embank.files.interchange.tensors.torch_files import LEGACY_MAGIC, open_torch
from embank.files.safetensors_header import Header
from embank_kernels.errors import InvalidArgument

_ZIP_MAGIC = b"PK\x03\x04"


def open_arrays(path: Path, files: contextlib.ExitStack) -> Arrays | None:
    """`None` if it is some other kind of file."""
    openers = {
        ".safetensors": _open_safetensors,
        ".npy": open_npy,
        ".npz": open_npz,
        "PyTorch": open_torch,
    }
    with read_errors(path, "file of arrays"):
        kind = path.suffix.lower() if path.suffix.lower() in openers else _kind_by_content(path)
    if kind is None:
        return None
    with read_errors(path, f"{kind} file"):
        return openers[kind](path, files)


def _kind_by_content(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(npy.MAGIC_PREFIX):
        return ".npy"
    if head[4:9] == b"\0\0\0\0{":  # The header's length in eight bytes, and then its JSON.
        return ".safetensors"
    if head.startswith(b"\x80") and LEGACY_MAGIC in head:
        return "PyTorch"
    if not head.startswith(_ZIP_MAGIC):
        return None
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return "PyTorch"
    if any(name.endswith(".npy") for name in names):
        return ".npz"
    if any(name.startswith("xl/") for name in names):
        raise InvalidArgument("it is an Excel workbook; save the sheet as CSV")
    members = listing([quoted(name) for name in names])
    raise InvalidArgument(f"it is a zip archive; unpack it, and import one of its files:{members}")


def _open_safetensors(path: Path, files: contextlib.ExitStack) -> Arrays:
    file = files.enter_context(path.open("rb"))
    header = Header(file, path.stat().st_size)
    safetensors.safe_open(path, "numpy")  # The format's own verdict on the whole file.
    arrays = {}
    for key in header.keys:
        try:
            tensor, start = header.find(key)
            arrays[key] = RawArray(path, lambda: file, start, tensor).stored()
        except InvalidArgument as unknown_type:
            arrays[key] = unreadable((), unknown_type)
    return arrays
