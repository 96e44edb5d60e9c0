"""An array in a file, read some rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from embank.files.interchange.source import read_errors
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error


class StoredArray(NamedTuple):
    tensor: Tensor
    rows: Callable[[int, int], Array]  # From a start to a stop, which may be past the end.
    fault: Error | None = None  # Why it cannot be read. That matters only if it is chosen.


Arrays: TypeAlias = dict[str, StoredArray]


def unreadable(shape: tuple[int, ...], fault: Error) -> StoredArray:
    def rows(start: int, stop: int) -> Array:
        raise fault

    return StoredArray(Tensor(np.dtype(object), shape), rows, fault)


@dataclass(frozen=True)
class RawArray:
    """Elements that lie one after another."""

    path: Path
    file: Callable[[], IO[bytes]]
    start: int
    tensor: Tensor
    column_major: bool = False

    def stored(self) -> StoredArray:
        return StoredArray(self.tensor, self._rows)

    def _rows(self, start: int, stop: int) -> Array:
        """In this machine's byte order and row-major, whatever the file's are."""
        dtype = self.tensor.dtype
        rows, *rest = self.tensor.shape or (1,)
        count = min(stop, rows) - start
        width = math.prod(rest)
        with read_errors(self.path, "file of arrays"):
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
        file = self.file()
        # Only when needed, since a seek can turn off a zip member's checksum.
        if file.tell() != (position := self.start + first * dtype.itemsize):
            file.seek(position)
        return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
