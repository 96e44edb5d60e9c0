"""Rows with their ids and slots: what writes, scans, snapshots and checkpoints are made of."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from embank_kernels.checks import check_finite, first_where
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_protos.spec import Column, TableSpec
from embank_protos.v1 import arrays_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter


class Chunk(NamedTuple):
    ids: Array  # int64 (n,)
    values: Array | None  # (n, dim), in the table's type or its compute type
    slots: Mapping[str, Array]  # any of the table's

    def take(self, which: Array | slice) -> "Chunk":
        values = None if self.values is None else self.values[which]
        return Chunk(self.ids[which], values, {name: a[which] for name, a in self.slots.items()})


def encode_chunk(message: pb.Rows, payload: PayloadWriter, chunk: Chunk) -> None:
    payload.add(message.ids, chunk.ids)
    if chunk.values is not None:
        payload.add(message.values, chunk.values)
    for name, array in chunk.slots.items():
        payload.add(message.slots[name], array)


def decode_chunk(message: pb.Rows, payload: PayloadReader, spec: TableSpec) -> Chunk:
    """Checks types and shapes, and not yet ids or values."""
    ids = payload.take("ids", message.ids, INTEGERS, (None,)).astype(INT64, copy=False)
    values = None
    if message.HasField("values"):
        types = dict.fromkeys((spec.dtype, spec.compute_type))
        values = payload.take("values", message.values, types, (len(ids), spec.dim))
    slots = {}
    for name, field in sorted(message.slots.items()):
        column = slot_column(spec, name)
        slots[name] = payload.take(
            slot_label(name), field, [column.dtype], (len(ids), *column.shape)
        )
    return Chunk(ids, values, slots)


def slot_column(spec: TableSpec, name: str) -> Column:
    if name not in spec.slots:
        raise InvalidArgument(f"there is no slot {name!r}; the slots are {list(spec.slots)}")
    return spec.slots[name]


def slot_label(name: str) -> str:
    return f"state[{name!r}]"


def check_values(chunk: Chunk, spec: TableSpec) -> None:
    """Refuse what would not be finite once it is stored."""
    if chunk.values is not None:
        with np.errstate(over="ignore"):
            check_finite("values", chunk.values.astype(spec.dtype, copy=False))
    for name, array in chunk.slots.items():
        if array.dtype != INT64:
            check_finite(slot_label(name), array)
        elif (beyond := (array > 2**53) | (array < -(2**53))).any():
            wrong = first_where(slot_label(name), array, beyond)
            raise InvalidArgument(f"{wrong}, but a counter must be within 2**53 of 0")
