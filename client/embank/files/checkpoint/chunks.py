"""A chunk of rows as a safetensors file: `ids`, `weight`, and `slot.NAME` for each slot."""

import io

import numpy as np

from embank.files.atomic import raw_bytes
from embank.files.safetensors_header import Header, Tensor, encode_header
from embank_kernels.checks import check_ids
from embank_kernels.dtypes import INT64, Array
from embank_protos.codecs.chunks import Chunk, check_values
from embank_protos.spec import Column, TableSpec

_SLOT = "slot."


def saved_row_bytes(spec: TableSpec) -> int:
    return sum(column.row_bytes for column in _columns(spec).values())


def encode_chunk_file(chunk: Chunk) -> list[bytes | memoryview]:
    """The file's parts, which share the chunk's memory."""
    assert chunk.values is not None
    named = {"ids": chunk.ids, "weight": chunk.values}
    named |= {_SLOT + name: slot for name, slot in chunk.slots.items()}
    arrays = dict(sorted(named.items(), key=lambda item: -item[1].itemsize))
    header = encode_header({name: Tensor(a.dtype, a.shape) for name, a in arrays.items()})
    return [header, *map(raw_bytes, arrays.values())]


def decode_chunk_file(data: bytes, spec: TableSpec) -> Chunk:
    """Raises `ValueError` unless these are whole rows of such a table."""
    header = Header(io.BytesIO(data), len(data))
    columns = _columns(spec)
    if set(header.keys) != set(columns):
        raise ValueError(f"it has the tensors {header.keys}, not {list(columns)}")
    rows = header.find("ids")[0].bytes // INT64.itemsize
    arrays: dict[str, Array] = {}
    for name, column in columns.items():
        tensor, start = header.find(name)
        if tensor != (wanted := Tensor(column.dtype, (rows, *column.shape))):
            raise ValueError(f"{name} is {tensor}, not {wanted}")
        flat = np.frombuffer(memoryview(data)[start : start + tensor.bytes], tensor.dtype)
        arrays[name] = np.require(flat.reshape(tensor.shape), requirements="A")
    slots = {name: arrays[_SLOT + name] for name in spec.slots}
    return Chunk(arrays["ids"], arrays["weight"], slots)


def check_chunk(chunk: Chunk, spec: TableSpec) -> None:
    """Refuse what a shard would refuse."""
    check_ids(chunk.ids, chunk.ids.min(initial=0), chunk.ids.max(initial=0), spec.rows)
    check_values(chunk, spec)


def _columns(spec: TableSpec) -> dict[str, Column]:
    slots = {_SLOT + name: column for name, column in spec.slots.items()}
    return {"ids": Column(INT64, ()), "weight": Column(spec.exact_type, (spec.dim,)), **slots}
