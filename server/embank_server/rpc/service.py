"""The handlers of `embank.v1.ShardService`. A call and its streaming form share one.

`_serve` takes every lookup, change and softmax through the same steps:

1. It checks that the request is for this shard, that this member serves, and that the data has all
   that the client has seen.
2. It waits for any move to let the call in, and then for the memory of its payload.
3. It runs the handler, again if that has to wait for more memory.
4. It waits at the gate, until the standby has logged all that the answer rests on.

Invariant: a refusal passes the gate too, and a stream's next message starts a new call whatever
became of the last.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc

from embank_kernels.errors import Error, ResourceExhausted, Unavailable
from embank_protos.codecs import status
from embank_protos.limits import MAX_MESSAGE_BYTES, check_call_bytes, size_text
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import parse
from embank_protos.wire.grpc_options import SERVICE
from embank_protos.wire.payload import PayloadWriter
from embank_server.lookups.request import PreparedLookup
from embank_server.lookups.sparse_softmax import serve_softmax
from embank_server.members.gate import Gate
from embank_server.members.role import Role
from embank_server.metrics.collector import Load, Metrics
from embank_server.rpc.failures import abort, as_error, plain_handler
from embank_server.rpc.frames import read_outline, read_payload, skip
from embank_server.shard import Shard
from embank_server.state.call_memory import Crowded
from embank_server.state.claims import Claim
from embank_server.state.group_cache import Lookahead

# Each stream holds a thread. The pool has more than this, so that health checks always get one.
MAX_OPEN_CALLS = 4096

_NO_PAYLOAD = memoryview(b"")
_MOST_SECONDS_AT_THE_GATE = 0.5  # For a Describe that takes any answer.


class _Call:
    """One request and its response."""

    def __init__(self, claim: Claim, lookahead: Lookahead | None = None) -> None:
        self.claim = claim  # These two are its stream's.
        self.lookahead = lookahead
        self.payload = _NO_PAYLOAD
        self.output = PayloadWriter()
        self.afterwards: Callable[[], None] | None = None  # For when the answer has left.


class _Method(NamedTuple):
    name: str
    request: Any
    response: Any
    handle: Callable[[Any, Any, _Call], None]


class Service:
    def __init__(self, shard: Shard, metrics: Metrics) -> None:
        self._shard = shard
        self._state = shard.state
        self._metrics = metrics
        self.refusal: str | None = "the shard is starting"  # Why no call is accepted now.
        self.role = Role()  # It is replaced before calls are accepted.
        self._calls = shard.state.memory.calls
        self.working: dict[_Call, int] = {}  # Calls not yet answered, with their numbers for Probe.
        self._open_calls = threading.Semaphore(MAX_OPEN_CALLS)
        metrics.load = lambda: Load(len(self.working), self._calls.bytes)

    def handlers(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {
            "Describe": plain_handler(self._describe, pb.DescribeRequest),
            "Probe": plain_handler(self._probe, pb.ProbeRequest),
        }
        for method in (
            _Method("Lookup", pb.LookupRequest, pb.LookupResponse, self._lookup),
            _Method("Change", pb.ChangeRequest, pb.ChangeResponse, self._change),
            _Method("Softmax", pb.SoftmaxRequest, pb.SoftmaxResponse, self._softmax),
        ):
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(self._unary(method))
            streaming: Any = grpc.stream_stream_rpc_method_handler(self._streaming(method))
            handlers[f"{method.name}Stream"] = streaming
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def check_accepting(self) -> None:
        if self.refusal:
            raise Unavailable(self.refusal)

    def count_refusal(self, method: str, code: str) -> None:
        """For a call that was turned away before it reached a handler."""
        self._metrics.observe_call(method, code, 0.0, 0, 0)

    def _describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> bytes:
        start = time.perf_counter()
        code = "OK"
        try:
            self.check_accepting()
            self._state.check_addressee(request.to)
            try:
                response = self._whole_description(request, context)
            except Unavailable as error:
                if not request.any_role:
                    raise
                response = self._shard.introduce()
                response.standing.CopyFrom(self.role.standing())
                response.standing.serves = False
                if response.standing.role == pb.ROLE_LEADER:
                    response.standing.note = response.standing.note or str(error)
            return response.SerializeToString()
        except Error as error:
            code = self._code_of(error)
            abort(context, error)
        finally:
            self._metrics.observe_call("Describe", code, time.perf_counter() - start, 0, 0)

    def _whole_description(
        self, request: pb.DescribeRequest, context: grpc.ServicerContext
    ) -> pb.DescribeResponse:
        deadline = time.monotonic() + _MOST_SECONDS_AT_THE_GATE

        def still_wanted() -> None:
            self._check_wanted(context)
            if request.any_role and time.monotonic() > deadline:
                raise Unavailable("it waits for its standby")

        gate = self.role.admit(request.seen, is_change=False)
        standing = self.role.standing()
        move = self._state.move
        try:
            self._state.history.check(request.seen)
            if move.is_active and not (request.any_role or request.to.move):
                move.let_describe(still_wanted)
            response = self._shard.describe(request)
        finally:  # A refusal waits too.
            mark = self._state.history.mark
            if gate:
                gate.wait(mark.position, False, still_wanted)
        response.mark.epoch, response.mark.position = mark
        response.standing.CopyFrom(standing)
        response.standing.serves = True
        response.standing.note = standing.note or move.note()
        return response

    def _probe(self, request: pb.ProbeRequest, context: grpc.ServicerContext) -> bytes:
        working = request.call in list(self.working.values())
        return pb.ProbeResponse(working=working).SerializeToString()

    def _lookup(self, request: pb.LookupRequest, response: pb.LookupResponse, call: _Call) -> None:
        self._calls.patiently(call.claim, self._try_lookup, request, response, call)

    def _try_lookup(
        self, request: pb.LookupRequest, response: pb.LookupResponse, call: _Call
    ) -> None:
        try:
            lookup = PreparedLookup(self._state, request, call.payload)
            lookup.run(response, call.output)
        except Crowded:
            response.Clear()
            call.output = PayloadWriter()
            raise
        if call.lookahead and (push := lookup.expected_push()):
            expected = call.lookahead.expect(*push)
            call.afterwards = expected.prepare if expected else None

    def _change(self, request: pb.ChangeRequest, response: pb.ChangeResponse, call: _Call) -> None:
        claim = call.claim
        change, response.repeated = self._calls.patiently(
            claim, self._shard.change, request, call.payload
        )
        # Ranks that wait for a step must hold nothing, or they could keep the last one out.
        call.payload = _NO_PAYLOAD
        self._calls.release(claim)
        change.answer(response, claim.still_wanted)

    def _softmax(
        self, request: pb.SoftmaxRequest, response: pb.SoftmaxResponse, call: _Call
    ) -> None:
        arguments = (self._state, request, call.payload, response, call.output)
        self._calls.patiently(call.claim, serve_softmax, *arguments)

    def _unary(self, method: _Method) -> Callable[[bytes, grpc.ServicerContext], bytes]:
        def handler(frame: bytes, context: grpc.ServicerContext) -> bytes:
            with self._thread(context) as claim:
                call = _Call(claim)
                try:
                    response, error, _ = self._serve(method, frame, iter(()), call)
                    if error:
                        abort(context, error)
                    if call.output.size + response.ByteSize() > MAX_MESSAGE_BYTES - 64:
                        limit = size_text(MAX_MESSAGE_BYTES)
                        advice = f"the answer is over the limit of {limit}; use {method.name}Stream"
                        abort(context, ResourceExhausted(advice))
                    return call.output.whole(response)
                finally:
                    self._finish(call)

        return handler

    def _streaming(self, method: _Method) -> Callable[..., Iterator[bytes]]:
        def handler(frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with (
                self._thread(context) as claim,
                contextlib.suppress(grpc.RpcError),
                contextlib.closing(Lookahead(self._state.group_cache)) as lookahead,
            ):
                for frame in frames:
                    call = _Call(claim, lookahead)
                    try:
                        response, error, unread = self._serve(method, frame, frames, call)
                        del frame  # An idle stream must not keep its last request or response.
                        if error:
                            skip(method.request, unread, frames)
                            response.failure.CopyFrom(status.to_failure(error))
                        for message in call.output.frames(response):
                            claim.await_message()
                            yield message
                            del message
                    finally:
                        self._finish(call)
                    if call.afterwards:
                        call.afterwards()
                    del call, response, error

        return handler

    def _serve(
        self, method: _Method, frame: bytes, frames: Iterator[bytes], call: _Call
    ) -> tuple[Any, Error | None, int]:
        """The response, the error if any, and the bytes of the payload that were left unread."""
        start = time.perf_counter()
        response = method.response()
        error: Error | None = None
        size = unread = 0
        gate: Gate | None = None
        is_held = False
        try:
            request, first = parse(method.request, frame)
            size = max(request.payload_size, len(first))
            unread = size - len(first)
            self.working[call] = request.call
            self.check_accepting()
            self._state.check_addressee(request.to)
            gate, is_held = self._enter(request, call.claim)
            self._state.history.check(request.seen)
            if self._state.move.is_active:
                self._state.move.let_in(request, call.claim.still_wanted)
            call.payload = first
            if request.payload_size or size > self._state.config.max_call_bytes:
                is_wanted = self._admit(request, size, unread, call.claim)
                unread = 0
                if is_wanted:
                    call.payload = read_payload(request, first, frames, call.claim)
                else:
                    call.payload = read_outline(request, first, frames)
            method.handle(request, response, call)
        except grpc.RpcError:
            raise
        except Exception as failure:
            error = as_error(failure)
            response = method.response()
            call.output = PayloadWriter()
            self._calls.release(call.claim)
        call.payload = _NO_PAYLOAD
        self._calls.release_request(call.claim)
        mark = self._state.history.mark
        if gate:
            try:
                gate.wait(mark.position, is_held, call.claim.still_wanted)
            except Unavailable as refusal:
                error = as_error(refusal)
                response = method.response()
                call.output = PayloadWriter()
        response.mark.epoch, response.mark.position = mark
        code = self._code_of(error) if error else "OK"
        seconds = time.perf_counter() - start
        self._metrics.observe_call(method.name, code, seconds, size, call.output.size)
        return response, error, unread

    def _enter(self, request: Any, claim: Claim) -> tuple[Gate | None, bool]:
        """Admit a call. Returns its answer's gate, if any, and whether `--alone wait` holds it."""
        is_change = isinstance(request, pb.ChangeRequest)
        gate = self.role.admit(request.seen, is_change)
        if gate is None:
            return None, False
        is_held = is_change and not request.HasField("register")  # Clients may still connect.
        if is_held and gate.hold:
            gate.wait(0, True, claim.still_wanted)
        return gate, is_held

    def _code_of(self, error: Error) -> str:
        """The status code of a failed call, for metrics. It also counts a forwarded one."""
        if isinstance(error, status.Moved):
            self._state.move.counts.forwarded_calls += 1
        return status.code_of(error)

    def _check_wanted(self, context: grpc.ServicerContext) -> None:
        self.check_accepting()
        self.role.check_serving()
        if not context.is_active():
            raise Unavailable("the caller has gone")

    def _admit(self, request: Any, size: int, unread: int, claim: Claim) -> bool:
        """Wait until the request may arrive, or refuse it. False for a repeat that no longer fits.

        Refusing that would tell its sender that it had changed nothing.
        """
        try:
            check_call_bytes("the request", size, self._state.config.max_call_bytes)
            if unread:
                self._calls.receive(claim, size)
        except ResourceExhausted:
            if isinstance(request, pb.ChangeRequest) and self._shard.has_applied(request):
                return False
            raise
        return True

    def _finish(self, call: _Call) -> None:
        del call.output  # Freed before another call gets its memory.
        self._calls.release(call.claim)
        self.working.pop(call, None)

    @contextlib.contextmanager
    def _thread(self, context: grpc.ServicerContext) -> Iterator[Claim]:
        """Count this thread's call or stream as open, and give it a claim on memory."""
        if not self._open_calls.acquire(blocking=False):
            abort(context, Unavailable(f"the shard has {MAX_OPEN_CALLS} calls and streams open"))
        try:
            claim = Claim(lambda: self._check_wanted(context), context.cancel)
            with self._calls.serving(claim):
                yield claim
        finally:
            self._open_calls.release()
