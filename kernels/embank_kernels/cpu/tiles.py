"""How a kernel covers a row of any width with whole vector registers.

LLVM handles a vector of 48 or 50 floats far worse than one of 64. So a row is cut into *tiles* of
one register each, and where the width is no multiple of that, the last tile overlaps the one before
it. The overlap computes some columns twice, with the same result, which is harmless as long as a
kernel reads all of a pass's tiles before it writes any.
"""

from collections.abc import Iterator
from typing import NamedTuple

from embank_kernels.dtypes import DType
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.host import register_bytes
from embank_kernels.jit.values import Number

# Registers that hold sums. A row that needs no more than the first number is taken in one pass.
_MOST_REGISTERS, _REGISTERS_A_PASS = 13, 8
_BYTES_AHEAD = 4096
_FEWEST_AHEAD = 16
_MOST_AHEAD = 128


class Pass(NamedTuple):
    """The columns of a row that are held in registers at one time."""

    column: Number
    width: int
    tiles: list[tuple[Number, int]]  # each one's first column, and its lanes

    def rows_ahead(self, dtype: DType) -> int:
        """How far ahead to ask for rows. Narrow ones go by faster, while memory is as slow."""
        return max(_FEWEST_AHEAD, min(_BYTES_AHEAD // (self.width * dtype.itemsize), _MOST_AHEAD))

    def prefetch(self, row: Pointer) -> None:
        """Ask for these columns, which may end one cache line further on than their size needs."""
        row.prefetch(self.column, self.width)
        row.prefetch(self.column + (self.width - 1))


def passes(k: Builder, dim: int, real: DType, registers_a_tile: int = 1) -> Iterator[Pass]:
    """Cover `dim` columns, whose arithmetic is in `real`."""
    lanes = register_bytes() // real.itemsize
    if dim * registers_a_tile <= _MOST_REGISTERS * lanes:
        yield Pass(0, dim, _tiles(0, dim, lanes))
        return
    for column, width in k.blocks(dim, _REGISTERS_A_PASS // registers_a_tile * lanes):
        yield Pass(column, width, _tiles(column, width, lanes))


def _tiles(column: Number, width: int, most_lanes: int) -> list[tuple[Number, int]]:
    lanes = min(most_lanes, 1 << (width.bit_length() - 1))
    tiles = [(column + start, lanes) for start in range(0, width - lanes + 1, lanes)]
    if rest := width % lanes:
        last = 1 << (rest - 1).bit_length()
        tiles.append((column + (width - last), last))
    return tiles
