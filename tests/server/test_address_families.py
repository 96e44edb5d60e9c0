"""Each of a shard's ports is reached over IPv4 and IPv6 alike, where the machine has them."""

import errno
import json
import os
import socket
import subprocess
import sys

import pytest

import embank
from embank_server.config import Address
from embank_server.metrics.listening import listen
from tests.client.cli.processes import run
from tests.harness.loopback import free_port
from tests.harness.needs import REPOSITORY

# Runs in a network namespace of its own, so that a wildcard is open to nobody else.
IN_A_NAMESPACE = """
import fcntl, json, pathlib, socket, struct, sys
import embank

host, ipv6 = sys.argv[1], sys.argv[2] == "True"
if not ipv6:
    pathlib.Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text("1")
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
ports = {"listen": 7070, "health-listen": 7069, "metrics-listen": 9470}

def answers(host, port):
    try:
        socket.create_connection((host, port), timeout=60).close()
    except OSError:
        return False
    return True

flags = [f"--{flag}={host}:{port}" for flag, port in ports.items()]
with embank.LocalCluster(options=[*flags, "--insecure"]):
    print(json.dumps({
        flag: [host for host in ("127.0.0.1", "::1") if answers(host, port)]
        for flag, port in ports.items()
    }))
"""
NAMESPACE = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")


@pytest.mark.parametrize(
    ("host", "has_ipv6", "expected"),
    [
        ("0.0.0.0", True, ["127.0.0.1", "::1"]),
        ("[::]", True, ["127.0.0.1", "::1"]),
        ("localhost", True, ["127.0.0.1", "::1"]),
        ("127.0.0.1", True, ["127.0.0.1"]),
        ("[::]", False, ["127.0.0.1"]),
        ("localhost", False, ["127.0.0.1"]),
    ],
)
def test_all_ports_serve_the_same_families(ipv6, host, has_ipv6, expected):
    try:
        subprocess.run([*NAMESPACE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs network namespaces")
    command = [*NAMESPACE, sys.executable, "-c", IN_A_NAMESPACE, host, str(has_ipv6)]
    found = json.loads(subprocess.check_output(command, cwd=REPOSITORY))
    assert found == dict.fromkeys(("listen", "health-listen", "metrics-listen"), expected)


def test_a_kernel_without_ipv6_listens_on_ipv4(monkeypatch):
    bound = []

    class WithoutIpv6(socket.socket):
        def __init__(self, family=socket.AF_INET, *rest):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
            super().__init__(family, *rest)

        def bind(self, address):
            bound.append(address[0])
            super().bind(("127.0.0.1", 0))

    monkeypatch.setattr(socket, "socket", WithoutIpv6)
    for host in ("::", "0.0.0.0", "localhost"):
        (listener,) = listen(Address(host, 0))
        listener.close()
    assert bound == ["0.0.0.0", "0.0.0.0", "127.0.0.1"]
    with pytest.raises(OSError, match="not supported"):
        listen(Address("::1", 0))


def test_a_port_that_is_taken_in_one_family_is_refused(ipv6):
    port = free_port()
    with (
        socket.create_server(("::1", port), family=socket.AF_INET6),
        pytest.raises(embank.Unavailable, match=f"cannot serve metrics on localhost:{port}"),
    ):
        embank.LocalCluster(options=[f"--metrics-listen=localhost:{port}"])


def test_top_finds_metrics_on_the_other_loopback(ipv6):
    with embank.LocalCluster(options=["--listen=[::1]:0"]) as cluster:
        with embank.connect(cluster.addresses) as client:
            client.create_table("items", rows=4, dim=1, optimizer=None)
        view = run("top", "--interval=0.1", "--timeout=60", EMBANK_ADDRESSES=cluster.addresses[0])
    assert "items" in view.stdout
