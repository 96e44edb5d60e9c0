"""A set of positions, with one bit for each."""

from collections.abc import Iterator

import numpy as np

from embank_kernels.dtypes import INT32, INT64, UINT8, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.functions import smaller
from embank_kernels.jit.values import Value

_SHIFT = 6
_WORD_BITS = 1 << _SHIFT
_AHEAD = 32
_COUNTED = 1 << 15  # Bytes at a time.


class Bits:
    """A growable bitset. Its methods take contiguous int64 arrays. Making one compiles them."""

    def __init__(self) -> None:
        self.words = np.zeros(1, INT64)
        self._add = _add()
        self._lowest = _lowest()
        self._drain = _drain()

    @property
    def capacity(self) -> int:
        return len(self.words) * _WORD_BITS

    def cover(self, end: int) -> None:
        """Make room for the positions below `end`. `words` may move."""
        if end > self.capacity:
            needed = -(-end // _WORD_BITS)
            words = np.zeros(needed + needed // 8, INT64)
            words[: len(self.words)] = self.words
            self.words = words

    def add(self, positions: Array) -> None:
        """Add these positions. Negative ones are left out."""
        self.cover(int(positions.max(initial=0)) + 1)
        self._add(self.words, positions, len(positions))

    def add_range(self, start: int, stop: int) -> None:
        self.cover(stop)
        first, last = -(-start // _WORD_BITS), stop // _WORD_BITS
        if first < last:
            self.words[first:last] = -1
            ends = [np.arange(start, first * _WORD_BITS), np.arange(last * _WORD_BITS, stop)]
            self.add(np.concatenate(ends))
        else:
            self.add(np.arange(start, stop))

    def update(self, other: "Bits") -> None:
        """Add the other's positions."""
        self.cover(other.capacity)
        self.words[: len(other.words)] |= other.words

    def count(self) -> int:
        octets = self.words.view(UINT8)
        pieces = (octets[start : start + _COUNTED] for start in range(0, len(octets), _COUNTED))
        return sum(int(np.count_nonzero(np.unpackbits(piece))) for piece in pieces)

    def has(self, positions: Array) -> Array:
        words = self.words.take(positions >> _SHIFT, mode="clip")
        found: Array = (words >> (positions & _WORD_BITS - 1) & 1 > 0) & (positions < self.capacity)
        return found

    def lowest(self, count: int, start: int = 0) -> Array:
        """The `count` lowest positions, or all if there are fewer. None is below `start`."""
        positions = np.empty(count + _WORD_BITS, INT64)
        found = self._lowest(self.words, start >> _SHIFT, len(self.words), positions, count)
        return positions[: min(found, count)]

    def discard_lowest(self, positions: Array) -> None:
        """Remove the positions that `lowest` has just returned. There must be at least one."""
        word, bit = divmod(int(positions[-1]) + 1, _WORD_BITS)
        self.words[positions[0] >> _SHIFT : word] = 0
        self.words[word : word + 1] &= -1 << bit

    def drain(self, stamps: Array, stamp: int) -> None:
        """Empty the set, and write `stamp` at its positions in `stamps`, which is int32."""
        self._drain(self.words, len(self.words), stamps, stamp)


def add_positions(
    k: Builder, words: Pointer, positions: Pointer, count: Value, prefetch: bool = True
) -> None:
    """Within a kernel: as `Bits.add`, for words that cover the positions."""
    for entry in k.range(count):
        if prefetch:
            words.prefetch(positions[smaller(entry + _AHEAD, count - 1)] >> _SHIFT)
        position = positions[entry]
        with k.when(position >= 0):
            words[position >> _SHIFT] |= k.constant(1, INT64) << (position & _WORD_BITS - 1)


def _members(k: Builder, words: Pointer, number: Value) -> Iterator[Value]:
    """Loop over the positions that one word holds."""
    word = words[number]
    with k.when(~word.equals(0)):
        for bit in k.range(_WORD_BITS):
            with k.when((word >> bit) & 1 > 0):
                yield number * _WORD_BITS + bit


@linear_kernel
def _add(k: Builder) -> None:
    add_positions(k, k.array(INT64), k.array(INT64), k.integer())


@kernel
def _lowest(k: Builder) -> None:
    words = k.array(INT64)
    first_word = k.integer()
    word_count = k.integer()
    positions = k.array(INT64)
    wanted = k.integer()
    found = k.variable(0)
    for number in k.range(first_word, word_count):
        for position in _members(k, words, number):
            positions[found.value] = position
            found.value += 1
        with k.when(found.value >= wanted):
            k.finish(found.value)
    k.finish(found.value)


@kernel
def _drain(k: Builder) -> None:
    words = k.array(INT64)
    word_count = k.integer()
    stamps = k.array(INT32)
    stamp = k.integer()
    for number in k.range(word_count):
        for position in _members(k, words, number):
            stamps[position] = stamp
        words[number] = 0
