"""How a handler ends a call that has failed."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from embank_kernels.errors import Error, Internal, InvalidArgument, ResourceExhausted
from embank_protos.codecs import status
from embank_protos.v1 import shard_pb2 as pb

_logger = logging.getLogger(__name__)


def parsed(kind: Any, frame: bytes) -> Any:
    try:
        return kind.FromString(frame)
    except DecodeError:
        raise InvalidArgument(f"the message is not a valid {kind.__name__}") from None


def plain_handler(handler: Callable[..., bytes], kind: Any) -> Any:
    """For a unary call without a payload."""

    def parsing(frame: bytes, context: grpc.ServicerContext) -> bytes:
        try:  # As gRPC's deserializer, this would answer INTERNAL and log a traceback.
            message = parsed(kind, frame)
        except InvalidArgument as error:
            abort(context, error)
        return handler(message, context)

    return grpc.unary_unary_rpc_method_handler(parsing)


def as_error(failure: Exception) -> Error:
    if isinstance(failure, Error):
        return failure.with_traceback(None)
    if isinstance(failure, MemoryError):
        return ResourceExhausted("the shard has no memory left for this call")
    _logger.error("a call failed", exc_info=failure)
    return Internal(f"{type(failure).__name__}: {failure}")


def abort(context: grpc.ServicerContext, error: Error) -> NoReturn:
    failure = status.to_failure(error)
    context.set_trailing_metadata(((status.REASON_TRAILER, pb.Reason.Name(failure.reason)),))
    context.abort(grpc.StatusCode[status.code_of(error)], failure.message)
