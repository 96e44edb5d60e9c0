"""The processes of a local cluster: the flags of each, and stopping them together.

With standbys, a shard's second member keeps its data in `shard-N-peer`, beside the first one's
`shard-N`. Either may lead, and the folder `arbiter` records which.
"""

import contextlib
import os
import secrets
import shutil
import socket
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from embank.local.process import ShardProcess
from embank.local.roles import wait_until_in_sync
from embank_kernels.checks import as_count, as_integer
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_path

_MOST_SHARDS = 256
_LAST_PORT = 65_535
_MEMORY_PERCENT = 80
_HOST = "127.0.0.1"
_PEER = "-peer"


class LocalShards:
    """Making one waits until all shards serve. They end with this process, even if it is killed.

    With `port`, shard `i` listens on `port + i`, and its second member on `port + count + i`.
    Otherwise each takes a free port.

    Attributes:
        processes: Each shard's leader at the start, and then any standbys in the same order.
    """

    def __init__(
        self,
        count: int,
        device: str,
        data_dir: str | os.PathLike[str] | None,
        options: Sequence[str] = (),
        port: int | None = None,
        standby: bool = False,
    ) -> None:
        self.count = count = as_count("shards", count, 1, _MOST_SHARDS)
        if not isinstance(standby, bool):
            raise InvalidArgument(f"standby is {standby!r}, but must be True or False")
        total = 2 * count if standby else count
        if port is not None:
            as_integer("--port", port, 1, _LAST_PORT - total + 1)
        folder = None if data_dir is None else read_path("data_dir", data_dir or ".").absolute()
        if folder and not standby:
            _refuse_pairs(folder)
        flags = [
            f"--shards={count}",
            f"--device={device}",
            f"--parent={os.getpid()}",
            f"--memory-limit={_MEMORY_PERCENT / total:f}%",
            # Stored shards keep the name that their first client gave them.
            f"--cluster={secrets.token_hex(8) if data_dir is None else ''}",
        ]
        if port is None:  # Otherwise the shard derives the port of its metrics from its own.
            flags.append(f"--metrics-listen={_HOST}:0")
        self.processes: list[ShardProcess] = []
        held = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _stop, self.processes, held, os.getpid())
        try:
            if standby and folder is None:
                folder = Path(tempfile.mkdtemp(prefix="embank-"))
                held.callback(shutil.rmtree, folder, ignore_errors=True)
            if port is not None:
                ports = list(range(port, port + total))
            else:
                ports = _reserve_ports(total, held) if standby else [0] * total
            self._start(ports, folder, flags, options)
        except BaseException:
            self.close()
            raise

    def members(self, shard: int) -> list[ShardProcess]:
        return self.processes[shard :: self.count]

    def close(self) -> None:
        """Stop the shards, and wait until they have."""
        self._finalizer()

    def _start(
        self, ports: list[int], folder: Path | None, flags: list[str], options: Sequence[str]
    ) -> None:
        count = self.count
        has_standbys = len(ports) > count
        for place, port in enumerate(ports):
            shard = place % count
            own = [f"--shard={shard}", f"--listen={_HOST}:{port}"]
            if folder:
                name = f"shard-{shard}{_PEER if place >= count else ''}"
                own.append(f"--data-dir={folder / name}")
            if folder and has_standbys:
                own.append(f"--peer={_HOST}:{ports[(place + count) % len(ports)]}")
                own.append(f"--arbiter=file://{folder / 'arbiter'}")
            self.processes.append(ShardProcess(shard, [*flags, *own, *options], has_standbys))
        for process in self.processes:
            process.read_report(wait=True)
        if not has_standbys:
            return
        for shard in range(count):
            members = self.members(shard)
            if wait_until_in_sync(members) is not members[0]:
                self.processes[shard::count] = members[::-1]


def _refuse_pairs(folder: Path) -> None:
    """Refuse a folder with standbys' data, since a first member's own copy may be stale."""
    if peer := min(folder.glob(f"shard-*{_PEER}"), default=None):
        raise InvalidArgument(
            f"{folder} is that of a cluster with standbys, and {peer.name} may hold the latest "
            "changes; start it with standby=True or --standby. To do without standbys, save a "
            "checkpoint and load it in a new folder"
        )


def _reserve_ports(count: int, held: contextlib.ExitStack) -> list[int]:
    """Free ports. Each member must be told its peer's before either listens.

    On Linux, a socket that is bound but does not listen keeps its port from being handed out again,
    and yet lets a server bind it.
    """
    with contextlib.ExitStack() as for_now:
        holder = held if sys.platform == "linux" else for_now
        sockets = [holder.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind((_HOST, 0))
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return [each.getsockname()[1] for each in sockets]


def _stop(processes: list[ShardProcess], held: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() != owner:  # A forked child is ending.
        return
    with held:
        for process in reversed(processes):  # Standbys first, so that no leader hands over.
            process.terminate()
        for process in processes:
            process.wait()
