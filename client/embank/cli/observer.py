"""Asks each shard how it is. Unlike a client, it goes on when some do not answer."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from embank.cli.scrape import Scrape, scrape
from embank.rpc.connection import Connection
from embank.rpc.settings import read_settings
from embank.rpc.shards import Cluster
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Unavailable
from embank_protos.v1 import shard_pb2 as pb

# Bound to one of these, a shard's metrics are on the host that its address names, or out of reach.
_RELATIVE_HOSTS = ("0.0.0.0", "[::]", "127.0.0.1", "[::1]", "localhost")


class Observation(NamedTuple):
    """Of one shard. `fault` says why `described`, or else `metrics`, is missing."""

    address: str
    time: float
    described: pb.DescribeResponse | None = None
    metrics: Scrape | None = None
    fault: str = ""


class Observer:
    def __init__(self, addresses: str, timeout: float) -> None:
        self._settings = read_settings(addresses, timeout, None, None, None)
        self._watchdog = Watchdog(timeout)
        self._connections = [
            Connection(address, self._settings, self._watchdog)
            for address in self._settings.addresses
        ]
        self._threads = ThreadPoolExecutor(len(self._connections))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False)
        self._watchdog.stop()
        for connection in self._connections:
            connection.close()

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
        return sorted(shards, key=lambda s: s.described.shard if s.described else float("inf"))

    def _observe(self, connection: Connection, metrics: bool) -> Observation:
        address = connection.address
        timeout = self._settings.timeout
        connection.seen = (0, 0)  # A shard that has come back empty is to be shown as it is.
        try:
            request = pb.DescribeRequest(all_tables=True)
            described = connection.describe(request, time.monotonic() + timeout)
        except Unavailable:
            fault = f"no answer in {timeout:g} s: it is down, or still recovering"
            return Observation(address, time.monotonic(), fault=fault)
        seen = Observation(address, time.monotonic(), described)
        if not metrics:
            return seen
        try:
            return seen._replace(metrics=scrape(metrics_url(address, described)))
        except Unavailable as error:
            return seen._replace(fault=f"{error}; see --metrics-listen")


def metrics_url(address: str, described: pb.DescribeResponse) -> str:
    host, _, port = described.metrics_address.rpartition(":")
    if host in _RELATIVE_HOSTS:
        host = address.rpartition(":")[0]
    return f"http://{host}:{port}/metrics"
