"""Asks each shard how it is. Unlike a client, it goes on when some do not answer.

Like a client, it sees only the tables of `$EMBANK_NAMESPACE`, by their short names.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from embank.cli.losses import Loss, apparent_losses
from embank.cli.scrape import Scrape, scrape
from embank.rpc.connection import Connection
from embank.rpc.member import Member
from embank.rpc.members import Members
from embank.rpc.settings import read_settings
from embank.rpc.shards import Cluster
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Unavailable
from embank_protos.v1 import shard_pb2 as pb

_WILDCARDS = ("0.0.0.0", "[::]")
_LOOPBACKS = ("127.0.0.1", "[::1]", "localhost")
_STARTING = "the shard is starting"  # How a shard refuses calls until it has recovered.
# A table may be made during one look and dropped during the next, and seem lost in both.
_FURTHER_LOOKS_AT_A_LOSS = 2
_MOST_NAMES_SHOWN = 5


class Observation(NamedTuple):
    """Of one shard. `fault` says why `described`, or else `metrics`, is missing."""

    address: str
    time: float
    described: pb.DescribeResponse | None = None
    metrics: Scrape | None = None
    fault: str = ""
    lost: tuple[str, ...] = ()  # The tables that it should have, and lacks.

    def loss_text(self) -> str:
        assert self.described
        names = ", ".join(f'"{name}"' for name in self.lost[:_MOST_NAMES_SHOWN])
        if len(self.lost) > _MOST_NAMES_SHOWN:
            names += f" and {len(self.lost) - _MOST_NAMES_SHOWN} more"
        return (
            f"shard {self.described.shard} ({self.address}) has lost data: it lacks {names}, which "
            "other shards have. Start it with its own data folder, or load a checkpoint, or drop "
            "what it lacks."
        )


class Observer:
    def __init__(self, addresses: str, timeout: float) -> None:
        self._settings = read_settings(addresses, timeout, None, None, None)
        self.namespace = self._settings.namespace
        self._watchdog = Watchdog(timeout)
        self._connections = [
            Connection(
                Members(
                    Member(address, self._settings, self._watchdog), self._settings, self._watchdog
                )
            )
            for address in self._settings.addresses
        ]
        self._threads = ThreadPoolExecutor(len(self._connections))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False)
        self._watchdog.stop()

    def first_look(self, metrics: bool) -> list[Observation]:
        """As `look`, but raises if no shard answers, or if all do and are not one whole cluster."""
        shards = self.look(metrics)
        if not any(shard.described for shard in shards):
            raise Unavailable(f"{shards[0].address}: {shards[0].fault}")
        if all(shard.described for shard in shards):
            Cluster(self._settings).close()
        return shards

    def look(self, metrics: bool) -> list[Observation]:
        """In the order of the shards' numbers, with the silent ones last."""
        shards = list(self._threads.map(lambda c: self._observe(c, metrics), self._connections))
        shards = self._with_losses(shards)
        return sorted(shards, key=lambda s: s.described.shard if s.described else float("inf"))

    def _with_losses(self, shards: list[Observation]) -> list[Observation]:
        """Name the tables that seem lost at every look. `shards` follow `_connections`."""

        def ask_again(connection: Connection, last: Observation) -> Observation:
            return self._observe(connection, metrics=False) if last.described else last

        losses = _losses(shards)
        latest = shards
        for _ in range(_FURTHER_LOOKS_AT_A_LOSS):
            if losses:
                latest = list(self._threads.map(ask_again, self._connections, latest))
                losses &= _losses(latest)
        return [
            first._replace(lost=_lost_by(last.described.shard, losses)) if last.described else last
            for first, last in zip(shards, latest, strict=True)
        ]

    def _observe(self, connection: Connection, metrics: bool) -> Observation:
        address = connection.members.listed[0].address
        timeout = self._settings.timeout
        connection.seen = (0, 0)  # A shard that has come back empty is to be shown as it is.
        try:
            request = pb.DescribeRequest(all_tables=True)
            described = connection.describe_within(request, timeout)
        except Unavailable as error:
            fault = f"no answer in {timeout:g} s: it is down, or out of reach"
            if _STARTING in str(error):
                fault = "it is starting, and serves once it has recovered"
            return Observation(address, time.monotonic(), fault=fault)
        self.namespace.narrow(described)
        seen = Observation(address, time.monotonic(), described)
        if not metrics:
            return seen
        try:
            scraped = scrape(metrics_url(address, described))
            return seen._replace(metrics=scraped.within(self.namespace))
        except Unavailable as error:
            return seen._replace(fault=f"{error}; see --metrics-listen")


def _losses(shards: Sequence[Observation]) -> set[Loss]:
    return apparent_losses(shard.described for shard in shards if shard.described)


def _lost_by(shard: int, losses: set[Loss]) -> tuple[str, ...]:
    return tuple(sorted({loss.name for loss in losses if loss.shard == shard}))


def metrics_url(address: str, described: pb.DescribeResponse) -> str:
    host, _, port = described.metrics_address.rpartition(":")
    dialled = address.rpartition(":")[0]
    # Another machine's loopback is out of reach, unless that machine forwards the port.
    if host in _WILDCARDS or (host in _LOOPBACKS and dialled not in _LOOPBACKS):
        host = dialled
    return f"http://{host}:{port}/metrics"
