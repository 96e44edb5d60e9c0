"""One server process as a client sees it: the ways to reach it, and what it last said of itself."""

import math
import time
import weakref

from google.protobuf.message import DecodeError

from embank.rpc.channel import Channel
from embank.rpc.settings import Settings
from embank.rpc.streams import Streams
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.sites import RETIRED_PHASES
from embank_protos.limits import MAX_SHARDS
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL

_NEWS_SECONDS = 5.0  # An error message quotes a member's answer only if it is newer.


class Member:
    """A leader, a standby or a replica. Making one opens no connection."""

    def __init__(self, address: str, settings: Settings, watchdog: Watchdog) -> None:
        self.address = address
        self.channel = Channel(address, settings, watchdog)
        self.streams = Streams(address, self.channel, settings, watchdog)
        self.is_being_asked = False
        # The result of the last `Describe` that asked for its standing, and when that came.
        self.standing: pb.Standing | None = None
        self.fault = ""
        self.answered_at = -math.inf
        watchdog.at_end(self.streams.close)
        watchdog.watched.add(weakref.ref(self.streams))

    def record(self, standing: pb.Standing | None, fault: str = "") -> None:
        self.standing = standing
        self.fault = fault
        self.answered_at = time.monotonic()

    def leads_in(self, term: int) -> bool:
        standing = self.standing
        return standing is not None and leads(standing) and standing.term == term

    def report(self) -> str:
        """What is known of this member, for an error's message."""
        standing = self.standing
        is_news = time.monotonic() - self.answered_at < _NEWS_SECONDS
        if is_news and standing is not None:
            return f"{self.address} {standing_text(standing)}"
        if is_news and self.fault:
            return f"{self.address} is out of reach ({self.fault})"
        return f"there is no word from {self.address}"


def standing_request(addressee: pb.Addressee | None = None) -> bytes:
    """A `DescribeRequest` that a member answers whether or not it serves."""
    return pb.DescribeRequest(any_role=True, protocol=PROTOCOL, to=addressee).SerializeToString()


def read_description(label: str, data: bytes) -> pb.DescribeResponse:
    try:
        response = pb.DescribeResponse.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"{label}: its answer is not a valid DescribeResponse") from None
    if not response.shard < response.shards <= MAX_SHARDS:
        raise InvalidArgument(
            f"{label} says that it is shard {response.shard} of {response.shards}, "
            f"but a cluster has 1 to {MAX_SHARDS} shards, numbered from 0"
        )
    return response


def serves(standing: pb.Standing) -> bool:
    """Whether the member takes calls. An older shard, which has no role, answers only then."""
    return standing.serves or standing.role == pb.ROLE_UNSPECIFIED


def leads(standing: pb.Standing) -> bool:
    return serves(standing) and standing.role in (pb.ROLE_LEADER, pb.ROLE_UNSPECIFIED)


def forwards(answer: pb.DescribeResponse) -> bool:
    """Whether it says for certain that the tables have moved away."""
    return serves(answer.standing) and answer.move.phase in RETIRED_PHASES


def standing_text(standing: pb.Standing) -> str:
    """The member's role, to follow its address in a sentence."""
    if standing.role == pb.ROLE_REPLICA:
        text = "is a replica"
    elif standing.role == pb.ROLE_STANDBY:
        text = f"stands by in term {standing.term}"
    else:
        text = f"leads in term {standing.term}"
    return f"{text} ({standing.note})" if standing.note else text
