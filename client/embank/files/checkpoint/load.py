"""`client.load`: one pass checks the files and the shards' room, and a second fills the tables."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from embank.files import fit_check
from embank.files.atomic import PathLike, as_path
from embank.files.checkpoint.chunks import check_chunk, decode_chunk_file
from embank.files.checkpoint.folder import MANIFEST, opened, read_file
from embank.files.checkpoint.manifest import Manifest, SavedTable, damaged
from embank.files.checkpoint.selection import chosen_names
from embank.files.progress import Meter, Progress
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.handle import Handle
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import NotFound, ResourceExhausted
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.limits import MAX_TABLES
from embank_protos.v1 import shard_pb2 as pb

_WITHOUT_ROOM = (
    "load it on as many shards as it was saved from, or let the rest go with "
    "allow_eviction=True (--allow-eviction); nothing was changed"
)


def load(
    session: Session,
    path: PathLike,
    tables: Iterable[str | Handle] | None,
    allow_eviction: bool,
    progress: Progress | None,
) -> bytes | None:
    folder = as_path(path)
    names = None if tables is None else chosen_names(tables)
    with opened(folder) as manifest:
        chosen = _choose(folder, manifest, names)
        extra = None if manifest.extra is None else read_file(folder, manifest.extra)
        total = sum(file.bytes for table in chosen for file in table.chunks)
        meter = Meter(progress, "checking", total)
        needs = []
        for table in chosen:
            rows = _check_files(folder, table, session.shards, meter)
            if not allow_eviction:
                fit_check.check_max_rows(table.spec, rows, _WITHOUT_ROOM)
            kept = np.minimum(rows, fit_check.shares_of_max_rows(table.spec, session.shards))
            needs.append(fit_check.bytes_by_shard(table.spec, kept))
        shards = session.cluster.describe(all_tables=True)
        ordered = _in_an_order_that_fits(shards, chosen, needs)
        # The mode belongs to the job that runs now, which may have another number of trainers.
        has_mode = {info.spec.name for info in shards[0].tables if info.mode.WhichOneof("kind")}
        meter = Meter(progress, "loading", total)
        for table in ordered:
            mode = None if table.spec.name in has_mode else table.mode
            fill = functools.partial(_fill, session, folder, table, meter)
            Catalog(session).replace(table.spec, mode, fill)
    return extra


def _choose(folder: Path, manifest: Manifest, names: list[str] | None) -> list[SavedTable]:
    saved = {table.spec.name: table for table in manifest.tables}
    for name in names or ():
        if name not in saved:
            raise NotFound(f'the checkpoint in {folder} has no "{name}"; it has {list(saved)}')
    return [saved[name] for name in (saved if names is None else names)]


def _chunks(folder: Path, table: SavedTable, meter: Meter, check: bool) -> Iterator[Chunk]:
    for file in table.chunks:
        try:
            chunk = decode_chunk_file(read_file(folder, file), table.spec)
            if check:
                check_chunk(chunk, table.spec)
        except ValueError as error:
            raise damaged(folder / file.name, error) from None
        yield chunk
        meter.advance(file.bytes)


def _check_files(folder: Path, table: SavedTable, shards: int, meter: Meter) -> Array:
    """Returns how many rows each shard gets."""
    spec = table.spec
    rows = np.zeros(shards, INT64)
    for chunk in _chunks(folder, table, meter, check=True):
        rows += fit_check.rows_by_shard(chunk.ids, shards)
    if spec.rows not in (None, rows.sum()):
        why = f"{spec.label} has {spec.rows} rows, but its chunks hold {rows.sum()}"
        raise damaged(folder / MANIFEST, why)
    return rows


def _in_an_order_that_fits(
    shards: Sequence[pb.DescribeResponse], tables: list[SavedTable], needs: list[list[int]]
) -> list[SavedTable]:
    """Order the tables so that those which free memory go first, and check that each fits."""
    sizes = [{info.spec.name: info.bytes for info in shard.tables} for shard in shards]
    count = len({table.spec.name for table in tables}.union(*sizes))
    if count > MAX_TABLES:
        raise ResourceExhausted(f"there would be {count} tables, but the limit is {MAX_TABLES}")
    growth = [
        [new - old.get(table.spec.name, 0) for new, old in zip(need, sizes, strict=True)]
        for table, need in zip(tables, needs, strict=True)
    ]
    order = sorted(range(len(tables)), key=lambda number: sum(growth[number]))
    more = [0] * len(shards)
    for number in order:
        more = [before + added for before, added in zip(more, growth[number], strict=True)]
        fit_check.check_memory(shards, more, f"loading {tables[number].spec.label}")
    return [tables[number] for number in order]


def _fill(session: Session, folder: Path, table: SavedTable, meter: Meter, new: TableRef) -> None:
    if table.hyperparameters:
        values = encode_hyperparameters(table.hyperparameters)
        change = pb.SetHyperparameters(table=new.id, values=values)
        session.change_each(pb.ChangeRequest(set_hyperparameters=change))
    # A shard refuses a write of more rows than its share of max_rows.
    step = int(fit_check.shares_of_max_rows(table.spec, session.shards).min())
    for chunk in _chunks(folder, table, meter, check=False):
        for start in range(0, len(chunk.ids), step):
            bulk.write(session, new, chunk.take(slice(start, start + step)))
