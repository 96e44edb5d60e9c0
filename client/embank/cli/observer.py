"""Asks each server process how it is. Unlike a client, it goes on when some do not answer.

Besides those that are listed, it asks the peers and the replicas that they name.

Like a client, it sees only the tables of `$EMBANK_NAMESPACE`, by their short names.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from embank.cli.losses import Loss, apparent_losses
from embank.cli.scrape import Scrape, scrape
from embank.rpc.channel import Ended
from embank.rpc.connection import Connection
from embank.rpc.member import leads, serves
from embank.rpc.roster import are_of_one_shard, are_partners, check_whole
from embank.rpc.settings import read_settings
from embank.rpc.watchdog import Watchdog
from embank.tables.listing import first_few
from embank_kernels.errors import Error, InvalidArgument, Unavailable
from embank_kernels.spellings import read_address
from embank_protos.v1 import shard_pb2 as pb

_WILDCARDS = ("0.0.0.0", "[::]")
_LOOPBACKS = ("127.0.0.1", "[::1]", "localhost")
_STARTING = "the shard is starting"  # How a shard refuses calls until it has recovered.
_HELD = "it is busy, or it leads and waits for its standby or the arbiter"
# A table may be made during one look and dropped during the next, and seem lost in both.
_FURTHER_LOOKS_AT_A_LOSS = 2
_MOST_NAMES_SHOWN = 5
_MOST_THREADS = 1024


class Observation(NamedTuple):
    """Of one process. `fault` says why `described`, or else `metrics`, is missing."""

    address: str
    time: float
    described: pb.DescribeResponse | None = None
    metrics: Scrape | None = None
    fault: str = ""
    lost: tuple[str, ...] = ()  # The tables that it should have, and lacks.
    shard: int | None = None  # For a silent one, from an earlier answer or from one that names it.
    is_replica: bool = False
    is_listed: bool = True
    speaks: bool = True  # Whether it represents its shard, so that its tables are the ones shown.

    @property
    def standing(self) -> pb.Standing:
        return self.described.standing if self.described else pb.Standing()

    @property
    def has_a_role(self) -> bool:
        return bool(self.is_replica or self.standing.peer or self.standing.replicas)

    def loss_text(self) -> str:
        assert self.described
        names = first_few([f'"{name}"' for name in self.lost], _MOST_NAMES_SHOWN)
        return (
            f"shard {self.described.shard} ({self.address}) has lost data: it lacks {names}, which "
            "other shards have. Start it with its own data folder, or load a checkpoint, or drop "
            "what it lacks."
        )


class _Place(NamedTuple):
    shard: int | None = None
    is_replica: bool = False


class Observer:
    def __init__(self, addresses: str, timeout: float) -> None:
        self._settings = read_settings(addresses, timeout, None, None, None)
        self.namespace = self._settings.namespace
        self._watchdog = Watchdog(timeout)
        self._listed = [self._connect(address) for address in self._settings.addresses]
        self._named: dict[str, Connection] = {}  # By other processes.
        self._places: dict[str, _Place] = {}
        self._threads = ThreadPoolExecutor(_MOST_THREADS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False)
        self._watchdog.stop()

    def first_look(self, metrics: bool) -> list[Observation]:
        """As `look`, but raises if no shard answers, or if all do and are not one whole cluster."""
        seen = self.look(metrics)
        if not any(each.described for each in seen):
            raise Unavailable(f"{seen[0].address}: {seen[0].fault}")
        listed = [each for each in seen if each.is_listed]
        if all(each.described for each in listed):
            check_whole(_one_of_each_shard(listed))
        return seen

    def look(self, metrics: bool) -> list[Observation]:
        """By shard, each with its members before its replicas. Those of no known shard are last."""
        connections: list[Connection] = []
        seen: list[Observation] = []
        more = [*self._listed, *self._named.values()]
        while more:
            connections += more
            seen += self._threads.map(lambda each: self._observe(each, metrics), more)
            more = self._newly_named(seen)
        seen = _with_speakers([self._placed(each) for each in self._with_losses(connections, seen)])
        return sorted(
            seen,
            key=lambda s: (math.inf if s.shard is None else s.shard, s.is_replica, not s.speaks),
        )

    def _connect(self, address: str) -> Connection:
        return Connection.to_process(address, self._settings, self._watchdog)

    def _newly_named(self, seen: Sequence[Observation]) -> list[Connection]:
        """Note whose each address is, and connect to those that are new."""
        answers = [(each.address, each.described) for each in seen if each.described]
        for address, answer in answers:
            self._places[address] = _Place(answer.shard, answer.standing.role == pb.ROLE_REPLICA)
        new = []
        for _, answer in answers:
            standing = answer.standing
            names = [(each.address, True, each.connected) for each in standing.replicas]
            if standing.peer:
                names.append((standing.peer, False, self._lacks_a_member(answer, seen)))
            for name, is_replica, is_worth_asking in names:
                with contextlib.suppress(InvalidArgument):
                    address = str(read_address("the address", name))
                    is_known = address in self._named or address in self._settings.addresses
                    if is_known or is_worth_asking:
                        self._places.setdefault(address, _Place(answer.shard, is_replica))
                    if is_worth_asking and not is_known:
                        self._named[address] = self._connect(address)
                        new.append(self._named[address])
        return new

    def _lacks_a_member(self, answer: pb.DescribeResponse, seen: Sequence[Observation]) -> bool:
        """Whether to ask the peer that this answer names.

        Not if the user listed all members: the addresses that they give may be out of reach from
        here.
        """
        found = [self._places[each.address] for each in seen if each.described]
        listed = [self._places.get(address, _Place()) for address in self._settings.addresses]
        are_all_listed = sum(not place.is_replica for place in listed) >= 2 * answer.shards
        return found.count(_Place(answer.shard)) < 2 and not are_all_listed

    def _placed(self, seen: Observation) -> Observation:
        shard, is_replica = self._places.get(seen.address, _Place())
        is_listed = seen.address not in self._named
        return seen._replace(shard=shard, is_replica=is_replica, is_listed=is_listed)

    def _with_losses(
        self, connections: Sequence[Connection], shards: list[Observation]
    ) -> list[Observation]:
        """Name the tables that seem lost at every look. `shards` follow `connections`."""

        def ask_again(connection: Connection, last: Observation) -> Observation:
            return self._observe(connection, metrics=False) if _leads(last) else last

        losses = _losses(shards)
        latest = shards
        for _ in range(_FURTHER_LOOKS_AT_A_LOSS):
            if losses:
                latest = list(self._threads.map(ask_again, connections, latest))
                losses &= _losses(latest)
        return [
            first._replace(lost=_lost_by(last.described.shard, losses))
            if last.described and _leads(last)
            else last
            for first, last in zip(shards, latest, strict=True)
        ]

    def _observe(self, connection: Connection, metrics: bool) -> Observation:
        address = connection.addresses
        timeout = self._settings.timeout
        connection.seen = (0, 0)  # A shard that has come back empty is to be shown as it is.
        try:
            request = pb.DescribeRequest(all_tables=True, any_role=True)
            described = connection.describe_within(request, timeout)
        except Unavailable as error:
            fault = f"no answer in {timeout:g} s: it is down, or out of reach"
            if _STARTING in str(error):
                fault = "it is starting, and serves once it has recovered"
            elif _answers_probes(connection):
                fault = f"no answer in {timeout:g} s, though it runs: {_HELD}"
            return Observation(address, time.monotonic(), fault=fault)
        except Error as error:
            if address not in self._named:
                raise
            return Observation(address, time.monotonic(), fault=str(error))
        self.namespace.narrow(described)
        seen = Observation(address, time.monotonic(), described)
        if not metrics:
            return seen
        try:
            scraped = scrape(metrics_url(address, described))
            return seen._replace(metrics=scraped.within(self.namespace))
        except Unavailable as error:
            return seen._replace(fault=f"{error}; see --metrics-listen")


def _answers_probes(connection: Connection) -> bool:
    channel = connection.members.current.channel
    try:
        channel.receive(channel.ask("Probe", b"", min(connection.timeout, 0.5)))
    except Ended:
        return False
    return True


def _leads(seen: Observation) -> bool:
    return seen.described is not None and leads(seen.standing)


def _with_speakers(seen: Sequence[Observation]) -> list[Observation]:
    """Mark who represents each shard: its leader, or a replica if no member was asked."""
    speakers: list[Observation] = []
    for shard in {each.shard for each in seen}:
        own = [each for each in seen if each.shard == shard]
        if members := [each for each in own if not each.is_replica]:
            leaders = [each for each in members if _leads(each)]
            term = max((each.standing.term for each in leaders), default=0)
            # Without terms, two leaders are of two clusters, and both are shown.
            speakers += [max(leaders, key=lambda each: each.standing.term)] if term else leaders
        else:
            speakers += [each for each in own if each.described and serves(each.standing)][:1]
    addresses = {each.address for each in speakers}
    return [each._replace(speaks=each.address in addresses) for each in seen]


def _one_of_each_shard(seen: Sequence[Observation]) -> list[tuple[str, pb.DescribeResponse]]:
    """Without second members and further replicas. Members come before replicas in `seen`."""
    kept: list[tuple[str, pb.DescribeResponse]] = []
    for each in seen:
        assert each.described
        belongs = are_of_one_shard if each.is_replica else are_partners
        if not any(belongs(other, each.described) for _, other in kept):
            kept.append((each.address, each.described))
    return kept


def _losses(shards: Sequence[Observation]) -> set[Loss]:
    return apparent_losses(each.described for each in shards if each.described and _leads(each))


def _lost_by(shard: int, losses: set[Loss]) -> tuple[str, ...]:
    return tuple(sorted({loss.name for loss in losses if loss.shard == shard}))


def metrics_url(address: str, described: pb.DescribeResponse) -> str:
    host, _, port = described.metrics_address.rpartition(":")
    dialled = address.rpartition(":")[0]
    # Another machine's loopback is out of reach, unless that machine forwards the port.
    if host in _WILDCARDS or (host in _LOOPBACKS and dialled not in _LOOPBACKS):
        host = dialled
    return f"http://{host}:{port}/metrics"
