"""The sources or the targets of a move, as the command reaches them."""

import time
from collections.abc import Iterable
from typing import Self

from embank.changes.delivery import ChangeSequence, Delivery, to_each
from embank.rpc.settings import Settings
from embank.rpc.shards import Cluster
from embank.rpc.watchdog import Watchdog
from embank.sharding.whereabouts import settings_at
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import shard_pb2

Looks = list[shard_pb2.DescribeResponse]  # One for each shard.

_ANY_MOVE = 1


class Side:
    """Making one connects. Its shards answer in any phase. One thread at a time sends changes."""

    def __init__(self, settings: Settings, watchdog: Watchdog, move: int = _ANY_MOVE) -> None:
        """`move` must be the move's real id only for copying rows."""
        self.cluster = Cluster(settings, watchdog, move=move)
        self.sequence = ChangeSequence(self.cluster)
        self.shards = range(self.cluster.size)

    def other(self, site: pb.Site) -> Self:
        """The cluster at a site, which must still have all that it had."""
        other = type(self)(settings_at(site, self.cluster.settings), self.cluster.watchdog)
        other.cluster.check_is_at(site)
        return other

    def label(self, shard: int) -> str:
        return self.cluster.connections[shard].label

    def look(self) -> Looks:
        """Every shard's description, without its tables."""
        return self.cluster.describe()

    def look_at_tables(self) -> Looks:
        return self.cluster.describe_all_namespaces()

    def describe(self, shard: int, name: str = "") -> shard_pb2.DescribeResponse:
        request = shard_pb2.DescribeRequest(name=name)
        return self.cluster.connections[shard].describe_within(
            request, self.cluster.settings.timeout
        )

    def clock_offsets(self) -> list[float]:
        """By how much each shard's clock is ahead of `time.monotonic`."""
        return [self.describe(shard).move_report.clock - time.monotonic() for shard in self.shards]

    def site(self) -> pb.Site:
        """The cluster's addresses, with the latest mark that each shard has given."""
        site = pb.Site(cluster=self.cluster.name)
        for connection in self.cluster.connections:
            members = connection.members
            position, epoch = connection.seen
            site.shards.add(
                addresses=[member.address for member in members.listed],
                peers=[member.address for member in members.known if member not in members.listed],
                epoch=epoch,
                position=position,
            )
        return site

    def send(
        self, step: pb.Move, shards: Iterable[int] | None = None, timeout: float | None = None
    ) -> None:
        """Send a step of the move to all shards at once, or to some."""
        requests = to_each(
            self.shards if shards is None else shards, shard_pb2.ChangeRequest(move=step)
        )
        Delivery(self.sequence, requests).send(timeout)

    def send_in_order(self, step: pb.Move) -> None:
        """To shard 0, and then to the others."""
        self.send(step, [0])
        self.send(step, self.shards[1:])
