"""What the server asks of a process's role. This class is the role of a shard without a folder."""

from collections.abc import Iterator

from embank_kernels.errors import InvalidArgument
from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.members.gate import Gate
from embank_server.members.link import Plea
from embank_server.state.claims import StillWanted
from embank_server.state.standing import MemberCounts


class Role:
    def __init__(self) -> None:
        self.counts = MemberCounts()

    def start(self) -> None:
        """Begin to work in the background."""

    def step_aside(self) -> None:
        """The process is about to stop, and still serves: hand over, or leave the record."""

    def close(self) -> None:
        """When this returns, the role changes nothing in the data folder."""

    def check_alive(self) -> None:
        """Raise if the process must end."""

    def standing(self) -> shard_pb2.Standing:
        return shard_pb2.Standing(role=shard_pb2.ROLE_LEADER, serves=True)

    def is_ready(self) -> bool:
        """Whether it serves, or could take over at once. For health checks."""
        return True

    def admit(self, seen: shard_pb2.Mark, is_change: bool) -> Gate | None:
        """Refuse a client's call, or give the gate that its answer must pass, if there is one."""
        return None

    def check_serving(self) -> None:
        """Raise if a call that waits should give up, and go to another member."""

    def greeting(self) -> pb.Greeting:
        raise self._has_no_members()

    def replicate(
        self, first: pb.FeedRequest, requests: Iterator[pb.FeedRequest], wanted: StillWanted
    ) -> Iterator[bytes]:
        raise self._has_no_members()

    def follow(
        self, first: pb.FeedRequest, requests: Iterator[pb.FeedRequest], wanted: StillWanted
    ) -> Iterator[bytes]:
        raise self._has_no_peer()

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        raise self._has_no_peer()

    def answer(self, plea: Plea, member: pb.Member) -> None:
        raise self._has_no_peer()

    def promote(self, force: bool) -> str:
        """Carry out `embank promote`, and return a sentence that says what was done."""
        raise self._has_no_peer()

    def _has_no_members(self) -> InvalidArgument:
        return InvalidArgument("that shard has no --data-dir, without which nothing can follow it")

    def _has_no_peer(self) -> InvalidArgument:
        return InvalidArgument("that shard was started without --peer, so it has one member")
