"""Which shards hold a client's tables now, and following the tables when they move.

A call that an old shard answers with `Moved` has the client follow, and then raises that. So
whoever catches it only has to work its call out again. A move gives each table a new id. What was
worked out for the old shards is therefore refused by the new ones, whichever thread has followed.

Invariant: the tables' references change before `cluster` does. A thread that has the new cluster
and then reads a reference never routes for the old one.
"""

import dataclasses
import functools
import logging
import weakref

from embank.rpc.deadline import CURRENT, result_by
from embank.rpc.settings import Settings
from embank.rpc.shards import Cluster, Forwarded
from embank.rpc.ticket import Ticket
from embank.rpc.watchdog import Watchdog
from embank.rpc.workers import Workers
from embank.sharding.table_ref import TableRef
from embank_kernels.errors import InvalidArgument, NotFound
from embank_protos.codecs.sites import addresses_of, check_sites, moved_id, site_text
from embank_protos.v1 import move_pb2 as pb

_logger = logging.getLogger(__name__)


class Whereabouts:
    """Making one connects. All its connections are closed by `close`, or once it is collected."""

    def __init__(
        self,
        settings: Settings,
        refs: dict[int, TableRef],
        parent: Cluster | None = None,
        ticket: Ticket | None = None,
    ) -> None:
        """`parent` is a forked child's, and `ticket` that of a pickle."""
        self.watchdog = Watchdog(settings.timeout, owner=self)
        self.former: list[Cluster] = []  # An unfinished push may still need them.
        self.has_moved = False
        self._refs = refs
        # Following runs on a thread of its own, where no interrupt or deadline cuts it short.
        self._follower = Workers("embank-connect", threads=1, places=1)
        self.watchdog.at_end(self._follower.stop)
        try:
            self._connect(settings, parent, ticket)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.watchdog.stop()

    def _connect(self, settings: Settings, parent: Cluster | None, ticket: Ticket | None) -> None:
        try:
            cluster = Cluster(settings, self.watchdog, parent)
        except Forwarded as forwarded:
            sources = forwarded.move.sources
            _check_ticket(ticket, sources.cluster, len(sources.shards))
            self._go_to(settings, forwarded.move)
        else:
            _check_ticket(ticket, cluster.name, cluster.size)
            self._settle_at(cluster)

    def _follow(self, old: Cluster, move: pb.MoveState) -> None:
        def follow() -> None:
            if self.cluster is old:
                self._go_to(old.settings, move)
                self.former.append(old)
                old.rest()

        if self.cluster is old:
            what = f"this process could not follow the tables to {site_text(move.targets)}"
            result_by(self._follower.add(follow), CURRENT.get(), what)

    def _go_to(self, settings: Settings, first: pb.MoveState) -> None:
        moves = [first]
        while True:
            site = moves[-1].targets
            try:
                cluster = Cluster(settings_at(site, settings), self.watchdog)
                cluster.check_is_at(site)
                infos = {info.id: info for info in cluster.describe_all_namespaces()[0].tables}
                break
            except Forwarded as forwarded:
                again = forwarded.move
                if again.sources.cluster != site.cluster or again.id in [m.id for m in moves]:
                    raise InvalidArgument(
                        f"the tables have moved to {site_text(site)}, but another cluster is there"
                    ) from None
                moves.append(again)
        _logger.warning(
            "embank: the tables have moved to %s, and this client follows them. Give those "
            "addresses from now on, or those of new replicas",
            site_text(site),
        )
        for ref in list(self._refs.values()):
            # One that is not found was out of date before, and its next call finds that out.
            if info := infos.get(functools.reduce(moved_id, [m.id for m in moves], ref.id)):
                ref.move(info, cluster.size)
        self.has_moved = True
        self._settle_at(cluster)

    def _settle_at(self, cluster: Cluster) -> None:
        cluster.follow = weakref.WeakMethod(self._follow)
        self.cluster = cluster


def settings_at(site: pb.Site, settings: Settings) -> Settings:
    """The same settings, with that site's addresses."""
    if not site.shards:
        raise InvalidArgument("a shard says that the tables have moved, but not where to")
    check_sites(site)
    peers = {shard.addresses[0]: tuple(shard.peers) for shard in site.shards if shard.peers}
    return dataclasses.replace(settings, addresses=tuple(addresses_of(site)), peers=peers)


def _check_ticket(ticket: Ticket | None, name: str, shards: int) -> None:
    if ticket and (shards != ticket.shards or ticket.cluster not in ("", name)):
        raise NotFound(
            f"this was pickled on another cluster than the one that is now at "
            f"{', '.join(ticket.settings.addresses)}; connect, and open the table by its name"
        )
