"""Runs the demo and shows what happens."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

import embank
from embank.cli.demo.docstrings import PACKAGES, Examples, read_examples
from embank.cli.demo.model import TABLE, TRAINERS, UPDATES, Model, connect
from embank.cli.demo.trainers import train
from embank.cli.scrape import scrape

_SHARDS = 2
# What a line is called, the metric that it shows, and its format.
_FIGURES = (
    ("rows", "embank_table_rows", ",.0f"),
    ("ids looked up", "embank_ids_looked_up_total", ",.0f"),
    ("updates", "embank_updates_total", ",.0f"),
    ("rows updated", "embank_rows_updated_total", ",.0f"),
    ("gradient signs that flip", "embank_rprop_sign_flip_ratio", ".1%"),
    ("step sizes at the minimum", "embank_rprop_steps_at_min_ratio", ".1%"),
    ("step sizes at the maximum", "embank_rprop_steps_at_max_ratio", ".1%"),
)


def demo() -> None:
    """Train a text classifier on a local cluster, and report its accuracy."""
    start = time.monotonic()
    console = Console(highlight=False)
    console.print("Which package of Python's standard library is a docstring from?", style="bold")
    with console.status("Reading docstrings"):
        examples = read_examples()
    held_out, training = examples[: len(examples) // 5], examples[len(examples) // 5 :]
    console.print(
        f"{len(examples):,} docstrings from {len(PACKAGES)} packages: "
        f"{len(training):,} to train on, {len(held_out):,} held out."
    )
    with contextlib.ExitStack() as stack:
        with console.status(f"Starting {_SHARDS} shards"):
            cluster = stack.enter_context(embank.LocalCluster(_SHARDS))
            model = Model(stack.enter_context(connect(cluster.addresses)))
        console.print(f"{_SHARDS} shards at {' and '.join(cluster.addresses)} hold the model.")
        console.print(f"{TRAINERS} trainer processes push its gradients; the shards apply Rprop.\n")
        _train_with_progress(console, cluster, training)
        accuracy = model.accuracy(held_out)
        console.print(_figures(cluster.metrics_urls))
    guess = np.mean(held_out.labels == np.bincount(training.labels).argmax())
    console.print(
        f"[bold]Held-out accuracy: {accuracy:.1%}[/] "
        f"(always guessing the largest package: {guess:.1%})"
    )
    console.print(f"Done in {time.monotonic() - start:.1f} s.")


def _train_with_progress(
    console: Console, cluster: embank.LocalCluster, examples: Examples
) -> None:
    columns = TextColumn("Updates"), BarColumn(), MofNCompleteColumn(), "{task.description}"
    with (
        Progress(*columns, console=console) as progress,
        contextlib.closing(train(cluster, examples)) as losses,
    ):
        task = progress.add_task("starting trainers", total=UPDATES)
        for loss in losses:
            progress.update(task, advance=1, description=f"loss {loss:.3f}")


def _figures(urls: Sequence[str]) -> Table:
    shards = [scrape(url) for url in urls]
    table = Table(f'Table "{TABLE}", from /metrics', box=box.SIMPLE_HEAD)
    for shard in range(len(shards)):
        table.add_column(f"shard {shard}", justify="right")
    for label, metric, style in _FIGURES:
        values = (shard.total(metric, table=TABLE) for shard in shards)
        table.add_row(label, *("-" if value is None else format(value, style) for value in values))
    return table
