"""Bytes that lie in several buffers, and are cut up without being copied."""

from typing import TypeAlias

import numpy as np

from embank_kernels.dtypes import UINT8, Array

Buffer: TypeAlias = bytes | memoryview | Array  # An array is C-contiguous.


class Buffers:
    """A queue of bytes. `size` is their number."""

    __slots__ = ("parts", "size")

    def __init__(self, parts: list[Buffer], size: int) -> None:
        self.parts = parts
        self.size = size

    def add(self, parts: list[Buffer], size: int) -> None:
        self.parts += parts
        self.size += size

    def take(self, size: int) -> list[Buffer]:
        """Remove the first `size` bytes, and return them."""
        parts = self.parts
        self.size -= size
        if not self.size:
            self.parts = []
            return parts
        whole = 0
        while (length := _length(parts[whole])) <= size:
            whole += 1
            size -= length
        taken = parts[:whole]
        del parts[:whole]
        if size:
            cut = np.frombuffer(parts[0], UINT8)
            taken.append(cut[:size])
            parts[0] = cut[size:]
        return taken

    def joined(self) -> bytes:
        return b"".join(self.parts)  # type: ignore[arg-type]


def _length(part: Buffer) -> int:
    return len(part) if isinstance(part, bytes) else part.nbytes
