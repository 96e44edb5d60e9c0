"""A shard's host vanishes without a word, and the shard comes back under its name on another IP.

    unshare --map-root-user --net --mount python -m tests.client.rpc.moving_host FOLDER TIMEOUT GAP

It changes routes and /etc/hosts, so it runs only in namespaces of its own.
"""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import embank
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards

TRAINER, OLD, NEW = "10.9.0.100", "10.9.0.1", "10.9.0.2"


def run(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True)


def connect(name, timeout, direct):
    os.environ["EMBANK_DIRECT_STREAMS"] = direct
    client = embank.connect("shard.test:7000", timeout=timeout)
    table = client.create_table(name, **COUNTER)
    streams = client._session.cluster.connections[0].streams
    while direct == "1" and sum(map(len, streams._direct.values())) < 2:
        table.write(IDS, table.read(IDS))
    return client, table


def main(folder, timeout, gap):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    hosts = folder / "hosts"
    hosts.write_text(f"{OLD} shard.test\n")
    run(
        f"mount --bind {hosts} /etc/hosts",
        "ip link set lo up",
        # What is sent to an address that is not local goes into this link, and is lost.
        "ip link add void arp off type veth peer name nowhere",
        f"ip address add {TRAINER}/24 dev void",
        "ip link set void up",
        "ip link set nowhere up",
        *(f"ip route add local {host} dev lo src {TRAINER}" for host in (OLD, NEW)),
    )
    flags = [f"--data-dir={folder / 'data'}", "--insecure"]
    with Shards(1, [*flags, f"--listen={OLD}:7000"]) as shards, ThreadPoolExecutor(8) as threads:
        (_, direct), (_, channel), (asker, _) = (
            connect(name, timeout, way) for name, way in (("a", "1"), ("b", "0"), ("c", "1"))
        )
        run(f"ip route del local {OLD} dev lo")
        shards.kill(0)
        start = time.monotonic()

        def step(table):
            table.push(IDS, ONES)
            return table.read(IDS).ravel().tolist(), time.monotonic() - start

        steps = [threads.submit(step, table) for table in (direct, channel)]
        names = threads.submit(asker.tables)
        with Shards(1, [*flags, f"--listen={NEW}:7000"]):
            time.sleep(max(0, start + gap - time.monotonic()))
            hosts.write_text(f"{NEW} shard.test\n")
            for rows, seconds in (step.result() for step in steps):
                assert rows == [-1] * len(IDS)
                print(f"through after {seconds:.1f} s")
            assert names.result() == ["a", "b", "c"]


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]))
