"""The arguments of `connect`, checked and completed from the environment."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from embank.rpc.namespace import Namespace, read_namespace
from embank.rpc.tls import TLS, read_tls
from embank_kernels.checks import as_count, as_finite
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_addresses, read_boolean, read_count, variable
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
    namespace: Namespace
    is_from_a_pickle: bool = False
    # By address: where its shard's other member is. Connections fill it in, and pickles keep it.
    peers: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)

    @property
    def dead_peer_seconds(self) -> float:
        """How long a host may acknowledge nothing before its connection is given up.

        It is about a third of the timeout, which leaves the rest for reconnecting to a shard that
        has restarted on another host.
        """
        return min(max(self.timeout / 3, 1.0), 2.0 * PING_SECONDS)


def read_settings(
    addresses: str | Iterable[str] | None,
    timeout: float,
    rank: int | None,
    token: str | None,
    tls: TLS | bool | None,
    namespace: str | None = None,
) -> Settings:
    timeout = as_timeout(timeout)
    if rank is None and (text := variable("RANK")):
        # Some launchers write -1 for no rank.
        given = read_count("$RANK", text, -MAX_TRAINERS, MAX_TRAINERS - 1)
        rank = given if given >= 0 else None
    token = os.environ.get("EMBANK_TOKEN") if token is None else token
    direct_streams = variable("EMBANK_DIRECT_STREAMS") or "true"
    return Settings(
        _addresses(addresses),
        timeout,
        None if rank is None else as_count("rank", rank, 0, MAX_TRAINERS - 1),
        check_token("the token", token) if token else None,
        read_tls(tls),
        read_boolean("$EMBANK_DIRECT_STREAMS", direct_streams),
        read_namespace(namespace),
    )


def as_timeout(timeout: float) -> float:
    if isinstance(timeout, int | float) and timeout > _LONGEST_TIMEOUT:
        return _LONGEST_TIMEOUT
    if as_finite("timeout", timeout) <= 0:
        raise InvalidArgument(f"timeout is {timeout}, but must be > 0")
    return min(float(timeout), _LONGEST_TIMEOUT)


def _addresses(given: str | Iterable[str] | None) -> tuple[str, ...]:
    if given is None:
        given = variable("EMBANK_ADDRESSES") or ""
    if not (addresses := read_addresses("addresses", given)):
        raise InvalidArgument("there are no addresses: pass them, or set $EMBANK_ADDRESSES")
    return tuple(map(str, addresses))
