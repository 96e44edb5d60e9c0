"""The bundles of arrays that kernels take and return."""

from typing import NamedTuple

from embank_kernels.dtypes import Array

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
    longest: int
    first_offset: int
    last_offset: int
