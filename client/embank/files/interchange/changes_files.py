"""The files of `embank export --since`: changed rows, deleted ids, `full` and the next cursor.

Rows are `ids` and `weight`, as in any export. The rest is stored as suits each format:

- .safetensors: the tensor `deleted`, and `full` ("true" or "false") and `cursor` as metadata.
- .npz: the arrays `deleted`, `full` and `cursor`.
- .parquet: a line for each deleted id, with `deleted` true and no `weight`, and the same metadata,
  with `dim`, since there may be no row to tell it.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from embank.files.interchange import parquet
from embank.files.interchange.keys import Meaning
from embank.files.interchange.options import Options
from embank.files.interchange.source import Catchup, Piece, Source, quoted, read_errors
from embank.files.interchange.tensors import choosing
from embank.files.interchange.tensors.stored import Arrays, StoredArray
from embank.files.interchange.writers import IDS, WEIGHT, Stream, write_arrays
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import BOOL, INT64, Array, DType
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_count
from embank_protos.limits import MAX_DIM

_DELETED = "deleted"
_FULL = "full"
_CURSOR = "cursor"
_DIM = "dim"
_KIND = "a file of changes"


def write_changes(
    file: IO[bytes], suffix: str, rows: Mapping[str, Stream], catchup: Catchup
) -> None:
    metadata = {_FULL: str(catchup.full).lower(), _CURSOR: catchup.cursor}
    arrays = {_DELETED: _whole(catchup.deleted), **rows}
    if suffix == ".safetensors":
        write_arrays(file, suffix, arrays, metadata)
    elif suffix == ".npz":
        marks = {_FULL: _whole(np.array(catchup.full)), _CURSOR: _whole(np.array(catchup.cursor))}
        write_arrays(file, suffix, arrays | marks)
    else:
        _write_parquet(file, rows, catchup.deleted, metadata)


def _whole(array: Array) -> Stream:
    return Stream(Tensor(array.dtype, array.shape), [array.reshape(-1)])


def _write_parquet(
    file: IO[bytes], rows: Mapping[str, Stream], deleted: Array, metadata: dict[str, str]
) -> None:
    arrow = parquet.library("pyarrow")
    dtype, (_, dim) = rows[WEIGHT].tensor
    vectors = arrow.list_(arrow.from_numpy_dtype(dtype))  # Lists of a fixed size cannot be null.
    fields = {IDS: arrow.int64(), WEIGHT: vectors, _DELETED: arrow.bool_()}
    schema = arrow.schema(fields, {**metadata, _DIM: str(dim)})
    with parquet.open_writer(file, schema) as writer:
        for ids, values in zip(rows[IDS].pieces, rows[WEIGHT].pieces, strict=True):
            offsets = np.arange(0, values.size + 1, dim, dtype=np.int32)
            weight = arrow.ListArray.from_arrays(offsets, arrow.array(values.reshape(-1)), vectors)
            writer.write_batch(arrow.record_batch([ids, weight, np.zeros(len(ids), BOOL)], schema))
        columns = [deleted, arrow.nulls(len(deleted), vectors), np.ones(len(deleted), BOOL)]
        writer.write_batch(arrow.record_batch(columns, schema))


def read_arrays(path: Path, arrays: Arrays, options: Options) -> Source | None:
    """`None` if it is not a file of changes."""
    if not arrays.keys() >= {IDS, WEIGHT, _DELETED}:
        return None
    with read_errors(path, "file of changes"):
        if arrays.keys() >= {_FULL, _CURSOR}:
            marks = {key: str(_all_of(arrays[key]).item()) for key in (_FULL, _CURSOR)}
        else:
            marks = _metadata_of_safetensors(path)
        if not marks.keys() >= {_FULL, _CURSOR}:
            return None
        catchup = _checked(marks, _all_of(arrays[_DELETED]), options)
    rows = choosing.choose({key: arrays[key] for key in (IDS, WEIGHT)}, options)
    return dataclasses.replace(rows, catchup=catchup)


def _all_of(array: StoredArray) -> Array:
    return array.rows(0, max(array.tensor.shape[:1], default=1))


def _metadata_of_safetensors(path: Path) -> dict[str, str]:
    with contextlib.suppress(safetensors.SafetensorError):  # It has another format.
        opened: Any = safetensors.safe_open(path, "numpy")
        return opened.metadata() or {}
    return {}


def read_parquet(path: Path, file: parquet.File, options: Options) -> Source | None:
    """`None` if it is not a file of changes."""
    with parquet.errors(path):
        schema = file.schema_arrow
        marks = {
            key.decode(errors="replace"): value.decode(errors="replace")
            for key, value in (schema.metadata or {}).items()
        }
        if not (marks.keys() >= {_FULL, _CURSOR} and {*schema.names} >= {IDS, WEIGHT, _DELETED}):
            return None
        keys = file.read([IDS, _DELETED])
        is_deleted = keys[_DELETED].to_numpy()
        if is_deleted.dtype != BOOL:
            raise InvalidArgument(f"the column {_DELETED!r} must be true or false in every line")
        catchup = _checked(marks, keys[IDS].to_numpy()[is_deleted], options)
        dim = read_count("`dim`", marks.get(_DIM, ""), 1, MAX_DIM)
        dtype = _type_of_vectors(schema.field(WEIGHT).type)
    weight = Tensor(dtype, (int((~is_deleted).sum()), dim))

    def pieces(step: int) -> Iterator[Piece]:
        start = 0
        with parquet.errors(path):
            for batch in file.iter_batches(step):
                kept = batch.filter(~batch[_DELETED].to_numpy(zero_copy_only=False))
                parquet.check_lengths(kept[WEIGHT], dim, start, "values")
                if len(kept):
                    values = kept[WEIGHT].flatten().to_numpy().reshape(-1, dim)
                    yield Piece(kept[IDS].to_numpy(), values)
                start += len(kept)

    labels = f"the column {WEIGHT!r}", f"the column {IDS!r}"
    return Source(weight, pieces, Meaning.INTEGERS, False, *labels, catchup)


def _type_of_vectors(type: Any) -> DType:
    types = parquet.library("pyarrow").types
    if not (types.is_list(type) and types.is_floating(type.value_type)):
        raise InvalidArgument(f"the column {WEIGHT!r} must hold lists of floats")
    return np.dtype(f"f{type.value_type.byte_width}")


def _checked(marks: Mapping[str, str], deleted: Array, options: Options) -> Catchup:
    options.refuse(_KIND, *(field.name for field in dataclasses.fields(options)))
    full = marks[_FULL].lower()
    if full not in ("true", "false"):
        raise InvalidArgument(f"`full` is {quoted(marks[_FULL])}, but must be true or false")
    if deleted.dtype != INT64 or deleted.ndim != 1:
        raise InvalidArgument(
            f"`deleted` is {deleted.shape} of {deleted.dtype.name}, but must be (n,) of int64"
        )
    return Catchup(full == "true", deleted, marks[_CURSOR])
