"""Where tensors lie in a safetensors file.

The library writes only whole files from memory, and copies or maps all that it reads. With the
header alone, rows can stream through.
"""

import json
import math
from collections.abc import Mapping
from typing import IO, NamedTuple

import ml_dtypes
import numpy as np

from embank_kernels.dtypes import BFLOAT16, DType
from embank_kernels.errors import InvalidArgument

_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES: dict[str, DType] = {
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Tensor(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def encode_header(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> bytes:
    """The tensors' bytes follow it in this order. Put the widest types first, to align them all."""
    fields: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    start = 0
    for name, tensor in tensors.items():
        span = [start, start + tensor.bytes]
        fields[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        start += tensor.bytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Header:
    """Of a file of `size` bytes. Raises `ValueError` unless the tensors fill it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        length = int.from_bytes(file.read(8), "little")
        self._start = 8 + length
        if self._start > size or length > _MOST_HEADER_BYTES:
            raise ValueError("it is cut short, or is not a safetensors file")
        try:
            self._fields = json.loads(file.read(length))
            self._fields.pop("__metadata__", None)
            ends = [field["data_offsets"][1] for field in self._fields.values()]
            expected = self._start + max(ends, default=0)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ValueError("its header is not that of a safetensors file") from None
        if expected != size:
            raise ValueError(f"it has {size} bytes, but its header says {expected}")
        self.keys: list[str] = list(self._fields)

    def find(self, key: str) -> tuple[Tensor, int]:
        """The tensor, and where in the file it starts."""
        field = self._fields[key]
        code = str(field.get("dtype"))
        shape = field.get("shape")
        span = field["data_offsets"]
        if code not in _DTYPES:
            raise InvalidArgument(f"{key!r} has type {code}, but must be of {', '.join(_DTYPES)}")
        if not isinstance(shape, list) or not all(
            type(number) is int and number >= 0 for number in (*shape, *span)
        ):
            raise ValueError(f"the shape or the place of {key!r} is malformed")
        tensor = Tensor(_DTYPES[code], tuple(shape))
        if span[1] - span[0] != tensor.bytes:
            raise ValueError(f"{key!r} does not have the size of its shape {tensor.shape}")
        return tensor, self._start + span[0]
