"""Calls to the other members of a shard, or of a move, with this one's token and certificate."""

import queue
import re
import threading
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from embank_kernels.errors import Error, InvalidArgument, Unavailable
from embank_protos.codecs import status
from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_protos.wire.framing import assemble, parse
from embank_protos.wire.grpc_options import CHANNEL_OPTIONS, SERVICE
from embank_server.config import Config
from embank_server.members import clock
from embank_server.members.link import FeedMethod, NoMembers, Plea
from embank_server.rpc.auth import MEMBER_SERVICE, peer_credentials, peer_token

# A connection that has failed for so long is replaced: gRPC takes half a minute to give up on one
# whose packets vanish.
_RECONNECT_SECONDS = 2.0
_SILENT = ("CANCELLED", "DEADLINE_EXCEEDED")
_LAST_ERROR = "last error: "


class Links:
    """Making one reads the token and the TLS files."""

    def __init__(self, config: Config) -> None:
        self._credentials = peer_credentials(config)
        token = peer_token(config)
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        options = {**dict(CHANNEL_OPTIONS), "grpc.max_reconnect_backoff_ms": 100}
        self._options: list[tuple[str, Any]] = list(options.items())
        if config.peer_name:
            self._options.append(("grpc.ssl_target_name_override", config.peer_name))

    def connect(self, address: str) -> "GrpcLink":
        return GrpcLink(address, self)

    def channel(self, address: str) -> grpc.Channel:
        target = f"dns:///{address}"  # So that no host is taken for a scheme.
        if self._credentials:
            return grpc.secure_channel(target, self._credentials, self._options)
        return grpc.insecure_channel(target, self._options)


class GrpcLink:
    def __init__(self, address: str, links: Links) -> None:
        self.address = address
        self._links = links
        self._lock = threading.Lock()
        self._channel = links.channel(address)
        self._failing_since: float | None = None
        self._is_closed = False

    def greet(self, timeout: float) -> pb.Greeting:
        greeting: pb.Greeting = self._call("Greet", pb.GreetRequest(), pb.Greeting, timeout)
        return greeting

    def heartbeat(self, request: pb.HeartbeatRequest, timeout: float) -> pb.HeartbeatResponse:
        kind = pb.HeartbeatResponse
        response: pb.HeartbeatResponse = self._call("Heartbeat", request, kind, timeout)
        return response

    def ask(self, plea: Plea, member: pb.Member, timeout: float) -> pb.Greeting:
        greeting: pb.Greeting = self._call(plea, member, pb.Greeting, timeout)
        return greeting

    def describe(
        self, request: shard_pb2.DescribeRequest, timeout: float
    ) -> shard_pb2.DescribeResponse:
        kind = shard_pb2.DescribeResponse
        answer: shard_pb2.DescribeResponse = self._call("Describe", request, kind, timeout, SERVICE)
        return answer

    def open_feed(self, method: FeedMethod) -> "GrpcFeed":
        return GrpcFeed(self._links.channel(self.address), method, self._links.metadata)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._channel.close()

    def _call(
        self, method: str, request: Any, kind: Any, timeout: float, service: str = MEMBER_SERVICE
    ) -> Any:
        channel = self._channel
        try:
            call: Any = channel.unary_unary(f"/{service}/{method}")
            data = call(request.SerializeToString(), timeout, self._links.metadata)
        except grpc.RpcError as failure:
            self._note_failure(channel)
            raise _as_error(failure) from None
        except ValueError:  # Another thread has closed the channel.
            raise Unavailable("it gave no answer") from None
        if data is None:  # The call ended with OK and no message.
            raise Unavailable("it gave no answer")
        self._failing_since = None
        try:
            return kind.FromString(data)
        except DecodeError:
            raise InvalidArgument(f"its answer is not a valid {kind.__name__}") from None

    def _note_failure(self, channel: grpc.Channel) -> None:
        with self._lock:
            if self._failing_since is None:
                self._failing_since = clock.now()
            is_due = clock.now() - self._failing_since > _RECONNECT_SECONDS
            if is_due and channel is self._channel and not self._is_closed:
                self._channel = self._links.channel(self.address)
                self._failing_since = None
                channel.close()


class GrpcFeed:
    def __init__(self, channel: grpc.Channel, method: FeedMethod, metadata: Any) -> None:
        self._channel = channel
        self._requests = queue.SimpleQueue[bytes | None]()
        self._waiting_since: float | None = None
        call: Any = channel.stream_stream(f"/{MEMBER_SERVICE}/{method}")
        self._frames: Iterator[bytes] = call(iter(self._requests.get, None), metadata=metadata)

    def send(self, request: pb.FeedRequest) -> None:
        self._requests.put(request.SerializeToString())

    def receive(self) -> tuple[pb.FeedMessage, memoryview]:
        message, first = parse(pb.FeedMessage, self._next_frame())
        return message, assemble(message, first, self._next_frame)

    def silent_seconds(self) -> float:
        since = self._waiting_since
        return 0.0 if since is None else clock.now() - since

    def close(self) -> None:
        self._channel.close()
        self._requests.put(None)

    def _next_frame(self) -> bytes:
        self._waiting_since = clock.now()
        try:
            return next(self._frames)
        except grpc.RpcError as failure:
            raise _as_error(failure) from None
        except StopIteration:
            raise Unavailable("it has ended the feed") from None
        finally:
            self._waiting_since = None


def _as_error(failure: Any) -> Error:
    code = failure.code().name
    if code in _SILENT:
        return Unavailable("it gave no answer")
    if code == "UNIMPLEMENTED":
        return NoMembers("it runs a release of embank that has no standbys or replicas")
    details = failure.details() or code
    if _LAST_ERROR in details:  # The rest repeats the address.
        details = re.sub(r"^\w+: (ipv[46]:\S+ )?", "", details.partition(_LAST_ERROR)[2])
    return status.from_code(code, details)
