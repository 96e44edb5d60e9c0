"""`embank status`: the shards and their tables, for people or as JSON."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from embank.cli.health import Health, role_of, sync_text
from embank.cli.observer import Observation, Observer, metrics_url
from embank.cli.options import Addresses
from embank.rpc.member import serves
from embank_protos.codecs.modes import Sync, decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.codecs.specs import decode_storage
from embank_protos.limits import size_text
from embank_protos.v1 import shard_pb2, table_pb2
from embank_protos.wire.payload import DTYPES

_UNBOUNDED_WIDTH = 10_000


def status(
    addresses: Addresses,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Wait for each shard.")] = 5,
) -> None:
    """Show the shards and their tables.

    Exits with status 1 if a shard is silent, has no leader or has lost data.
    """
    with Observer(addresses, timeout) as observer:
        seen = observer.first_look(metrics=False)
    health = Health(seen)
    tables = _tables([each.described for each in seen if each.described and each.speaks])
    if as_json:
        report = {
            "shards": [_process(each) for each in seen],
            "namespace": observer.namespace.name or None,
            "tables": tables,
            "faults": health.faults,
            "warnings": health.warnings,
        }
        typer.echo(json.dumps(report, indent=2))
    else:
        _print(seen, health, tables, observer.namespace.where)
    if not health.is_well or any(each.lost for each in seen):
        raise typer.Exit(1)


def _process(seen: Observation) -> dict[str, Any]:
    if seen.described is None:
        known = {} if seen.shard is None else {"shard": seen.shard}
        return {"address": seen.address, "up": False, **known, "error": seen.fault}
    fields = ("shard", "cluster", "version", "device", "memory_used_bytes", "memory_limit_bytes")
    standing = seen.standing
    has_lag = seen.is_replica and math.isfinite(standing.lag_seconds)
    return {
        "address": seen.address,
        "up": True,
        **{field: getattr(seen.described, field) for field in fields},
        "metrics_url": metrics_url(seen.address, seen.described),
        "lost_tables": list(seen.lost),
        "role": role_of(standing),
        "serves": serves(standing),
        "term": standing.term,
        "peer": standing.peer or None,
        "in_sync": standing.in_sync if standing.peer else None,
        "lag_seconds": standing.lag_seconds if has_lag else None,
        "note": standing.note or None,
        "replicas": [{"address": r.address, "connected": r.connected} for r in standing.replicas],
        **({"error": seen.loss_text()} if seen.lost else {}),
    }


def _tables(shards: Sequence[shard_pb2.DescribeResponse]) -> list[dict[str, Any]]:
    parts: dict[int, list[table_pb2.TableInfo]] = {}
    for shard in shards:
        for info in shard.tables:
            parts.setdefault(info.id, []).append(info)
    size = max((shard.shards for shard in shards), default=0)
    tables = (_table(infos, len(shards), size) for infos in parts.values())
    return sorted(tables, key=lambda table: table["name"])


def _table(parts: Sequence[table_pb2.TableInfo], answering: int, shards: int) -> dict[str, Any]:
    first = parts[0]
    spec = parts[0].spec
    mode = decode_mode(parts[0].mode)
    stage = table_pb2.Stage.Name(first.stage).removeprefix("STAGE_").lower()
    return {
        "name": spec.name,
        "stage": "incomplete" if stage == "ready" and len(parts) < answering else stage,
        "rows": sum(part.rows for part in parts),
        "rows_per_shard": [part.rows for part in parts],
        "shards": list(first.placement or range(shards)),
        "is_on_all_shards": not first.placement,
        "dim": spec.dim,
        "dtype": DTYPES[spec.dtype].name,
        "storage": decode_storage(spec.storage),
        "bytes": sum(part.bytes for part in parts),
        "optimizer": spec.rule.name or None,
        "hyperparameters": decode_hyperparameters(first.hyperparameters),
        "mode": f"Sync({mode.trainers})" if isinstance(mode, Sync) else "Async",
        "updates": max(part.updates for part in parts),
    }


def _print(
    seen: Sequence[Observation], health: Health, tables: Sequence[dict[str, Any]], where: str
) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED_WIDTH  # One line for each, for grep.
    console.print(_processes_view(seen, health.has_roles), "")
    if tables and where:
        console.print(f"Tables{where}:")
    if tables:
        console.print(_tables_view(tables))
    elif health.serving:
        console.print(f"There are no tables{where}.")
    served = {each.shard for each in seen if each.speaks}
    said = " ".join((*health.faults, *health.warnings))
    for each in seen:
        if each.described is None:
            is_missed = not health.has_roles or (
                health.serving < health.shards and each.shard not in served
            )
            uncounted = " Its rows are not counted." if is_missed else ""
            console.print(f"{each.address}: {each.fault}.{uncounted}")
        elif each.lost:
            console.print(each.loss_text(), style="red")
        elif each.standing.note not in said:
            console.print(f"{each.address}: {each.standing.note}")
    for warning in health.warnings:
        console.print(warning, style="yellow")
    for fault in health.faults:
        console.print(fault, style="red")


def _processes_view(seen: Sequence[Observation], has_roles: bool) -> Table:
    roles = ("role", "term", "sync") if has_roles else ()
    view = _view("shard", "address", "state", *roles, "device", "version", "memory")
    for each in seen:
        described = each.described
        if described is None:
            view.add_row(
                "?" if each.shard is None else str(each.shard), each.address, "down", style="red"
            )
            continue
        cells = [str(described.shard), each.address, "lost data" if each.lost else "up"]
        if has_roles:
            cells += [role_of(each.standing), str(each.standing.term), sync_text(each.standing)]
        used, limit = described.memory_used_bytes, described.memory_limit_bytes
        memory = f"{size_text(used)} of {size_text(limit)} ({used / limit:.0%})" if limit else "-"
        view.add_row(
            *cells, described.device, described.version, memory, style="red" if each.lost else None
        )
    return view


def _tables_view(tables: Sequence[dict[str, Any]]) -> Table:
    titles = ["table", "rows", "row", "memory", "optimizer", "mode", "updates"]
    any_placed = not all(table["is_on_all_shards"] for table in tables)
    if any_placed:
        titles.append("on shards")
    view = _view(*titles)
    for table in tables:
        where = "" if table["storage"] == "memory" else f", on {table['storage']}"
        row = [
            table["name"] + ("" if table["stage"] == "ready" else f" ({table['stage']})"),
            f"{table['rows']:,}",
            f"{table['dim']} {table['dtype']}{where}",
            size_text(table["bytes"]),
            table["optimizer"] or "frozen",
            table["mode"],
            f"{table['updates']:,}",
        ]
        if any_placed:
            row.append("all" if table["is_on_all_shards"] else ",".join(map(str, table["shards"])))
        view.add_row(*row)
    return view


def _view(*titles: str) -> Table:
    columns = (Column(title, overflow="fold") for title in titles)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
