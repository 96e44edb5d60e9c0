"""Shards with standbys, for tests of how clients and commands follow them."""

import contextlib
import os
import signal

from embank.cli.promote import promote
from embank.local.roles import wait_until_in_sync
from embank.local.shards import LocalShards


class LocalPairs(LocalShards):
    """Each fault first waits until the standby is in sync, and so may take over."""

    def __init__(self, count=1, options=(), failover_after=3):
        options = [f"--failover-after={failover_after}", *options]
        super().__init__(count, "cpu", None, options, standby=True)
        self.addresses = [process.address for process in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def roles(self, shard=0):
        """The leader and the standby, once that is in sync."""
        members = self.members(shard)
        return members if wait_until_in_sync(members) is members[0] else members[::-1]

    def hand_over(self, shard=0):
        promote(self.roles(shard)[1].address)

    def leaders(self):
        return [self.roles(shard)[0] for shard in range(self.count)]

    def handed_over(self):
        for shard in range(self.count):
            self.hand_over(shard)
        return contextlib.nullcontext()


@contextlib.contextmanager
def killed(*members):
    """They are started again afterwards."""
    for member in members:
        os.kill(member.pid, signal.SIGKILL)
    for member in members:
        member.wait()
    try:
        yield
    finally:
        for member in members:
            member.restart()
        for member in members:
            member.read_report(wait=True)


@contextlib.contextmanager
def paused(*members):
    for member in members:
        os.kill(member.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for member in members:
            os.kill(member.pid, signal.SIGCONT)
