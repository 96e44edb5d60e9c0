"""What a shard asks of its log."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from embank_protos.v1 import shard_pb2 as pb


class Record(NamedTuple):
    """One change, with everything that applying it depends on besides the shard's state."""

    epoch: int
    position: int
    time: float  # seconds that the shard has spent serving, over all its starts
    request: pb.ChangeRequest
    payload: memoryview


@dataclass
class DiskCounts:
    """For metrics. All stay 0 on a shard without a data folder."""

    log_bytes_written: int = 0
    log_bytes: int = 0  # that a restart would replay
    snapshots: int = 0
    snapshot_bytes_written: int = 0
    snapshot_failures: int = 0
    last_snapshot_time: float = 0.0  # Unix time of its end
    last_snapshot_seconds: float = 0.0
    recovery_seconds: float = 0.0
    is_loading_copy: bool = False  # Its tables are then half there.


class Log(Protocol):
    def append(self, record: Record, synced: bool = False) -> None:
        """Log the record, or raise and keep none of it. One change at a time calls this.

        With `synced`, the record and all before it are on the disk on return, even without --fsync.
        """

    def sync_ahead(self) -> None:
        """Sync the log under no lock, so that a `synced` append has little left to wait for."""


class NoLog:
    """For a shard that keeps its data in memory only."""

    def append(self, record: Record, synced: bool = False) -> None:
        pass

    def sync_ahead(self) -> None:
        pass
