"""Clusters of real processes, in which each shard is a lone member or a leader with a standby."""

import json
import shutil
import signal
import time

import grpc

from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import SERVICE
from tests.harness.arbiters import Folder
from tests.harness.loopback import channel_to
from tests.harness.waiting import eventually
from tests.robustness.trainers import PATIENCE
from tests.server.disk.faults import FaultyShard

FAILOVER_AFTER = 0.6
# Where a member may kill itself, with the most arrivals that it waits for.
_POINTS = {
    "before the log write": 6,
    "mid-write of the log": 6,
    "after the log write": 6,
    "before the answer": 6,
    "before a snapshot's moment": 1,
    "mid-snapshot": 30,
    "before a snapshot is adopted": 1,
    "before the manifest is replaced": 2,
    "before old files are removed": 1,
    "after a snapshot": 1,
}
_RECOVERY_POINTS = {"mid-recovery, in the snapshot": 5, "mid-recovery, in the log": 5}
_ROW_CACHES = ("4KiB", "32KiB", "1MiB")


class Member:
    """Each life has another row cache, and another point at which it dies once it is armed."""

    def __init__(self, folder, flags, rng):
        self._folder = folder
        self._rng = rng
        self._process = FaultyShard([f"--data-dir={folder}"], folder.with_suffix(".events"))
        self._own_flags = list(self._process.flags)
        self.flags = list(flags)
        self.address = self._process.address

    def start(self, points=_POINTS):
        row_cache = f"--row-cache={self._rng.choice(_ROW_CACHES)}"
        self._process.flags = [*self._own_flags, *self.flags, row_cache]
        point = self._rng.choice(list(points))
        count = self._rng.randint(1, points[point])
        self._process.start(point, count, is_armed=points is _RECOVERY_POINTS)

    def kill(self):
        assert self._process.kill() == -signal.SIGKILL, self.last_events()

    def kill_at_its_point(self, seconds):
        """Returns the point, or None if it did not come there in time and was killed elsewhere."""
        self._process.arm()
        if self._process.ends_within(seconds):
            return self._process.wait_for_fault()
        self.kill()
        return None

    def die_in_recovery(self):
        self.start(_RECOVERY_POINTS)
        return self.kill_at_its_point(1.0)

    def stop(self):
        assert self._process.stop() == 0, self.last_events()

    def pause(self, seconds):
        self._process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self._process.send_signal(signal.SIGCONT)

    def lose_disk(self):
        shutil.rmtree(self._folder)

    def standing(self):
        """An empty one while it does not answer."""
        assert not self._process.ends_within(0), f"it ended by itself: {self.last_events()}"
        request = pb.DescribeRequest(any_role=True).SerializeToString()
        with channel_to(self.address) as channel:
            try:
                answer = channel.unary_unary(f"/{SERVICE}/Describe")(request, timeout=2)
            except grpc.RpcError:
                return pb.Standing()
        return pb.DescribeResponse.FromString(answer).standing

    def last_events(self):
        path = self._folder.with_suffix(".events")
        return "\n".join(["", f"== {path}", *path.read_text().splitlines()[-15:]])

    def close(self):
        self._process.close()


class Shard:
    def __init__(self, folder, number, flags, place, rng):
        """`place` is in the arbiter, or None for a lone member."""
        self._number = number
        self._place = place
        names = "ab" if place else "a"
        self.members = [Member(folder / f"{number}{name}", flags, rng) for name in names]
        if place:
            for member, peer in (self.members, self.members[::-1]):
                member.flags += [f"--peer={peer.address}", f"--failover-after={FAILOVER_AFTER}"]
                member.flags += place.flags()

    def settled(self):
        """Wait until it serves with any standby in sync. Returns its members, the leader first."""

        def in_order():
            standings = [member.standing() for member in self.members]
            leads = [one.role == pb.ROLE_LEADER and one.serves for one in standings]
            if sum(leads) == 1 and (not self._place or all(one.in_sync for one in standings)):
                return self.members if leads[0] else self.members[::-1]
            return None

        return eventually(in_order, self._last_events, PATIENCE)

    def _last_events(self):
        return "".join(member.last_events() for member in self.members)

    def has_everything(self, member):
        """Whether the arbiter's record names it, so that it holds every acknowledged change."""
        record = json.loads(self._place.read(self._number))
        recorded = [record.get(role, {}).get("address") for role in ("leader", "standby")]
        return member.address in recorded


class Cluster:
    """Making one starts it."""

    def __init__(self, folder, count, has_standbys, device, rng):
        self._folder = folder
        folder.mkdir()
        arbiter = Folder(folder)
        arbiter.start()
        place = arbiter.place() if has_standbys else None
        self.has_standbys = has_standbys
        self.shards = []
        for number in range(count):
            flags = [f"--shard={number}", f"--shards={count}", f"--device={device}", "--threads=1"]
            flags += ["--snapshot-after=40KiB", *rng.choice([[], [], ["--fsync"]])]
            self.shards.append(Shard(folder, number, flags, place, rng))
        self.members = [member for shard in self.shards for member in shard.members]
        self.addresses = [member.address for member in self.members]
        for member in self.members:
            member.start()

    def settle(self):
        for shard in self.shards:
            shard.settled()

    def close(self):
        for member in self.members:
            member.close()

    def remove(self):
        self.close()
        shutil.rmtree(self._folder)
