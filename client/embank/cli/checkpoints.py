"""`embank save` and `embank load`."""

from typing import Annotated

import typer

import embank
from embank.cli.bars import progress_bars
from embank.cli.options import Addresses, Timeout
from embank.client import session_of
from embank.files.atomic import as_path, file_errors
from embank.files.checkpoint.folder import MANIFEST
from embank_kernels.spellings import read_choice, read_count
from embank_protos.limits import MAX_SHARDS

_Folder = Annotated[
    str, typer.Argument(metavar="DIR", show_default=False, help="A folder on this machine.")
]
_Tables = Annotated[
    list[str] | None,
    typer.Option("--table", metavar="NAME", help="Only this table or parameter. May be repeated."),
]


def save(
    folder: _Folder,
    addresses: Addresses,
    tables: _Tables = None,
    timeout: Timeout = 60,
    track: Annotated[
        bool, typer.Option("--track", help="Let a later save name this one in --since.")
    ] = False,
    since: Annotated[
        str | None,
        typer.Option(metavar="PARENT", help="Write only what has changed since that checkpoint."),
    ] = None,
) -> None:
    """Write a checkpoint of tables and parameters, with their optimizer state."""
    path = as_path(folder)
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        with file_errors("save to", path):
            replaces = (path / MANIFEST).exists()
        session = session_of(client)
        shards = session.on_one_cluster(lambda: session.cluster.describe(all_tables=True))
        if replaces and not any(shard.tables for shard in shards):
            where = session.settings.namespace.where
            raise embank.InvalidArgument(
                f"the cluster has no tables{where}, so saving would only erase the checkpoint in "
                f"{folder}; to restore that, use embank load"
            )
        client.save(path, tables=tables or None, track=track, since=since, progress=progress)
    typer.echo(f"saved to {folder}")


def load(
    folder: _Folder,
    addresses: Addresses,
    tables: _Tables = None,
    allow_eviction: Annotated[
        bool,
        typer.Option("--allow-eviction", help="Lose the rows beyond a shard's share of max_rows."),
    ] = False,
    rows_only: Annotated[
        bool, typer.Option("--rows-only", help="Write just the rows, into tables that exist.")
    ] = False,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Load the saved OLD as NEW. May be repeated."),
    ] = None,
    shards: Annotated[
        str | None,
        typer.Option(
            metavar="N|auto|all", help="How many shards hold each table, if not as saved."
        ),
    ] = None,
    timeout: Timeout = 60,
    storage: Annotated[
        str | None,
        typer.Option(metavar="memory|disk|host", help="Where rows are kept, if not as saved."),
    ] = None,
) -> None:
    """Replace tables and parameters with those of a checkpoint, on any number of shards."""
    new_names = _read_renames(rename or [])
    options: dict[str, object] = {} if shards is None else {"shards": _read_shards(shards)}
    if storage is not None:
        options["storage"] = read_choice("--storage", storage, ("memory", "disk", "host"))
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        client.load(
            folder,
            tables=tables or None,
            allow_eviction=allow_eviction,
            rows_only=rows_only,
            rename=new_names,
            table_options=options,
            progress=progress,
        )
    typer.echo(f"loaded from {folder}")


def _read_renames(pairs: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new or "=" in new:
            raise embank.InvalidArgument(
                f"--rename is {pair!r}, but must be OLD=NEW; repeat the flag for each table"
            )
        if names.setdefault(old, new) != new:
            raise embank.InvalidArgument(
                f"--rename maps {old!r} to both {names[old]!r} and {new!r}; load once for each"
            )
    return names


def _read_shards(text: str) -> int | str | None:
    word = text.strip().lower()
    if word in ("auto", "all"):
        return None if word == "all" else word
    try:
        return read_count("--shards", text, 1, MAX_SHARDS)
    except embank.InvalidArgument:
        raise embank.InvalidArgument(
            f"--shards is {text!r}, but must be a count from 1 to {MAX_SHARDS}, auto or all"
        ) from None
