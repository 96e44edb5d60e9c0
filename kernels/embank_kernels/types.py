"""The bundles of arrays that kernels take and return."""

import enum
from typing import NamedTuple

from embank_kernels.dtypes import Array, DType, compute_type, stored_width

# Values of `Term.winners` that name no single entry.
NO_ENTRY = -1
EVERY_ENTRY = -2


class Term(NamedTuple):
    """A table's gradient in bag form: entry `i` of bag `b` adds `values[b]` to the row `ids[i]`."""

    ids: Array  # int64 (entries,)
    offsets: Array  # int64 (bags + 1,)
    values: Array  # compute type (bags, dim)
    weights: Array | None = None  # compute type (entries,): multiplies what the entry adds
    winners: Array | None = None  # int32 (bags, dim): the only entry that gets this column


class Groups(NamedTuple):
    """Entries gathered by id. Within a group they keep their order; groups come in any order."""

    ids: Array  # int64 (groups,), distinct
    starts: Array  # int64 (groups + 1,): group `g` is `entries[starts[g]:starts[g + 1]]`
    entries: Array  # int64 (entries,)
    bags: Array  # int64 (entries,): the bag of each of `entries`


class Survey(NamedTuple):
    """What the checks need to know of a batch, found in one pass."""

    lowest: int  # of the ids; 0 if there are none
    highest: int  # -1 if there are none
    shortest: int  # of the bags; negative if offsets decrease, 0 if there are none
    first_offset: int
    last_offset: int


class RowFormat(NamedTuple):
    dtype: DType
    dim: int

    @property
    def real(self) -> DType:
        return compute_type(self.dtype)

    @property
    def stored_width(self) -> int:
        return stored_width(self.dtype, self.dim)

    @property
    def stored_bytes(self) -> int:
        return self.stored_width * self.dtype.itemsize

    @property
    def real_bytes(self) -> int:
        return self.dim * self.real.itemsize


class Spans(NamedTuple):
    """The bags of several tables, end to end. A *span* is a run of bags that read one table."""

    ids: Array  # int64 (entries,)
    offsets: Array  # int64 (bags + 1,), over all the spans
    first_bags: Array  # int64 (spans + 1,)
    first_entries: Array  # int64 (spans + 1,), which is `offsets[first_bags]`


class SpanKind(enum.IntEnum):
    """What a span's block holds. The numbers are those of the protocol's `QueryKind`."""

    ROWS = 1  # (entries, stored width), as the table stores them
    SUM = 2  # (bags, dim), in the compute type
    MAX = 3  # as SUM, with (bags, dim) winners


class Blocks(NamedTuple):
    """A 2-D block of floats for each span. They differ in width and type, so they lie in bytes."""

    values: Array  # uint8
    winners: Array  # int32. Each numbers an entry from the start of its span.
    # int64 (2, spans): each block's first byte in `values`; its first winner, or -1 if it has none.
    places: Array


class BlockLayout(NamedTuple):
    """Where the blocks of some spans lie."""

    places: Array  # as in `Blocks`
    value_bytes: int
    winner_count: int
    kinds: int  # Bit `n` is set if any span's kind is `n`.


class Terms(NamedTuple):
    """The gradients of several tables: for each span, what a `Term` is for one table."""

    spans: Spans
    blocks: Blocks
    weights: Array | None = None  # float32 or float64 (entries,), rounded to each compute type


class SpanGroups(NamedTuple):
    """For each span, its `Groups`, which come in the order of their first entries."""

    ids: Array  # int64 (groups,)
    starts: Array  # int64 (groups + 1,), into `entries` and `bags`, over all the spans
    entries: Array  # int64 (entries,), numbered from the start of their span
    bags: Array  # int64 (entries,), numbered from the start of their span
    first_groups: Array  # int64 (spans + 1,)
