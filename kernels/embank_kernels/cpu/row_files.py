"""Rows as they lie in a file: sealing them with a checksum, checking it, and reading many at once.

A *stored row* is a run of 64-bit words. The first is the row's position in its table, and the last
is a checksum of the others, of the row's address and of a key. A row that is intact but lies in the
wrong place, or in another shard's file, therefore fails too.

Each word is mixed by a bijection that depends on its number, and the results are summed. So damage
within one word is always noticed, and any other passes with a chance of about 2**-64. The checksum
is part of the stored format.
"""

import ctypes
import functools
import operator
import os

import numpy as np

from embank_kernels.dtypes import BOOL, INT64, UINT8, UINT64, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import GOLDEN, mix
from embank_kernels.jit.values import Number, Value

_LANES = 8
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)


def seal(rows: Array, addresses: Array, key: int) -> None:
    """Set the last word of each row of a 2-D uint64 array. `key` is below 2**63."""
    _seal()(len(rows), rows.shape[1], rows, addresses, key)


def first_damaged(rows: Array, addresses: Array, key: int) -> int:
    """The first row whose checksum fails, or -1."""
    return _first_damaged()(len(rows), rows.shape[1], rows, addresses, key)


def read_rows(files: Array, offsets: Array, rows: Array) -> int:
    """Fill each row from that offset of that descriptor. Returns the first that failed, or -1.

    Neighbours are read in one call. Where the system allows, all rows that its cache lacks are
    asked for before the first is waited for, so that the disk works on many at once.
    """
    is_read = np.zeros(len(rows), BOOL)
    return _read_rows()(
        len(rows), rows.shape[1] * rows.itemsize, rows, files, offsets, is_read, *_system_calls()
    )


@functools.cache
def _system_calls() -> tuple[int, int, int]:
    """The addresses of `pread`, `preadv2` and `posix_fadvise`. The last two may both be 0."""
    library = ctypes.CDLL(None)
    read, try_read, advise = (
        ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0
        for name in ("pread", "preadv2", "posix_fadvise")
    )
    return (read, try_read, advise) if try_read and advise and _NO_WAIT else (read, 0, 0)


def _checksum(k: Builder, row: Pointer, words: Value, address: Value, key: Value) -> Value:
    sums = {lanes: k.variable(0, UINT64, lanes) for lanes in (1, _LANES)}
    for word, lanes in k.blocks(words - 1, _LANES):
        assert isinstance(word, Value)
        numbers = k.vector(range(1, lanes + 1), UINT64) + word.to(UINT64)
        sums[lanes].value += mix(row.load(word, lanes) + numbers * GOLDEN)
    total = sums[1].value + sums[_LANES].value.reduce(operator.add)
    return total + mix((address ^ key).to(UINT64))


@kernel
def _seal(k: Builder) -> None:
    count = k.integer()
    words = k.integer()
    rows = k.array(UINT64)
    addresses = k.array(INT64)
    key = k.integer()
    for number in k.range(count):
        row = rows + number * words
        row[words - 1] = _checksum(k, row, words, addresses[number], key)


@kernel
def _first_damaged(k: Builder) -> None:
    count = k.integer()
    words = k.integer()
    rows = k.array(UINT64)
    addresses = k.array(INT64)
    key = k.integer()
    for number in k.range(count):
        row = rows + number * words
        with k.when(~row[words - 1].equals(_checksum(k, row, words, addresses[number], key))):
            k.finish(number)
    k.finish(-1)


def _call_c(k: Builder, function: Value, *arguments: Number) -> Value:
    """Call a C function whose arguments are all integers or pointers, one to a register."""
    words = ", ".join(f"i64 {each.name if isinstance(each, Value) else each}" for each in arguments)
    return k.value(f"call i64 {k.pointer(function, INT64).name}({words})", INT64)


@kernel
def _read_rows(k: Builder) -> None:
    """Two passes over the runs of adjacent rows.

    The first reads what the page cache has without blocking, and starts readahead for the rest. The
    second reads that rest, and waits for it.
    """
    count = k.integer()
    row_bytes = k.integer()
    rows = k.array(UINT64).view(UINT8)
    files = k.array(INT64)
    offsets = k.array(INT64)
    is_read = k.array(BOOL).view(UINT8)
    read = k.integer()
    try_read = k.integer()
    advise = k.integer()
    first = k.variable(0)
    end = k.variable(0)
    vector = k.scratch(INT64, 2)

    def run_goes_on() -> Value:
        goes_on = k.variable(end.value < count)
        with k.when(goes_on.value):
            is_next = offsets[end.value].equals(offsets[end.value - 1] + row_bytes)
            goes_on.value = is_next & files[end.value].equals(files[first.value])
        return goes_on.value

    def next_run() -> tuple[Value, Value, Value, Value]:
        """The file, the target's address, the size and the offset of the run from `first` on."""
        end.value = first.value + 1
        for _ in k.repeat_while(run_goes_on):
            end.value += 1
        target = (rows + first.value * row_bytes).address
        size = (end.value - first.value) * row_bytes
        return files[first.value], target, size, offsets[first.value]

    for _ in k.repeat_while(lambda: (first.value < count) & ~try_read.equals(0)):
        file, target, size, offset = next_run()
        vector[0], vector[1] = target, size
        is_whole = _call_c(k, try_read, file, vector.address, 1, offset, _NO_WAIT).equals(size)
        is_read[first.value] = is_whole
        with k.when(~is_whole):
            _call_c(k, advise, file, offset, size, _WILL_NEED)
        first.value = end.value
    first.value = 0
    for _ in k.repeat_while(lambda: first.value < count):
        file, target, size, offset = next_run()
        with k.when(is_read[first.value].equals(0)):
            done = k.variable(0)
            for _ in k.repeat_while(lambda: done.value < size):  # noqa: B023
                at = done.value
                more = _call_c(k, read, file, target + at, size - at, offset + at)
                with k.when(more <= 0):
                    k.finish(first.value + at // row_bytes)
                done.value = at + more
        first.value = end.value
    k.finish(-1)
