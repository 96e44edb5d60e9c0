"""Listening on an address as gRPC does, so that all of a shard's ports are reached alike.

Either wildcard, `0.0.0.0` or `[::]`, serves both IPv4 and IPv6, or IPv4 alone on a machine without
IPv6. A name serves each of its addresses that the machine has, and `localhost` both loopbacks.
"""

import contextlib
import errno
import ipaddress
import socket
from typing import Any, TypeAlias

from embank_server.config import Address

_Place: TypeAlias = tuple[socket.AddressFamily, tuple[Any, ...]]  # With a socket address.

_BACKLOG = 1024
_NOT_ON_THIS_MACHINE = (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.EADDRNOTAVAIL)
_TRIES_FOR_A_FREE_PORT = 8


def listen(address: Address) -> list[socket.socket]:
    """Listening sockets, all with one port. Raises `OSError` if there can be none."""
    places = _resolve(address.host)
    if any(ipaddress.ip_address(place[0]).is_unspecified for _, place in places):
        return [_listen_everywhere(address.port)]
    if not address.port:
        # The port that is free on the first address may be taken on another.
        for _ in range(_TRIES_FOR_A_FREE_PORT):
            with contextlib.suppress(OSError):
                return _listen_on_each(places, 0)
    return _listen_on_each(places, address.port)


def _resolve(host: str) -> list[_Place]:
    hosts = ("127.0.0.1", "::1") if host.lower() == "localhost" else (host,)
    found = (info for name in hosts for info in socket.getaddrinfo(name, 0, 0, socket.SOCK_STREAM))
    return list(dict.fromkeys((family, place) for family, _, _, _, place in found))


def _listen_everywhere(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("::", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server(("0.0.0.0", port), backlog=_BACKLOG)


def _listen_on_each(places: list[_Place], port: int) -> list[socket.socket]:
    listeners: list[socket.socket] = []
    absent: list[OSError] = []
    with contextlib.ExitStack() as on_failure:
        for family, (host, _, *scope) in places:
            try:
                bound = socket.create_server((host, port, *scope), family=family, backlog=_BACKLOG)
            except OSError as error:
                if error.errno not in _NOT_ON_THIS_MACHINE:
                    raise
                absent.append(error)
            else:
                listeners.append(on_failure.enter_context(bound))
                port = bound.getsockname()[1]
        on_failure.pop_all()
    if not listeners:
        raise absent[0]
    return listeners
