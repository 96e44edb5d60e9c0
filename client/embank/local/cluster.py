"""`LocalCluster`, for programs and tests that want shards of their own."""

import os
from collections.abc import Sequence
from typing import Self

from embank.local.shards import LocalShards
from embank_kernels.errors import Unavailable


class LocalCluster:
    """Shard processes on free loopback ports. They end with this process, even if it is killed.

    Making one waits until all shards serve, and any standbys are in sync. They share 80% of the
    device's memory. Use it in a `with` block, or call `close`.

    Args:
        shards: How many shards to start, from 1 to 256.
        device: Where the rows live: "cpu", "cuda" or "cuda:N".
        data_dir: A folder in which each shard keeps its data, so that it outlasts the cluster.
            `None` keeps it in memory only, or with `standby` in a temporary folder.
        options: Further flags of `embank-server`, given to every process.
        standby: Give each shard a second process, which takes over if the first one dies.

    Attributes:
        addresses: Each shard's `HOST:PORT`, for `connect`. With `standby`, those of the members
            that led at the start come first, and then their standbys' in the same order.
        metrics_urls: The Prometheus endpoint for each address.
        pids: The process id for each address.

    Raises:
        InvalidArgument: `shards` is out of range, or `data_dir` needs `standby`.
        Error: A shard could not start. The type and the message say why.
    """

    def __init__(
        self,
        shards: int = 1,
        *,
        device: str = "cpu",
        data_dir: str | os.PathLike[str] | None = None,
        options: Sequence[str] = (),
        standby: bool = False,
    ) -> None:
        self._shards = LocalShards(shards, device, data_dir, options, standby=standby)
        processes = self._shards.processes
        self.addresses: list[str] = [process.address for process in processes]
        self.metrics_urls: list[str] = [process.metrics_url for process in processes]
        self.pids: list[int] = [process.pid for process in processes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self) -> None:
        """Check that every shard is still running.

        Raises:
            Unavailable: A shard has ended. With `standby`, both of its members have.
        """
        for shard in range(self._shards.count):
            endings = [member.ending() for member in self._shards.members(shard)]
            if all(endings):
                raise Unavailable(", and ".join(filter(None, endings)))

    def close(self) -> None:
        """Stop the shards, and wait until they have."""
        self._shards.close()
