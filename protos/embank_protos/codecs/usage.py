"""A table's usage: the counts and times by which it admits and evicts rows."""

from typing import NamedTuple

from embank_kernels.checks import first_where
from embank_kernels.cpu import hashmap
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.errors import InvalidArgument
from embank_protos.spec import TableSpec
from embank_protos.v1 import arrays_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter

# The ids of a table that one shard counts for admission. It is part of the stored format: with
# another bound, replaying a log would admit other ids.
MOST_WAITING = 1 << 21
BYTES_A_WAITING_ID = hashmap.BYTES_A_POSITION + UINT8.itemsize  # In a shard's memory.


class Waiting(NamedTuple):
    """Ids that have no row yet, and how many pushes have held each."""

    ids: Array  # int64 (n,)
    pushes: Array  # uint8 (n,)

    def take(self, which: Array | slice) -> "Waiting":
        return Waiting(self.ids[which], self.pushes[which])


def encode_waiting(message: pb.Waiting, payload: PayloadWriter, waiting: Waiting) -> None:
    payload.add(message.ids, waiting.ids)
    payload.add(message.pushes, waiting.pushes)


def decode_waiting(message: pb.Waiting, payload: PayloadReader) -> Waiting:
    """Decode admission counts, checking types and shapes. `check_waiting` checks the counts."""
    ids = payload.take("ids", message.ids, INTEGERS, (None,)).astype(INT64, copy=False)
    return Waiting(ids, payload.take("pushes", message.pushes, (UINT8,), (len(ids),)))


def check_waiting(waiting: Waiting, spec: TableSpec) -> None:
    """Refuse a count that such a table cannot have."""
    if not spec.counts_pushes:
        raise InvalidArgument(f"admit_after is {spec.admit_after}, so no id waits for a row")
    assert spec.admit_after
    pushes = waiting.pushes
    if (wrong := (pushes < 1) | (pushes >= spec.admit_after)).any():
        raise InvalidArgument(
            f"{first_where('pushes', pushes, wrong)}, but with admit_after={spec.admit_after} "
            f"it must be from 1 to {spec.admit_after - 1}"
        )
