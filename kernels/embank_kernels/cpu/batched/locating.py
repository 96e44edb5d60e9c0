"""From the ids of many tables to their rows, through the tables' records.

A lookup calls `find_rows`, which gives each entry's address on the device. An update calls
`find_needs` before it is logged, and `add_ids` and `fill_rows` afterwards for its new rows. Those
take the next positions of arrays that are allocated already. A span that needs more than that, such
as growth, admission or eviction, is left to Python: it is placed *by hand*.

In all of them, `records` has the address of each span's record, and `bounds` says where each span's
ids start.
"""

import functools
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu import hashmap
from embank_kernels.cpu.addresses import kernel_table
from embank_kernels.dtypes import BOOL, INT32, INT64, UINT8, UINT64, Array
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import Value, select
from embank_kernels.records import Field, Fill

MOST_USES = 3  # The sweeps of the CLOCK hand that a cached row can outlast without a use.
_LANES = 8
_AHEAD = 32
_MAP_WORDS = Field.COUNT - Field.MAP


@functools.cache
def map_kernels() -> Array:
    return kernel_table((hashmap.find_kernel(), hashmap.add_kernel()))


class TablesIn:
    """The first arguments of each kernel here."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self.count = k.integer()
        self._records = k.array(INT64)
        self.ids = k.array(INT64)
        self.bounds = k.array(INT64)

    def record(self, span: Value) -> Pointer:
        return self._k.pointer(self._records[span], INT64)

    def size(self, span: Value) -> Value:
        return self.bounds[span + 1] - self.bounds[span]

    def find(self, span: Value, map_table: Pointer, positions: Pointer) -> None:
        """Write the position of each of a span's ids, or -1."""
        k = self._k
        record = self.record(span)
        start = self.bounds[span]
        arguments = (self.ids + start, self.size(span), positions + start)
        with k.when(record[Field.ROWS] > 0):
            k.call(record[Field.BLOCKS], *arguments)
        with k.when(record[Field.ROWS].equals(0)):
            k.call(map_table[0], *_map_of(record), *arguments)


def to_lines(k: Builder, record: Pointer, positions: Pointer, lines: Pointer, size: Value) -> None:
    """Within a kernel: each position's line in the table's row cache, or -1. It may be in place.

    No branch depends on a line, so many of them are on their way from memory at once.
    """
    known = k.pointer(record[Field.LINES], INT32)
    for entry in k.range(size):
        known.prefetch(positions[smaller(entry + _AHEAD, size - 1)])
        line = k.variable(-1)
        with k.when(positions[entry] >= 0):
            line.value = known[positions[entry]] - 1
        lines[entry] = line.value


def count_uses(k: Builder, record: Pointer, lines: Pointer, size: Value) -> None:
    """Within a kernel: count a hit, and a use of its line, for each line that is not -1."""
    uses = k.pointer(record[Field.LINE_USES], UINT8)
    hits = k.variable(0)
    for entry in k.range(size):
        uses.prefetch(lines[smaller(entry + _AHEAD, size - 1)])
        line = lines[entry]
        with k.when(line >= 0):
            uses[line] = smaller(uses[line] + 1, MOST_USES)
            hits.value += 1
    record.add_atomically(Field.CACHE_HITS, hits.value)


def _map_of(record: Pointer) -> list[Value]:
    return [record[Field.MAP + word] for word in range(_MAP_WORDS)]


def first_misplaced(records: Array, ids: Array, bounds: Array) -> int:
    """The first span with an id that is outside its table or is another shard's, or -1."""
    return _first_misplaced()(len(records), records, ids, bounds)


@linear_kernel
def _first_misplaced(k: Builder) -> None:
    tables = TablesIn(k)
    for span in k.range(tables.count):
        record = tables.record(span)
        ids = tables.ids + tables.bounds[span]
        size = tables.size(span)
        wrong = k.variable((record[Field.PART] < 0) & (size > 0))
        with k.when(record[Field.ROWS] > 0):
            rows = record[Field.ROWS].to(UINT64)
            outside = k.variable(0, BOOL, _LANES)
            for entry, lanes in k.blocks(size, _LANES):
                outside.value |= ids.load(entry, lanes).to(UINT64) >= rows
            wrong.value |= outside.value.any()
        with k.when(~record[Field.ANY_FOREIGN].equals(0)):
            wrong.value |= k.call(record[Field.ANY_FOREIGN], ids, size, record[Field.PART]) > 0
        with k.when(wrong.value):
            k.finish(span)
    k.finish(-1)


