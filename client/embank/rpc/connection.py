"""One shard: its channel and streams, what it has been seen to hold, and when to give it up."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

import grpc

from embank.rpc.settings import Settings
from embank.rpc.streams import Stream, Streams
from embank.rpc.tls import handshake_fault, open_channel, token_metadata
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Unauthenticated, Unavailable, about
from embank_protos.codecs import status
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL, SERVICE

RETRY_SECONDS = 0.05
_BROKEN = ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN")


class NotNow(Exception):
    """The shard is starting or stopping."""


class Connection:
    def __init__(self, address: str, settings: Settings, watchdog: Watchdog) -> None:
        self.address = address
        self.timeout = settings.timeout
        self.watchdog = watchdog
        self.label = f"the shard at {address}"  # The cluster renames it once it knows its number.
        self.seen = (0, 0)  # The position and epoch of the shard's highest mark.
        self.closed = False
        self._metadata = token_metadata(settings.token)
        self._tls = settings.tls
        self._channel = open_channel(address, settings.tls)
        self.streams = Streams(address, self._channel, settings, watchdog)
        self._calls = itertools.count(int.from_bytes(os.urandom(7)))
        self._describe: Any = self._unary("Describe", pb.DescribeResponse)
        self._probe: Any = self._unary("Probe", pb.ProbeResponse)

    def close(self) -> None:
        self.closed = True
        self.streams.close()
        self._channel.close()

    def describe(self, request: pb.DescribeRequest, deadline: float) -> pb.DescribeResponse:
        request.protocol = PROTOCOL
        request.seen.position, request.seen.epoch = self.seen
        # A shard that stops also breaks a handshake, so report a TLS fault only when it repeats.
        fault = None
        while True:
            try:
                with self._while_open():
                    response: pb.DescribeResponse = self._describe(
                        request.SerializeToString(),
                        timeout=max(deadline - time.monotonic(), min(self.timeout, 1.0)),
                        metadata=self._metadata,
                    )
            except grpc.RpcError as failure:
                # The call does not use wait_for_ready, which would hide why connecting fails.
                last = fault
                fault = handshake_fault(self.address, self._tls, failure.details() or "")
                if fault and (fault == last or time.monotonic() > deadline - RETRY_SECONDS):
                    raise Unauthenticated(f"{self.label}: {fault}") from None
                self.pause_or_raise(failure, deadline)
                if not fault:
                    self._wait_until_ready(min(1.0, deadline - time.monotonic()))
            else:
                self.note(response.mark)
                return response

    def next_call(self) -> int:
        """A new id for a call, by which `probe` asks about it."""
        return next(self._calls)

    def note(self, mark: pb.Mark) -> None:
        """Keep the highest mark. Requests repeat it, so that a shard that lost data can tell."""
        if mark.position > self.seen[0]:
            self.seen = (mark.position, mark.epoch)

    def take_stream(self, path: str, direct: bool) -> Stream:
        try:
            return self.streams.take(path, direct)
        except ValueError:
            with self._while_open():  # Entered only now, since every call comes this way.
                raise

    def probe(self, call: int) -> Any:
        """A future of the shard's `ProbeResponse`."""
        with self._while_open():
            request = pb.ProbeRequest(call=call).SerializeToString()
            return self._probe.future(request, timeout=self.timeout, metadata=self._metadata)

    def pause_or_raise(self, failure: Exception, deadline: float) -> None:
        """After a call broke off: sleep before the resend, or raise if it must not be resent."""
        said = str(failure) if isinstance(failure, NotNow) else ""
        if isinstance(failure, grpc.RpcError):
            code = failure.code().name
            details = failure.details() or ""
            if code not in _BROKEN:
                raise about(self.label, status.from_code(code, details)) from None
            said = details if code not in ("CANCELLED", "DEADLINE_EXCEEDED") else ""
        if self.closed:
            raise Unavailable("the client is closed") from None
        if time.monotonic() + RETRY_SECONDS >= deadline:
            raise Unavailable(
                f"{self.label} gave no answer in {self.timeout:g} s{f' ({said})' if said else ''}; "
                "pass connect(timeout=...) to wait longer"
            ) from None
        time.sleep(RETRY_SECONDS)

    def _wait_until_ready(self, seconds: float) -> None:
        with self._while_open(), contextlib.suppress(grpc.RpcError):
            self._probe(b"", timeout=seconds, wait_for_ready=True, metadata=self._metadata)

    def _unary(self, name: str, response: Any) -> Any:
        path = f"/{SERVICE}/{name}"
        return self._channel.unary_unary(path, response_deserializer=response.FromString)

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        try:
            yield
        except ValueError:  # How gRPC refuses a closed channel.
            if not self.closed:
                raise
            raise Unavailable("the client is closed") from None
