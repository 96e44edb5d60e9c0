"""What a pickle holds in the place of a client's connections: enough to make them again.

A pickle may be saved, so it holds no token, and only the paths of TLS files. The exception is the
pickler of `multiprocessing`, whose bytes go to another of the program's processes: there the token
goes along. Nor does a pickle hold the rank, which a worker would take from its trainer.

Pickles name `_unpickle` and outlast a release, so it keeps its place and its arguments.
"""

import functools
import os
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

from embank.rpc.namespace import Namespace
from embank.rpc.settings import Settings
from embank.rpc.tls import TLS
from embank_protos.wire.grpc_options import check_token


@dataclass(frozen=True)
class Ticket:
    key: str  # Random. All that is unpickled with one key shares one session in a process.
    settings: Settings
    shards: int
    cluster: str  # Its name.

    def __post_init__(self) -> None:
        if self.settings.token:
            _send_tokens_to_workers()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.public_fields(), None)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(
            "cannot make a deep copy of an embank client or table, since the rows stay on the "
            "shards; share it, or save the table and load it in another namespace"
        )

    def public_fields(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "key": self.key,
            "shards": self.shards,
            "cluster": self.cluster,
            "addresses": settings.addresses,
            "timeout": settings.timeout,
            "tls": asdict(settings.tls) if settings.tls else None,
            "direct_streams": settings.direct_streams,
            "namespace": settings.namespace.name,
            "peers": settings.peers.copy(),
        }


@functools.cache
def _send_tokens_to_workers() -> None:
    from multiprocessing.reduction import ForkingPickler  # Clients without a token never load it.

    ForkingPickler.register(
        Ticket, lambda ticket: (_unpickle, (ticket.public_fields(), ticket.settings.token))
    )


def _unpickle(fields: dict[str, Any], token: str | None) -> Ticket:
    token = token or os.environ.get("EMBANK_TOKEN")
    settings = Settings(
        addresses=fields["addresses"],
        timeout=fields["timeout"],
        rank=None,
        token=check_token("$EMBANK_TOKEN", token) if token else None,
        tls=None if fields["tls"] is None else TLS(**fields["tls"]),
        direct_streams=fields["direct_streams"],
        namespace=Namespace(fields["namespace"]),
        is_from_a_pickle=True,
        peers=fields.get("peers", {}),
    )
    return Ticket(fields["key"], settings, fields["shards"], fields["cluster"])
