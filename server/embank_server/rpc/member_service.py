"""The handlers of `embank.v1.MemberService`, which pass each call to the process's role."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from embank_kernels.errors import Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_server.members.link import Plea
from embank_server.rpc.auth import MEMBER_SERVICE
from embank_server.rpc.failures import abort, as_error, parsed, plain_handler
from embank_server.rpc.service import Service

MOST_REPLICA_FEEDS = 256  # Each holds a thread.
_PLEAS: tuple[Plea, ...] = ("HandOver", "TakeOver", "Leave")


class MemberService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._replica_feeds = threading.Semaphore(MOST_REPLICA_FEEDS)

    def handlers(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {
            "Promote": self._unary(self._promote, pb.PromoteRequest),
            "Greet": self._unary(lambda _: self._service.role.greeting(), pb.GreetRequest),
            "Heartbeat": self._unary(self._heartbeat, pb.HeartbeatRequest),
            "Follow": grpc.stream_stream_rpc_method_handler(self._follow),
            "Replicate": grpc.stream_stream_rpc_method_handler(self._replicate),
        }
        for plea in _PLEAS:
            handlers[plea] = self._unary(functools.partial(self._answer, plea), pb.Member)
        return grpc.method_handlers_generic_handler(MEMBER_SERVICE, handlers)

    def _promote(self, request: pb.PromoteRequest) -> pb.PromoteResponse:
        message = self._service.role.promote(request.force)
        return pb.PromoteResponse(standing=self._service.role.standing(), message=message)

    def _heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatResponse:
        return self._service.role.heartbeat(request)

    def _answer(self, plea: Plea, member: pb.Member) -> pb.Greeting:
        self._service.role.answer(plea, member)
        return self._service.role.greeting()

    def _follow(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        return self._feed("follow", frames, context)

    def _replicate(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        if not self._replica_feeds.acquire(blocking=False):
            abort(context, Unavailable(f"the shard feeds {MOST_REPLICA_FEEDS} replicas already"))
        try:
            yield from self._feed("replicate", frames, context)
        finally:
            self._replica_feeds.release()

    def _feed(
        self, method: str, frames: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        def still_wanted() -> None:
            if not context.is_active():
                raise Unavailable("the follower has gone")

        requests = (parsed(pb.FeedRequest, frame) for frame in frames)
        try:
            with contextlib.suppress(grpc.RpcError):
                self._service.check_accepting()
                if first := next(requests, None):
                    yield from getattr(self._service.role, method)(first, requests, still_wanted)
        except Exception as failure:
            abort(context, as_error(failure))

    def _unary(self, handle: Callable[[Any], Any], kind: Any) -> Any:
        def handler(request: Any, context: grpc.ServicerContext) -> bytes:
            try:
                self._service.check_accepting()
                answer: bytes = handle(request).SerializeToString()
            except Exception as failure:
                abort(context, as_error(failure))
            return answer

        return plain_handler(handler, kind)
