"""`client.load`: one pass checks the files and the shards' room, and a second fills the tables."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path

from embank.files import fit_check
from embank.files.atomic import PathLike, as_path
from embank.files.checkpoint.chain import opened_chain
from embank.files.checkpoint.folder import read_file
from embank.files.checkpoint.manifest import Manifest, SavedTable
from embank.files.checkpoint.overrides import Overrides
from embank.files.checkpoint.planning import Plan, checked_order, plan_tables
from embank.files.checkpoint.reading import file_bytes, saved_rows, saved_waiting
from embank.files.checkpoint.rows_only import load_rows
from embank.files.checkpoint.selection import chosen_names
from embank.files.progress import Meter, Progress
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.handle import Handle
from embank.tables.integrity import warn_of_losses
from embank.tables.usage import UsageWriter
from embank.tables.warning import warn
from embank_kernels.errors import NotFound
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.specs import decode_spec, differences
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2


def load(
    session: Session,
    path: PathLike,
    tables: Iterable[str | Handle] | None,
    allow_eviction: bool,
    progress: Progress | None,
    rows_only: bool,
    overrides: Overrides,
) -> bytes | None:
    folder = as_path(path)
    names = None if tables is None else chosen_names(session, tables)
    with opened_chain(folder) as (manifest, _):
        chosen = overrides.apply(_choose(folder, manifest, names, overrides.rename))
        for table in chosen:  # Refuse a name that is too long here, before anything changes.
            session.settings.namespace.full_name(table.spec.name)
        extra = None if manifest.extra is None else read_file(folder, manifest.extra)

        def fill() -> None:
            if rows_only:
                load_rows(session, folder, chosen, allow_eviction, progress)
            else:
                _replace_tables(session, folder, chosen, allow_eviction, progress, overrides)

        session.on_one_cluster(fill)
    session.on_one_cluster(
        lambda: warn_of_losses(session, session.cluster.describe(all_tables=True))
    )
    return extra


def _replace_tables(
    session: Session,
    folder: Path,
    tables: list[SavedTable],
    allow_eviction: bool,
    progress: Progress | None,
    overrides: Overrides,
) -> None:
    total = sum(map(file_bytes, tables))
    checking = Meter(progress, "checking", total)
    plans = plan_tables(session, folder, tables, allow_eviction, checking)
    shards = session.cluster.describe(all_tables=True)
    ordered = checked_order(session, shards, plans)
    # Each table as the lowest shard that has it describes it, since shard 0 may have lost it.
    olds = {info.spec.name: info for shard in reversed(shards) for info in shard.tables}
    for table in tables:
        if table.spec.name in olds:
            _warn_if_unlike(session, table.spec, overrides)
    meter = Meter(progress, "loading", total)
    for plan in ordered:
        table = plan.table
        old = olds.get(table.spec.name)
        # The mode belongs to the job that runs now, which may have another number of trainers.
        mode = None if old and old.mode.WhichOneof("kind") else table.mode
        fill = functools.partial(_fill, session, folder, plan, meter)
        Catalog(session).replace(table.spec, plan.placement, mode, fill)


def _warn_if_unlike(session: Session, saved: TableSpec, overrides: Overrides) -> None:
    """Warn if the saved table's arguments differ from those of the table that it replaces."""
    old = next(filter(None, Catalog(session).after_any_rename(saved.name)), None)
    if old is None or old.stage != table_pb2.STAGE_READY:
        return
    created = decode_spec(old.spec)
    if created.parameter_shape is None and saved.parameter_shape is None:
        created = dataclasses.replace(created, **overrides.options)  # The caller asked for those.
    if found := differences(saved, created):
        warn(
            f"load replaces {saved.label} by the saved one, in which {'; '.join(found)}. To keep "
            "the table as it was created and take just the saved rows, pass rows_only=True"
        )


def _choose(
    folder: Path, manifest: Manifest, names: list[str] | None, rename: dict[str, str]
) -> list[SavedTable]:
    saved = {table.spec.name: table for table in manifest.tables}
    for name in (*rename, *(names or ())):
        if name not in saved:
            hint = ". `tables` and the keys of `rename` are the saved names" if rename else ""
            raise NotFound(
                f'the checkpoint in {folder} has no "{name}"; it has {list(saved)}{hint}'
            )
    return [saved[name] for name in (saved if names is None else names)]


def _fill(session: Session, folder: Path, plan: Plan, meter: Meter, new: TableRef) -> None:
    table = plan.table
    if table.hyperparameters:
        values = encode_hyperparameters(table.hyperparameters)
        change = pb.SetHyperparameters(table=new.id, values=values)
        session.change_each(pb.ChangeRequest(set_hyperparameters=change))
    usage = UsageWriter(session, new) if table.has_usage else None
    step = fit_check.most_rows_in_a_write(new)
    for chunk, ages in saved_rows(folder, table, meter, check=False):
        for start in range(0, len(chunk.ids), step):
            piece = slice(start, start + step)
            if usage and ages is not None:
                usage.write_rows(chunk.take(piece), ages[piece] - plan.least_age)
            else:
                bulk.write(session, new, chunk.take(piece))
    for waiting in saved_waiting(folder, table, meter):
        assert usage
        usage.write_waiting(waiting)
