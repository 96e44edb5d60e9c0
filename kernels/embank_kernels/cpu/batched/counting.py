"""Reading the records of many tables, and keeping their counts of pushes and updates."""

import operator
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.bits import add_positions
from embank_kernels.dtypes import BOOL, INT64, UINT8, Array
from embank_kernels.jit.builder import CACHE_LINE, Builder, Pointer
from embank_kernels.jit.compile import linear_kernel
from embank_kernels.jit.functions import larger
from embank_kernels.jit.values import Value
from embank_kernels.records import STALENESS_BOUNDS, Field

_NONE = np.empty(0, INT64)
_SETS_OF_MARKS = ((Field.CHANGED, Field.CHANGED_WORDS), (Field.UNSAVED, Field.UNSAVED_WORDS))
_WORDS_A_LINE = CACHE_LINE // INT64.itemsize


def read_fields(records: Array, field: Field, words: int = 1) -> Array:
    """`(len(records), words)`: so many words of each record, from `field` on."""
    values = np.empty((len(records), words), INT64)
    _read_fields()(len(records), records, field, words, values)
    return values


@linear_kernel
def _read_fields(k: Builder) -> None:
    count = k.integer()
    records = k.array(INT64)
    field = k.integer()
    words = k.integer()
    values = k.array(INT64)
    for table in k.range(count):
        for word in k.range(words):
            values[table * words + word] = k.pointer(records[table], INT64)[field + word]


def add_to_field(records: Array, field: Field, amounts: Array) -> None:
    _add_to_field()(len(records), records, field, amounts)


@linear_kernel
def _add_to_field(k: Builder) -> None:
    count = k.integer()
    records = k.array(INT64)
    field = k.integer()
    amounts = k.array(INT64)
    for table in k.range(count):
        k.pointer(records[table], INT64).add_atomically(field, amounts[table])


def _age(record: Pointer, seen: Value) -> Value:
    return larger(record[Field.UPDATES] - seen, 0)


def _is_stale(record: Pointer, seen: Value) -> Value:
    most = record[Field.MAX_STALENESS]
    return (seen >= 0) & (most >= 0) & (_age(record, seen) > most)


def choose_updates(records: Array, sizes: Array, seen: Array, steps: Array, active: Array) -> int:
    """Mark as `active` the gradients that are Async updates and are not too old.

    A span whose size is 0 is no gradient, unless it has a step. `seen` and `steps` have -1 for
    none. Returns the first gradient that has a step for an Async table or none for a Sync table,
    or else -1.
    """
    return _choose_updates()(len(records), records, sizes, seen, steps, active)


@linear_kernel
def _choose_updates(k: Builder) -> None:
    count = k.integer()
    records = k.array(INT64)
    sizes = k.array(INT64)
    seen = k.array(INT64)
    steps = k.array(INT64)
    active = k.array(BOOL).view(UINT8)
    for span in k.range(count):
        record = k.pointer(records[span], INT64)
        is_present = (sizes[span] > 0) | (steps[span] >= 0)
        is_sync = record[Field.IS_SYNC] > 0
        with k.when(is_present & (is_sync ^ (steps[span] >= 0))):
            k.finish(span)
        active[span] = is_present & ~is_sync & ~_is_stale(record, seen[span])
    k.finish(-1)


def count_ages(records: Array, sizes: Array, seen: Array) -> None:
    """Count the staleness of each Async gradient in its table's histogram, before it is applied."""
    _count_ages()(len(records), records, sizes, seen)


@linear_kernel
def _count_ages(k: Builder) -> None:
    count = k.integer()
    records = k.array(INT64)
    sizes = k.array(INT64)
    seen = k.array(INT64)
    for span in k.range(count):
        record = k.pointer(records[span], INT64)
        with k.when((sizes[span] > 0) & (seen[span] >= 0) & record[Field.IS_SYNC].equals(0)):
            age = _age(record, seen[span])
            passed = (k.vector(STALENESS_BOUNDS, INT64) < age).to(INT64)
            record[passed.reduce(operator.add) + int(Field.STALENESS)] += 1
            record[Field.STALENESS_SUM] += age
            record[Field.PUSHES_STALE] += _is_stale(record, seen[span]).to(INT64)


def due_for_a_sample(records: Array, active: Array, now: int) -> list[int]:
    """The `active` spans whose tables want an update sampled."""
    spans = np.empty(len(records), INT64)
    count = _due()(len(records), records, active, now, spans)
    return spans[:count].tolist() if count else []


@linear_kernel
def _due(k: Builder) -> None:
    count = k.integer()
    records = k.array(INT64)
    active = k.array(BOOL).view(UINT8)
    now = k.integer()
    spans = k.array(INT64)
    found = k.variable(0)
    for span in k.range(count):
        with k.when(
            (active[span] > 0) & (k.pointer(records[span], INT64)[Field.SAMPLE_DUE] <= now)
        ):
            spans[found.value] = span
            found.value += 1
    k.finish(found.value)


def count_updates(
    records: Array, active: Array, first_groups: Array, skipped: Array, positions: Array = _NONE
) -> None:
    """Count an update of each `active` span, as if all its ids had rows.

    The groups' `positions`, if they are given, are marked in the tables that note their changes.
    """
    spans = (len(records), records, active, first_groups, skipped)
    _count_updates()(*spans, positions, len(positions))


@linear_kernel
def _count_updates(k: Builder) -> None:
    count = k.integer()
    records = k.array(INT64)
    active = k.array(BOOL).view(UINT8)
    first_groups = k.array(INT64)
    skipped = k.array(INT64)
    positions = k.array(INT64)
    has_positions = k.integer() > 0
    for span in k.range(count):
        with k.when(active[span] > 0):
            record = k.pointer(records[span], INT64)
            record[Field.UPDATES] += 1
            record[Field.NEW_UPDATES] += 1
            first = first_groups[span]
            groups = first_groups[span + 1] - first_groups[span]
            record[Field.ROWS_UPDATED] += groups - skipped[span]
            record[Field.ROWS_SKIPPED] += skipped[span]
            for marks in (_Marks(k, *fields) for fields in _SETS_OF_MARKS):
                with k.when(has_positions & marks.are_in(record)):
                    with k.when(span.equals(0)):
                        marks.prefetch(record, groups)
                    with k.when(span + 1 < count):
                        next_groups = first_groups[span + 2] - first_groups[span + 1]
                        marks.prefetch(k.pointer(records[span + 1], INT64), next_groups)
                    marks.add(record, positions + first, groups)


class _Marks(NamedTuple):
    """Within a kernel: one of the sets of positions that a record may point to."""

    k: Builder
    words: Field
    size: Field

    def are_in(self, record: Pointer) -> Value:
        return ~record[self.words].equals(0)

    def add(self, record: Pointer, positions: Pointer, groups: Value) -> None:
        k = self.k
        words = k.pointer(record[self.words], INT64)
        is_prefetched = self._are_dense(record, groups)
        with k.when(is_prefetched):
            add_positions(k, words, positions, groups, prefetch=False)
        with k.when(~is_prefetched):
            add_positions(k, words, positions, groups)

    def prefetch(self, record: Pointer, groups: Value) -> None:
        """A small table's bits come faster from memory in order than row by row."""
        k = self.k
        with k.when(self._are_dense(record, groups) & self.are_in(record)):
            for word in k.range(0, record[self.size], _WORDS_A_LINE):
                k.pointer(record[self.words], INT64).prefetch(word)

    def _are_dense(self, record: Pointer, groups: Value) -> Value:
        """Whether so many rows touch most cache lines of the table's bits."""
        return record[self.size] <= groups * _WORDS_A_LINE
