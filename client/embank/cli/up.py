"""`embank up`: a local cluster in the foreground."""

import contextlib
import shlex
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from embank.local.process import ShardProcess
from embank.local.roles import RoleWatcher
from embank.local.shards import LocalShards
from embank.local.supervisor import Supervisor
from embank_kernels.errors import Unavailable

_CHECK_SECONDS = 0.2
_ROLES_SECONDS = 1.0
_MEMBER_PAUSE_SECONDS = 2.0  # A leader that came back at once could lead again, with no failover.


def up(
    shards: Annotated[int, typer.Option(min=1, metavar="N", help="How many shards.")] = 1,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the tables here, so that they outlast the cluster."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="cpu, cuda or cuda:N.")] = "cpu",
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Shard 0's port. The others follow, then any standbys, and metrics are "
            "2400 above. Without it, free ports are taken.",
        ),
    ] = None,
    standby: Annotated[
        bool, typer.Option("--standby", help="Give each shard a standby, to see a failover.")
    ] = False,
) -> None:
    """Run a cluster on this machine until Ctrl-C.

    With --data-dir or --standby, restart the processes that end.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(LocalShards(shards, device, data_dir, (), port, standby)) as cluster,
    ):
        processes = cluster.processes
        for place, each in enumerate(processes):
            name = f"shard {each.shard}" if place < shards else f"shard {each.shard}'s standby"
            _say(f"{name}: {each.address}, pid {each.pid}, {each.metrics_url}")
        if standby:
            _say(f"To see a failover, end shard 0's leader: kill -9 {processes[0].pid}")
        kept = "in a temporary folder" if standby else "in memory only"
        if data_dir is not None:
            kept = f"kept in {data_dir}"
        _say(f"Tables are {kept}. Ctrl-C stops the cluster. In another terminal:")
        # This line is alone on standard output, for scripts to read.
        addresses = ",".join(process.address for process in processes)
        typer.echo(f"export EMBANK_ADDRESSES={shlex.quote(addresses)}")
        if standby:
            _supervise(processes, [RoleWatcher(cluster.members(n), _say) for n in range(shards)])
        elif data_dir is None:
            _watch(processes)
        else:
            _supervise(processes, [])


def _watch(processes: Sequence[ShardProcess]) -> NoReturn:
    while True:
        for process in processes:
            if ending := process.ending():
                raise Unavailable(f"{ending}, and its rows are lost; --data-dir would keep them")
        time.sleep(_CHECK_SECONDS)


def _supervise(processes: Sequence[ShardProcess], watchers: Sequence[RoleWatcher]) -> NoReturn:
    least_pause = _MEMBER_PAUSE_SECONDS if watchers else 0.0
    supervisors = [Supervisor(process, _say, least_pause) for process in processes]
    next_look = 0.0
    while True:
        for supervisor in supervisors:
            supervisor.poll()
        if time.monotonic() >= next_look:
            for watcher in watchers:
                watcher.poll()
            next_look = time.monotonic() + _ROLES_SECONDS
        time.sleep(_CHECK_SECONDS)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The cluster outlasts whoever read its output.
        typer.echo(line, err=True)
