"""The members of one shard as real processes, with a link between them that a test can cut."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import grpc

import embank
from embank.cli.scrape import scrape
from embank_protos.v1 import members_pb2
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.loopback import channel_to, free_port
from tests.harness.waiting import eventually
from tests.server.members.wires import Wire

FAILOVER_AFTER = 1.0
LONG_ENOUGH = 2.5 * FAILOVER_AFTER  # For a member to have acted, if it were going to.
_SERVER = (sys.executable, str(Path(__file__).with_name("faulty_server.py")))


class Member:
    """Keeps its port and its folder between lives. Its events go to a file beside the folder."""

    def __init__(self, folder, flags=(), env=None):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.flags = list(flags)
        self.env = env or {}
        self.process = None
        self._events = folder.with_suffix(".events")
        self._faults = folder.with_suffix(".faults")
        self._faults.mkdir()

    def launch(self):
        flags = [f"--listen={self.address}", "--metrics-listen=127.0.0.1:0", "--threads=1"]
        flags += [f"--data-dir={self.folder}", f"--parent={os.getpid()}", *map(str, self.flags)]
        with self._events.open("a") as events:
            self.process = subprocess.Popen(
                [*_SERVER, *flags],
                stdout=subprocess.PIPE,
                stderr=events,
                text=True,
                env={**os.environ, **self.env, "FAULTS": str(self._faults)},
            )

    def wait(self):
        with self.process.stdout as output:
            report = json.loads(output.readline() or '{"error": "it ended in silence"}')
        if "error" in report:
            raise RuntimeError(report["error"])
        self.metrics_url = report["metrics_url"]
        return self

    def start(self):
        self.launch()
        return self.wait()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def lose(self):
        """As when its machine is gone."""
        self.kill()
        shutil.rmtree(self.folder)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def fault(self, name):
        """The file that switches on a fault of `faulty_server.py`, or by which one reports."""
        return self._faults / name

    def wait_for_held_swap(self):
        """The version and the text of a swap that has timed out, and has not been made."""
        eventually(self.fault("held").exists, self.events)
        return json.loads(self.fault("held").read_text())

    def events(self):
        return self._events.read_text()

    def metric(self, name):
        return scrape(self.metrics_url).total(name)

    def call(self, method, request, kind, timeout=30):
        with channel_to(self.address) as channel:
            call = channel.unary_unary(f"/embank.v1.{method}")
            return kind.FromString(call(request.SerializeToString(), timeout))

    def describe(self):
        request = pb.DescribeRequest(any_role=True)
        return self.call("ShardService/Describe", request, pb.DescribeResponse)

    def standing(self):
        try:
            return self.describe().standing
        except grpc.RpcError:
            return pb.Standing()

    def position(self):
        """Of the last change that it has applied, answered or not."""
        return self.greeting().mark.position

    def greeting(self):
        return self.call("MemberService/Greet", members_pb2.GreetRequest(), members_pb2.Greeting)

    def promote(self, force=False):
        request = members_pb2.PromoteRequest(force=force)
        return self.call("MemberService/Promote", request, members_pb2.PromoteResponse)

    def leads(self):
        standing = self.standing()
        return standing.role == pb.ROLE_LEADER and standing.serves

    def wait_until_leading(self):
        eventually(self.leads, self.events)

    def wait_for_note(self, text):
        eventually(lambda: text in self.standing().note, self.standing)


class Pair:
    """Two members. `wires[member]` is its way to its peer, and `to_arbiter[member]` to that."""

    def __init__(self, folder, place=None, flags=(), wired=False, device="cpu"):
        self.folder = folder
        self._device_flag = f"--device={device}"
        self.place = place
        self.members = [Member(folder / name) for name in ("a", "b")]
        self.replicas = []
        self.wires = {}
        self.to_arbiter = {}
        self._clients = []
        for member, peer in (self.members, self.members[::-1]):
            address, port = peer.address, None
            if wired:
                self.wires[member] = Wire(address)
                address = self.wires[member].address
            if wired and place and (target := getattr(place.server, "address", None)):
                self.to_arbiter[member] = Wire(target)
                port = self.to_arbiter[member].port
            member.flags = [f"--peer={address}", f"--failover-after={FAILOVER_AFTER}", *flags]
            member.flags.append(self._device_flag)
            if place:
                member.flags += place.flags(port)
                member.env = place.environment(port)

    def start(self):
        for member in self.members:
            member.launch()
        for member in self.members:
            member.wait()
        return self

    def settled(self):
        """The leader and the standby, once they are in sync."""

        def in_sync():
            standings = [member.standing() for member in self.members]
            leaders = [one.role == pb.ROLE_LEADER and one.serves for one in standings]
            if sum(leaders) == 1 and all(one.in_sync for one in standings):
                return self.members if leaders[0] else self.members[::-1]
            return None

        return eventually(in_sync, self.events)

    def connect(self, members=None, **options):
        addresses = [member.address for member in members or self.members]
        self._clients.append(embank.connect(addresses, **{"timeout": 60, **options}))
        return self._clients[-1]

    def add_replica(self, *flags):
        addresses = ",".join(member.address for member in self.members)
        folder = self.folder / f"replica{len(self.replicas)}"
        flags = [f"--replica-of={addresses}", self._device_flag, *flags]
        self.replicas.append(Member(folder, flags))
        return self.replicas[-1].start()

    def record(self):
        return json.loads(self.place.read() or "{}")

    def recorded(self, role):
        """The member that the record names as "leader" or "standby", or None."""
        address = self.record().get(role, {}).get("address")
        return next((member for member in self.members if member.address == address), None)

    def events(self):
        everyone = [*self.members, *self.replicas]
        return "".join(f"\n== {one.address}\n{one.events()}" for one in everyone if one.process)

    def close(self):
        for member in (*self.members, *self.replicas):
            member.kill()
        for wire in (*self.wires.values(), *self.to_arbiter.values()):
            wire.close()
        for client in self._clients:
            client.close()
