"""`client.load`: one pass checks the files and the shards' room, and a second fills the tables."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embank.files import fit_check
from embank.files.atomic import PathLike, as_path
from embank.files.checkpoint.chain import opened_chain
from embank.files.checkpoint.folder import MANIFEST, read_file
from embank.files.checkpoint.manifest import Manifest, SavedTable, damaged
from embank.files.checkpoint.overrides import Overrides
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
from embank.tables.placer import Placement, Placer, most_bytes
from embank.tables.usage import UsageWriter
from embank.tables.warning import warn
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import NotFound, ResourceExhausted
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.specs import decode_spec, differences
from embank_protos.codecs.usage import BYTES_A_WAITING_ID, MOST_WAITING
from embank_protos.limits import MAX_TABLES
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2

_WITHOUT_ROOM = (
    "load it on as many shards as it was saved from, or let the rest go with "
    "allow_eviction=True (--allow-eviction); nothing was changed"
)


class _Contents(NamedTuple):
    """What a table's files hold."""

    rows: Array  # For each part.
    waiting: Array  # The ids that wait for admission, for each part.
    least_age: float  # At most 0. It is negative if rows were updated during the save.


class _Plan(NamedTuple):
    """Where a table will be."""

    table: SavedTable
    placement: Placement
    sizes: list[int]  # Its bytes on each shard.
    least_age: float  # As in `_Contents`. The rows of this age count as just updated.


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
    plans = _plan(session, folder, tables, allow_eviction, Meter(progress, "checking", total))
    shards = session.cluster.describe(all_tables=True)
    _check_count(session, shards, tables)
    needs = [(plan.table.spec, plan.sizes) for plan in plans]
    fit_check.check_storage(shards, needs, "the load", replaces=True)
    ordered = _in_an_order_that_fits(shards, plans)
    # As the first shard that has each tells, since shard 0 may have lost it.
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
    """Whoever created the table that has the name chose its arguments, and may count on them."""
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


def _plan(
    session: Session, folder: Path, tables: list[SavedTable], allow_eviction: bool, meter: Meter
) -> list[_Plan]:
    """Check each table's files and its `max_rows`, and choose its shards."""
    placer = Placer(session.cluster.describe())
    settled = _settled_placements(session, tables, placer)
    # The others go last and the largest of them first, so that the small ones even the load out.
    others = [table for table in tables if table.spec.name not in settled]
    others.sort(key=file_bytes, reverse=True)
    plans = []
    for table in [table for table in tables if table.spec.name in settled] + others:
        spec = table.spec
        placement = settled.get(spec.name)
        parts = placer.count_parts(spec) if placement is None else len(placement) or session.shards
        contents = _check_files(folder, table, parts, meter)
        part_sizes = _bytes_by_part(spec, contents)
        if placement is None:
            placement = placer.choose(parts, max(part_sizes))
        holders = placement or range(session.shards)
        if not allow_eviction:
            fit_check.check_max_rows(spec, contents.rows, holders, session.shards, _WITHOUT_ROOM)
        sizes = fit_check.by_shard(part_sizes, holders, session.shards)
        placer.add(spec, placement, sizes)
        plans.append(_Plan(table, placement, sizes, contents.least_age))
    return plans


def _settled_placements(
    session: Session, tables: list[SavedTable], placer: Placer
) -> dict[str, Placement]:
    """By name, those that need no choice. It takes the tables that will go out of `placer`."""
    settled: dict[str, Placement] = {t.spec.name: () for t in tables if t.spec.shards is None}
    if len(settled) == len(tables):
        return settled
    for spec in (table.spec for table in tables):
        infos = Catalog(session).describe(spec.name)
        if (old := next(filter(None, infos), None)) is None:
            continue
        old_spec = decode_spec(old.spec)
        placer.remove(old_spec, tuple(old.placement), [info.bytes if info else 0 for info in infos])
        # What "auto" asks for depends on the table's size.
        resized = spec.shards == "auto" and most_bytes(spec) != most_bytes(old_spec)
        if spec.shards == old_spec.shards and not resized:
            settled[spec.name] = tuple(old.placement)
    return settled


def _check_files(folder: Path, table: SavedTable, parts: int, meter: Meter) -> _Contents:
    spec = table.spec
    rows = np.zeros(parts, INT64)
    least_age = 0.0
    for chunk, ages in saved_rows(folder, table, meter, check=True):
        rows += fit_check.rows_by_part(chunk.ids, parts)
        if ages is not None:
            least_age = float(ages.min(initial=least_age))
    if spec.rows not in (None, rows.sum()):
        why = f"{spec.label} has {spec.rows} rows, but its chunks hold {rows.sum()}"
        raise damaged(folder / MANIFEST, why)
    waiting = np.zeros(parts, INT64)
    for ids, _ in saved_waiting(folder, table, meter):
        waiting += fit_check.rows_by_part(ids, parts)
    return _Contents(rows, waiting, least_age)


def _bytes_by_part(spec: TableSpec, contents: _Contents) -> list[int]:
    """The memory that the loaded table takes. Warns of admission counts that find no place."""
    rows = np.minimum(contents.rows, fit_check.shares_of_max_rows(spec, len(contents.rows)))
    waiting = np.minimum(contents.waiting, MOST_WAITING)
    if left_out := (contents.waiting - waiting).sum():
        warn(
            f"{spec.label} loses the admission counts of {left_out} ids, because a shard counts "
            f"at most {MOST_WAITING}; load it on more shards to keep them"
        )
    sizes = zip(fit_check.bytes_by_part(spec, rows), waiting.tolist(), strict=True)
    return [size + ids * BYTES_A_WAITING_ID for size, ids in sizes]


def _check_count(
    session: Session, shards: Sequence[pb.DescribeResponse], tables: list[SavedTable]
) -> None:
    names = {info.spec.name for shard in shards for info in shard.tables}
    names.update(table.spec.name for table in tables)
    count = len(names) + session.cluster.count_other_tables()
    if count > MAX_TABLES:
        raise ResourceExhausted(f"there would be {count} tables, but the limit is {MAX_TABLES}")


def _in_an_order_that_fits(
    shards: Sequence[pb.DescribeResponse], plans: list[_Plan]
) -> list[_Plan]:
    """Order the tables so that those which free memory go first, and check that each fits."""
    sizes = [{info.spec.name: info.bytes for info in shard.tables} for shard in shards]
    needs = [fit_check.on_devices(shards, plan.table.spec, plan.sizes) for plan in plans]
    growth = [
        [new - old.get(plan.table.spec.name, 0) for new, old in zip(need, sizes, strict=True)]
        for plan, need in zip(plans, needs, strict=True)
    ]
    order = sorted(range(len(plans)), key=lambda number: sum(growth[number]))
    more = [0] * len(shards)
    specs = [plan.table.spec for plan in plans if plan.table.spec.storage != "memory"]
    for number in order:
        more = [before + added for before, added in zip(more, growth[number], strict=True)]
        fit_check.check_memory(shards, more, f"loading {plans[number].table.spec.label}", specs)
    return [plans[number] for number in order]


def _fill(session: Session, folder: Path, plan: _Plan, meter: Meter, new: TableRef) -> None:
    table = plan.table
    if table.hyperparameters:
        values = encode_hyperparameters(table.hyperparameters)
        change = pb.SetHyperparameters(table=new.id, values=values)
        session.change_each(pb.ChangeRequest(set_hyperparameters=change))
    usage = UsageWriter(session, new) if table.has_usage else None
    # A shard refuses a write of more rows than its share of max_rows.
    step = int(fit_check.shares_of_max_rows(table.spec, len(new.shards)).min())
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
