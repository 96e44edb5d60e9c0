"""This process as other members see it, and which of them it can work with."""

import socket

from embank_kernels.errors import InvalidArgument
from embank_protos.limits import size_text
from embank_protos.v1 import members_pb2 as pb
from embank_server.config import Address
from embank_server.disk.acquaintance import Acquaintance
from embank_server.disk.durability import Durability
from embank_server.disk.frames import LATEST_VERSION
from embank_server.shard import Shard, random_id
from embank_server.state.standing import MemberCounts

# A share of the memory gives slightly different limits on machines of one kind.
_LEAST_MEMORY_SHARE = 0.98


class CopiedFolder(InvalidArgument):
    """Two processes have one folder id, so the record cannot tell which of them it names."""


class Identity:
    """What all parts of a member share."""

    def __init__(self, shard: Shard, disk: Durability, bound: Address) -> None:
        self.shard = shard
        self.state = shard.state
        self.config = shard.state.config
        self.disk = disk
        self.counts = MemberCounts()
        self.acquaintance = Acquaintance(disk.folder)
        self.member = pb.Member(
            process=random_id(),
            folder=disk.folder.id,
            address=str(self.config.advertise or _reachable(bound)),
            failover_after=self.config.failover_after,
        )

    @property
    def term(self) -> int:
        return self.acquaintance.known.term

    @property
    def lineage(self) -> int:
        return self.acquaintance.known.lineage

    def greeting(self, leads: bool = False, follows: bool = False) -> pb.Greeting:
        epoch, position = self.state.history.mark
        greeting = pb.Greeting(
            member=self.member,
            shard=self.config.shard,
            shards=self.config.shards,
            cluster=self.disk.folder.manifest.cluster,
            lineage=self.lineage,
            term=self.term,
            leads=leads,
            follows=follows,
            peer=str(self.config.peer or ""),
        )
        greeting.mark.epoch, greeting.mark.position = epoch, position
        return greeting

    def abilities(self) -> pb.Abilities:
        return pb.Abilities(
            device=self.state.device.name.partition(":")[0],
            memory_limit_bytes=self.state.memory.limit,
            max_call_bytes=self.config.max_call_bytes,
            max_clients=self.config.max_clients,
            format_version=LATEST_VERSION,
        )

    def is_of_earlier_term(self, leader: pb.Greeting) -> bool:
        """Whether that leader shares this member's history, and has been replaced since."""
        return leader.lineage == self.lineage and leader.term < self.term

    def check_same_shard(self, other: pb.Greeting) -> None:
        config = self.config
        name = other.member.address
        if (other.shard, other.shards) != (config.shard, config.shards):
            raise InvalidArgument(
                f"{name} is shard {other.shard} of {other.shards}, but {self.member.address} is "
                f"shard {config.shard} of {config.shards}"
            )
        cluster = self.disk.folder.manifest.cluster
        if cluster and other.cluster and cluster != other.cluster:
            raise InvalidArgument(
                f"{name} belongs to cluster {other.cluster!r}, but {self.member.address} to "
                f"{cluster!r}"
            )
        if other.member.process == self.member.process:
            raise InvalidArgument(f"{name} was given its own address as that of another member")
        if other.member.folder == self.member.folder:
            raise CopiedFolder(
                f"the data folders of {name} and {self.member.address} are copies of one; start "
                "the follower on an empty folder, and it makes its own copy"
            )

    def check_follower(self, follower: pb.Greeting, theirs: pb.Abilities) -> None:
        """Refuse one that might not be able to apply what this member accepts, to the same bits."""
        self.check_same_shard(follower)
        ours = self.abilities()
        if theirs.device != ours.device:
            flag = "--device"
            has = theirs.device
            needs = ours.device
        elif theirs.memory_limit_bytes < _LEAST_MEMORY_SHARE * ours.memory_limit_bytes:
            flag = "--memory-limit"
            has, needs = size_text(theirs.memory_limit_bytes), size_text(ours.memory_limit_bytes)
        elif theirs.max_call_bytes < ours.max_call_bytes:
            flag = "--max-call-bytes"
            has, needs = size_text(theirs.max_call_bytes), size_text(ours.max_call_bytes)
        elif theirs.max_clients < ours.max_clients:
            flag = "--max-clients"
            has = str(theirs.max_clients)
            needs = str(ours.max_clients)
        else:
            return
        raise InvalidArgument(
            f"{follower.member.address} has {flag} {has}, but its leader has {needs}; a follower "
            "needs the same kind of device, and limits that are no lower"
        )


def _reachable(bound: Address) -> Address:
    is_wildcard = bound.host in ("0.0.0.0", "::")
    return bound._replace(host=socket.gethostname()) if is_wildcard else bound
