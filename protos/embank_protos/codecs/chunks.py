"""Rows with their ids and slots: what writes, scans, snapshots and checkpoints are made of."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from embank_kernels.checks import check_finite, first_where
from embank_kernels.dtypes import INT8, INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.quantizing import check_quantizable, check_quantized, quantize
from embank_protos.spec import Column, TableSpec
from embank_protos.v1 import arrays_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter


class Chunk(NamedTuple):
    ids: Array  # int64 (n,)
    values: Array | None  # (n, dim) in the compute type, or as the table stores them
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
    """Decode rows, checking types and shapes. The caller checks the ids and the values."""
    ids = payload.take("ids", message.ids, INTEGERS, (None,)).astype(INT64, copy=False)
    values = None
    if message.HasField("values"):
        types = dict.fromkeys((spec.dtype, spec.compute_type))
        width = spec.stored_width if message.values.dtype == pb.D_TYPE_INT8 else spec.dim
        values = payload.take("values", message.values, types, (len(ids), width))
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
        _check_rows(chunk.values, spec)
    for name, array in chunk.slots.items():
        if array.dtype != INT64:
            check_finite(slot_label(name), array)
        elif (beyond := (array > 2**53) | (array < -(2**53))).any():
            wrong = first_where(slot_label(name), array, beyond)
            raise InvalidArgument(f"{wrong}, but a counter must be within 2**53 of 0")


def quantized_if_due(chunk: Chunk, spec: TableSpec) -> Chunk:
    """A checked chunk, whose floats become stored rows if the table is of int8."""
    if not spec.is_quantized or chunk.values is None or chunk.values.dtype == INT8:
        return chunk
    return chunk._replace(values=quantize(chunk.values))


def _check_rows(values: Array, spec: TableSpec) -> None:
    if values.dtype == INT8:
        check_quantized("values", values)
    elif spec.is_quantized:
        check_quantizable("values", values)
    else:
        with np.errstate(over="ignore"):
            check_finite("values", values.astype(spec.dtype, copy=False))
