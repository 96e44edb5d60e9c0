"""The list of commands, and how their errors are shown."""

import importlib.metadata
import itertools
import re
import sys
from typing import Annotated

import typer

from embank.cli.checkpoints import load, save
from embank.cli.demo import demo
from embank.cli.interchange import export, import_
from embank.cli.promote import promote
from embank.cli.reshard import reshard
from embank.cli.status import status
from embank.cli.tables import TAKES_KEYS, delete, drop, get, nearest, purge, rename
from embank.cli.top import top
from embank.cli.up import up
from embank_kernels.errors import Error
from embank_kernels.spellings import split_switches

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(up)
app.command()(status)
app.command()(top)
app.command()(promote)
app.command()(reshard)
app.command()(save)
app.command()(load)
app.command("import")(import_)
app.command()(export)
app.command(context_settings=TAKES_KEYS)(get)
app.command(context_settings=TAKES_KEYS)(nearest)
app.command(context_settings=TAKES_KEYS)(delete)
app.command()(purge)
app.command()(rename)
app.command()(drop)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"embank {importlib.metadata.version('embank')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A sharded parameter server for embedding tables."""


def _with_plain_switches(arguments: list[str]) -> list[str]:
    """Typer refuses `--json=true`, so give it `--json`, and for `false` its opposite, if any."""
    if not any(argument.startswith("--") and "=" in argument for argument in arguments):
        return arguments
    commands = getattr(typer.main.get_command(app), "commands", {})
    if arguments[0] not in commands:
        return arguments
    options = commands[arguments[0]].params
    opposites = {
        flag: each.secondary_opts[:1]
        for each in options
        if getattr(each, "is_flag", False)
        for flag in each.opts
    }
    (command, *others), values = split_switches(arguments, opposites)
    plain = [[flag] if is_on else opposites[flag] for flag, is_on in values.items()]
    return [command, *itertools.chain(*plain), *others]


def main() -> None:
    """Run the command in `sys.argv`.

    An embank error becomes exit status 1 and one line, followed by its indented list if it has one.
    """
    try:
        app(_with_plain_switches(sys.argv[1:]), prog_name="embank")
    except Error as error:
        message = re.sub(r"\s*\n(?!  \S)\s*", " ", str(error).strip())
        typer.echo(f"{type(error).__name__}: {message}", err=True)
        sys.exit(1)
