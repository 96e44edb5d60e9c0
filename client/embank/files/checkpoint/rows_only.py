"""`client.load(rows_only=True)`: saved rows are written into tables that exist."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embank.files import fit_check
from embank.files.checkpoint.manifest import SavedTable
from embank.files.checkpoint.reading import row_file_bytes, saved_rows
from embank.files.progress import Meter, Progress
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.write_checks import checked_chunk
from embank_kernels.checks import check_ids
from embank_kernels.dtypes import INT64
from embank_kernels.errors import InvalidArgument, NotFound, about
from embank_kernels.quantizing import as_read
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec

_WITHOUT_ROOM = (
    "make it with a larger max_rows, or let the rest go with allow_eviction=True; "
    "nothing was changed"
)


def load_rows(
    session: Session,
    folder: Path,
    tables: list[SavedTable],
    allow_eviction: bool,
    progress: Progress | None,
) -> None:
    """One pass checks the files and the shards' room, and a second writes."""
    pairs = [(saved, _target(session, saved.spec)) for saved in tables]
    total = sum(map(row_file_bytes, tables))
    meter = Meter(progress, "checking", total)
    shards = session.cluster.describe()
    more = np.zeros(session.shards, INT64)
    needs = []
    for saved, target in pairs:
        spec = target.spec
        added, written = _sizes(
            session, target, _chunks(folder, saved, spec, meter), allow_eviction
        )
        more += fit_check.on_devices(shards, spec, added)
        needs.append((spec, written if spec.storage == "disk" else added))
        fit_check.check_memory(shards, more.tolist(), f"loading {target.spec.label}")
    fit_check.check_storage(shards, needs, "the load")
    meter = Meter(progress, "loading", total)
    for saved, target in pairs:
        step = fit_check.most_rows_in_a_write(target)
        for chunk in _chunks(folder, saved, target.spec, meter):
            for start in range(0, len(chunk.ids), step):
                bulk.write(session, target, chunk.take(slice(start, start + step)))


def _target(session: Session, saved: TableSpec) -> TableRef:
    if (info := Catalog(session).find(saved.name)) is None:
        raise NotFound(
            f"{saved.label} does not exist{session.settings.namespace.where}, but rows_only writes "
            "into tables that do; create it first, or leave it out of `tables`"
        )
    # It never follows another load, so the rows are checked against the spec that they meet.
    target = TableRef.fixed(info, session.shards)
    if _form(target.spec) != _form(saved):
        raise InvalidArgument(
            f'"{saved.name}" was saved as {_form(saved)}, but is now {_form(target.spec)}; '
            "rows_only needs the same"
        )
    return target


def _form(spec: TableSpec) -> str:
    if spec.parameter_shape is None:
        return f"a table with dim={spec.dim}"
    return f"a parameter of shape {spec.parameter_shape}"


def _chunks(folder: Path, saved: SavedTable, target: TableSpec, meter: Meter) -> Iterator[Chunk]:
    """The saved values alone, as the target takes them."""
    for chunk, _ in saved_rows(folder, saved, meter, check=True):
        ids = chunk.ids
        try:
            check_ids(ids, ids.min(initial=0), ids.max(initial=0), target.rows)
        except InvalidArgument as error:
            raise about(f"the saved rows do not fit {target.label}", error) from None
        assert chunk.values is not None
        if saved.spec.is_quantized and target.is_quantized:
            yield chunk
        else:
            yield checked_chunk(target, ids, as_read(chunk.values), None)


def _sizes(
    session: Session, target: TableRef, chunks: Iterator[Chunk], allow_eviction: bool
) -> tuple[list[int], list[int]]:
    """For each shard, the memory of the rows that are added, and of all that are written."""
    spec = target.spec
    holders = target.shards
    written, new = fit_check.count_rows(session, target, chunks)
    stored = fit_check.stored_rows(session.cluster.describe(spec.name), holders)
    if not allow_eviction:
        fit_check.check_max_rows(spec, stored + new, holders, session.shards, _WITHOUT_ROOM)
    added = np.minimum(new, fit_check.shares_of_max_rows(spec, len(holders)) - stored)
    return (
        fit_check.bytes_by_shard(spec, added, holders, session.shards),
        fit_check.bytes_by_shard(spec, written, holders, session.shards),
    )
