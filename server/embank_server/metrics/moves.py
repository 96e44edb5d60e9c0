"""The metrics of a move to other shards."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from embank_protos.codecs.sites import phase_name
from embank_protos.v1 import move_pb2 as pb
from embank_server.state.move import Move


def move_metrics(move: Move) -> Iterator[Metric]:
    phases = GaugeMetricFamily(
        "embank_move_phase", "1 for the phase of a move that the shard is in.", labels=["phase"]
    )
    current = move.stored.phase
    for phase in pb.MovePhase.values():
        phases.add_metric([phase_name(phase)], phase == current)
    yield phases
    counts = move.counts
    for name, count, description in (
        ("received_bytes", counts.received_bytes, "Bytes that it was sent as a target."),
        ("delay_seconds", counts.delay_seconds, "Time that pushes waited for the copy."),
        ("frozen_seconds", counts.frozen_seconds, "Time that it was frozen, once that has ended."),
        ("aborts", counts.aborts, "Moves that were aborted."),
        ("forwarded_calls", counts.forwarded_calls, "Calls that it sent on to the new shards."),
    ):
        yield CounterMetricFamily(f"embank_move_{name}", description, count)
