"""Channels with or without TLS, and the token that calls carry."""

import os
from dataclasses import dataclass
from pathlib import Path

import grpc

from embank_protos.transport import CHANNEL_OPTIONS


@dataclass(frozen=True)
class TLS:
    """PEM files: the authority that signed the shards' certificates, and this client's own pair."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None


def open_channel(address: str, tls: TLS | bool | None) -> grpc.Channel:
    if not tls:
        return grpc.insecure_channel(address, CHANNEL_OPTIONS)
    files = TLS() if tls is True else tls
    ca, key, cert = (path and Path(path).read_bytes() for path in (files.ca, files.key, files.cert))
    credentials = grpc.ssl_channel_credentials(ca or None, key or None, cert or None)
    return grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()
