"""A shard with faults that a test switches on by making files in `$FAULTS`.

They wrap the product, which has no hooks.

hold-swaps     Swaps time out unsent. The first is written to `held`, for the test to make later.
late-swaps     A swap is made, and its answer waits.
slow-disk      Appending to the log waits, as on a stalled disk.
hard-change    The next change takes three seconds of computing.
slow-copy      A full copy waits after each section.
slow-load      A full copy waits once its snapshot has taken the place of the old files.
short-disk     The disk has 32 MiB to spare.
old-format     It claims to read no format after version 3.
no-gate        Answers do not wait for the standby's log.
no-lease       A leader's lease never runs out.
no-fence       A member acknowledges heartbeats though its take-over may yet land.
"""

import json
import os
import time
from pathlib import Path

from embank_kernels.errors import Unavailable
from embank_server import __main__ as server
from embank_server.disk.durability import Durability
from embank_server.disk.free_space import FreeSpace
from embank_server.disk.log import DiskLog
from embank_server.members.follower import Follower
from embank_server.members.gate import Gate
from embank_server.members.identity import Identity
from embank_server.members.promise import Promise
from embank_server.shard import Shard

FAULTS = Path(os.environ["FAULTS"])


def is_on(fault):
    return (FAULTS / fault).exists()


def stall(fault):
    while is_on(fault):
        (FAULTS / "stalled").touch()
        time.sleep(0.2)


class HoldingArbiter:
    def __init__(self, arbiter):
        self._arbiter = arbiter
        self.label = arbiter.label
        self.read = arbiter.read

    def swap(self, version, text, timeout):
        if not is_on("hold-swaps"):
            answer = self._arbiter.swap(version, text, timeout)
            stall("late-swaps")
            return answer
        if not is_on("held"):
            (FAULTS / "held.partial").write_text(json.dumps([version, text]))
            (FAULTS / "held.partial").rename(FAULTS / "held")
        raise Unavailable("the swap timed out")


def patch(owner, name):
    def decorate(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: replacement(original, *arguments))

    return decorate


@patch(server, "open_arbiter")
def _(original, config):
    return HoldingArbiter(original(config))


@patch(DiskLog, "append")
def _(original, log, record, is_synced):
    stall("slow-disk")
    original(log, record, is_synced)


@patch(Follower, "_sections")
def _(original, follower):
    for section in original(follower):
        yield section
        stall("slow-copy")


@patch(Durability, "_load_copy")
def _(original, disk):
    stall("slow-load")
    original(disk)


@patch(FreeSpace, "spare_bytes")
def _(original, room):
    return 32 << 20 if is_on("short-disk") else original(room)


@patch(Identity, "abilities")
def _(original, identity):
    abilities = original(identity)
    if is_on("old-format"):
        abilities.format_version = 3
    return abilities


@patch(Shard, "follow")
def _(original, shard, record, logged):
    if is_on("hard-change"):
        (FAULTS / "hard-change").unlink()
        end = time.monotonic() + 3
        while time.monotonic() < end:
            pass
    original(shard, record, logged)


@patch(Gate, "_lets_pass")
def _(original, gate, position, is_change):
    if is_on("no-lease"):
        gate._lease_end = float("inf")
    return original(gate, 0 if is_on("no-gate") else position, is_change)


@patch(Promise, "renew")
def _(original, promise):
    return original(promise) or is_on("no-fence")


if __name__ == "__main__":
    server.main()
