"""The replicas of a leader: those that follow now, and those that have, and so may hold rows."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from embank_kernels.errors import ResourceExhausted
from embank_protos.v1 import members_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.disk.acquaintance import Acquaintance
from embank_server.members.feed import Feed
from embank_server.shard import random_id

_MOST_REPLICAS = 256
_LONGEST_ADDRESS = 300


class Replicas:
    """Thread-safe."""

    def __init__(self, acquaintance: Acquaintance) -> None:
        self._acquaintance = acquaintance
        self._lock = threading.Lock()
        self.feeds: dict[int, Feed] = {}  # By folder.

    def known(self) -> Sequence[pb.ReplicaFolder]:
        return self._acquaintance.known.replicas

    def described(self) -> list[shard_pb2.KnownReplica]:
        return [
            shard_pb2.KnownReplica(address=replica.address, connected=replica.folder in self.feeds)
            for replica in self.known()
        ]

    @contextlib.contextmanager
    def serving(self, feed: Feed) -> Iterator[None]:
        """Register a replica's feed. The replica is stored as known before it gets any row."""
        folder = feed.member.folder
        with self._lock:
            self._acquaintance.update(lambda known: self._add(known, feed.member))
            if earlier := self.feeds.get(folder):
                earlier.cut("the replica has opened another feed")
            self.feeds[folder] = feed
        try:
            yield
        finally:
            with self._lock:
                if self.feeds.get(folder) is feed:
                    del self.feeds[folder]

    def forget(self, addresses: Sequence[str]) -> None:
        """Forget the replicas at these addresses, except any that is following now."""

        def remove(known: pb.Acquaintance) -> None:
            self._keep(known, [one for one in known.replicas if not self._is_gone(one, addresses)])

        with self._lock:
            self._acquaintance.update(remove)

    def adopt(self, replicas: Sequence[pb.ReplicaFolder]) -> None:
        """On a standby, replace the known replicas by those that its leader knows."""
        self._acquaintance.update(lambda known: self._keep(known, list(replicas)))

    def cut_all(self, reason: str) -> None:
        for feed in list(self.feeds.values()):
            feed.cut(reason)

    def _add(self, known: pb.Acquaintance, member: pb.Member) -> None:
        """A new folder at an old address has replaced the one that was there."""
        new = pb.ReplicaFolder(folder=member.folder, address=member.address[:_LONGEST_ADDRESS])
        known.lineage = known.lineage or random_id()
        if new in known.replicas:
            return
        others = [
            replica
            for replica in known.replicas
            if replica.folder != new.folder and not self._is_gone(replica, [new.address])
        ]
        if len(others) >= _MOST_REPLICAS:
            raise ResourceExhausted(
                f"the shard knows {_MOST_REPLICAS} replicas, which is the limit; name those that "
                "are gone in purge(forget=...)"
            )
        self._keep(known, [*others, new])

    def _is_gone(self, replica: pb.ReplicaFolder, addresses: Sequence[str]) -> bool:
        return replica.address in addresses and replica.folder not in self.feeds

    @staticmethod
    def _keep(known: pb.Acquaintance, replicas: list[pb.ReplicaFolder]) -> None:
        kept = pb.Acquaintance(replicas=replicas)
        known.ClearField("replicas")
        known.MergeFrom(kept)
