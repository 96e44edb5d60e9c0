"""What a shard tells Prometheus."""

from prometheus_client import CollectorRegistry, Histogram, start_http_server

from embank_kernels.errors import Unavailable
from embank_server.config import Address
from embank_server.shard import Shard

_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self, shard: Shard) -> None:
        self._registry = CollectorRegistry()
        self._durations = Histogram(
            "embank_rpc_duration_seconds",
            "Time from a request's arrival to its answer.",
            ["method", "code"],
            buckets=_BUCKETS,
            registry=self._registry,
        )

    def observe_call(
        self, method: str, code: str, seconds: float, received: int, sent: int
    ) -> None:
        self._durations.labels(method, code).observe(seconds)

    def serve(self, address: Address) -> Address:
        """Serve `/metrics` in the background, and return the address as bound."""
        try:
            server, _ = start_http_server(address.port, address.host, self._registry)
        except OSError as error:
            raise Unavailable(f"cannot serve metrics on {address}: {error}") from None
        return address._replace(port=server.server_port)
