"""`embank import` and `embank export`."""

from typing import Annotated

import typer

import embank
from embank.cli.bars import progress_bars
from embank.cli.options import Addresses, TableName, Timeout
from embank.client import session_of
from embank.files.interchange.exporting import export_changes
from embank.files.interchange.importing import import_rows
from embank.files.interchange.options import Options
from embank.tables.cursors import parse_cursor
from embank.tables.handle import open_table_of
from embank_kernels.dtypes import table_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import unquoted

_IMPORTED = (
    "A Hugging Face folder, or a safetensors, NumPy, PyTorch, word2vec, GloVe, fastText .vec, CSV, "
    "TSV or Parquet file. Text may be gzipped."
)
_EXPORTED = (
    "A .safetensors, .npy, .npz or .parquet file, or word2vec text as .txt, .vec or .txt.gz."
)


def import_(
    table: TableName,
    file: Annotated[str, typer.Argument(metavar="FILE", show_default=False, help=_IMPORTED)],
    addresses: Addresses,
    key: Annotated[
        str | None,
        typer.Option(
            "--key", metavar="KEY", help="The rows' tensor, or columns as A,B,C or FIRST:LAST."
        ),
    ] = None,
    ids: Annotated[
        str | None,
        typer.Option(
            "--ids", metavar="KEY|none", help="The ids' tensor or column. none counts from 0."
        ),
    ] = None,
    vocab_out: Annotated[
        str | None,
        typer.Option("--vocab-out", metavar="FILE", help="Save the words there, one a line."),
    ] = None,
    text: Annotated[
        bool | None,
        typer.Option("--text/--no-text", help="Whether the ids are words to hash, or integers."),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option("--header/--no-header", help="Whether a text file's first line is a header."),
    ] = None,
    trim: Annotated[
        bool | None,
        typer.Option("--trim/--no-trim", help="Whether spaces around words in text are padding."),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option("--encoding", metavar="NAME", help="That of a text file, if not UTF-8."),
    ] = None,
    timeout: Timeout = 60,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="TYPE", help="A new table's float type, or int8."),
    ] = None,
) -> None:
    """Fill a table with a file's rows, or make a frozen table of them."""
    wanted = None if dtype is None else table_type(dtype)
    options = Options(
        key=key, ids=ids, text=text, header=header, trim=trim, encoding=encoding, dtype=wanted
    )
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        done = import_rows(session_of(client), table, file, options, progress, vocab_out)
    if done.deleted is None:
        typer.echo(f'imported {done.rows:,} rows into table "{table}" from {done.origin}')
    else:
        typer.echo(
            f'applied a file of changes to table "{table}": '
            f"wrote {done.rows:,} rows, and deleted {done.deleted:,}"
        )


def export(
    table: TableName,
    file: Annotated[str, typer.Argument(metavar="FILE", show_default=False, help=_EXPORTED)],
    addresses: Addresses,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="TYPE", help="float32, float64, float16 or bfloat16."),
    ] = None,
    vocab: Annotated[
        str | None,
        typer.Option("--vocab", metavar="FILE", help="Words, one a line, to write for the ids."),
    ] = None,
    timeout: Timeout = 60,
    since: Annotated[
        str | None,
        typer.Option(
            "--since",
            metavar="CURSOR|none",
            help="Only what changed since an earlier export's cursor. none gives the first.",
        ),
    ] = None,
) -> None:
    """Write a table's rows to a file, for serving."""
    if since is not None:
        if vocab is not None:
            raise InvalidArgument("--since writes ids, and no words; leave --vocab out")
        _export_since(table, file, addresses, dtype, timeout, _read_cursor(since))
        return
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        client.table(table).export(file, dtype=dtype, vocab=vocab, progress=progress)
    typer.echo(f'exported table "{table}" to {file}')


def _export_since(
    table: str, file: str, addresses: str, dtype: str | None, timeout: float, since: str | None
) -> None:
    """The cursor alone goes to standard output, for a script to keep."""
    with embank.connect(addresses, timeout=timeout) as client, progress_bars() as progress:
        opened = open_table_of(client.table(table))
        rows, catchup = export_changes(opened, file, since, dtype, progress)
    what = f"{rows:,} changed rows and {len(catchup.deleted):,} deleted ids"
    if catchup.full:
        what = f"all {rows:,} rows"
    typer.echo(f'exported {what} of table "{table}" to {file}', err=True)
    typer.echo(catchup.cursor)


def _read_cursor(text: str) -> str | None:
    cursor = unquoted(text)
    if cursor.lower() in ("", "none"):
        return None
    try:
        parse_cursor("--since", cursor)
    except InvalidArgument:
        raise InvalidArgument(
            f"--since is {text[:40]!r}, but must be the whole cursor that an earlier export "
            "printed and stored in its file, or none for a first export"
        ) from None
    return cursor
