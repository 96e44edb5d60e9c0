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
from embank.local.shards import LocalShards
from embank.local.supervisor import Supervisor
from embank_kernels.errors import Unavailable

_CHECK_SECONDS = 0.2


def up(
    shards: Annotated[int, typer.Option(min=1, metavar="N", help="Server processes.")] = 1,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the tables here, so that they outlast the cluster."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="cpu, cuda or cuda:N.")] = "cpu",
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Shard 0's port. The others follow, and metrics are 2400 above. "
            "Without it, free ports are taken.",
        ),
    ] = None,
) -> None:
    """Run a cluster on this machine until Ctrl-C. With --data-dir, restart shards that end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(LocalShards(shards, device, data_dir, port=port)) as cluster,
    ):
        processes = cluster.processes
        for each in processes:
            _say(f"shard {each.shard}: {each.address}, pid {each.pid}, {each.metrics_url}")
        kept = "in memory only" if data_dir is None else f"kept in {data_dir}"
        _say(f"Tables are {kept}. Ctrl-C stops the cluster. In another terminal:")
        # This line is alone on standard output, for scripts to read.
        addresses = ",".join(process.address for process in processes)
        typer.echo(f"export EMBANK_ADDRESSES={shlex.quote(addresses)}")
        if data_dir is None:
            _watch(processes)
        else:
            _supervise(processes)


def _watch(processes: Sequence[ShardProcess]) -> NoReturn:
    while True:
        for process in processes:
            if ending := process.ending():
                raise Unavailable(f"{ending}, and its rows are lost; --data-dir would keep them")
        time.sleep(_CHECK_SECONDS)


def _supervise(processes: Sequence[ShardProcess]) -> NoReturn:
    supervisors = [Supervisor(process, _say) for process in processes]
    while True:
        for supervisor in supervisors:
            supervisor.poll()
        time.sleep(_CHECK_SECONDS)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The cluster outlasts whoever read its output.
        typer.echo(line, err=True)