class Found(NamedTuple):
    addresses: Array  # of each entry's served row on the device
    updates: Array  # that each span's table has had
    unknown: Array  # the entries whose rows are not on the device, and whose addresses are not set


def find_rows(records: Array, ids: Array, bounds: Array, is_counted: bool = True) -> Found:
    """Find each entry's row for a lookup. If `is_counted`, the records' metrics count it."""
    addresses = np.empty(len(ids), INT64)
    unknown = np.empty(len(ids) + 1, INT64)
    updates = np.empty(len(records), INT64)
    tables = (len(records), records, ids, bounds, map_kernels())
    count = _find_rows()(*tables, addresses, updates, unknown, is_counted)
    return Found(addresses, updates, unknown[:count])


@linear_kernel
def _find_rows(k: Builder) -> None:
    tables = TablesIn(k)
    map_table = k.array(INT64)
    addresses = k.array(INT64)
    updates = k.array(INT64)
    unknown = k.array(INT64)
    missing = k.variable(0)
    is_counted = k.integer() > 0
    for span in k.range(tables.count):
        record = tables.record(span)
        start = tables.bounds[span]
        size = tables.size(span)
        updates[span] = record[Field.UPDATES]
        record.add_atomically(Field.IDS_LOOKED_UP, size * is_counted.to(INT64))
        tables.find(span, map_table, addresses)
        is_cached = ~record[Field.LINES].equals(0)
        with k.when(is_cached):
            to_lines(k, record, addresses + start, addresses + start, size)
            with k.when(is_counted):
                count_uses(k, record, addresses + start, size)
        with k.when(record[Field.ROWS].equals(0) | is_cached):
            for entry in k.range(start, start + size):
                unknown[missing.value] = entry
                missing.value += (addresses[entry] < 0).to(INT64)
        served = record[Field.SERVED]
        row_bytes = record[Field.SERVED_BYTES]
        for entry in k.range(start, start + size):
            addresses[entry] = served + addresses[entry] * row_bytes
    k.finish(missing.value)


def point_to_rows(
    records: Array, found: Found, bounds: Array, places: Array, starts: Array, base: int
) -> None:
    """Set the address of unknown entry `i` to row `places[i]` of its span's block.

    `bounds` is into `found.unknown`, and the blocks lie at `base + starts`.
    """
    tables = (len(records), records, found.unknown, bounds)
    _point_to_rows()(*tables, places, starts, base, found.addresses)


@linear_kernel
def _point_to_rows(k: Builder) -> None:
    tables = TablesIn(k)
    places = k.array(INT64)
    starts = k.array(INT64)
    base = k.integer()
    addresses = k.array(INT64)
    entries = tables.ids
    for span in k.range(tables.count):
        row_bytes = tables.record(span)[Field.SERVED_BYTES]
        for number in k.range(tables.bounds[span], tables.bounds[span + 1]):
            addresses[entries[number]] = base + starts[span] + places[number] * row_bytes


class Needs(NamedTuple):
    """What an update needs before it can run."""

    positions: Array  # of each id: -1 if it is new. Not set where the span is `by_hand`.
    new: Array  # for each span, the ids that `add_ids` will add
    by_hand: Array  # the spans whose ids Python must place, since more is to do than `add_ids` does
    bytes: int  # by which `add_ids` will raise the tables' memory
    any_stash: bool  # whether a running snapshot needs `stashing.stash_rows` first


def find_needs(records: Array, ids: Array, bounds: Array, active: Array) -> Needs:
    """Find what an update of the `active` spans needs. Their ids are distinct. Changes nothing."""
    positions = np.empty(len(ids), INT64)
    new, by_hand = np.empty((2, len(records)), INT64)
    totals = np.empty(2, INT64)
    tables = (len(records), records, ids, bounds, map_kernels())
    count = _find_needs()(*tables, active, positions, new, by_hand, totals)
    size, stash_room = totals.tolist()
    return Needs(positions, new, by_hand[:count], size, stash_room > 0)


