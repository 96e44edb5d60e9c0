"""The metric of a top-k query, to and from protobuf."""

from embank_kernels.errors import InvalidArgument
from embank_kernels.nearest import Metric
from embank_protos.v1 import shard_pb2 as pb

METRICS: dict[Metric, pb.Metric] = {
    "dot": pb.METRIC_DOT,
    "cosine": pb.METRIC_COSINE,
    "l2": pb.METRIC_L2,
}


def decode_metric(code: int) -> Metric:
    for metric, known in METRICS.items():
        if code == known:
            return metric
    raise InvalidArgument(f"the metric is {code}, but must be METRIC_DOT, _COSINE or _L2")
