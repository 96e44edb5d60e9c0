"""Options that several commands take."""

from typing import Annotated

import typer

# Declared as `addresses: Addresses`, with no default, and passed on to `embank.connect`.
Addresses = Annotated[
    str,
    typer.Option(
        "--addresses",
        envvar="EMBANK_ADDRESSES",
        metavar="HOST:PORT,...",
        show_default=False,
        help="Every shard of the cluster, in any order. Of two members, either or both.",
    ),
]

TableName = Annotated[str, typer.Argument(metavar="TABLE", show_default=False, help="Its name.")]

Timeout = Annotated[
    float,
    typer.Option("--timeout", metavar="SECONDS", help="Give up on a shard that is silent so long."),
]
