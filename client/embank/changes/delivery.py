"""Exactly-once delivery of changes to the shards.

A client registers with each shard and gets a client id. Each change carries that id and the next
number of a sequence for that shard. The shard remembers each client's last number, and answers a
repeat without applying it, so a request is idempotent and may be resent whenever a stream breaks.

Invariant: a sequence has at most one change in flight to a shard, and a request that a shard may
have applied never gets a new number.

A shard remembers a limited number of clients, and answers `OutcomeUnknown` to one that it has
forgotten. If that answers the request's first send, the shard cannot have applied it, so the client
registers again and renumbers it. After a resend nobody can tell, and the error is raised.

Shards whose tables have moved keep those numbers. A change goes on to the new shards only when each
old one that may have it has said whether it does.
"""

import contextlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from embank.rpc.call import CHANGE, Reply
from embank.rpc.shards import Cluster, Forwarded, Requests
from embank_kernels import errors
from embank_kernels.errors import Error, OutcomeUnknown
from embank_protos.codecs.status import DroppedMeanwhile, Moved
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter

# After these the shard may have the change. Any other failure means that it refused it.
_INCONCLUSIVE = (errors.Unavailable, errors.StepTimeout, errors.Internal, DroppedMeanwhile)


class Unsent(Moved):
    """The tables have moved. The old shards in `responses` had applied the change, and no other."""

    responses: Mapping[int, pb.ChangeResponse] = {}


@dataclass
class _Registration:
    client: int
    number: int = 0


class ChangeSequence:
    """A client id and a last number for each shard. Its owner sends one change at a time."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._registrations: dict[int, _Registration] = {}

    def name_cluster(self) -> None:
        """Give new shards the cluster's name. Shard 0 goes first, so clients that race agree."""
        cluster = self.cluster
        with contextlib.suppress(errors.PermissionDenied):  # A reader leaves this to a writer.
            if not cluster.name:
                with contextlib.suppress(errors.InvalidArgument):  # Another client named it first.
                    self._register([0], secrets.token_hex(8), cluster.settings.timeout)
                cluster.set_name(cluster.describe()[0].cluster)
            self._register(cluster.unnamed, cluster.name, cluster.settings.timeout)

    def number(self, requests: Requests, timeout: float) -> None:
        """Give a number to each request that has none."""
        self._register(requests, self.cluster.name, timeout)
        for shard, (request, _) in requests.items():
            if not request.number:
                registration = self._registrations[shard]
                registration.number += 1
                request.client, request.number = registration.client, registration.number

    def forget(self, shard: int) -> None:
        self._registrations.pop(shard, None)

    def _register(self, shards: Iterable[int], cluster_name: str, timeout: float) -> None:
        if not (new := [shard for shard in shards if shard not in self._registrations]):
            return
        request = pb.ChangeRequest(register=pb.Register(cluster=cluster_name))
        calls = self.cluster.start(CHANGE, to_each(new, request))
        for shard, outcome in self.cluster.outcomes(calls, timeout).items():
            if isinstance(outcome, Error):
                raise outcome
            self._registrations[shard] = _Registration(outcome.response.client)


class Delivery:
    """One change on its way to its shards. `send` may be called again until it returns."""

    def __init__(self, sequence: ChangeSequence, requests: Requests) -> None:
        self._sequence = sequence
        self._requests = requests
        self.responses: dict[int, pb.ChangeResponse] = {}
        self._unsure: set[int] = set()  # Shards that may have it. `responses` confirms which do.
        self._moved: set[int] = set()  # Shards that answered `Moved`, and will never apply it.

    @property
    def untouched(self) -> bool:
        """Whether it is certain that no shard holds it."""
        return not self.responses and not self._unsure

    def send(self, timeout: float | None = None) -> dict[int, pb.ChangeResponse]:
        """Send it to the shards that have not confirmed it. Raises the first shard's failure."""
        cluster = self._sequence.cluster
        timeout = timeout or cluster.settings.timeout
        failures: dict[int, Error] = {}
        while waiting := self._waiting(failures):
            self._sequence.number(waiting, timeout)
            first_time = waiting.keys() - self._unsure
            self._unsure.update(waiting)  # Before sending, which an interrupt may cut short.
            calls = cluster.start(CHANGE, waiting)
            for shard, outcome in cluster.outcomes(calls, timeout).items():
                sent_once = shard in first_time and calls[shard].sends == 1
                if isinstance(outcome, Reply):
                    self.responses[shard] = outcome.response
                elif isinstance(outcome, Moved):
                    self._moved.add(shard)
                    self._unsure.discard(shard)
                elif isinstance(outcome, OutcomeUnknown):
                    self._on_forgotten(shard, sent_once, outcome, failures)
                else:
                    failures[shard] = outcome
                    if sent_once and not isinstance(outcome, _INCONCLUSIVE):
                        self._unsure.discard(shard)
        if failures:
            raise failures[min(failures)]
        if self._moved:
            self._forward()
        return self.responses

    def _waiting(self, failures: dict[int, Error]) -> Requests:
        """The requests that are still to be sent in this call of `send`."""
        if self._sequence.cluster.moved_by:  # Only shards that may have it need be asked.
            self._moved.update(self._requests.keys() - self._unsure - self.responses.keys())
        return {
            shard: request
            for shard, request in self._requests.items()
            if shard not in self.responses and shard not in failures and shard not in self._moved
        }

    def _forward(self) -> None:
        """Follow the move, and raise `Unsent` with the responses of the old shards."""
        try:
            self._sequence.cluster.forward(min(self._moved))
        except Forwarded as forwarded:
            error = Unsent(str(forwarded))
            error.responses = self.responses
            raise error from None

    def _on_forgotten(
        self, shard: int, sent_once: bool, error: Error, failures: dict[int, Error]
    ) -> None:
        """Handle a shard that no longer knows this client's id."""
        self._sequence.forget(shard)
        if sent_once:  # The shard cannot have applied it, so register again and renumber it.
            self._unsure.discard(shard)
            self._requests[shard][0].number = 0
        else:
            failures[shard] = error


def to_each(shards: Iterable[int], request: pb.ChangeRequest) -> Requests:
    """A copy of a request without arrays for each of the shards."""
    data = request.SerializeToString()
    return {shard: (pb.ChangeRequest.FromString(data), PayloadWriter()) for shard in shards}
