"""The role of a shard with a data folder and no peer. It always leads, and may have replicas."""

import logging
from collections.abc import Iterator

from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.members.feeding import Feeding
from embank_server.members.gate import Gate
from embank_server.members.identity import Identity
from embank_server.state.claims import StillWanted

_logger = logging.getLogger(__name__)


class Sole(Feeding):
    def __init__(self, identity: Identity) -> None:
        super().__init__(identity)
        self._gate = Gate()
        if identity.acquaintance.known.is_copy:
            # What it takes from now on is in no record, so no former peer may overwrite it.
            identity.acquaintance.set(lineage=0, is_copy=False, term=identity.term + 1)
            _logger.warning("this folder was one of several copies, and now goes its own way")

    def standing(self) -> shard_pb2.Standing:
        standing = super().standing()
        standing.term = self._identity.term
        standing.replicas.extend(self._replicas.described())
        return standing

    def greeting(self) -> pb.Greeting:
        return self._identity.greeting(leads=True)

    def replicate(
        self, first: pb.FeedRequest, requests: Iterator[pb.FeedRequest], wanted: StillWanted
    ) -> Iterator[bytes]:
        return self._replicate(self._gate, first, requests, wanted)
