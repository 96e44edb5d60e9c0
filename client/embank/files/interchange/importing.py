"""`embank import`: one pass checks all of a file, and a second writes its rows."""

from collections.abc import Iterator

import numpy as np

from embank.files import fit_check
from embank.files.atomic import PathLike, as_path
from embank.files.interchange.readers import StoredRows, open_rows
from embank.files.progress import Meter, Progress
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.open_table import checked_chunk
from embank_kernels.checks import as_ids, check_ids
from embank_kernels.dtypes import FLOAT16, FLOAT64, FLOATS, INT64, DType
from embank_kernels.errors import InvalidArgument, about
from embank_kernels.init import Normal
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec, check_name, default_seed
from embank_protos.v1 import table_pb2 as pb

_PIECE_ELEMENTS = 1 << 22


def import_rows(
    session: Session, name: str, path: PathLike, key: str | None, progress: Progress | None = None
) -> int:
    """Set the rows of a table, or make a frozen one. Returns how many rows the file has."""
    check_name(name)
    with open_rows(as_path(path), key) as stored:
        catalog = Catalog(session)
        dtype = _table_type(stored)
        # A table left half filled by an interrupted import is created again.
        first = catalog.describe(name)[0]
        half_made = first is not None and first.stage == pb.STAGE_FILLING
        info = None if half_made else catalog.find(name)
        table = TableRef(info, session.shards, lambda _: None) if info else None
        spec = table.spec if table else _frozen_spec(name, stored, dtype)
        _check_shape(stored, spec)
        size = stored.weight.tensor.bytes
        _check_rows(session, table, spec, _chunks(stored, spec, Meter(progress, "checking", size)))

        def fill(table: TableRef) -> None:
            for chunk in _chunks(stored, spec, Meter(progress, "importing", size)):
                bulk.write(session, table, chunk)

        if table:
            fill(table)
        else:
            catalog.create(spec, None, False, fill)
        return stored.weight.tensor.shape[0]


def _table_type(stored: StoredRows) -> DType:
    """The dtype of a new table for these arrays. Refuses any that are not rows and ids."""
    path = stored.weight.path
    dtype, shape = stored.weight.tensor
    if len(shape) != 2 or "float" not in dtype.name:
        raise InvalidArgument(
            f"{path}: the tensor is {shape} of {dtype.name}, but must be (rows, dim) of floats"
        )
    ids = stored.ids and stored.ids.tensor
    if ids and (ids.shape != shape[:1] or ids.dtype.kind not in "iu"):
        raise InvalidArgument(
            f"{path}: ids is {ids.shape} of {ids.dtype.name}, but must be {shape[:1]} of integers"
        )
    if dtype.name in FLOATS:
        return FLOATS[dtype.name]
    return FLOAT16 if dtype.itemsize == 1 else FLOAT64  # For 8-bit floats and long doubles.


def _frozen_spec(name: str, stored: StoredRows, dtype: DType) -> TableSpec:
    """As `create_table` would make it, so that a trainer's call of that opens it."""
    rows, dim = stored.weight.tensor.shape
    try:
        return TableSpec(
            name=name,
            dim=dim,
            rows=None if stored.ids else rows,
            dtype=dtype,
            master_weights=True,
            init=Normal(),
            seed=default_seed(name),
            rule=None,
        )
    except InvalidArgument as error:
        raise about(str(stored.weight.path), error) from None


def _check_shape(stored: StoredRows, spec: TableSpec) -> None:
    if spec.parameter_shape is not None:
        raise InvalidArgument(f'"{spec.name}" is a parameter, but only tables are imported')
    shape = stored.weight.tensor.shape
    any_count = stored.ids is not None or spec.rows is None
    wanted = (shape[0] if any_count else spec.rows, spec.dim)
    if shape != wanted:
        raise InvalidArgument(
            f"{stored.weight.path}: the tensor has shape {shape}, but {spec.label} needs {wanted}"
        )


def _check_rows(
    session: Session, table: TableRef | None, spec: TableSpec, chunks: Iterator[Chunk]
) -> None:
    holders = table.shards if table else range(session.shards)
    new = np.zeros(len(holders), INT64)
    for ids, _, _ in chunks:
        if table is None:
            new += fit_check.rows_by_part(ids, len(holders))
        elif spec.rows is None:
            unknown = ids[~bulk.contains(session, table, ids)]
            new += fit_check.rows_by_part(unknown, len(holders))
    shards = session.cluster.describe(spec.name)
    more = fit_check.by_shard(fit_check.bytes_by_part(spec, new), holders, len(shards))
    if table:
        stored = [sum(info.rows for info in shards[shard].tables) for shard in holders]
        advice = "make it with a larger max_rows"
        fit_check.check_max_rows(spec, new + stored, holders, len(shards), advice)
    else:  # A half-made table gives its memory back first.
        freed = [sum(info.bytes for info in shard.tables) for shard in shards]
        more = [size - old for size, old in zip(more, freed, strict=True)]
    fit_check.check_memory(shards, more, f"importing {spec.label}")


def _chunks(stored: StoredRows, spec: TableSpec, meter: Meter) -> Iterator[Chunk]:
    rows = stored.weight.tensor.shape[0]
    step = max(1, _PIECE_ELEMENTS // (spec.dim + 2))
    for start in range(0, rows, step):
        values = stored.weight.rows(start, start + step)
        ids = stored.ids.rows(start, start + step) if stored.ids else np.arange(len(values)) + start
        try:
            ids = as_ids("ids", ids)
            check_ids(ids, ids.min(), ids.max(), spec.rows)
            widened = values.astype(FLOAT16) if values.itemsize == 1 else values
            chunk = checked_chunk(spec, ids, widened, None)
        except InvalidArgument as error:
            counting = f", counting from row {start}" if start else ""
            raise about(f"{stored.weight.path}{counting}", error) from None
        yield chunk
        meter.advance(values.nbytes)
