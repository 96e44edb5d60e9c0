"""Arrays written to .safetensors, .npy and .npz files, some rows at a time."""

import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

from numpy.lib import format as npy

from embank.files.atomic import raw_bytes
from embank.files.safetensors_header import Tensor, encode_header
from embank_kernels.dtypes import Array

WEIGHT = "weight"
IDS = "ids"
ARRAY_SUFFIXES = (".safetensors", ".npy", ".npz")


class Stream(NamedTuple):
    tensor: Tensor
    pieces: Iterable[Array]  # Its rows, in order.


def write_arrays(
    file: IO[bytes],
    suffix: str,
    arrays: Mapping[str, Stream],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Only .safetensors has `metadata`."""
    if suffix == ".safetensors":
        file.write(encode_header({name: array.tensor for name, array in arrays.items()}, metadata))
        for array in arrays.values():
            file.writelines(map(raw_bytes, array.pieces))
    elif suffix == ".npy":
        (array,) = arrays.values()
        _write_npy(file, array)
    else:
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, array)


def _write_npy(file: IO[bytes], array: Stream) -> None:
    dtype, shape = array.tensor
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    file.writelines(map(raw_bytes, array.pieces))
