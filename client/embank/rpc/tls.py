"""Channels with or without TLS, the token that calls carry, and why a handshake failed."""

import codecs
import os
import re
import socket
import ssl
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeAlias

import grpc

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_path, variable

File: TypeAlias = str | os.PathLike[str] | None

_UNTRUSTED = re.compile(r"CERTIFICATE_VERIFY_FAILED[^{}]*")
_WRONG_NAME = re.compile(r"not in peer certificate|[Hh]ostname [Vv]erification")
_HANDSHAKE_SECONDS = 1.0


@dataclass(frozen=True)
class TLS:
    """The PEM files for `connect(tls=...)`, which reads and checks them.

    Args:
        ca: The authority that signed the shards' certificates. `None` trusts the public ones.
        cert: This client's certificate, for shards that ask for one.
        key: The unencrypted private key of `cert`. Give both or neither.
    """

    ca: File = None
    cert: File = None
    key: File = None


def read_tls(given: TLS | bool | None) -> TLS | None:
    """`None` takes the files from the environment, if it names any."""
    if given is None:
        names = ("EMBANK_TLS_CA", "EMBANK_TLS_CERT", "EMBANK_TLS_KEY")
        files = [variable(name) for name in names]
        given = TLS(*files) if any(files) else False
    if isinstance(given, bool):
        return TLS() if given else None
    if not isinstance(given, TLS):
        raise InvalidArgument(f"tls is {given!r}, but must be embank.TLS(...), True or False")
    if (given.cert is None) != (given.key is None):
        raise InvalidArgument("TLS needs both cert and key, or neither")
    # Whole paths, since a worker reads them again, perhaps in another folder.
    paths = {
        name: str(read_path(f"TLS's {name}", path).absolute())
        for name, path in asdict(given).items()
        if path
    }
    tls = TLS(**paths)
    try:
        _context(tls)
    except OSError as error:
        raise InvalidArgument(
            f"{given} must name unencrypted PEM files that belong together: {error}"
        ) from None
    return tls


def channel_opener(
    address: str, tls: TLS | None, options: Sequence[tuple[str, int]]
) -> Callable[[], grpc.Channel]:
    """A function that opens a channel. The TLS files are read now, so that it cannot fail."""
    target = f"dns:///{address}"  # Or a host called "unix" would be taken for a scheme.
    if tls is None:
        return lambda: grpc.insecure_channel(target, options)
    files = [_pem(path) if path else None for path in (tls.ca, tls.key, tls.cert)]
    return lambda: grpc.secure_channel(target, grpc.ssl_channel_credentials(*files), options)


def _pem(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)  # gRPC finds no PEM after one.
    except OSError as error:  # It was there for `connect`, but this may be a worker.
        raise InvalidArgument(f"cannot read the TLS file {path}: {error.strerror}") from None


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def handshake_fault(address: str, tls: TLS | None, details: str) -> str | None:
    """What is wrong with TLS, if that is why gRPC could not connect, having said `details`."""
    if match := _UNTRUSTED.search(details):
        return f"its certificate is not trusted ({match[0].strip()}); check TLS(ca=...)"
    if _WRONG_NAME.search(details):
        return f"its certificate is not for the host of {address}"
    if "WRONG_VERSION_NUMBER" in details:
        return "it has no certificate, and does not use TLS; connect without tls"
    if "failed to connect" not in details or "Connection refused" in details:
        return None
    # gRPC says no more than that the socket closed, so try a handshake that tells why.
    host, _, port = address.rpartition(":")
    handshake_done = False
    try:
        with (
            socket.create_connection((host.strip("[]"), int(port)), _HANDSHAKE_SECONDS) as plain,
            _context(tls or TLS()).wrap_socket(plain) as secure,
        ):
            handshake_done = True
            refused = not secure.recv(1)  # A shard that accepts sends SETTINGS first.
    except (ssl.SSLError, ConnectionError) as error:
        refused = handshake_done or "ALERT" in str(error)
    except OSError:
        return None
    if tls is None and (handshake_done or refused):
        return "it uses TLS with a certificate; pass connect(tls=embank.TLS(ca=...))"
    return "it refused this client's certificate; check TLS(cert=..., key=...)" if refused else None


def _context(tls: TLS) -> ssl.SSLContext:
    """For checking files and diagnosing. No call travels on it, so it verifies no peer."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if tls.ca:
        context.load_verify_locations(tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key, password="")
    return context
