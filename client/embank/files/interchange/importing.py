"""`embank import`: one pass checks all of a file, and a second writes its rows."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from embank.files import fit_check
from embank.files.atomic import PathLike, as_path, file_errors, replacing
from embank.files.interchange import vocabulary
from embank.files.interchange.keys import Meaning, ids_of, words_of
from embank.files.interchange.options import Options
from embank.files.interchange.source import Source
from embank.files.progress import Meter, Progress
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.write_checks import checked_chunk
from embank_kernels.checks import check_ids
from embank_kernels.dtypes import FLOAT16, FLOAT64, FLOATS, INT64, Array, DType
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.init import Normal
from embank_kernels.spellings import read_path
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec, check_name, default_seed
from embank_protos.v1 import table_pb2 as pb

_PIECE_ELEMENTS = 1 << 22
_PIECE_ROWS = 1 << 17  # Each may have a word, which takes more memory than a narrow row.


class Imported(NamedTuple):
    rows: int
    origin: str  # Where the values and the ids came from.
    deleted: int | None = None  # The rows that a file of changes has removed.


def import_rows(
    session: Session,
    name: str,
    path: PathLike,
    options: Options,
    progress: Progress | None = None,
    vocab_out: PathLike | None = None,
) -> Imported:
    """Set the rows of a table, or make a frozen one. A file of changes also deletes rows."""
    return session.on_one_cluster(
        lambda: _import(session, name, path, options, progress, vocab_out)
    )


def _import(
    session: Session,
    name: str,
    path: PathLike,
    options: Options,
    progress: Progress | None,
    vocab_out: PathLike | None,
) -> Imported:
    # Here, so that programs which import no file never load the readers.
    from embank.files.interchange.formats import open_source

    check_name(name)
    file = as_path(path)
    catalog = Catalog(session)
    table = _existing_table(session, name)
    if table and options.dtype is not None and table.spec.dtype != options.dtype:
        raise InvalidArgument(
            f"--dtype is {options.dtype}, but {table.spec.label} exists as {table.spec.dtype}; "
            "leave --dtype out, or import under another name"
        )
    with contextlib.ExitStack() as files:
        vocab = None if vocab_out is None else files.enter_context(_new_vocabulary(vocab_out, file))
        source = open_source(file, options, table.spec if table else None, progress, files)
        try:
            spec = table.spec if table else _frozen_spec(name, source, options.dtype)
            _check_source(source, spec, vocab is not None)
        except InvalidArgument as error:
            raise about(str(file), error) from None
        size = source.weight.bytes
        checking = _chunks(file, source, spec, Meter(progress, "checking", size), vocab)
        gone = np.empty(0, INT64)
        if table and source.catchup:
            gone = _to_delete(session, table, file, source)
        _check_rows(session, table, spec, checking, gone)

        def fill(table: TableRef) -> None:
            for chunk in _chunks(file, source, spec, Meter(progress, "importing", size), None):
                bulk.write(session, table, chunk)

        if table:
            bulk.delete(session, table, gone)  # First, so that the rows have room.
            fill(table)
        else:
            catalog.create(spec, None, False, fill)
    return Imported(source.weight.shape[0], _origin(source), len(gone) if source.catchup else None)


def _to_delete(session: Session, table: TableRef, path: Path, source: Source) -> Array:
    """The distinct, stored ids that a file of changes says are gone."""
    assert source.catchup
    if not source.catchup.full:
        deleted = np.unique(source.catchup.deleted)
        try:
            check_ids(deleted, deleted.min(initial=0), deleted.max(initial=0), table.spec.rows)
        except InvalidArgument as error:
            raise about(f"{path}, of the deleted ids", error) from None
        stored: Array = deleted[bulk.contains(session, table, deleted)]
        return stored
    # Copies, since a view of the ids would keep each piece's values in memory.
    given = _chunks(path, source, table.spec, Meter(None, "", 0), None)
    held = bulk.scan(session, table, sys.maxsize, with_state=False)
    kept, had = (
        np.concatenate([np.empty(0, INT64), *(chunk.ids.copy() for chunk in chunks)])
        for chunks in (given, held)
    )
    return np.setdiff1d(had, kept)


def _existing_table(session: Session, name: str) -> TableRef | None:
    catalog = Catalog(session)
    # A table left half filled by an interrupted import is created again.
    first = catalog.describe(name)[0]
    half_made = first is not None and first.stage == pb.STAGE_FILLING
    if half_made or (info := catalog.find(name)) is None:
        return None
    table = TableRef.fixed(info, session.shards)
    if table.spec.parameter_shape is not None:
        raise InvalidArgument(f'"{name}" is a parameter, but only tables are imported')
    return table


@contextlib.contextmanager
def _new_vocabulary(vocab_out: PathLike, source: Path) -> Iterator[IO[bytes]]:
    """A file that appears only once the rows have been written."""
    path = read_path("vocab_out", vocab_out)
    with file_errors("write", path):
        if path.exists() and (not path.is_file() or (source.exists() and path.samefile(source))):
            raise InvalidArgument(
                f"--vocab-out is {path}, but must be a plain file, and not the one to import"
            )
        with replacing(Path(os.path.realpath(path))) as file:
            yield file


def _table_type(stored: DType) -> DType:
    if stored.name in FLOATS:
        return FLOATS[stored.name]
    return FLOAT16 if stored.itemsize == 1 else FLOAT64  # For 8-bit floats and long doubles.


def _frozen_spec(name: str, source: Source, dtype: DType | None) -> TableSpec:
    """As `create_table` would make it, so that a trainer's call of that opens it."""
    if source.catchup and not source.catchup.full:
        raise InvalidArgument(
            f'it holds only the changes since a cursor, but there is no table "{name}" to apply '
            "them to; first import a file of `embank export --since none`, and each one after it"
        )
    rows, dim = source.weight.shape
    return TableSpec(
        name=name,
        dim=dim,
        rows=rows if source.meaning is Meaning.COUNTED else None,
        dtype=_table_type(source.weight.dtype) if dtype is None else dtype,
        master_weights=True,
        init=Normal(),
        seed=default_seed(name),
        rule=None,
    )


