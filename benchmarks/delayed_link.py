"""Two network namespaces, joined by a link that delays every packet.

Each namespace has a TUN device, and a relay process passes IP packets between the two. TCP then
meets the delay as on a real network, in its acknowledgements and windows too, which it would not
behind a proxy. Unlike netem, this needs no module that a kernel may lack. It needs root and `ip`.
"""

import collections
import contextlib
import fcntl
import os
import select
import socket
import statistics
import struct
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.peer_process import started

INTERFACE = "wire"  # In both namespaces.
TRAINER_HOST = "10.77.0.1"
SERVER_HOST = "10.77.0.2"
_ECHO_PORT = 7

# From linux/if_tun.h. With offloads, TCP hands over 64 KiB at a time, as to a network card.
_TUNSETIFF = 0x400454CA
_TUNSETOFFLOAD = 0x400454D0
_IFF_TUN = 0x1
_IFF_NO_PI = 0x1000
_IFF_VNET_HDR = 0x4000
_TUN_F_CSUM = 0x1
_TUN_F_TSO4 = 0x2
_LARGEST_PACKET = 1 << 17


class Link(NamedTuple):
    """What goes before a command, to run it in each namespace."""

    as_trainer: list[str]
    as_server: list[str]


@contextlib.contextmanager
def linked(delay: float) -> Iterator[Link]:
    """`delay` is in seconds, each way. Waking the relay adds to it: see `round_trip`."""
    trainer, server = (f"embank-{side}-{os.getpid()}" for side in ("trainer", "server"))
    link = Link(["ip", "netns", "exec", trainer], ["ip", "netns", "exec", server])
    with contextlib.ExitStack() as stack:
        for name in (trainer, server):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        relay = stack.enter_context(started(__name__, str(delay), prefix=link.as_server))
        assert relay.stdout
        relay.stdout.readline()
        _ip(f"-n {server} link set dev far netns {trainer}")
        _ip(f"-n {trainer} link set dev far name {INTERFACE}")
        for name, host in ((trainer, TRAINER_HOST), (server, SERVER_HOST)):
            _ip(f"-n {name} address add {host}/24 dev {INTERFACE}")
            _ip(f"-n {name} link set dev {INTERFACE} mtu 9000 txqueuelen 10000 up")
            _ip(f"-n {name} link set dev lo up")
        yield link


def round_trip() -> float:
    """From the trainer's namespace: the median milliseconds of a datagram's echo."""
    times = []
    with socket.socket(type=socket.SOCK_DGRAM) as pinger:
        pinger.settimeout(5)
        pinger.connect((SERVER_HOST, _ECHO_PORT))
        for _ in range(200):
            start = time.perf_counter()
            pinger.send(b"ping")
            pinger.recv(16)
            times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


class _Packet(NamedTuple):
    due: float
    device: int
    content: bytes


def serve(delay_text: str) -> None:
    """The relay, which also echoes datagrams."""
    delay = float(delay_text)
    near = _open_device(INTERFACE)
    far = _open_device("far")
    echo = socket.socket(type=socket.SOCK_DGRAM)
    echo.bind(("", _ECHO_PORT))
    print("ready", flush=True)
    in_flight: collections.deque[_Packet] = collections.deque()
    while True:
        wait = max(in_flight[0].due - time.monotonic(), 0) if in_flight else None
        readable, _, _ = select.select([near, far, echo.fileno()], [], [], wait)
        if echo.fileno() in readable:
            echo.sendto(*echo.recvfrom(16))
        for source, target in ((near, far), (far, near)):
            if source in readable:
                content = os.read(source, _LARGEST_PACKET)
                in_flight.append(_Packet(time.monotonic() + delay, target, content))
        while in_flight and in_flight[0].due <= time.monotonic():
            packet = in_flight.popleft()
            with contextlib.suppress(OSError):  # The other end is not up yet.
                os.write(packet.device, packet.content)


def _open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    flags = _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    return device


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)
