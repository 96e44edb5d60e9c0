"""Errors to and from the protocol's reasons and gRPC's codes."""

from embank_kernels import errors
from embank_protos.limits import MAX_FAILURE_TEXT
from embank_protos.v1 import shard_pb2 as pb

REASON_TRAILER = "embank-reason"


class ModeChanged(errors.InvalidArgument):
    """A table's update mode is not what the request assumed."""


class DroppedMeanwhile(errors.NotFound):
    """A table was dropped while a change that had been accepted waited for its step."""


class WrongShard(errors.Unavailable):
    """The request reached another shard than the one that it names."""


class MemberMissing(errors.Unavailable):
    """The request needs a standby or a replica that is out of reach."""


class Moved(errors.Unavailable):
    """The tables have moved to other shards, and this one has not applied the request."""


# Each error with its reason and the name of its gRPC code.
_CATALOGUE: dict[type[errors.Error], tuple[pb.Reason, str]] = {
    errors.InvalidArgument: (pb.REASON_INVALID_ARGUMENT, "INVALID_ARGUMENT"),
    DroppedMeanwhile: (pb.REASON_DROPPED_MEANWHILE, "NOT_FOUND"),
    errors.NotFound: (pb.REASON_NOT_FOUND, "NOT_FOUND"),
    errors.AlreadyExists: (pb.REASON_ALREADY_EXISTS, "ALREADY_EXISTS"),
    errors.ResourceExhausted: (pb.REASON_RESOURCE_EXHAUSTED, "RESOURCE_EXHAUSTED"),
    WrongShard: (pb.REASON_WRONG_SHARD, "UNAVAILABLE"),
    MemberMissing: (pb.REASON_MEMBER_MISSING, "UNAVAILABLE"),
    Moved: (pb.REASON_MOVED, "FAILED_PRECONDITION"),
    errors.Unavailable: (pb.REASON_UNAVAILABLE, "UNAVAILABLE"),
    errors.Unauthenticated: (pb.REASON_UNAUTHENTICATED, "UNAUTHENTICATED"),
    errors.PermissionDenied: (pb.REASON_PERMISSION_DENIED, "PERMISSION_DENIED"),
    errors.StepTimeout: (pb.REASON_STEP_TIMEOUT, "DEADLINE_EXCEEDED"),
    errors.DataLoss: (pb.REASON_DATA_LOSS, "DATA_LOSS"),
    errors.Internal: (pb.REASON_INTERNAL, "INTERNAL"),
    errors.OutcomeUnknown: (pb.REASON_UNKNOWN_CLIENT, "ABORTED"),
    ModeChanged: (pb.REASON_MODE_CHANGED, "FAILED_PRECONDITION"),
}
_BY_REASON = {reason: kind for kind, (reason, _) in _CATALOGUE.items()}
_BY_CODE = {code: kind for kind, (_, code) in _CATALOGUE.items()}


def _entry(error: errors.Error) -> tuple[pb.Reason, str]:
    known = (_CATALOGUE[kind] for kind in type(error).__mro__ if kind in _CATALOGUE)
    return next(known, _CATALOGUE[errors.Internal])


def code_of(error: errors.Error) -> str:
    return _entry(error)[1]


def to_failure(error: errors.Error) -> pb.Failure:
    text = str(error).encode(errors="replace")[:MAX_FAILURE_TEXT].decode(errors="ignore")
    return pb.Failure(reason=_entry(error)[0], message=text)


def from_failure(failure: pb.Failure) -> errors.Error:
    return _BY_REASON.get(failure.reason, errors.Internal)(failure.message)


def from_code(code: str, message: str) -> errors.Error:
    return _BY_CODE.get(code, errors.Internal)(message)
