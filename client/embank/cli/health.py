"""What one look at the processes says of the shards: which serve, and which have but one copy."""

import math
from collections.abc import Sequence

from embank.cli.observer import Observation
from embank.rpc.member import serves
from embank_protos.v1 import shard_pb2 as pb

_ROLES = {pb.ROLE_STANDBY: "standby", pb.ROLE_REPLICA: "replica"}


class Health:
    """The cluster's state. A shard is healthy if it serves, even without a standby or a replica.

    Attributes:
        has_roles: Whether any shard has a standby or a replica.
        shards: How many there are, as far as is known.
        serving: How many of them serve.
        faults: A sentence for each shard that answers, but does not serve.
        warnings: One for each that lacks its standby, and for each replica that is behind.
    """

    def __init__(self, seen: Sequence[Observation]) -> None:
        answers = [each.described for each in seen if each.described]
        self.has_roles = any(each.has_a_role for each in seen)
        self.shards = len(seen)
        self.serving = len(answers)
        self.faults: list[str] = []
        self.warnings: list[str] = []
        # Silent addresses of no known shard, less those that may be a shard's second member.
        self._strangers = 0
        if self.has_roles and answers:
            self.shards = max(answer.shards for answer in answers)
            self.serving = 0
            self._strangers = sum(each.shard is None for each in seen)
            for shard in range(self.shards):
                self._judge(shard, [each for each in seen if each.shard == shard])

    @property
    def is_well(self) -> bool:
        return self.serving == self.shards and self._strangers <= 0

    def _judge(self, shard: int, seen: Sequence[Observation]) -> None:
        replicas = [each for each in seen if each.is_replica]
        members = [each for each in seen if not each.is_replica]
        speaker = next((each for each in members or replicas if each.speaks), None)
        if speaker is None:
            lack = "has no leader" if members else "is not served"
            why = "; ".join(map(_sentence, members or replicas)) or "no address leads to it"
            self.faults.append(f"shard {shard} {lack}: {why}")
        else:
            self.serving += 1
            self._warn(shard, speaker, replicas)
        if sum(each.is_listed for each in members) == 1:
            self._strangers -= any(each.standing.peer for each in members)

    def _warn(self, shard: int, speaker: Observation, replicas: Sequence[Observation]) -> None:
        standing = speaker.standing
        if standing.peer and not standing.in_sync:
            why = f" ({standing.note})" if standing.note else ""
            self.warnings.append(
                f"shard {shard} has one copy: {speaker.address} leads, and its standby is not in "
                f"sync{why}"
            )
        for replica in replicas:
            if replica.described and not serves(replica.standing):
                self.warnings.append(f"a replica of shard {shard} is behind: {_sentence(replica)}")
        for known in standing.replicas:
            if not known.connected:
                self.warnings.append(f"the replica {known.address} does not follow shard {shard}")


def role_of(standing: pb.Standing) -> str:
    return _ROLES.get(standing.role, "leader")


def sync_text(standing: pb.Standing) -> str:
    """A few words on how far a process and its followers, or its leader, agree."""
    if standing.role == pb.ROLE_REPLICA:
        lag = standing.lag_seconds
        return f"{lag:.1f} s behind" if math.isfinite(lag) else "not caught up"
    if not standing.peer:
        return "-"
    if standing.in_sync:
        return "in sync"
    return "not in sync" if standing.role == pb.ROLE_STANDBY else "alone"


def _sentence(seen: Observation) -> str:
    if not seen.described:
        return f"{seen.address} does not answer"
    standing = seen.standing
    what = sync_text(standing) if seen.is_replica else f"a {role_of(standing)}"
    return f"{seen.address} is {what}" + (f" ({standing.note})" if standing.note else "")