def _check_source(source: Source, spec: TableSpec, saves_words: bool) -> None:
    if saves_words and not source.has_words:
        raise InvalidArgument("--vocab-out saves words, but the rows have none")
    if source.meaning is Meaning.WORDS and spec.rows is not None:
        raise InvalidArgument(
            f"words are hashed to ids of 64 bits, but {spec.label} has rows={spec.rows}; "
            "import into a table without `rows`, or count the rows from 0 with --ids none"
        )
    shape = source.weight.shape
    any_count = source.meaning is not Meaning.COUNTED or spec.rows is None
    wanted = (shape[0] if any_count else spec.rows, spec.dim)
    if shape != wanted:
        raise InvalidArgument(f"the rows have shape {shape}, but {spec.label} needs {wanted}")


def _check_rows(
    session: Session, table: TableRef | None, spec: TableSpec, chunks: Iterator[Chunk], gone: Array
) -> None:
    """New rows take the room of those that are `gone`."""
    holders = table.shards if table else range(session.shards)
    written, new = fit_check.count_rows(session, table, chunks)
    if len(gone) and spec.rows is None:
        new = np.maximum(new - fit_check.rows_by_part(gone, len(holders)), 0)
    shards = session.cluster.describe(spec.name)
    more = fit_check.bytes_by_shard(spec, new, holders, len(shards))
    if spec.storage != "memory":
        rows = written if spec.storage == "disk" else new
        sizes = fit_check.bytes_by_shard(spec, rows, holders, len(shards))
        everything = session.cluster.describe()
        fit_check.check_storage(everything, [(spec, sizes)], f"importing {spec.label}")
        more = fit_check.on_devices(shards, spec, more)
    if table:
        stored = fit_check.stored_rows(shards, holders)
        advice = "make it with a larger max_rows"
        fit_check.check_max_rows(spec, new + stored, holders, len(shards), advice)
    else:  # A half-made table gives its memory back first.
        freed = [sum(info.bytes for info in shard.tables) for shard in shards]
        more = [size - old for size, old in zip(more, freed, strict=True)]
    fit_check.check_memory(shards, more, f"importing {spec.label}")


def _chunks(
    path: Path, source: Source, spec: TableSpec, meter: Meter, vocab: IO[bytes] | None
) -> Iterator[Chunk]:
    start = 0
    step = max(1, min(_PIECE_ROWS, _PIECE_ELEMENTS // (spec.dim + 2)))
    for keys, values in source.pieces(step):
        try:
            if keys is None or source.meaning is Meaning.COUNTED:
                ids = np.arange(start, start + len(values))
            else:
                ids = ids_of(keys, source.meaning, any_id=spec.rows is None)
            check_ids(ids, ids.min(), ids.max(), spec.rows)
            widened = values.astype(FLOAT16) if values.itemsize == 1 else values
            chunk = checked_chunk(spec, ids, widened, None)
            if vocab and keys is not None:
                vocabulary.write_words(vocab, words_of(keys))
        except Error as error:
            counting = f", counting from row {start}" if start else ""
            raise about(f"{path}{counting}", error) from None
        yield chunk
        start += len(values)
        meter.advance(values.nbytes)


def _origin(source: Source) -> str:
    ids = {
        Meaning.COUNTED: "count from 0",
        Meaning.INTEGERS: f"are the integers in {source.keys_from}",
        Meaning.WORDS: f"are hash_ids of the words in {source.keys_from}",
    }
    return f"{source.values_from}; the ids {ids[source.meaning]}"
