"""Copy-on-write for a running snapshot: keeping the old rows of many tables before their update.

A table's record points to a bit for each position, which is set once the snapshot has *claimed* it,
and to a *stash*: arrays with room for some rows. An update claims the positions that it is about to
change, and appends each one's position, id, row and slots to the stash.
"""

import numpy as np

from embank_kernels.cpu.batched.locating import TablesIn
from embank_kernels.dtypes import BOOL, INT64, UINT8, UINT64, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.functions import smaller
from embank_kernels.jit.values import Value
from embank_kernels.records import Field

_AHEAD = 16


def compile_stashing() -> None:
    """Call before a snapshot, so that no update waits for the compiler under a lock."""
    _stash_rows()


def stash_rows(
    records: Array, ids: Array, bounds: Array, active: Array, positions: Array
) -> list[int]:
    """Stash the unclaimed rows of the `active` spans, whose ids are distinct.

    Returns the spans whose stashes were too full. What did not fit is left unclaimed.
    """
    overfull = np.empty(len(records), INT64)
    count = _stash_rows()(len(records), records, ids, bounds, active, positions, overfull)
    spans: list[int] = overfull[:count].tolist()
    return spans


@kernel
def _stash_rows(k: Builder) -> None:
    tables = TablesIn(k)
    active = k.array(BOOL).view(UINT8)
    positions = k.array(INT64)
    overfull = k.array(INT64)
    found = k.variable(0)
    for span in k.range(tables.count):
        record = tables.record(span)
        with k.when((active[span] > 0) & (record[Field.STASH_ROOM] > 0)):
            start = tables.bounds[span]
            first = record[Field.STASHED]
            is_left = _claim(k, record, tables.ids + start, positions + start, tables.size(span))
            _copy_rows(k, record, first)
            with k.when(is_left):
                overfull[found.value] = span
                found.value += 1
    k.finish(found.value)


def _claim(k: Builder, record: Pointer, ids: Pointer, positions: Pointer, size: Value) -> Value:
    """Append the unclaimed positions and their ids. Tells whether any found no room."""
    claimed = k.pointer(record[Field.CLAIMED], UINT8)
    kept_positions = k.pointer(record[Field.STASH_POSITIONS], INT64)
    kept_ids = k.pointer(record[Field.STASH_IDS], INT64)
    claimable = record[Field.CLAIMABLE].to(UINT64)
    room = record[Field.STASH_ROOM]
    count = k.variable(record[Field.STASHED])
    is_left = k.variable(0, BOOL)
    for entry in k.range(size):
        claimed.prefetch(positions[smaller(entry + _AHEAD, size - 1)] >> 3)
        position = positions[entry]
        with k.when(position.to(UINT64) < claimable):  # Without a sign, -1 is beyond it too.
            bits = claimed[position >> 3].to(INT64)
            bit = k.constant(1, INT64) << (position & 7)
            is_wanted = (bits & bit).equals(0)
            fits = count.value < room
            is_left.value |= is_wanted & ~fits
            with k.when(is_wanted & fits):
                claimed[position >> 3] = bits | bit
                kept_positions[count.value] = position
                kept_ids[count.value] = ids[entry]
                count.value += 1
    record[Field.STASHED] = count.value
    return is_left.value


def _copy_rows(k: Builder, record: Pointer, first: Value) -> None:
    """Copy each array's rows, for the stash's positions from the `first` on."""
    positions = k.pointer(record[Field.STASH_POSITIONS], INT64)
    last = record[Field.STASHED]
    for operand in k.range(record[Field.STASH_OPERANDS]):
        source = k.pointer(record[operand + int(Field.OPERANDS)], UINT8)
        target = k.pointer(record[operand + int(Field.STASH_ROWS)], UINT8)
        size = record[operand + int(Field.OPERAND_BYTES)]
        for row in k.range(first, last):
            source.prefetch(positions[smaller(row + _AHEAD, last - 1)] * size)
            k.copy(target + row * size, source + positions[row] * size, size)
