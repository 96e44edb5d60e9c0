"""The arguments of `connect`, checked and completed from the environment."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from embank.rpc.tls import TLS, read_tls
from embank_kernels.checks import as_finite, as_integer
from embank_kernels.errors import InvalidArgument
from embank_protos.limits import MAX_TRAINERS
from embank_protos.wire.grpc_options import PING_SECONDS, check_token

_LONGEST_TIMEOUT = 1e8  # Three years. gRPC overflows on deadlines much further off.


@dataclass(frozen=True)
class Settings:
    addresses: tuple[str, ...]
    timeout: float
    rank: int | None
    token: str | None = field(repr=False)
    tls: TLS | None
    direct_streams: bool

    @property
    def dead_peer_seconds(self) -> float:
        """How long a host may acknowledge nothing before its connection is given up.

        It leaves most of the timeout for reaching the shard where it has come back.
        """
        return min(max(self.timeout / 3, 1.0), 2.0 * PING_SECONDS)


def read_settings(
    addresses: str | Iterable[str] | None,
    timeout: float,
    rank: int | None,
    token: str | None,
    tls: TLS | bool | None,
) -> Settings:
    if isinstance(timeout, int | float):
        timeout = min(timeout, _LONGEST_TIMEOUT)
    if as_finite("timeout", timeout) <= 0:
        raise InvalidArgument(f"timeout is {timeout}, but must be > 0")
    if rank is None and (text := os.environ.get("RANK", "").strip()):
        if not re.fullmatch("-?[0-9]{1,9}", text):
            raise InvalidArgument(f"$RANK is {text!r}, but must be a whole number")
        rank = int(text) if int(text) >= 0 else None  # Some launchers write -1 for no rank.
    token = os.environ.get("EMBANK_TOKEN") if token is None else token
    return Settings(
        _addresses(os.environ.get("EMBANK_ADDRESSES", "") if addresses is None else addresses),
        float(timeout),
        None if rank is None else as_integer("rank", rank, 0, MAX_TRAINERS - 1),
        check_token("the token", token) if token else None,
        read_tls(tls),
        _direct_streams(),
    )


def _direct_streams() -> bool:
    text = os.environ.get("EMBANK_DIRECT_STREAMS") or "1"
    if text not in ("0", "1"):
        raise InvalidArgument(f"$EMBANK_DIRECT_STREAMS is {text!r}, but must be 0 or 1")
    return text == "1"


def _addresses(given: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(given, Iterable):
        raise InvalidArgument(f"addresses is {given!r}, but must be a list or a string")
    items = given.split(",") if isinstance(given, str) else given
    addresses = tuple(address for item in items if (address := str(item).strip()))
    if not addresses:
        raise InvalidArgument("there are no addresses: pass them, or set $EMBANK_ADDRESSES")
    for address in addresses:
        match = re.fullmatch(r"(?:\[[^\s\]]+\]|[^\s:/]+):([0-9]{1,5})", address)
        if not match or not 0 < int(match[1]) <= 65535:
            raise InvalidArgument(f"the address {address!r} is not HOST:PORT")
    return addresses
