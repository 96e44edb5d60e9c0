"""The processes of a local cluster: the flags of each, and stopping them together."""

import os
import secrets
import weakref
from collections.abc import Sequence

from embank.local.process import ShardProcess
from embank_kernels.checks import as_count, as_integer
from embank_kernels.spellings import read_path

_MOST_SHARDS = 256
_LAST_PORT = 65_535
_MEMORY_PERCENT = 80


class LocalShards:
    """Making one waits until all shards serve. They end with this process, even if it is killed.

    With `port`, shard `i` listens on `port + i`. Otherwise each takes a free port.
    """

    def __init__(
        self,
        count: int,
        device: str,
        data_dir: str | os.PathLike[str] | None,
        options: Sequence[str] = (),
        port: int | None = None,
    ) -> None:
        count = as_count("shards", count, 1, _MOST_SHARDS)
        if port is not None:
            as_integer("--port", port, 1, _LAST_PORT - count + 1)
        folder = None if data_dir is None else read_path("data_dir", data_dir or ".")
        flags = [
            f"--shards={count}",
            f"--device={device}",
            f"--parent={os.getpid()}",
            f"--memory-limit={_MEMORY_PERCENT / count:f}%",
            # Stored shards keep the name that their first client gave them.
            f"--cluster={secrets.token_hex(8) if data_dir is None else ''}",
        ]
        self.processes: list[ShardProcess] = []
        self._finalizer = weakref.finalize(self, _stop, self.processes, os.getpid())
        try:
            for shard in range(count):
                own = [f"--shard={shard}"]
                if port is None:
                    own += ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
                else:  # The shard derives the port of its metrics from this one.
                    own.append(f"--listen=127.0.0.1:{port + shard}")
                if folder is not None:
                    own.append(f"--data-dir={folder.absolute() / f'shard-{shard}'}")
                self.processes.append(ShardProcess(shard, [*flags, *own, *options]))
            for process in self.processes:
                process.read_report(wait=True)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the shards, and wait until they have."""
        self._finalizer()


def _stop(processes: list[ShardProcess], owner: int) -> None:
    if os.getpid() != owner:  # A forked child is ending.
        return
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()
