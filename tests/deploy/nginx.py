"""A real nginx on loopback, with the configuration that docs/proxies.md gives."""

import contextlib
import re
import socket

from tests.deploy.programs import program, running
from tests.harness.loopback import free_port
from tests.harness.needs import REPOSITORY
from tests.harness.waiting import eventually

# As one process, so that killing it leaves no worker, and with all its files in the test's folder.
AROUND = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr info;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    {}
}}
"""


def manual():
    page = (REPOSITORY / "docs" / "proxies.md").read_text()
    return re.search(r"```nginx\n(.*?)```", page, re.DOTALL)[1]


@contextlib.contextmanager
def nginx(config, shards, folder):
    """Gives the addresses for clients. `folder` stands in for /etc/embank, and gets `nginx.log`."""
    ports = set()
    while len(ports) < len(shards):
        ports.add(free_port())
    config = config.replace("/etc/embank", str(folder))
    for number, (shard, port) in enumerate(zip(shards, ports, strict=True)):
        config = config.replace(f"listen {8070 + number} ", f"listen 127.0.0.1:{port} ")
        config = config.replace(f"shard-{number}:7070", shard)
    assert config.count("listen ") == config.count("listen 127.0.0.1:") == len(shards)
    (folder / "nginx.conf").write_text(AROUND.format(config))
    command = [program("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    with running(command, folder / "nginx.log"):
        for port in ports:
            eventually(lambda p=port: socket.create_connection(("127.0.0.1", p)), "nginx").close()
        yield [f"127.0.0.1:{port}" for port in ports]
