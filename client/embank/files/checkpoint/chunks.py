"""The safetensors files of a checkpoint.

A chunk of rows has `ids`, `weight`, `slot.NAME` for each slot, and `age` if the table has ages. A
file of the ids that wait for admission has `ids` and `pushes`, and one of removed ids has `ids`.
"""

import io

import numpy as np

from embank.files.atomic import raw_bytes
from embank.files.safetensors_header import Header, Tensor, encode_header
from embank_kernels.checks import check_ids, first_where
from embank_kernels.dtypes import FLOAT64, INT64, UINT8, Array
from embank_protos.codecs.chunks import Chunk, check_values
from embank_protos.codecs.usage import Waiting, check_waiting
from embank_protos.spec import Column, TableSpec

_SLOT = "slot."
_IDS = Column(INT64, ())
_MOST_AGE = 2.0**53  # Seconds. Sums of a few such ages stay finite.


def saved_row_bytes(spec: TableSpec) -> int:
    """Without the row's age."""
    return sum(column.row_bytes for column in _columns(spec).values())


def encode_chunk_file(chunk: Chunk, ages: Array | None = None) -> list[bytes | memoryview]:
    """The file's parts, which share the chunk's memory."""
    assert chunk.values is not None
    named = {"ids": chunk.ids, "weight": chunk.values}
    named |= {_SLOT + name: slot for name, slot in chunk.slots.items()}
    if ages is not None:
        named["age"] = ages
    return _encode(named)


def decode_chunk_file(data: bytes, spec: TableSpec) -> Chunk:
    """Raises `ValueError` unless these are whole rows of such a table."""
    return _chunk(_decode(data, _columns(spec)), spec)


def decode_aged_chunk_file(data: bytes, spec: TableSpec) -> tuple[Chunk, Array]:
    """As `decode_chunk_file`, for rows that have ages."""
    arrays = _decode(data, _columns(spec) | {"age": Column(FLOAT64, ())})
    ages = arrays["age"]
    if (wrong := ~(abs(ages) <= _MOST_AGE)).any():
        raise ValueError(f"{first_where('age', ages, wrong)}, but must be within 2**53 of 0")
    return _chunk(arrays, spec), ages


def check_chunk(chunk: Chunk, spec: TableSpec) -> None:
    """Refuse what a shard would refuse."""
    check_ids(chunk.ids, chunk.ids.min(initial=0), chunk.ids.max(initial=0), spec.rows)
    check_values(chunk, spec)


def encode_waiting_file(waiting: Waiting) -> list[bytes | memoryview]:
    return _encode({"ids": waiting.ids, "pushes": waiting.pushes})


def decode_waiting_file(data: bytes, spec: TableSpec) -> Waiting:
    """Raises `ValueError` unless these are counts that such a table can have."""
    arrays = _decode(data, {"ids": _IDS, "pushes": Column(UINT8, ())})
    waiting = Waiting(arrays["ids"], arrays["pushes"])
    check_waiting(waiting, spec)
    return waiting


def encode_removed_file(ids: Array) -> list[bytes | memoryview]:
    return _encode({"ids": ids})


def decode_removed_file(data: bytes, spec: TableSpec) -> Array:
    """Raises `ValueError` unless these are ids that such a table can have lost."""
    if spec.rows is not None:
        raise ValueError(f"it has removed ids, but {spec.label} has `rows`")
    return _decode(data, {"ids": _IDS})["ids"]


def _encode(named: dict[str, Array]) -> list[bytes | memoryview]:
    arrays = dict(sorted(named.items(), key=lambda item: -item[1].itemsize))
    header = encode_header({name: Tensor(a.dtype, a.shape) for name, a in arrays.items()})
    return [header, *map(raw_bytes, arrays.values())]


def _decode(data: bytes, columns: dict[str, Column]) -> dict[str, Array]:
    """Exactly these tensors, each with a line for each of the `ids`."""
    header = Header(io.BytesIO(data), len(data))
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
    return arrays


def _chunk(arrays: dict[str, Array], spec: TableSpec) -> Chunk:
    slots = {name: arrays[_SLOT + name] for name in spec.slots}
    return Chunk(arrays["ids"], arrays["weight"], slots)


def _columns(spec: TableSpec) -> dict[str, Column]:
    slots = {_SLOT + name: column for name, column in spec.slots.items()}
    return {"ids": _IDS, "weight": Column(spec.exact_type, (spec.stored_width,)), **slots}
