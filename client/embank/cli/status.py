"""`embank status`: the shards and their tables, for people or as JSON."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from embank.cli.observer import Observation, Observer, metrics_url
from embank.cli.options import Addresses
from embank_protos.codecs.modes import Sync, decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.limits import size_text
from embank_protos.v1 import table_pb2
from embank_protos.wire.payload import DTYPES

_UNBOUNDED_WIDTH = 10_000


def status(
    addresses: Addresses,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Wait for each shard.")] = 5,
) -> None:
    """Show the shards and their tables. Exits with status 1 if a shard is silent or lost data."""
    with Observer(addresses, timeout) as observer:
        seen = observer.first_look(metrics=False)
    shards = [_shard(shard) for shard in seen]
    tables = _tables(seen)
    if as_json:
        report = {"shards": shards, "namespace": observer.namespace.name or None, "tables": tables}
        typer.echo(json.dumps(report, indent=2))
    else:
        _print(shards, tables, observer.namespace.where)
    if any(shard.described is None or shard.lost for shard in seen):
        raise typer.Exit(1)


def _shard(seen: Observation) -> dict[str, Any]:
    if seen.described is None:
        return {"address": seen.address, "up": False, "error": seen.fault}
    fields = ("shard", "cluster", "version", "device", "memory_used_bytes", "memory_limit_bytes")
    return {
        "address": seen.address,
        "up": True,
        **{field: getattr(seen.described, field) for field in fields},
        "metrics_url": metrics_url(seen.address, seen.described),
        "lost_tables": list(seen.lost),
        **({"error": seen.loss_text()} if seen.lost else {}),
    }


def _tables(seen: Sequence[Observation]) -> list[dict[str, Any]]:
    parts: dict[int, list[table_pb2.TableInfo]] = {}
    for shard in seen:
        for info in shard.described.tables if shard.described else ():
            parts.setdefault(info.id, []).append(info)
    answering = sum(shard.described is not None for shard in seen)
    shards = max(shard.described.shards for shard in seen if shard.described)
    tables = (_table(infos, answering, shards) for infos in parts.values())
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
        "bytes": sum(part.bytes for part in parts),
        "optimizer": spec.rule.name or None,
        "hyperparameters": decode_hyperparameters(first.hyperparameters),
        "mode": f"Sync({mode.trainers})" if isinstance(mode, Sync) else "Async",
        "updates": max(part.updates for part in parts),
    }


def _print(shards: Sequence[dict[str, Any]], tables: Sequence[dict[str, Any]], where: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED_WIDTH  # One line for each, for grep.
    view = _view("shard", "address", "state", "device", "version", "memory")
    for shard in shards:
        if not shard["up"]:
            view.add_row("?", shard["address"], "down", style="red")
            continue
        used, limit = shard["memory_used_bytes"], shard["memory_limit_bytes"]
        memory = f"{size_text(used)} of {size_text(limit)} ({used / limit:.0%})"
        state = "lost data" if shard["lost_tables"] else "up"
        cells = shard["shard"], shard["address"], state, shard["device"], shard["version"], memory
        view.add_row(*map(str, cells), style="red" if shard["lost_tables"] else None)
    console.print(view, "")
    titles = ["table", "rows", "row", "memory", "optimizer", "mode", "updates"]
    any_placed = not all(table["is_on_all_shards"] for table in tables)
    if any_placed:
        titles.append("on shards")
    view = _view(*titles)
    for table in tables:
        row = [
            table["name"] + ("" if table["stage"] == "ready" else f" ({table['stage']})"),
            f"{table['rows']:,}",
            f"{table['dim']} {table['dtype']}",
            size_text(table["bytes"]),
            table["optimizer"] or "frozen",
            table["mode"],
            f"{table['updates']:,}",
        ]
        if any_placed:
            row.append("all" if table["is_on_all_shards"] else ",".join(map(str, table["shards"])))
        view.add_row(*row)
    if tables and where:
        console.print(f"Tables{where}:")
    console.print(view if tables else f"There are no tables{where}.")
    for shard in shards:
        if not shard["up"]:
            console.print(f"{shard['address']}: {shard['error']}. Its rows are not counted.")
        elif shard["lost_tables"]:
            console.print(shard["error"], style="red")


def _view(*titles: str) -> Table:
    columns = (Column(title, overflow="fold") for title in titles)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
