"""`embank up`: a local cluster in the foreground."""

import contextlib
import shlex
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

import embank

_CHECK_SECONDS = 0.2


def up(
    shards: Annotated[int, typer.Option(min=1, metavar="N", help="Server processes.")] = 1,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the tables here, so that they outlast the cluster."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="D", help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Run a cluster on this machine until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        embank.LocalCluster(shards, device=device, data_dir=data_dir) as cluster,
    ):
        members = zip(cluster.addresses, cluster.pids, cluster.metrics_urls, strict=True)
        for shard, (address, pid, url) in enumerate(members):
            typer.echo(f"shard {shard}: {address}, pid {pid}, {url}", err=True)
        kept = "in memory only" if data_dir is None else f"kept in {data_dir}"
        typer.echo(f"Tables are {kept}. Ctrl-C stops the cluster. In another terminal:", err=True)
        # This line is alone on standard output, for scripts to read.
        typer.echo(f"export EMBANK_ADDRESSES={shlex.quote(','.join(cluster.addresses))}")
        while True:
            cluster.check()
            time.sleep(_CHECK_SECONDS)
