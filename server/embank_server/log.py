"""What a shard asks of its log."""

from typing import NamedTuple, Protocol

from embank_protos.v1 import shard_pb2 as pb


class Record(NamedTuple):
    """One change, with everything that applying it depends on besides the shard's state."""

    epoch: int
    position: int
    time: float  # seconds that the shard has spent serving, over all its starts
    request: pb.ChangeRequest
    payload: memoryview


class Log(Protocol):
    def append(self, record: Record) -> None:
        """Keep the record, or raise and keep none of it. Called under the shard's lock."""


class NoLog:
    """For a shard that keeps its data in memory only."""

    def append(self, record: Record) -> None:
        pass
