"""Kernels for the row caches of many tables: finding misses, mapping to lines, and eviction.

A cached table's arrays hold only some rows, each in a *line*. Its record points to an int32 for
each position, which is the row's line plus one, or 0 if the cache lacks it.
"""

from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched.locating import (
    MOST_USES,
    TablesIn,
    count_uses,
    map_kernels,
    to_lines,
)
from embank_kernels.dtypes import BOOL, INT32, INT64, UINT8, Array
from embank_kernels.errors import Internal
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import linear_kernel
from embank_kernels.jit.values import Value, select
from embank_kernels.records import Field


def _is_cached(record: Pointer) -> Value:
    return ~record[Field.LINES].equals(0)


class Misses(NamedTuple):
    positions: Array  # of stored rows that are not in the cache, once for each entry
    bounds: Array  # where each span's positions start


def find_misses(records: Array, ids: Array, bounds: Array) -> Misses:
    """The stored rows that caches lack. It counts hits and misses, and a use of each hit line."""
    positions, lines = np.empty((2, len(ids)), INT64)
    first_misses = np.empty_like(bounds)
    tables = (len(records), records, ids, bounds, map_kernels())
    count = _find_misses()(*tables, positions, lines, first_misses)
    return Misses(positions[:count], first_misses)


@linear_kernel
def _find_misses(k: Builder) -> None:
    tables = TablesIn(k)
    map_table = k.array(INT64)
    positions = k.array(INT64)
    lines = k.array(INT64)
    first_misses = k.array(INT64)
    missing = k.variable(0)
    for span in k.range(tables.count):
        record = tables.record(span)
        start = tables.bounds[span]
        size = tables.size(span)
        before = first_misses[span] = missing.value
        with k.when(_is_cached(record)):
            tables.find(span, map_table, positions)
            to_lines(k, record, positions + start, lines + start, size)
            count_uses(k, record, lines + start, size)
            for entry in k.range(start, start + size):
                position = positions[missing.value] = positions[entry]
                missing.value += ((position >= 0) & (lines[entry] < 0)).to(INT64)
            record.add_atomically(Field.CACHE_MISSES, missing.value - before)
    first_misses[tables.count] = missing.value
    k.finish(missing.value)


def spans_with_misses(records: Array, active: Array, positions: Array, bounds: Array) -> list[int]:
    """The `active` spans with a position that their table's cache lacks."""
    spans = np.empty(len(records), INT64)
    count = _spans_with_misses()(len(records), records, positions, bounds, active, spans)
    return spans[:count].tolist()  # type: ignore[no-any-return]


@linear_kernel
def _spans_with_misses(k: Builder) -> None:
    tables = TablesIn(k)
    active = k.array(BOOL).view(UINT8)
    spans = k.array(INT64)
    positions = tables.ids
    found = k.variable(0)
    for span in k.range(tables.count):
        record = tables.record(span)
        with k.when((active[span] > 0) & _is_cached(record)):
            lines = k.pointer(record[Field.LINES], INT32)
            has_miss = k.variable(0, BOOL)
            for entry in k.range(tables.bounds[span], tables.bounds[span + 1]):
                has_miss.value |= lines[positions[entry]].equals(0)
            spans[found.value] = span
            found.value += has_miss.value.to(INT64)
    k.finish(found.value)


def lines_to_update(records: Array, active: Array, positions: Array, bounds: Array) -> Array:
    """The positions, with lines in their place where a table has a cache. Those become dirty.

    All the rows must be in the cache. A negative position stays so.
    """
    places = np.empty_like(positions)
    if _lines_to_update()(len(records), records, positions, bounds, active, places):
        raise Internal("a row that is to be updated is not in the row cache")
    return places


@linear_kernel
def _lines_to_update(k: Builder) -> None:
    tables = TablesIn(k)
    active = k.array(BOOL).view(UINT8)
    places = k.array(INT64)
    positions = tables.ids
    for span in k.range(tables.count):
        record = tables.record(span)
        start = tables.bounds[span]
        k.copy(places + start, positions + start, tables.size(span) * INT64.itemsize)
        with k.when((active[span] > 0) & _is_cached(record)):
            lines = k.pointer(record[Field.LINES], INT32)
            dirty = k.pointer(record[Field.DIRTY_LINES], UINT8)
            for entry in k.range(start, tables.bounds[span + 1]):
                with k.when(positions[entry] >= 0):
                    line = places[entry] = lines[positions[entry]] - 1
                    with k.when(line < 0):
                        k.finish(1)
                    dirty[line] = 1


def choose_victims(uses: Array, is_kept: Array, hand: int, wanted: int) -> tuple[Array, int]:
    """CLOCK with counts: up to so many lines that are not kept, and where the hand stops.

    The hand takes a use from each line that it passes, and chooses those that have none. Chosen
    lines are marked as kept. Lookups may add uses meanwhile, so in the end it takes any.
    """
    victims = np.empty(wanted, INT64)
    stop = np.array([hand], INT64)
    count = _choose_victims()(len(uses), uses, is_kept, stop, wanted, victims)
    return victims[:count], int(stop[0])


@linear_kernel
def _choose_victims(k: Builder) -> None:
    lines = k.integer()
    uses = k.array(UINT8)
    is_kept = k.array(BOOL).view(UINT8)
    stop = k.array(INT64)
    wanted = k.integer()
    victims = k.array(INT64)
    hand = k.variable(stop[0])
    passed = k.variable(0)
    found = k.variable(0)
    patience = lines * (MOST_USES + 1)
    for _ in k.repeat_while(lambda: (found.value < wanted) & (passed.value < patience + lines)):
        line = select(hand.value < lines, hand.value, 0)
        with k.when(is_kept[line].equals(0)):
            left = uses[line]
            is_victim = left.equals(0) | (passed.value >= patience)
            uses[line] = select(is_victim, left * 0, left - 1)
            is_kept[line] = is_victim
            victims[found.value] = line
            found.value += is_victim.to(INT64)
        hand.value = line + 1
        passed.value += 1
    stop[0] = hand.value
    k.finish(found.value)
