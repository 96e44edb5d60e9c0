"""What a shard tells Prometheus. Training only adds to plain numbers, and a scrape reads them."""

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics
from prometheus_client.registry import Collector

from embank_protos.v1 import shard_pb2 as pb
from embank_server.config import Address
from embank_server.metrics.endpoint import Endpoint
from embank_server.metrics.members import member_metrics
from embank_server.metrics.moves import move_metrics
from embank_server.metrics.per_table import table_metrics
from embank_server.metrics.row_cache import row_cache_metrics
from embank_server.shard import Shard
from embank_server.state.standing import MemberCounts
from embank_server.tables.histogram import Histogram

_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_METHODS = ("Change", "Describe", "Lookup", "Softmax")


class Load(NamedTuple):
    """The calls in progress."""

    requests: int = 0
    bytes: int = 0


class _Calls:
    """Totals for the calls of one method that ended with one status code."""

    def __init__(self) -> None:
        self.durations = Histogram(_BUCKETS)
        self.received = 0
        self.sent = 0


class Metrics(Collector):
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.load: Callable[[], Load] = Load
        self.recovering = False
        self._member: tuple[Callable[[], pb.Standing], MemberCounts] | None = None
        # Series that start at 0, so that a rate counts their first calls.
        self._calls = {(method, "OK"): _Calls() for method in _METHODS}
        self._observing = threading.Lock()  # Serialises writers. A scrape does not take it.
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def watch(self, standing: Callable[[], pb.Standing], counts: MemberCounts) -> None:
        """Report the process's place among those of its shard, which is known after recovery."""
        self._member = standing, counts

    def observe_call(
        self, method: str, code: str, seconds: float, received: int, sent: int
    ) -> None:
        with self._observing:
            calls = self._calls.get((method, code))
            if calls is None:
                calls = self._calls[method, code] = _Calls()
            calls.durations.observe(seconds)
            calls.received += received
            calls.sent += sent

    def serve(self, address: Address) -> Address:
        """Serve `/metrics` in the background, and return the address as bound."""
        return Endpoint(address, self.render).address

    def render(self, openmetrics: bool) -> Iterator[bytes]:
        """The text of one scrape, in pieces."""
        # Replay counts old updates again, and those counts are forgotten when it ends.
        is_loading = self.recovering or self._shard.disk_counts.is_loading_copy
        state = self._shard.state
        tables = [] if is_loading else [*table_metrics(state), *row_cache_metrics(state)]
        rest = (generate_openmetrics if openmetrics else generate_latest)(self._registry)
        for family in tables:
            yield from (piece.encode() for piece in family.text(openmetrics))
        yield rest  # Last, since it has the line that ends OpenMetrics.

    def collect(self) -> Iterator[Metric]:
        """The metrics that are not by table."""
        yield from self._call_metrics()
        yield from self._shard_metrics()
        yield from self._disk_metrics()
        if not self.recovering:
            yield from move_metrics(self._shard.state.move)
        if self._member:
            standing, counts = self._member
            yield from member_metrics(self._shard.state.config, standing(), counts)

    def _call_metrics(self) -> Iterator[Metric]:
        durations = HistogramMetricFamily(
            "embank_rpc_duration_seconds",
            "Time from a request's arrival to its answer.",
            labels=["method", "code"],
        )
        received = CounterMetricFamily(
            "embank_received_bytes", "Bytes of the arrays in requests.", labels=["method"]
        )
        sent = CounterMetricFamily(
            "embank_sent_bytes", "Bytes of the arrays in answers.", labels=["method"]
        )
        by_method: dict[str, list[_Calls]] = {}
        for (method, code), calls in self._calls.copy().items():
            durations.add_metric([method, code], calls.durations.buckets(), calls.durations.sum)
            by_method.setdefault(method, []).append(calls)
        for method, by_code in by_method.items():
            received.add_metric([method], sum(calls.received for calls in by_code))
            sent.add_metric([method], sum(calls.sent for calls in by_code))
        yield from (durations, received, sent)

    def _shard_metrics(self) -> Iterator[Metric]:
        state = self._shard.state
        load = self.load()
        for name, value, description in (
            ("shard", state.config.shard, "This shard's number."),
            ("shards", state.config.shards, "The number of shards in the cluster."),
            ("recovering", self.recovering, "1 while the shard recovers, and refuses calls."),
            ("requests_in_flight", load.requests, "Requests that have not been answered yet."),
            ("requests_waiting", state.memory.calls.waiting, "Requests that wait for memory."),
            ("in_flight_bytes", load.bytes, "Bytes that large calls in progress hold."),
            ("memory_used_bytes", state.memory.used, "Memory of all tables, with the row cache."),
            ("memory_limit_bytes", state.memory.limit, "The memory that tables may take."),
        ):
            yield GaugeMetricFamily(f"embank_{name}", description, value)

    def _disk_metrics(self) -> Iterator[Metric]:
        disk = self._shard.disk_counts
        for name, count, description in (
            ("log_written_bytes", disk.log_bytes_written, "Bytes appended to the log."),
            ("snapshots", disk.snapshots, "Snapshots completed."),
            ("snapshot_written_bytes", disk.snapshot_bytes_written, "Bytes of those snapshots."),
            ("snapshot_failures", disk.snapshot_failures, "Snapshots that failed."),
        ):
            yield CounterMetricFamily(f"embank_{name}", description, count)
        if self.recovering:  # The gauges are not known yet.
            return
        for name, value, description in (
            ("log_bytes", disk.log_bytes, "Bytes of the log that a restart would replay."),
            (
                "last_snapshot_timestamp_seconds",
                disk.last_snapshot_time,
                "When the last snapshot ended.",
            ),
            (
                "last_snapshot_duration_seconds",
                disk.last_snapshot_seconds,
                "Time that the last snapshot took.",
            ),
            (
                "recovery_duration_seconds",
                disk.recovery_seconds,
                "Time that recovery took at the start.",
            ),
        ):
            yield GaugeMetricFamily(f"embank_{name}", description, value)
