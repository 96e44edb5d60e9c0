"""The metrics of a process's place among those of its shard."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from embank_protos.v1 import shard_pb2 as pb
from embank_server.config import Config
from embank_server.state.standing import MemberCounts


def member_metrics(config: Config, standing: pb.Standing, counts: MemberCounts) -> Iterator[Metric]:
    leads = standing.role == pb.ROLE_LEADER
    following = sum(replica.connected for replica in standing.replicas)
    for name, is_shown, value, description in (
        ("leader", True, leads, "1 if this process leads its shard."),
        ("replicas", leads, following, "Replicas that follow this leader now."),
        ("standby_in_sync", config.peer, standing.in_sync, "1 if the standby could take over."),
        ("term", config.peer, standing.term, "Rises with each change of leader."),
        ("arbiter_up", config.arbiter, counts.arbiter_up, "1 if the arbiter answered last time."),
        (
            "replica_lag_seconds",
            config.replica_of,
            standing.lag_seconds,
            "The age of this replica's last confirmed catch-up.",
        ),
    ):
        if is_shown:
            yield GaugeMetricFamily(f"embank_{name}", description, value)
    for name, is_shown, count, description in (
        ("takeovers", config.peer, counts.takeovers, "Times that it took the lead from its peer."),
        ("standby_drops", config.peer, counts.standby_drops, "Times that it dropped its standby."),
        (
            "full_copies",
            config.peer or config.replica_of,
            counts.full_copies,
            "Times that it replaced its data by a copy of the leader's.",
        ),
    ):
        if is_shown:
            yield CounterMetricFamily(f"embank_{name}", description, count)