@linear_kernel
def _find_needs(k: Builder) -> None:
    tables = TablesIn(k)
    map_table = k.array(INT64)
    active = k.array(BOOL).view(UINT8)
    positions = k.array(INT64)
    new = k.array(INT64)
    by_hand = k.array(INT64)
    totals = k.array(INT64)
    left_to_python = k.variable(0)
    size = k.variable(0)
    stash_room = k.variable(0)
    for span in k.range(tables.count):
        record = tables.record(span)
        missing = k.variable(0)
        is_active = active[span] > 0
        is_left = k.variable(is_active & (record[Field.BY_HAND] > 0))
        with k.when(is_active & ~is_left.value):
            tables.find(span, map_table, positions)
            with k.when(record[Field.ROWS].equals(0)):
                for entry in k.range(tables.bounds[span], tables.bounds[span + 1]):
                    missing.value += (positions[entry] < 0).to(INT64)
                rows = record[Field.COUNT] + missing.value
                are_scattered = (record[Field.HOLES] > 0) | ~record[Field.LINES].equals(0)
                is_left.value = ((missing.value > 0) & are_scattered) | (
                    rows > record[Field.ALLOCATED]
                )
                with k.when(~is_left.value):
                    size.value += _growth(record, rows) * record[Field.BYTES_A_ROW]
        new[span] = select(is_left.value, 0, missing.value)
        by_hand[left_to_python.value] = span
        left_to_python.value += is_left.value.to(INT64)
        stash_room.value += record[Field.STASH_ROOM]
    totals[0] = size.value
    totals[1] = stash_room.value
    k.finish(left_to_python.value)


def _growth(record: Pointer, rows: Value) -> Value:
    return larger(rows - record[Field.CAPACITY], 0)


def add_ids(records: Array, ids: Array, bounds: Array, needs: Needs) -> Array:
    """Give the new ids the next positions of their tables, in order, and return those ids."""
    added, work = np.empty((2, needs.new.sum()), INT64)
    tables = (len(records), records, ids, bounds, map_kernels())
    _add_ids()(*tables, needs.new, needs.positions, added, work, np.empty_like(work))
    return added  # type: ignore[no-any-return]


@linear_kernel
def _add_ids(k: Builder) -> None:
    tables = TablesIn(k)
    map_table = k.array(INT64)
    new, positions, added, work, taken = (k.array(INT64) for _ in range(5))
    done = k.variable(0)
    for span in k.range(tables.count):
        with k.when(new[span] > 0):
            record = tables.record(span)
            own = added + done.value
            count = k.variable(0)
            for entry in k.range(tables.bounds[span], tables.bounds[span + 1]):
                with k.when(positions[entry] < 0):
                    positions[entry] = taken[count.value] = record[Field.COUNT] + count.value
                    own[count.value] = tables.ids[entry]
                    count.value += 1
            k.call(map_table[1], *_map_of(record), own, count.value, work, taken)
            done.value += count.value
            record[Field.COUNT] += count.value
            growth = _growth(record, record[Field.COUNT])
            record[Field.CAPACITY] += growth
            record[Field.BYTES] += growth * record[Field.BYTES_A_ROW]


def fill_rows(records: Array, ids: Array, bounds: Array, fills: Field, targets: Array) -> None:
    """Write the first values of each span's ids, on the host.

    `targets` is `(spans, n)`: where the rows go for each of the `n` fills from that field on, or 0.
    """
    _fill_rows()(len(records), records, ids, bounds, fills, targets, targets.shape[1])


@kernel
def _fill_rows(k: Builder) -> None:
    tables = TablesIn(k)
    fills = k.integer()
    targets = k.array(INT64)
    fill_count = k.integer()
    for span in k.range(tables.count):
        record = tables.record(span)
        ids = tables.ids + tables.bounds[span]
        size = tables.size(span)
        for number in k.range(fill_count):
            fill = record + (fills + number * len(Fill))
            target = targets[span * fill_count + number]
            with k.when((size > 0) & ~target.equals(0)):
                values = (record[Field.SEED], fill[Fill.SHIFT], fill[Fill.SCALE])
                k.call(fill[Fill.KERNEL], target, ids, size, fill[Fill.WIDTH], *values)
