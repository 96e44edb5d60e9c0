"""`client.save`: rows stream from the shards into new files, a chunk at a time."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from embank.files.atomic import PathLike, as_path, file_errors
from embank.files.checkpoint.chain import MOST_CHECKPOINTS, Chain, as_parent, opened_chain
from embank.files.checkpoint.chunks import saved_row_bytes
from embank.files.checkpoint.folder import check_size, drafting
from embank.files.checkpoint.manifest import Layer, Manifest, SavedTable
from embank.files.checkpoint.selection import chosen_names
from embank.files.checkpoint.writing import TableWriter
from embank.files.progress import Meter, Progress
from embank.session import Session
from embank.tables.catalog import Catalog
from embank.tables.handle import Handle
from embank.tables.warning import warn
from embank_kernels.errors import InvalidArgument, NotFound
from embank_kernels.spellings import read_path
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import table_pb2 as pb


def save(
    session: Session,
    path: PathLike,
    tables: Iterable[str | Handle] | None,
    extra: bytes | None,
    track: bool,
    since: PathLike | None,
    progress: Progress | None,
) -> None:
    folder = as_path(path)
    names = None if tables is None else chosen_names(session, tables)
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise InvalidArgument(f"extra is {type(extra).__name__}, but must be bytes or None")
    extra = None if extra is None else bytes(extra)
    session.queue.flush()
    session.on_one_cluster(lambda: _save(session, folder, names, extra, track, since, progress))


def _save(
    session: Session,
    folder: Path,
    names: list[str] | None,
    extra: bytes | None,
    track: bool,
    since: PathLike | None,
    progress: Progress | None,
) -> None:
    with _opened_since(since, folder) as chain, drafting(folder) as draft:
        parents = chain.manifest.tables if chain else []
        found = _find_all(session) if names is None else _find(session, names)
        total = sum(rows * saved_row_bytes(decode_spec(info.spec)) for info, rows in found)
        meter = Meter(progress, "saving", total)
        saved = []
        lost = []
        for info, _ in found:
            writer = TableWriter(session, info, draft, meter)
            table = writer.write(track or since is not None, parents)
            saved.append(table)
            if writer.whole_shards and (table.delta or _was_saved(info, parents)):
                lost.append(f"{table.spec.label} on shards {writer.whole_shards}")
        meter.finish()
        parent = as_parent(chain, folder) if chain and any(t.delta for t in saved) else None
        draft.publish(Manifest(saved, None if extra is None else draft.add("extra", extra), parent))
    if lost:
        warn(
            f"{folder} has every row of {', '.join(lost)}, since what changed there after {since} "
            "is not known. A shard forgets that when it restarts or fails over, when the table is "
            "replaced or moved to other shards, after 48 hours, and when it lacks the memory or "
            "has removed too many rows"
        )


@contextlib.contextmanager
def _opened_since(since: PathLike | None, folder: Path) -> Iterator[Chain | None]:
    """The chain that a delta in `folder` is to go on, or `None` for a full save."""
    if since is None:
        yield None
        return
    parent = read_path("since", since)
    with opened_chain(parent) as chain:
        with file_errors("save to", folder):
            is_ancestor = folder.exists() and any(map(folder.samefile, chain.folders))
        if is_ancestor:
            raise InvalidArgument(
                f"a save since {parent} builds on the checkpoint in {folder}, and so cannot "
                "replace it; save to another folder"
            )
        for table in chain.manifest.tables:
            _check_parent(parent, table)
        is_too_long = len(chain.folders) >= MOST_CHECKPOINTS
        if is_too_long:
            warn(
                f"{folder} gets every row, since {parent} ends a chain of {MOST_CHECKPOINTS} "
                "checkpoints, which is the longest that there may be"
            )
        yield None if is_too_long else chain


def _check_parent(folder: Path, table: SavedTable) -> None:
    if table.tracking is None:
        raise InvalidArgument(
            f"since is {folder}, which was saved without track=True (--track), so the shards do "
            "not know what has changed; save in full with it first"
        )
    for place, layer in (Layer(folder, table), *table.bases):
        for file in layer.row_files:
            check_size(place, file)


def _was_saved(info: pb.TableInfo, parents: list[SavedTable]) -> bool:
    """Whether the parent has this table, or the one that it has replaced."""
    return any(
        parent.spec.name == info.spec.name
        or (parent.tracking and parent.tracking.cursor.table == info.renamed_from)
        for parent in parents
    )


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
