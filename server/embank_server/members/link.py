"""What a member asks of the way to another. `rpc/links.py` provides it."""

from collections.abc import Callable
from typing import Literal, Protocol

from embank_kernels.errors import InvalidArgument
from embank_protos.v1 import members_pb2 as pb

Plea = Literal["HandOver", "TakeOver", "Leave"]
FeedMethod = Literal["Follow", "Replicate"]


class NoMembers(InvalidArgument):
    """A shard answers, but is of a release that knows no members."""


class FeedStream(Protocol):
    def send(self, request: pb.FeedRequest) -> None:
        """Queue a request, without waiting."""

    def receive(self) -> tuple[pb.FeedMessage, memoryview]:
        """The next message, with its whole payload."""

    def silent_seconds(self) -> float:
        """How long `receive` has now waited without a frame."""

    def close(self) -> None:
        """End the stream, from any thread. `receive` then raises."""


class Link(Protocol):
    """Thread-safe. A call that fails raises an `Error`, which is `Unavailable` for silence."""

    address: str

    def greet(self, timeout: float) -> pb.Greeting: ...

    def heartbeat(self, request: pb.HeartbeatRequest, timeout: float) -> pb.HeartbeatResponse: ...

    def ask(self, plea: Plea, member: pb.Member, timeout: float) -> pb.Greeting: ...

    def open_feed(self, method: FeedMethod) -> FeedStream:
        """Open a feed on its own connection, so that no heartbeat waits behind a large record."""

    def close(self) -> None: ...


Connect = Callable[[str], Link]
