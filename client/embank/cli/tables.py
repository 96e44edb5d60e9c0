"""The commands on one table: `get`, `nearest`, `delete`, `rename` and `drop`; and `purge`."""

from typing import Annotated, cast

import numpy as np
import typer

import embank
from embank.cli.keys import Keys
from embank.cli.options import Addresses, TableName, Timeout
from embank.tables.handle import open_table_of
from embank_kernels.dtypes import FLOAT32, FLOAT64, INT64, Array
from embank_kernels.errors import AlreadyExists, Error, InvalidArgument, about
from embank_kernels.nearest import Metric
from embank_kernels.spellings import read_choice
from embank_protos.codecs.top_k import METRICS

# Half of all hashed ids are negative, and must not be taken for options.
TAKES_KEYS = {"ignore_unknown_options": True}
_PURGED = "purged the shards' files"

_Keys = Annotated[
    list[str],
    typer.Argument(metavar="KEY...", show_default=False, help="Ids, or words with --text."),
]
_Text = Annotated[bool, typer.Option("--text", help="A KEY is a word, and not an id.")]
_Vocab = Annotated[
    str | None,
    typer.Option("--vocab", metavar="FILE", help="Words, one a line, to show for the ids."),
]


def get(
    table: TableName,
    keys: _Keys,
    addresses: Addresses,
    state: Annotated[bool, typer.Option("--state", help="Show the optimizer's slots too.")] = False,
    text: _Text = False,
    vocab: _Vocab = None,
    timeout: Timeout = 60,
) -> None:
    """Show stored rows: on each line a key, a tab, and the values."""
    with embank.connect(addresses, timeout=timeout) as client:
        opened = client.table(table)
        names = Keys(open_table_of(opened).spec, text, vocab)
        ids = names.ids_of(keys)
        is_stored = opened.contains(ids)
        rows = opened.read(ids)
        slots = opened.state(ids) if state else {}
    for number in np.flatnonzero(is_stored):
        typer.echo(f"{names.shown_key(keys[number], ids[number])}\t{_numerals(rows[number])}")
        for name, slot in slots.items():
            typer.echo(f"  {name}\t{_numerals(slot[number])}")
    if not is_stored.all():
        raise names.not_stored([keys[number] for number in np.flatnonzero(~is_stored)])


def nearest(
    table: TableName,
    key: Annotated[
        str, typer.Argument(metavar="KEY", show_default=False, help="An id, or a word with --text.")
    ],
    addresses: Addresses,
    k: Annotated[int, typer.Option("-k", metavar="N", min=1, help="How many to show.")] = 10,
    metric: Annotated[
        str, typer.Option("--metric", metavar="NAME", help="cosine, dot or l2.")
    ] = "cosine",
    text: _Text = False,
    vocab: _Vocab = None,
    timeout: Timeout = 60,
) -> None:
    """Show the other rows that are nearest to one, best first: a key, a tab, and the score."""
    chosen = cast(Metric, read_choice("--metric", metric, list(METRICS)))
    with embank.connect(addresses, timeout=timeout) as client:
        opened = client.table(table)
        names = Keys(open_table_of(opened).spec, text, vocab)
        own = names.ids_of([key])
        if not opened.contains(own).all():
            raise names.not_stored([key])
        most = max(1, min(k, opened.info().rows))
        ids, scores = opened.top_k(opened.read(own[0]), most, metric=chosen, exclude=own)
    for id, score in zip(ids, scores, strict=True):
        if id != -1 or np.isfinite(score):
            typer.echo(f"{names.shown_id(id)}\t{score:.6g}")


def delete(
    table: TableName,
    keys: _Keys,
    addresses: Addresses,
    text: _Text = False,
    then_purge: Annotated[
        bool, typer.Option("--purge", help="Then clear the rows out of the shards' files too.")
    ] = False,
    vocab: Annotated[
        str | None,
        typer.Option("--vocab", metavar="FILE", help="The words of a table with rows, one a line."),
    ] = None,
    timeout: Timeout = 60,
) -> None:
    """Remove rows, with their optimizer state. A key without a row is no error."""
    with embank.connect(addresses, timeout=timeout) as client:
        opened = client.table(table)
        ids = Keys(open_table_of(opened).spec, text, vocab).ids_of(keys)
        for key, id in zip(keys, ids, strict=True):
            if key.startswith("--"):  # A mistyped --purge must not pass for a word.
                raise InvalidArgument(
                    f"there is no option {key!r}; to delete that word, give its id, {id}"
                )
        count = opened.delete(ids)
        typer.echo(f'deleted {count:,} of {len(np.unique(ids)):,} rows from table "{table}"')
        if then_purge:
            try:
                client.purge()
            except Error as error:
                raise about("the rows are deleted, but still need `embank purge`", error) from None
            typer.echo(_PURGED)


def purge(
    addresses: Addresses,
    forget: Annotated[
        list[str] | None,
        typer.Option("--forget", metavar="HOST:PORT,...", help="Replicas that are gone for good."),
    ] = None,
    timeout: Timeout = 60,
) -> None:
    """Clear deleted rows and dropped tables out of the shards' files, in every namespace."""
    with embank.connect(addresses, timeout=timeout) as client:
        client.purge(forget=forget or ())
    typer.echo(_PURGED)


def rename(
    old: Annotated[str, typer.Argument(metavar="OLD", show_default=False, help="Its name.")],
    new: Annotated[str, typer.Argument(metavar="NEW", show_default=False, help="Its new name.")],
    addresses: Addresses,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of NEW, while its readers go on.")
    ] = False,
    timeout: Timeout = 60,
) -> None:
    """Give a table or a parameter another name. Run it again to finish one that was cut short."""
    with embank.connect(addresses, timeout=timeout) as client:
        try:
            client.rename_table(old, new, replace=replace)
        except AlreadyExists as error:
            raise AlreadyExists(
                str(error).replace("replace is False", "--replace is not given")
            ) from None
    typer.echo(f'renamed "{old}" to "{new}"')


def drop(table: TableName, addresses: Addresses, timeout: Timeout = 60) -> None:
    """Remove a table or a parameter, with all its rows."""
    with embank.connect(addresses, timeout=timeout) as client:
        client.drop_table(table)
    typer.echo(f'dropped "{table}"')


def _numerals(values: Array) -> str:
    """The shortest that read back as the same numbers."""
    exact = values if values.dtype in (FLOAT64, INT64) else values.astype(FLOAT32)
    return " ".join(map(str, exact.reshape(-1)))
