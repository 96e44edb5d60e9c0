"""The gRPC server around a shard, with health checks and reflection."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from embank_kernels.errors import Unavailable
from embank_protos.transport import SERVER_OPTIONS, SERVICE
from embank_server.config import Config
from embank_server.rpc.service import MAX_OPEN_CALLS, Service

_SPARE_THREADS = 64
_DRAIN_SECONDS = 15.0
_logger = logging.getLogger(__name__)


class Server:
    """Listens from the start, and refuses calls until `accept`."""

    def __init__(self, config: Config, service: Service) -> None:
        self._service = service
        threads = ThreadPoolExecutor(MAX_OPEN_CALLS + _SPARE_THREADS, "embank-call")
        self._server = grpc.server(threads, [service.handlers()], options=SERVER_OPTIONS)
        self._health = self._add_standard_services()
        self._set_health("NOT_SERVING")
        try:
            port = self._server.add_insecure_port(str(config.listen))
        except RuntimeError:
            raise Unavailable(
                f"cannot listen on {config.listen}: the port is taken, or the host is not this one"
            ) from None
        self.address = config.listen._replace(port=port)
        self._server.start()

    def accept(self) -> None:
        self._service.refusal = None
        self._set_health("SERVING")

    def drain(self) -> None:
        """Refuse new calls, answer those in progress, and stop."""
        self._service.refusal = "the shard is stopping"
        self._set_health("NOT_SERVING")
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._service.working and time.monotonic() < deadline:
            time.sleep(0.01)
        # Idle streams never end by themselves, so this grace is only for the last bytes to leave.
        self._server.stop(grace=0.05).wait()

    def _set_health(self, status: str) -> None:
        for name in ("", SERVICE) if self._health else ():
            self._health.set(name, status)

    def _add_standard_services(self) -> Any:
        try:
            from grpc_health.v1 import health, health_pb2_grpc
            from grpc_reflection.v1alpha import reflection
        except ImportError as error:  # A bare checkout, run with the packages that a machine has.
            _logger.warning("serving without health checks and reflection: %s", error)
            return None
        servicer = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(servicer, self._server)
        names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)
        return servicer
