"""Upper bounds on the arrays that the work on a request allocates, beside its payload.

They are taken from the request's description, before any array is read. Tests compare them with
what NumPy allocates.
"""

import math

from embank_protos.limits import FRAME_BYTES, MAX_ARRAY_DIMENSIONS
from embank_protos.v1 import arrays_pb2, shard_pb2

# For each entry: ids widened, distinct ids and their hash table, groups, positions and the like.
LOOKUP_ENTRY = 56
CHANGE_ENTRY = 128
WRITTEN_ROW = 56
BAG = 16
# The Python objects and messages of a request that names its tables one by one.
QUERY = 2 << 10
_SHORT_PAYLOAD = 24 << 10
_LEAST_ID_BYTES = 4


def elements(array: arrays_pb2.Array, payload: memoryview) -> int:
    """The size of an unchecked array, or 0 if the payload is too short: that is refused later."""
    count = math.prod(array.shape[:MAX_ARRAY_DIMENSIONS]) if array.dtype else 0
    return count if count <= len(payload) else 0


def of_answer(size: int) -> int:
    """The memory for results of this size, with two copies of the message that is being sent."""
    return size + 2 * min(size, FRAME_BYTES)


def of_batch(batch: shard_pb2.Batch, payload: memoryview, bytes_an_entry: int) -> int:
    if len(payload) <= _SHORT_PAYLOAD:  # Reading the shapes would slow a small step.
        return len(payload) // _LEAST_ID_BYTES * (bytes_an_entry + BAG)
    entries = elements(batch.ids, payload)
    return entries * bytes_an_entry + (elements(batch.lengths, payload) or entries) * BAG


def of_bags(bags: arrays_pb2.Bags, payload: memoryview, bytes_an_entry: int) -> int:
    entries = elements(bags.ids, payload)
    return QUERY + entries * bytes_an_entry + (elements(bags.offsets, payload) or entries) * BAG


def of_rows(rows: arrays_pb2.Rows, payload: memoryview) -> int:
    """Rows to write are copied if an id repeats, and half precision is widened."""
    count = elements(rows.ids, payload)
    id_bytes = count * (8 if rows.ids.dtype == arrays_pb2.D_TYPE_INT64 else _LEAST_ID_BYTES)
    return count * WRITTEN_ROW + 3 * max(0, len(payload) - id_bytes)
