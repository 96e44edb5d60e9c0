"""The base of the roles that can lead: feeding replicas, and waiting for followers to purge."""

from collections.abc import Iterator, Sequence

from embank_protos.v1 import members_pb2 as pb
from embank_server.members.feed import Feed
from embank_server.members.gate import Gate
from embank_server.members.identity import Identity
from embank_server.members.purging import wait_for_followers
from embank_server.members.replicas import Replicas
from embank_server.members.role import Role
from embank_server.state.claims import StillWanted


class Feeding(Role):
    """What the roles that can lead have in common."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self.counts = identity.counts
        self._replicas = Replicas(identity.acquaintance)
        # Before the folder's own wait, since files are kept for a follower that is behind.
        identity.state.purges.waits.insert(0, self._wait_for_purge)

    def _replicate(
        self,
        gate: Gate,
        first: pb.FeedRequest,
        requests: Iterator[pb.FeedRequest],
        wanted: StillWanted,
    ) -> Iterator[bytes]:
        feed = Feed(self._identity, gate, first, gated=True)
        with self._replicas.serving(feed):
            gate.check_open()  # Or it might have missed being cut.
            yield from feed.messages(requests, lambda: None, wanted)

    def _followers(self) -> list[tuple[str, Feed | None]]:
        return [
            (f"the replica {replica.address}", self._replicas.feeds.get(replica.folder))
            for replica in self._replicas.known()
        ]

    def _wait_for_purge(self, position: int, forget: Sequence[str], wanted: StillWanted) -> None:
        self._replicas.forget(forget)
        wait_for_followers(self._followers, position, wanted)
