"""The gRPC server around a shard, with health checks and reflection."""

import contextlib
import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from embank_kernels.errors import Unavailable
from embank_protos.wire.grpc_options import SERVER_OPTIONS, SERVICE
from embank_server.config import Address, Config
from embank_server.rpc.auth import MEMBER_SERVICE, Tokens, check_exposure, server_credentials
from embank_server.rpc.member_service import MOST_REPLICA_FEEDS, MemberService
from embank_server.rpc.service import MAX_OPEN_CALLS, Service

_SPARE_THREADS = 64 + MOST_REPLICA_FEEDS
_HEALTH_THREADS = 4
_DRAIN_SECONDS = 15.0
_logger = logging.getLogger(__name__)


class Server:
    """Listens from the start, and refuses calls until `accept`."""

    def __init__(self, config: Config, service: Service) -> None:
        check_exposure(config)
        self._service = service
        server = grpc.server(
            ThreadPoolExecutor(MAX_OPEN_CALLS + _SPARE_THREADS, "embank-call"),
            [service.handlers(), MemberService(service).handlers()],
            [Tokens(config, service.count_refusal)] if config.token_file else None,
            SERVER_OPTIONS,
        )
        self.address = _bind(server, config.listen, server_credentials(config))
        self._servers = [server]
        if config.health_listen:
            threads = ThreadPoolExecutor(_HEALTH_THREADS, "embank-health")
            self._servers.append(grpc.server(threads, options=SERVER_OPTIONS))
            _bind(self._servers[1], config.health_listen, None)
        self._health = self._add_standard_services()
        self._status = ""
        self._set_health("NOT_SERVING")
        for server in self._servers:
            server.start()

    def accept(self) -> None:
        self._service.refusal = None
        self.report_health()

    def report_health(self) -> None:
        """Update the health status, which follows a member's role."""
        self._set_health("SERVING" if self._service.role.is_ready() else "NOT_SERVING")

    def drain(self) -> None:
        """Refuse new calls, answer those in progress, and stop."""
        self._service.refusal = "the shard is stopping"
        self._set_health("NOT_SERVING")
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._service.working and time.monotonic() < deadline:
            time.sleep(0.01)
        # Idle streams never end by themselves, so this grace is only for the last bytes to leave.
        for server in self._servers:
            server.stop(grace=0.05).wait()

    def _set_health(self, status: str) -> None:
        if self._health and status != self._status:
            self._status = status
            for name in ("", SERVICE):  # The empty name stands for the whole server.
                self._health.set(name, status)

    def _add_standard_services(self) -> Any:
        try:
            from grpc_health.v1 import health, health_pb2_grpc
            from grpc_reflection.v1alpha import reflection
        except ImportError as error:  # A bare checkout, run with the packages that a machine has.
            _logger.warning("serving without health checks and reflection: %s", error)
            return None
        servicer = health.HealthServicer()
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
        names = (SERVICE, MEMBER_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._servers[0])
        return servicer


def _bind(
    server: grpc.Server, address: Address, credentials: grpc.ServerCredentials | None
) -> Address:
    """As gRPC does for a name, succeed if any of the host's addresses can be bound."""
    port = None
    for host in _hosts_of(address.host):
        target = str(Address(host, port or address.port))
        with contextlib.suppress(RuntimeError):
            if credentials:
                port = server.add_secure_port(target, credentials)
            else:
                port = server.add_insecure_port(target)
    if port is None:
        raise Unavailable(
            f"cannot listen on {address}: the port is taken, or the host is not this one"
        )
    return address._replace(port=port)


def _hosts_of(host: str) -> list[str]:
    """`localhost` is both loopbacks. grpcio 1.66 would take only those that /etc/hosts lists."""
    if host.lower() != "localhost":
        return [host]
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return ["127.0.0.1"]
    return ["127.0.0.1", "::1"]
