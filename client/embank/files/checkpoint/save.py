"""`client.save`: rows stream from the shards into new files, a chunk at a time."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from concurrent.futures import Future

from embank.files.atomic import PathLike, as_path
from embank.files.checkpoint.chunks import (
    check_chunk,
    encode_chunk_file,
    encode_waiting_file,
    saved_row_bytes,
)
from embank.files.checkpoint.folder import Draft, drafting
from embank.files.checkpoint.manifest import Manifest, SavedFile, SavedTable
from embank.files.checkpoint.selection import chosen_names
from embank.files.progress import Meter, Progress
from embank.rpc.workers import Workers
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.handle import Handle
from embank.tables.usage import UsageReader
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument, NotFound, about
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import table_pb2 as pb


def save(
    session: Session,
    path: PathLike,
    tables: Iterable[str | Handle] | None,
    extra: bytes | None,
    progress: Progress | None,
) -> None:
    folder = as_path(path)
    names = None if tables is None else chosen_names(session, tables)
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise InvalidArgument(f"extra is {type(extra).__name__}, but must be bytes or None")
    extra = None if extra is None else bytes(extra)
    session.queue.flush()
    with drafting(folder) as draft:
        found = _find_all(session) if names is None else _find(session, names)
        total = sum(rows * saved_row_bytes(decode_spec(info.spec)) for info, rows in found)
        meter = Meter(progress, "saving", total)
        saved = [_save_table(session, info, draft, meter) for info, _ in found]
        meter.finish()
        draft.publish(Manifest(saved, None if extra is None else draft.add("extra", extra)))


def _find(session: Session, names: list[str]) -> list[tuple[pb.TableInfo, int]]:
    """Each table with its number of rows. One that is incomplete or lost raises."""
    rows = _rows_by_name(session)
    found = []
    for name in names:
        if (info := Catalog(session).find(name)) is None:
            where = session.settings.namespace.where
            raise NotFound(f'there is no table or parameter "{name}" to save{where}')
        found.append((info, rows.get(name, 0)))
    return found


def _find_all(session: Session) -> list[tuple[pb.TableInfo, int]]:
    """As `_find`. If a name has gone since it was listed, its table may now have another."""
    listed: dict[str, int] = {}
    while True:
        rows = _rows_by_name(session)
        found = [
            (info, rows[name]) for name in sorted(rows) if (info := Catalog(session).find(name))
        ]
        if len(found) == len(rows) or rows.keys() == listed.keys():
            return found
        listed = rows


def _rows_by_name(session: Session) -> dict[str, int]:
    rows: dict[str, int] = {}
    for shard in session.cluster.describe(all_tables=True):  # Even one that shard 0 has lost.
        for part in shard.tables:
            rows[part.spec.name] = rows.get(part.spec.name, 0) + part.rows
    return rows


def _save_table(session: Session, info: pb.TableInfo, draft: Draft, meter: Meter) -> SavedTable:
    # It never follows a load, so the rows match this spec.
    table = TableRef(info, session.shards, lambda _: None)
    spec = table.spec
    usage = UsageReader(session, table) if spec.evicts or spec.counts_pushes else None
    # The counts go first, so that an id which is admitted meanwhile is found among the rows.
    waiting = [
        draft.add("safetensors", *encode_waiting_file(ids))
        for ids in (usage.waiting() if usage and spec.counts_pushes else ())
    ]
    rows: Iterable[tuple[Chunk, Array | None]]
    if usage and spec.evicts:
        rows = usage.aged_rows()
    else:
        rows = ((chunk, None) for chunk in bulk.scan(session, table, sys.maxsize, with_state=True))
    files: list[Future[SavedFile]] = []
    has_ages = False
    disk = Workers("embank-save", threads=1, places=1)  # Writes a chunk while the next one comes.
    with contextlib.ExitStack() as stack:
        stack.callback(disk.wait)
        stack.callback(disk.stop)
        for chunk, ages in rows:
            try:
                check_chunk(chunk, spec)
            except InvalidArgument as error:
                raise about(f"{spec.label} could not be loaded again", error) from None
            if files:
                files[-1].result()
            parts = encode_chunk_file(chunk, ages)
            files.append(disk.submit(functools.partial(draft.add, "safetensors", *parts)))
            has_ages = ages is not None
            meter.advance(len(chunk.ids) * saved_row_bytes(spec))
    return SavedTable(
        spec,
        decode_hyperparameters(info.hyperparameters),
        table.mode if info.mode.WhichOneof("kind") else None,
        [file.result() for file in files],
        has_ages,
        waiting,
    )
