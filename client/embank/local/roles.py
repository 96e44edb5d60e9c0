"""Who leads among a local shard's two members.

It is read from their metrics, which need none of the tokens or certificates that `options` may set.
"""

import http.client
import re
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import NamedTuple

from embank.local.process import ShardProcess
from embank_kernels.errors import Unavailable

_GAUGE = re.compile(rb"^embank_(leader|standby_in_sync)(?:\{.*\})? (\S+)$", re.MULTILINE)
_ANSWER_SECONDS = 1.0
_PAUSE_SECONDS = 0.05
_ELECTION_SECONDS = 60.0
_COPY_SECONDS = 3600.0


class Roles(NamedTuple):
    leader: ShardProcess | None
    in_sync: bool


def read_roles(members: Sequence[ShardProcess]) -> Roles:
    for member in members:
        gauges = _gauges(member)
        if gauges.get(b"leader"):
            return Roles(member, bool(gauges.get(b"standby_in_sync")))
    return Roles(None, in_sync=False)


def wait_until_in_sync(members: Sequence[ShardProcess]) -> ShardProcess:
    """Returns the leader. Both members have reported their start."""
    began = last_led = time.monotonic()
    while True:
        leader, in_sync = read_roles(members)
        if leader and in_sync:
            return leader
        now = time.monotonic()
        if leader:
            last_led = now
        for member in members:
            if ending := member.ending():
                raise Unavailable(f"{ending}; its output says why")
        if now - last_led > _ELECTION_SECONDS or now - began > _COPY_SECONDS:
            lack = "no standby in sync" if leader else "no leader"
            raise Unavailable(
                f"shard {members[0].shard} has {lack} after {now - began:.0f} s; "
                "its members' output says why"
            )
        time.sleep(max(_PAUSE_SECONDS, min((now - began) / 20, 1.0)))


class RoleWatcher:
    """Reports one shard's failovers through `say`. At the start its first member leads."""

    def __init__(self, members: Sequence[ShardProcess], say: Callable[[str], None]) -> None:
        self._members = members
        self._say = say
        self._leader = members[0]
        self._in_sync = True

    def poll(self) -> None:
        # Ask the standby first: a leader that was paused believes for a moment that it still leads.
        standby_first = sorted(self._members, key=lambda member: member is self._leader)
        leader, in_sync = read_roles(standby_first)
        if leader is None:
            return
        name = f"shard {leader.shard}"
        if leader is not self._leader:
            self._say(f"{name} has failed over: {leader.address} leads now, pid {leader.pid}")
        if in_sync != self._in_sync:
            self._say(f"{name} has its standby again" if in_sync else f"{name} has one copy")
        self._leader = leader
        self._in_sync = in_sync


def _gauges(member: ShardProcess) -> dict[bytes, float]:
    """Empty if it does not answer."""
    url = urllib.parse.urlsplit(member.metrics_url)
    connection = http.client.HTTPConnection(url.netloc, timeout=_ANSWER_SECONDS)
    try:
        connection.request("GET", url.path)
        page = connection.getresponse().read()
    except (OSError, http.client.HTTPException):
        return {}
    finally:
        connection.close()
    return {name: float(value) for name, value in _GAUGE.findall(page)}
