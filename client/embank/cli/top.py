"""`embank top`: a live view of the shards' calls and the tables' updates."""

import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from typing import Annotated

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from embank.cli.activity import Activity, Buckets, TableActivity
from embank.cli.health import Health, role_of, sync_text
from embank.cli.observer import Observation, Observer
from embank.cli.options import Addresses
from embank_kernels.checks import as_finite

_BARS = "·▁▂▃▄▅▆▇█"
_ASCII_BARS = ".12345678"
_LEGEND = "Times are p50/p99. Step sizes have a bar a decade, from 1e-6 to over 100."


def top(
    addresses: Addresses,
    interval: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="Between views.")] = 2,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Wait for each shard.")] = 2,
) -> None:
    """Watch training until Ctrl-C. Into a pipe or a file, print one view."""
    as_finite("--interval", interval)
    console = Console(markup=False, highlight=False, emoji=False)
    bars = _ASCII_BARS if console.options.ascii_only else _BARS
    with contextlib.suppress(KeyboardInterrupt), Observer(addresses, timeout) as observer:
        where = observer.namespace.where
        now = observer.first_look(metrics=True)
        if not console.is_terminal:
            time.sleep(interval)
            console.print(_view(now, observer.look(metrics=True), bars, where))
            return
        with Live("Measuring...", console=console, screen=True, auto_refresh=False) as live:
            live.refresh()
            while True:
                time.sleep(interval)
                before, now = now, observer.look(metrics=True)
                live.update(_view(before, now, bars, where), refresh=True)


def _view(
    before: Sequence[Observation], now: Sequence[Observation], bars: str, where: str
) -> RenderableType:
    activity = Activity(before, now)
    health = Health(now)
    title = (
        f"embank top  {time.strftime('%H:%M:%S')}  {health.serving} of {health.shards} shards up"
    )
    if where:
        title += f", tables{where}"
    losses = [shard.loss_text() for shard in now if shard.lost]
    return Group(
        Text(title, "bold" if health.is_well and not losses else "bold red"),
        *(Text(fault, "red") for fault in (*losses, *health.faults)),
        *(Text(warning, "yellow") for warning in health.warnings),
        *(Text(f"{shard.address}: {shard.fault}", "red") for shard in now if shard.fault),
        Text(_LEGEND, "dim"),
        "",
        _shards(now, activity, health.has_roles),
        "",
        _tables(activity, bars),
    )


def _shards(shards: Sequence[Observation], activity: Activity, has_roles: bool) -> Table:
    titles = ["role"] if has_roles else []
    view = _grid("shard", *titles, "memory", "lookups/s", "lookup ms", "changes/s", "change ms")
    for shard in shards:
        address = shard.address
        described = shard.described
        if described is None:
            view.add_row(
                f"{'?' if shard.shard is None else shard.shard} {address}", "down", style="red"
            )
            continue
        cells = [_role(shard)] if has_roles else []
        limit = described.memory_limit_bytes
        cells.append(f"{described.memory_used_bytes / limit:.0%}" if limit else "-")
        for method in ("Lookup", "Change"):
            calls = activity.calls.get((address, method))
            cells += (_short(calls.total), _latency(calls)) if calls else ("-", "-")
        view.add_row(f"{described.shard} {address}", *cells, style="red" if shard.lost else None)
    return view


def _role(shard: Observation) -> str:
    """Two lines, so that the view fits in 80 columns."""
    standing = shard.standing
    term = f", term {standing.term}" if standing.peer else ""
    return f"{role_of(standing)}{term}\n{sync_text(standing)}".removesuffix("\n-")


def _tables(activity: Activity, bars: str) -> Table:
    titles = ["rows", "upd/s", "ids/s", "rows/s", "flips", "at min", "at max", "step sizes"]
    tables = activity.tables
    any_placed = not all(all(table.gauges["table_held"]) for table in tables.values())
    if any_placed:
        titles.append("shards")
    view = _grid("table", *titles)
    # The busiest come first, because a screen may not hold them all.
    for name in sorted(tables, key=lambda n: (not any(tables[n].rates["updates_total"]), n)):
        table = tables[name]
        cells = [
            _short(sum(table.gauges["table_rows"])),
            _short(max(table.rates["updates_total"])),
            _short(sum(table.rates["ids_looked_up_total"])),
            _short(sum(table.rates["rows_updated_total"])),
            *(_ratio(table, kind) for kind in ("sign_flip", "steps_at_min", "steps_at_max")),
            "".join(bars[_height(share, len(bars) - 1)] for share in table.step_sizes.shares()),
        ]
        if any_placed:
            cells.append(_short(sum(table.gauges["table_held"])))
        view.add_row(name, *cells)
    return view


def _grid(first: str, *titles: str) -> Table:
    """On a narrow screen the first column folds, so that no figure is cut."""
    figures = (Column(title, justify="right", no_wrap=True) for title in titles)
    return Table(
        Column(first, overflow="fold"), *figures, box=box.SIMPLE_HEAD, show_edge=False, padding=0
    )


def _height(share: float, tallest: int) -> int:
    """Rounded up, so that the few steps that explode can be seen."""
    return min(max(math.ceil(share * tallest - 1e-9), 0), tallest)


def _ratio(table: TableActivity, kind: str) -> str:
    values = table.gauges[f"rprop_{kind}_ratio"]
    return f"{statistics.fmean(values):.0%}" if values else "-"


def _latency(calls: Buckets) -> str:
    median, slow = calls.quantile(0.5), calls.quantile(0.99)
    return f"{_short(median * 1e3)}/{_short(slow * 1e3)}" if median and slow else "-"


def _short(value: float) -> str:
    for suffix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{round(value, 2):.3g}{suffix}"
        value /= 1000
    return f"{value:.3g}T"
