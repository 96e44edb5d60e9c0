"""Ports and raw gRPC channels on this machine."""

import socket

import grpc


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def channel_to(address):
    """gRPC would send even loopback calls through $http_proxy."""
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
