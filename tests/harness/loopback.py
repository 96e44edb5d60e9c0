"""Ports, sockets and raw gRPC channels on this machine."""

import collections
import contextlib
import socket

import grpc

_MOST_RESERVED = 100
_reserved = collections.deque()


def free_port():
    """A port that refuses connections, and that a server with SO_REUSEADDR can listen on.

    A socket stays bound to it, so that the system gives it to no test that runs beside this one.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    if len(_reserved) > _MOST_RESERVED:
        _reserved.popleft().close()
    return holder.getsockname()[1]


def hang_up(connection):
    """Close a socket. The shutdown also wakes a thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def channel_to(address):
    """gRPC would send even loopback calls through $http_proxy."""
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
