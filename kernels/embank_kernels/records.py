"""A table's *record*: all that kernels need to know of it, and count for it, in one int64 array.

A request for many tables hands a kernel the addresses of their records, so no Python runs for each
table. A record stays at one address for as long as its table lives. Its owner rewrites the fields
when the table grows, and keeps alive the arrays and kernels that they point to.
"""

import enum

MOST_OPERANDS = 18  # The rows that updates work on, 16 slots, and the served copy of the rows.
# The upper ends of the buckets that count how many updates old a gradient's lookup was.
STALENESS_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class Fill(enum.IntEnum):
    """The words that say how an array's new rows get their first values."""

    KERNEL = 0  # Takes the arguments of `draw_kernel`.
    WIDTH = 1
    SHIFT = 2  # the bits of a float64
    SCALE = 3  # the bits of a float64


class _Words:
    """Hands out the record's words in order."""

    def __init__(self) -> None:
        self._next = 0

    def __call__(self, count: int = 1) -> int:
        self._next += count
        return self._next - count


_take = _Words()


class Field(enum.IntEnum):
    """Where each field starts."""

    # Which ids are this shard's.
    ROWS = _take()  # 0 for a table that takes any id
    PART = _take()  # this shard's number among those that hold the table, or -1
    ANY_FOREIGN = _take()  # the kernel of that name, or 0 if one shard holds the table
    BLOCKS = _take()  # `blocks_kernel`, in a table with `rows`

    # The index of a table without `rows`.
    MAP = _take(6)  # `HashMap.words`
    COUNT = _take()  # rows stored
    HOLES = _take()  # free positions below the last row, which new rows must fill first
    CAPACITY = _take()  # rows that count against the memory limit
    ALLOCATED = _take()  # rows that a kernel may fill without any array growing
    BYTES_A_ROW = _take()  # with the index

    # Not 0 if Python must place the ids of each update: for admission, for eviction, or for a
    # watcher that has no stash.
    BY_HAND = _take()
    STASH_ROOM = _take()  # rows that the stash of a running snapshot can hold; 0 if there is none
    STASHED = _take()  # rows that it holds
    CHANGED = _take()  # the words of a `Bits` in which updates mark their positions, or 0
    CHANGED_WORDS = _take()  # how many there are
    UNSAVED = _take()  # as these two, for a second reader
    UNSAVED_WORDS = _take()
    BYTES = _take()  # of rows, slots and index
    HELD_BYTES = _take()  # of gradients that wait for their Sync step

    SERVED = _take()  # the address, on the device, of the rows that lookups read
    SERVED_BYTES = _take()  # of one of them

    # Not 0 if the device holds only a cache of the rows. See `cpu.batched.caching`.
    LINES = _take()  # for each position
    LINE_USES = _take()  # a byte for each line
    DIRTY_LINES = _take()  # a byte for each line

    IS_SYNC = _take()
    MAX_STALENESS = _take()  # -1 for none
    UPDATES = _take()  # over the table's whole life
    SAMPLE_DUE = _take()  # the clock, in nanoseconds, from which an update is to be sampled

    # For metrics, since the process started.
    NEW_UPDATES = _take()
    ROWS_UPDATED = _take()
    ROWS_SKIPPED = _take()
    IDS_LOOKED_UP = _take()
    PUSHES_REJECTED = _take()
    PUSHES_REPEATED = _take()
    PUSHES_STALE = _take()
    ROWS_EVICTED = _take()
    ROWS_DELETED = _take()
    CACHE_HITS = _take()
    CACHE_MISSES = _take()
    STALENESS_SUM = _take()
    STALENESS = _take(len(STALENESS_BOUNDS) + 1)

    SEED = _take()
    UNKNOWN_FILL = _take(len(Fill))  # for what a lookup reads of an id that is not stored

    # The arrays that an update changes, in the order that its kernel takes them.
    OPERANDS = _take(MOST_OPERANDS)  # their addresses on the device
    OPERAND_BYTES = _take(MOST_OPERANDS)  # of one row; 0 beyond the last operand
    FILLS = _take(MOST_OPERANDS * len(Fill))

    # The rest of a stash. See `cpu.batched.stashing`.
    CLAIMED = _take()  # the address of a bit for each position
    CLAIMABLE = _take()  # how many there are
    STASH_POSITIONS = _take()
    STASH_IDS = _take()
    STASH_OPERANDS = _take()  # it keeps the rows of so many of the first operands
    STASH_ROWS = _take(MOST_OPERANDS)  # the address of each one's copies

    SCALARS = _take(0)  # The rule's hyperparameters, as the bits of float64, end the record.
