"""`embank import` and `embank export`."""

from typing import Annotated

import typer

import embank
from embank.cli.bars import progress_bars
from embank.cli.options import Addresses, Timeout
from embank.client import session_of
from embank.files.interchange.importing import import_rows

_Table = Annotated[str, typer.Argument(metavar="TABLE", show_default=False, help="Its name.")]
_File = Annotated[
    str,
    typer.Argument(metavar="FILE", show_default=False, help="A .safetensors, .npy or .npz file."),
]


def import_(
    table: _Table,
    file: _File,
    addresses: Addresses,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Which of the file's tensors.")
    ] = None,
    timeout: Timeout = 60,
) -> None:
    """Fill a table with a file's rows, or make a frozen table of them."""
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        rows = import_rows(session_of(client), table, file, key, progress)
    typer.echo(f'imported {rows:,} rows into table "{table}"')


def export(
    table: _Table,
    file: _File,
    addresses: Addresses,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="TYPE", help="float32, float64, float16 or bfloat16."),
    ] = None,
    timeout: Timeout = 60,
) -> None:
    """Write a table's rows to a file, for serving."""
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        client.table(table).export(file, dtype=dtype, progress=progress)
    typer.echo(f'exported table "{table}" to {file}')
