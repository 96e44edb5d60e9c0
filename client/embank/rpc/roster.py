"""Whether the answers from a list of addresses make one whole cluster."""

import collections
from collections.abc import Sequence

from embank_kernels.errors import InvalidArgument
from embank_protos.v1 import shard_pb2 as pb


def are_of_one_shard(one: pb.Addressee | pb.DescribeResponse, other: pb.DescribeResponse) -> bool:
    names = {one.cluster, other.cluster} - {""}
    return (one.shard, one.shards) == (other.shard, other.shards) and len(names) < 2


def are_partners(one: pb.DescribeResponse, other: pb.DescribeResponse) -> bool:
    """Whether they are the two members of one shard, and not one process under two addresses."""
    if is_replica(one) or is_replica(other) or not are_of_one_shard(one, other):
        return False
    if not (one.standing.peer and other.standing.peer):
        # A shard that gains a standby learns of it only when it is started again.
        return pb.ROLE_STANDBY in (one.standing.role, other.standing.role)
    return (
        one.standing.peer != other.standing.peer
        or one.standing.role != other.standing.role
        or one.metrics_address != other.metrics_address
    )


def check_whole(found: Sequence[tuple[str, pb.DescribeResponse]]) -> None:
    """Refuse a shard that is foreign, doubled or missing. Each answer comes with its address."""
    found = sorted(found, key=lambda pair: pair[1].shard)
    # The majority decides the cluster's size and name, so that the error blames the odd one out.
    counts = collections.Counter(shard.shards for _, shard in found)
    names = collections.Counter(shard.cluster for _, shard in found if shard.cluster)
    size = max(counts, key=lambda count: (counts[count], count == len(found)))
    name = max(names, key=names.__getitem__, default="")
    own = [
        address for address, shard in found if shard.shards == size and shard.cluster in ("", name)
    ]
    by_number: dict[int, str] = {}
    for address, shard in found:
        if address not in own:
            raise InvalidArgument(
                f"shard {shard.shard} of {shard.shards} ({address}) is foreign: it belongs to "
                f"another cluster than {', '.join(own) or 'the other addresses'}"
            )
        if shard.shard in by_number:
            advice = "; list one replica of each shard" if is_replica(shard) else ""
            raise InvalidArgument(
                f"shard {shard.shard} of {size} is listed twice, "
                f"as {by_number[shard.shard]} and as {address}{advice}"
            )
        by_number[shard.shard] = address
    if missing := [f"shard {number}" for number in range(size) if number not in by_number]:
        raise InvalidArgument(
            f"the cluster has {size} shards, but the list is missing {', '.join(missing[:16])}"
        )


def check_unmixed(found: Sequence[tuple[str, pb.DescribeResponse]]) -> None:
    """A push through a list with some replicas would be applied on some shards only."""
    replicas = [address for address, shard in found if is_replica(shard)]
    others = [address for address, shard in found if not is_replica(shard)]
    if replicas and others:
        raise InvalidArgument(
            f"{replicas[0]} is a replica, but {others[0]} is not; list either one replica of each "
            "shard, or the shards' members"
        )


def is_replica(shard: pb.DescribeResponse) -> bool:
    return shard.standing.role == pb.ROLE_REPLICA
