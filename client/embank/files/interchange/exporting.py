"""`table.export`: the served rows in one file, which appears whole or not at all."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from embank.files.atomic import PathLike, as_path, file_errors, raw_bytes, replacing
from embank.files.interchange.writers import IDS, WEIGHT, Stream, suffix_of, write_arrays
from embank.files.progress import Meter, Progress
from embank.files.safetensors_header import Tensor
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank_kernels.dtypes import BFLOAT16, FLOAT32, INT64, Array, DType, float_type
from embank_kernels.errors import InvalidArgument, Unavailable
from embank_protos.spec import TableSpec


def export(
    session: Session, table: TableRef, path: PathLike, dtype: Any, progress: Progress | None
) -> None:
    target = as_path(path)
    suffix = suffix_of(target)
    session.queue.flush()
    table.check_alive()
    table.refresh()
    spec = table.spec
    id_at_start = table.id
    if spec.rows is None and suffix == ".npy":
        raise InvalidArgument(
            f"{spec.label} has no `rows`, so its ids must go with it, but a .npy file holds "
            "one array; use .safetensors or .npz"
        )
    # NumPy reads bfloat16 back as bare bytes, and float32 holds it exactly.
    default = FLOAT32 if spec.dtype == BFLOAT16 and suffix != ".safetensors" else spec.dtype
    wanted = default if dtype is None else float_type(dtype)
    rows = sum(info.rows for info in Catalog(session).describe(spec.name) if info)
    meter = Meter(progress, "exporting", rows * spec.dim * wanted.itemsize)
    with file_errors("write", target), replacing(target) as file:
        if spec.rows is None:
            with _spooled(session, table, wanted, target.parent, meter) as arrays:
                write_arrays(file, suffix, arrays)
        else:
            pieces = _in_order(session, table, wanted, meter)
            write_arrays(file, suffix, {WEIGHT: Stream(Tensor(wanted, (rows, spec.dim)), pieces)})
        if table.id != id_at_start:
            raise Unavailable(f"{spec.label} was replaced by a load meanwhile; export it again")
        meter.finish()


def _in_order(session: Session, table: TableRef, dtype: DType, meter: Meter) -> Iterator[Array]:
    rows = table.spec.rows or 0
    step = bulk.rows_in_a_piece(session, table)
    for start in range(0, rows, step):
        ids = np.arange(start, min(start + step, rows), dtype=INT64)
        values = _cast(table.spec, ids, bulk.read_values(session, table, ids), dtype)
        yield values
        meter.advance(values.nbytes)


@contextlib.contextmanager
def _spooled(
    session: Session, table: TableRef, dtype: DType, folder: Path, meter: Meter
) -> Iterator[dict[str, Stream]]:
    """Scan into temporary files: a header needs the number of rows, known only after the scan."""
    spec = table.spec
    step = bulk.rows_in_a_piece(session, table)
    rows = 0
    with tempfile.TemporaryFile(dir=folder) as ids, tempfile.TemporaryFile(dir=folder) as values:
        for chunk in bulk.scan(session, table, sys.maxsize, with_state=False):
            assert chunk.values is not None
            ids.write(raw_bytes(chunk.ids))
            meter.advance(values.write(raw_bytes(_cast(spec, chunk.ids, chunk.values, dtype))))
            rows += len(chunk.ids)
        keep = np.broadcast_to(True, rows)
        if spec.max_rows or spec.expire_after:  # A row evicted and stored anew may be met twice.
            ids.seek(0)
            keep = _last_of_each(np.frombuffer(ids.read(), INT64))
        yield {
            IDS: _replayed(ids, Tensor(INT64, ()), keep, step),
            WEIGHT: _replayed(values, Tensor(dtype, (spec.dim,)), keep, step),
        }


def _last_of_each(ids: Array) -> Array:
    """A mask of each id's last occurrence."""
    keep = np.zeros(len(ids), bool)
    _, from_the_end = np.unique(ids[::-1], return_index=True)
    keep[len(ids) - 1 - from_the_end] = True
    return keep


def _replayed(file: IO[bytes], row: Tensor, keep: Array, step: int) -> Stream:
    def pieces() -> Iterator[Array]:
        file.seek(0)
        for start in range(0, len(keep), step):
            piece = np.frombuffer(file.read(step * row.bytes), row.dtype)
            yield piece.reshape(-1, *row.shape)[keep[start : start + step]]

    return Stream(Tensor(row.dtype, (int(keep.sum()), *row.shape)), pieces())


def _cast(spec: TableSpec, ids: Array, values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        cast = values.astype(spec.compute_type, copy=False).astype(dtype, copy=False)
    if not (finite := np.isfinite(cast)).all():
        row, column = np.argwhere(~finite)[0]
        raise InvalidArgument(
            f"{spec.label}: row {ids[row]} holds {values[row, column]}, which does not fit in "
            f"{dtype}; export it as {spec.dtype}"
        )
    return cast
