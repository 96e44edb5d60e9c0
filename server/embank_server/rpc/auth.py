"""Who may call a shard: TLS, client certificates, and tokens for writers and for readers."""

import codecs
import hashlib
import hmac
import ipaddress
import logging
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from embank_kernels.errors import Error, InvalidArgument, PermissionDenied, Unauthenticated
from embank_protos.codecs import status
from embank_protos.wire.grpc_options import SERVICE, check_token
from embank_server.config import Config, check_needed_flags

_HEALTH = "/grpc.health.v1.Health/"
_READS = ("Describe", "Probe", "Lookup", "LookupStream", "Softmax", "SoftmaxStream")
MEMBER_SERVICE = "embank.v1.MemberService"
_MEMBER_READS = (f"/{MEMBER_SERVICE}/Greet", f"/{MEMBER_SERVICE}/Replicate")
_REFLECTION = "/grpc.reflection."
_logger = logging.getLogger(__name__)


def check_exposure(config: Config) -> None:
    """Refuse incomplete security flags, and a public address without authentication."""
    check_needed_flags(
        ("--tls-cert", config.tls_cert, "--tls-key", config.tls_key),
        ("--tls-key", config.tls_key, "--tls-cert", config.tls_cert),
        ("--tls-client-ca", config.tls_client_ca, "--tls-cert", config.tls_cert),
        ("--read-token-file", config.read_token_file, "--token-file", config.token_file),
    )
    if _is_loopback(config.listen.host):
        return
    if not (config.token_file or config.tls_client_ca or config.insecure):
        raise InvalidArgument(
            f"--listen {config.listen} is open to other machines, and anyone there could read and "
            "change the tables; give --token-file or --tls-client-ca, or --insecure to allow that"
        )
    if config.token_file and not config.tls_cert:
        _logger.warning("tokens and rows cross the network unencrypted; see --tls-cert")


def _is_loopback(host: str) -> bool:
    try:
        addresses = [info[4][0] for info in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        raise InvalidArgument(f"--listen: the host {host!r} is not known") from None
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)


def server_credentials(config: Config) -> grpc.ServerCredentials | None:
    if not (config.tls_cert and config.tls_key):
        return None
    pair = _read("--tls-key", config.tls_key), _read("--tls-cert", config.tls_cert)
    ca = _read("--tls-client-ca", config.tls_client_ca) if config.tls_client_ca else None
    # gRPC would report a wrong file as a port that it cannot bind.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    flags = "--tls-cert and --tls-key"
    try:
        context.load_cert_chain(config.tls_cert, config.tls_key, password="")
        if config.tls_client_ca:
            flags = "--tls-client-ca"
            context.load_verify_locations(config.tls_client_ca)
    except ssl.SSLError as error:
        raise InvalidArgument(
            f"{flags} must be unencrypted PEM files that belong together ({error.reason or error})"
        ) from None
    return grpc.ssl_server_credentials([pair], ca, require_client_auth=ca is not None)


def peer_credentials(config: Config) -> grpc.ChannelCredentials | None:
    """A member that serves TLS expects it of the others, and shows them its own certificate."""
    if not (config.tls_cert or config.peer_ca):
        return None
    flag, path = "--peer-ca", config.peer_ca
    if path is None:
        flag, path = "--tls-client-ca", config.tls_client_ca
    ca = _read(flag, path) if path else None
    try:
        if path:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError as error:
        raise InvalidArgument(f"{flag} must be a PEM file ({error.reason or error})") from None
    if not (config.tls_cert and config.tls_key):
        return grpc.ssl_channel_credentials(ca)
    key, cert = _read("--tls-key", config.tls_key), _read("--tls-cert", config.tls_cert)
    return grpc.ssl_channel_credentials(ca, key, cert)


def peer_token(config: Config) -> str | None:
    """The token that this member shows to others. A replica needs only the one that may read."""
    flag, path = "--token-file", config.token_file
    if config.replica_of and config.read_token_file:
        flag, path = "--read-token-file", config.read_token_file
    return check_token(f"the token in {flag}", _read(flag, path)) if path else None


def read_token_digest(config: Config) -> bytes:
    """The digest of the token that may only read, or empty if there is none."""
    return _token("--read-token-file", config.read_token_file)


class Tokens(grpc.ServerInterceptor):
    """Checks each call, and each stream as it opens. Unknown methods need the writer's token."""

    def __init__(self, config: Config, on_refusal: Callable[[str, str], None]) -> None:
        self._writer = _token("--token-file", config.token_file)
        self._reader = read_token_digest(config)
        self._on_refusal = on_refusal
        if self._writer == self._reader:
            raise InvalidArgument("--read-token-file must hold another token than --token-file")

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = continuation(details)
        if handler is None or (error := self._refusal(details)) is None:
            return handler
        code = status.code_of(error)
        self._on_refusal(details.method.rpartition("/")[2].removesuffix("Stream"), code)

        def refuse(_: object, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode[code], str(error))

        # As a stream whatever the method, so that the request is never read.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _refusal(self, details: Any) -> Error | None:
        method: str = details.method
        if method.startswith(_HEALTH):
            return None
        header = next((v for k, v in details.invocation_metadata if k == "authorization"), "")
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            return Unauthenticated(
                "a token is needed: pass connect(token=...) or set $EMBANK_TOKEN"
            )
        given = _digest(token)
        is_writer, is_reader = (hmac.compare_digest(given, t) for t in (self._writer, self._reader))
        if not (is_writer or is_reader):
            return Unauthenticated("the token is wrong")
        reads = method.removeprefix(f"/{SERVICE}/") in _READS or method.startswith(_REFLECTION)
        if is_writer or reads or method in _MEMBER_READS:
            return None
        return PermissionDenied("this token may only read")


def _digest(token: str) -> bytes:
    """Digests are compared, so that the time taken tells nothing of a token's length either."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _token(flag: str, path: Path | None) -> bytes:
    if path is None:
        return b""
    return _digest(check_token(f"the token in {flag}", _read(flag, path)))


def _read(flag: str, path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)  # gRPC finds no PEM after one.
    except OSError as error:
        raise InvalidArgument(f"{flag}: cannot read {path}: {error.strerror}") from None
