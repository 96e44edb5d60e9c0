"""From an id to its shard and its block. table.proto gives the function, with test vectors."""

import numpy as np

from embank_kernels.cpu.routing import shards_of as shards_of
from embank_kernels.dtypes import INT64, Array


def ids_of(blocks: Array, shard: int, shards: int) -> Array:
    """The one id that a shard has in each of these blocks."""
    first = blocks * shards
    return first + (shard - shards_of(first, shards)) % shards  # type: ignore[no-any-return]


def rows_on(rows: int, shard: int, shards: int) -> int:
    """How many of the ids from 0 to `rows - 1` a shard has."""
    whole = rows // shards
    partial = rows % shards and 0 <= ids_of(np.array([whole], INT64), shard, shards)[0] < rows
    return whole + bool(partial)
