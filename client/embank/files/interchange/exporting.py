"""A table's served rows, or its changes, in one file, which appears whole or not at all."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from embank.files.atomic import PathLike, as_path, file_errors, replacing
from embank.files.interchange.export_spool import ExportSpool
from embank.files.interchange.keys import Meaning
from embank.files.interchange.source import Catchup, Piece
from embank.files.interchange.vocabulary import Vocabulary
from embank.files.interchange.writers import ARRAY_SUFFIXES, IDS, WEIGHT, Stream, write_arrays
from embank.files.progress import Meter, Progress
from embank.files.safetensors_header import Tensor
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.changes import Changes
from embank.tables.open_table import OpenTable
from embank_kernels.dtypes import BFLOAT16, FLOAT32, INT64, Array, DType, float_type
from embank_kernels.errors import InvalidArgument, Unavailable
from embank_protos.spec import TableSpec
from embank_protos.v1 import table_pb2 as pb

_TEXT_SUFFIXES = (".txt", ".vec", ".txt.gz", ".vec.gz")
_SUFFIXES = (*ARRAY_SUFFIXES, ".parquet", *_TEXT_SUFFIXES)
_SUFFIXES_OF_CHANGES = (".safetensors", ".npz", ".parquet")


def export(
    session: Session,
    table: TableRef,
    path: PathLike,
    dtype: DTypeLike | None,
    progress: Progress | None,
    vocab: PathLike | Iterable[str] | None = None,
) -> None:
    target = as_path(path)
    suffix = _suffix_of(target)
    words = list(vocab) if isinstance(vocab, Iterator) else vocab  # It may be read twice.
    session.queue.flush()
    session.on_one_cluster(lambda: _export(session, table, target, suffix, dtype, progress, words))


def _export(
    session: Session,
    table: TableRef,
    target: Path,
    suffix: str,
    dtype: DTypeLike | None,
    progress: Progress | None,
    vocab: PathLike | Iterable[str] | None,
) -> None:
    table.check_alive()
    table.refresh()
    spec = table.spec
    identity = table.identity
    if spec.rows is None and suffix == ".npy":
        raise InvalidArgument(
            f"{spec.label} has no `rows`, so its ids must go with it, but a .npy file holds "
            "one array; use .safetensors or .npz"
        )
    if vocab is not None and suffix in ARRAY_SUFFIXES:
        raise InvalidArgument(f"the file is {target}, but words go only to .txt, .vec or .parquet")
    words = None if vocab is None else Vocabulary(vocab, spec)
    wanted = _type_to_write(spec, suffix, dtype)
    catalog = Catalog(session)
    infos = catalog.describe(spec.name)
    rows = sum(info.rows for info in infos if info)
    meter = Meter(progress, "exporting", rows * spec.dim * wanted.itemsize)
    with file_errors("write", target), replacing(target) as file:
        if spec.rows is None:
            chunks = bulk.scan(session, table, sys.maxsize, with_state=False)
            pages = ((ids, values) for ids, values, _ in chunks if values is not None)
            step = bulk.rows_in_a_piece(session, table)
            with _spooled(spec, pages, wanted, target.parent, meter) as spool:
                # A scan may meet a row twice if it is evicted or deleted, and then stored again.
                # Deletes count as `writes`.
                may_repeat = spec.evicts or _writes(catalog.describe(spec.name)) != _writes(infos)
                _write(file, suffix, spool.streams(step, may_repeat, words), words, progress)
        else:
            weight = Stream(
                Tensor(wanted, (rows, spec.dim)), _in_order(session, table, wanted, meter)
            )
            _write(file, suffix, {WEIGHT: weight}, words, None)
        if table.identity != identity:
            raise Unavailable(
                f"{spec.label} was replaced by a load or a rename meanwhile; export it again"
            )
        meter.finish()


def export_changes(
    table: OpenTable,
    path: PathLike,
    since: str | None,
    dtype: DTypeLike | None,
    progress: Progress | None,
) -> tuple[int, Catchup]:
    """Returns the number of rows, and what else the file holds."""
    return table.session.on_one_cluster(
        lambda: _export_changes(table, path, since, dtype, progress)
    )


def _export_changes(
    table: OpenTable,
    path: PathLike,
    since: str | None,
    dtype: DTypeLike | None,
    progress: Progress | None,
) -> tuple[int, Catchup]:
    # Here, so that programs which export no changes never load the readers.
    from embank.files.interchange.changes_files import write_changes

    target = as_path(path)
    suffix = _suffix_of(target)
    if suffix not in _SUFFIXES_OF_CHANGES:
        raise InvalidArgument(
            f"the file is {target}, but {suffix} has no place for the deleted ids and the cursor; "
            "with --since, use .safetensors, .npz or .parquet"
        )
    changes = Changes(table, since)
    wanted = _type_to_write(table.spec, suffix, dtype)
    step = bulk.rows_in_a_piece(table.session, table.ref)
    expected = table.info().rows * table.spec.dim * wanted.itemsize if changes.full else 0
    meter = Meter(progress, "exporting", expected)
    with (
        file_errors("write", target),
        replacing(target) as file,
        _spooled(table.spec, changes, wanted, target.parent, meter) as spool,
    ):
        arrays = spool.streams(step, may_repeat=True)
        catchup = Catchup(changes.full, changes.deleted, changes.cursor)
        write_changes(file, suffix, arrays, catchup)
    meter.finish()
    return arrays[IDS].tensor.shape[0], catchup


def _writes(infos: list[pb.TableInfo | None]) -> int:
    return sum(info.writes for info in infos if info)


def _suffix_of(path: Path) -> str:
    for suffix in _SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    raise InvalidArgument(f"the file is {path}, but must end in one of {', '.join(_SUFFIXES)}")


def _type_to_write(spec: TableSpec, suffix: str, dtype: DTypeLike | None) -> DType:
    if dtype is None:
        # Other programs read bfloat16 from safetensors alone, and float32 holds it exactly.
        return FLOAT32 if spec.dtype == BFLOAT16 and suffix != ".safetensors" else spec.read_type
    wanted = float_type(dtype)
    if wanted == BFLOAT16 and suffix == ".parquet":
        raise InvalidArgument("dtype is bfloat16, which Parquet lacks; float32 holds it exactly")
    return wanted


def _write(
    file: IO[bytes],
    suffix: str,
    arrays: dict[str, Stream],
    words: Vocabulary | None,
    progress: Progress | None,
) -> None:
    """`progress` is for rows that have been fetched already."""
    if suffix in ARRAY_SUFFIXES:
        write_arrays(file, suffix, arrays)
        return
    # Here, so that programs which write neither never load them.
    from embank.files.interchange.parquet import write_parquet
    from embank.files.interchange.text.word2vec import write_text

    weight = arrays[WEIGHT].tensor
    pieces = _with_keys(arrays, words, Meter(progress, "writing", weight.bytes))
    if suffix == ".parquet":
        without_words = Meaning.INTEGERS if IDS in arrays else Meaning.COUNTED
        write_parquet(file, weight, Meaning.WORDS if words else without_words, pieces)
    else:
        write_text(file, weight, pieces, gzipped=suffix.endswith(".gz"))


def _with_keys(
    arrays: dict[str, Stream], words: Vocabulary | None, meter: Meter
) -> Iterator[Piece]:
    stored_ids = iter(arrays[IDS].pieces) if IDS in arrays else None
    start = 0
    for values in arrays[WEIGHT].pieces:
        ids = next(stored_ids) if stored_ids else np.arange(start, start + len(values))
        yield Piece(words.words_of(ids) if words else ids, values)
        start += len(values)
        meter.advance(values.nbytes)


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
    spec: TableSpec, pages: Iterable[tuple[Array, Array]], dtype: DType, folder: Path, meter: Meter
) -> Iterator[ExportSpool]:
    """A spool in `folder` that holds all the pages, cast to `dtype`."""
    with contextlib.ExitStack() as files:
        spool = ExportSpool(Tensor(dtype, (spec.dim,)), folder, files)
        for ids, values in pages:
            cast = _cast(spec, ids, values, dtype)
            spool.append(ids, cast)
            meter.advance(cast.nbytes)
        yield spool


def _cast(spec: TableSpec, ids: Array, values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        cast = values.astype(spec.compute_type, copy=False).astype(dtype, copy=False)
    if not (finite := np.isfinite(cast)).all():
        row, column = np.argwhere(~finite)[0]
        raise InvalidArgument(
            f"{spec.label}: row {ids[row]} holds {values[row, column]}, which does not fit in "
            f"{dtype}; export it as {spec.read_type}"
        )
    return cast
