"""`embank reshard`: move the tables to another set of shards while training goes on."""

import enum
import math
from typing import Annotated

import typer

from embank.cli.bars import progress_bars
from embank.cli.options import Addresses, Timeout
from embank.resharding import ending
from embank.resharding.mover import Mover
from embank.resharding.side import Side
from embank.rpc.settings import Settings, read_settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument
from embank_kernels.spellings import read_addresses
from embank_protos.codecs.sites import RETIRED_PHASES, STEERING_SECONDS, phase_name, site_text
from embank_protos.limits import size_text
from embank_protos.v1 import move_pb2 as pb

_DEFAULT_MAX_PAUSE = 5.0
_STATUS_SECONDS = 5.0


class Action(enum.StrEnum):
    STATUS = "status"
    ABORT = "abort"
    FINISH = "finish"


def reshard(
    addresses: Addresses,
    action: Annotated[
        Action | None,
        typer.Argument(
            metavar="[status|abort|finish]",
            show_default=False,
            help="Show a move, give it up, or free the old shards' rows after it.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT,...", help="Every new shard, as trainers reach it. All are empty."
        ),
    ] = None,
    max_pause: Annotated[
        float, typer.Option(metavar="SECONDS", help="Give up if training is paused so long.")
    ] = _DEFAULT_MAX_PAUSE,
    allow_eviction: Annotated[
        bool,
        typer.Option("--allow-eviction", help="Lose the rows beyond a shard's share of max_rows."),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Abort or finish though old shards are gone for good.")
    ] = False,
    timeout: Timeout = 60,
) -> None:
    """Move all tables to another set of shards, of any number, while training goes on."""
    if (action is None) == (to is None):
        raise InvalidArgument("give either --to ADDRESSES, or one of status, abort and finish")
    if force and action not in (Action.ABORT, Action.FINISH):
        raise InvalidArgument("--force goes with abort or finish")
    if action and (allow_eviction or max_pause != _DEFAULT_MAX_PAUSE):
        raise InvalidArgument("--max-pause and --allow-eviction go with --to")
    if not 0 < max_pause < math.inf:
        raise InvalidArgument(f"--max-pause is {max_pause}, but must be above 0 seconds")
    if action is Action.STATUS:
        timeout = min(timeout, _STATUS_SECONDS)
    settings = _settings(addresses, timeout)
    watchdog = Watchdog(settings.timeout)
    try:
        if to is not None:
            _move(settings, to, watchdog, max_pause, allow_eviction)
        elif action is Action.STATUS:
            _show(Side(settings, watchdog))
        elif action is Action.ABORT:
            ending.abort(Side(settings, watchdog), force, typer.echo)
        else:
            ending.finish(Side(settings, watchdog), force, typer.echo)
    finally:
        watchdog.stop()


def _settings(addresses: str, timeout: float) -> Settings:
    """A move takes the whole cluster, whatever $EMBANK_NAMESPACE says."""
    return read_settings(addresses, timeout, None, None, None, namespace="")


def _move(
    sources: Settings, to: str, watchdog: Watchdog, max_pause: float, allow_eviction: bool
) -> None:
    if not read_addresses("--to", to):
        raise InvalidArgument("--to is empty, but must list the new shards")
    targets = _settings(to, sources.timeout)
    if both := set(sources.addresses) & set(targets.addresses):
        raise InvalidArgument(
            f"{min(both)} is in both --addresses and --to, but all of --to must be new shards"
        )
    with progress_bars() as progress:
        mover = Mover(sources, targets, watchdog, max_pause, allow_eviction, progress, _notice)
        outcome = mover.run()
    there = ",".join(targets.addresses)
    if outcome is None:
        typer.echo(f"The tables have moved to {there} already.")
    else:
        typer.echo(
            f"Moved to {there}: copied {size_text(outcome.bytes)} in {outcome.seconds:.1f} s, and "
            f"paused for {outcome.pause:.2f} s."
        )
        for label, count in outcome.evicted.items():
            typer.echo(f"{label} lost {count} rows to max_rows.")
    typer.echo("Use those addresses from now on. `embank reshard finish` frees the old rows.")


def _notice(line: str) -> None:
    typer.echo(line, err=True)


def _show(side: Side) -> None:
    looks = side.look()
    state = next((look.move for look in looks if look.move.phase), looks[0].move)
    if not state.phase:
        for origin in state.origins:
            typer.echo(
                f"The tables came from {site_text(origin.site)}, which still hold the old rows; "
                "`embank reshard finish` frees them."
            )
        typer.echo("No move is under way.")
        return
    typer.echo(f"From {site_text(state.sources)} to {site_text(state.targets)}:")
    for name, site in ("old", state.sources), ("new", state.targets):
        try:
            _show_side(name, side.other(site))
        except Error as error:
            typer.echo(f"  {name} shards: {error}")


def _show_side(name: str, side: Side) -> None:
    for look in side.look():
        phase = look.move.phase
        report = look.move_report
        words = [phase_name(phase) if phase else "serving", size_text(look.memory_used_bytes)]
        if phase and phase not in RETIRED_PHASES and report.decider_fault:
            words.append(f"cannot ask old shard 0 ({report.decider_fault})")
        if phase == pb.MOVE_PHASE_COPYING and report.unsteered_seconds > STEERING_SECONDS:
            words.append(f"no word from the command for {report.unsteered_seconds:.0f} s")
        typer.echo(f"  {name} {side.label(look.shard)}: {', '.join(words)}")
