"""One shard: who it is, what it has been seen to hold, and the ways to reach it."""

import contextlib
import itertools
import os
import time
import weakref

from google.protobuf.message import DecodeError

from embank.rpc.channel import Channel, Ended, Inbox
from embank.rpc.deadline import CURRENT, Deadline
from embank.rpc.outage import RETRY_SECONDS, Outage
from embank.rpc.settings import Settings
from embank.rpc.streams import Streams
from embank.rpc.tls import handshake_fault
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import InvalidArgument, Unauthenticated, Unavailable
from embank_protos.limits import MAX_SHARDS
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL


class Connection:
    def __init__(self, address: str, settings: Settings, watchdog: Watchdog) -> None:
        self.address = address
        self.timeout = settings.timeout
        self.namespace = settings.namespace
        self.watchdog = watchdog
        # The cluster fills in these two once it knows the shard.
        self.label = f"the shard at {address}"
        self.addressee = pb.Addressee()
        self.seen = (0, 0)  # The position and epoch of the shard's highest mark.
        self._tls = settings.tls
        self._channel = Channel(address, settings, watchdog)
        self.streams = Streams(address, self._channel, settings, watchdog)
        self._calls = itertools.count(int.from_bytes(os.urandom(7)))
        watchdog.at_end(self.streams.close)
        watchdog.watched.add(weakref.ref(self.streams))

    def close(self) -> None:
        """Stopping the watchdog does this too."""
        self.watchdog.do(self.streams.close)

    def describe(self, request: pb.DescribeRequest, deadline: float) -> pb.DescribeResponse:
        """`deadline` is on `time.monotonic`, and moves on by any pause of this process."""
        return self.describe_within(request, deadline - time.monotonic())

    def describe_within(self, request: pb.DescribeRequest, seconds: float) -> pb.DescribeResponse:
        request.protocol = PROTOCOL
        request.seen.position, request.seen.epoch = self.seen
        request.to.CopyFrom(self.addressee)
        watchdog = self.watchdog
        channel = self._channel
        deadline = watchdog.time + watchdog.period + seconds
        outage = Outage(self.label, self.timeout, self.streams, watchdog)
        own = CURRENT.get()
        # A shard that stops also breaks a handshake, so report a TLS fault only when it repeats.
        fault = None
        while True:
            if watchdog.stopped:
                raise Unavailable("the client is closed")
            timeout = max(deadline - watchdog.time, min(self.timeout, 1.0))
            try:
                # The call does not use wait_for_ready, which would hide why connecting fails.
                inbox = channel.ask("Describe", request.SerializeToString(), timeout)
                data = self._receive(inbox, own)
            except Ended as failure:
                last = fault
                fault = handshake_fault(self.address, self._tls, failure.details)
                if fault and (fault == last or watchdog.time >= deadline - RETRY_SECONDS):
                    raise Unauthenticated(f"{self.label}: {fault}") from None
                outage.pause_or_raise(failure, deadline, own)
                if not fault:
                    self._wait_until_ready(min(1.0, deadline - watchdog.time), own)
            else:
                response = self._description(data)
                self.note(response.mark)
                return response

    def next_call(self) -> int:
        """A new id for a call, by which `probe` asks about it."""
        return next(self._calls)

    def note(self, mark: pb.Mark) -> None:
        """Keep the highest mark. Requests repeat it, so that a shard that lost data can tell."""
        if mark.position > self.seen[0]:
            self.seen = (mark.position, mark.epoch)

    def probe(self, call: int) -> Inbox:
        """Where the shard's `ProbeResponse` will come."""
        request = pb.ProbeRequest(call=call).SerializeToString()
        return self._channel.ask("Probe", request, self.timeout)

    def _description(self, data: bytes) -> pb.DescribeResponse:
        try:
            response = pb.DescribeResponse.FromString(data)
        except DecodeError:
            raise InvalidArgument(
                f"{self.label}: its answer is not a valid DescribeResponse"
            ) from None
        if not response.shard < response.shards <= MAX_SHARDS:
            raise InvalidArgument(
                f"{self.label} says that it is shard {response.shard} of {response.shards}, "
                f"but a cluster has 1 to {MAX_SHARDS} shards, numbered from 0"
            )
        return response

    def _wait_until_ready(self, seconds: float, own: Deadline | None) -> None:
        with contextlib.suppress(Ended):
            self._receive(self._channel.ask("Probe", b"", seconds, wait_for_ready=True), own)

    def _receive(self, inbox: Inbox, own: Deadline | None) -> bytes:
        if own is None:
            return self._channel.receive(inbox)
        try:
            self.watchdog.set_alarm(own, lambda: inbox.put(Ended("CANCELLED")))
            return self._channel.receive(inbox)
        finally:
            self.watchdog.alarms.pop(own, None)
