"""A cluster of real server processes on this machine."""

import json
import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from embank_kernels.checks import as_integer
from embank_kernels.errors import Unavailable, about
from embank_protos.codecs import status

_MOST_SHARDS = 256
_MEMORY_PERCENT = 80
_STOP_SECONDS = 120.0  # A shard with a data folder takes a snapshot as it stops.
# Other EMBANK_ variables are flags, meant for a server that the user starts.
_INHERITED = ("EMBANK_CACHE_DIR", "EMBANK_CPU")


class LocalCluster:
    """Shard processes on free loopback ports. They end with this process, even if it is killed.

    Making one waits until all shards serve. They share 80% of the device's memory. Use it in a
    `with` block, or call `close`.

    Args:
        shards: How many processes to start, from 1 to 256.
        device: Where the rows live: "cpu", "cuda" or "cuda:N".
        data_dir: A folder in which each shard keeps its data, so that it outlasts the cluster.
            `None` keeps it in memory only.
        options: Further flags of `embank-server`, given to every shard.

    Attributes:
        addresses: Each shard's `HOST:PORT`, for `connect`.
        metrics_urls: Each shard's Prometheus endpoint.
        pids: Each shard's process id.

    Raises:
        InvalidArgument: `shards` is out of range.
        Error: A shard could not start. The type and the message say why.
    """

    def __init__(
        self,
        shards: int = 1,
        *,
        device: str = "cpu",
        data_dir: str | os.PathLike[str] | None = None,
        options: Sequence[str] = (),
    ) -> None:
        shards = as_integer("shards", shards, 1, _MOST_SHARDS)
        flags = [
            f"--shards={shards}",
            f"--device={device}",
            f"--parent={os.getpid()}",
            "--listen=127.0.0.1:0",
            "--metrics-listen=127.0.0.1:0",
            f"--memory-limit={_MEMORY_PERCENT / shards:f}%",
            # Stored shards keep the name that their first client gave them.
            f"--cluster={secrets.token_hex(8) if data_dir is None else ''}",
        ]
        self._processes: list[subprocess.Popen[str]] = []
        self._finalizer = weakref.finalize(self, _stop, self._processes, os.getpid())
        try:
            for shard in range(shards):
                own = [f"--shard={shard}"]
                if data_dir is not None:
                    own.append(f"--data-dir={Path(data_dir, f'shard-{shard}')}")
                self._processes.append(_start([*flags, *own, *options]))
            reports = [_report(shard, process) for shard, process in enumerate(self._processes)]
        except BaseException:
            self.close()
            raise
        self.addresses: list[str] = [report["address"] for report in reports]
        self.metrics_urls: list[str] = [report["metrics_url"] for report in reports]
        self.pids: list[int] = [process.pid for process in self._processes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self) -> None:
        """Check that every shard is still running.

        Raises:
            Unavailable: A shard has ended.
        """
        for shard, process in enumerate(self._processes):
            if process.poll() is not None:
                raise Unavailable(f"shard {shard} has ended with status {process.returncode}")

    def close(self) -> None:
        """Stop the shards, and wait until they have."""
        self._finalizer()


def _start(flags: list[str]) -> subprocess.Popen[str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("EMBANK_") or name in _INHERITED
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "embank_server", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which may still need its shards.
    )


def _report(shard: int, process: subprocess.Popen[str]) -> dict[str, str]:
    assert process.stdout
    with process.stdout:
        line = next((line for line in process.stdout if line.startswith("{")), None)
    if line is None:
        raise Unavailable(f"shard {shard} ended with status {process.wait()}; its output says why")
    report: dict[str, str] = json.loads(line)
    if "error" in report:
        raise about(f"shard {shard}", status.from_code(report["code"], report["error"]))
    return report


def _stop(processes: list[subprocess.Popen[str]], owner: int) -> None:
    if os.getpid() != owner:  # A forked child is ending.
        return
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if process.stdout:
            process.stdout.close()
