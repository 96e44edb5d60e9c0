"""The first pass of a load: it checks the files, places the tables, and sees that they fit.

Invariant: nothing here changes a shard, so a load that is refused leaves every table as it was.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embank.files import fit_check
from embank.files.checkpoint.folder import MANIFEST
from embank.files.checkpoint.manifest import SavedTable, damaged
from embank.files.checkpoint.reading import file_bytes, saved_rows, saved_waiting
from embank.files.progress import Meter
from embank.session import Session
from embank.tables.catalog import Catalog
from embank.tables.placer import Placement, Placer, most_bytes
from embank.tables.warning import warn
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import ResourceExhausted
from embank_protos.codecs.specs import decode_spec
from embank_protos.codecs.usage import BYTES_A_WAITING_ID, MOST_WAITING
from embank_protos.limits import MAX_TABLES
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb

_WITHOUT_ROOM = (
    "load it on as many shards as it was saved from, or let the rest go with "
    "allow_eviction=True (--allow-eviction); nothing was changed"
)


class _Contents(NamedTuple):
    """What a table's files hold."""

    rows: Array  # For each part.
    waiting: Array  # The ids that wait for admission, for each part.
    least_age: float  # At most 0. It is negative if rows were updated during the save.


class Plan(NamedTuple):
    """Where a table will be."""

    table: SavedTable
    placement: Placement
    sizes: list[int]  # Its bytes on each shard.
    least_age: float  # As in `_Contents`. The rows of this age count as just updated.


def plan_tables(
    session: Session, folder: Path, tables: list[SavedTable], allow_eviction: bool, meter: Meter
) -> list[Plan]:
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
        plans.append(Plan(table, placement, sizes, contents.least_age))
    return plans


def checked_order(
    session: Session, shards: Sequence[pb.DescribeResponse], plans: list[Plan]
) -> list[Plan]:
    """Refuse a load that cannot fit, and else give the order to load in.

    `shards` describe all their tables.
    """
    _check_count(session, shards, [plan.table for plan in plans])
    needs = [(plan.table.spec, plan.sizes) for plan in plans]
    fit_check.check_storage(shards, needs, "the load", replaces=True)
    return _in_an_order_that_fits(shards, plans)


def _settled_placements(
    session: Session, tables: list[SavedTable], placer: Placer
) -> dict[str, Placement]:
    """By name, the placements that need no choice: all shards, or those of the old table.

    It also removes from `placer` the tables that the load will replace.
    """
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


def _in_an_order_that_fits(shards: Sequence[pb.DescribeResponse], plans: list[Plan]) -> list[Plan]:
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
