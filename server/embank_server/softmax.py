"""Sparse softmax of a caller's array, on the shard's device."""

from embank_kernels.dtypes import FLOATS
from embank_kernels.softmax import sparse_softmax, sparse_softmax_backward
from embank_kernels.sparse import Coo, Csr
from embank_protos.payload import INTEGERS, PayloadReader, PayloadWriter
from embank_protos.v1 import shard_pb2 as pb
from embank_server.state import State


def serve_softmax(
    state: State,
    request: pb.SoftmaxRequest,
    payload: memoryview,
    response: pb.SoftmaxResponse,
    output: PayloadWriter,
) -> None:
    reader, given = PayloadReader(payload, state.config.max_call_bytes), request.input
    device, shape, is_csr = state.device, tuple(given.shape), given.HasField("indptr")
    values = reader.take("values", given.values, FLOATS.values())
    indices = reader.take("indices", given.indices, INTEGERS)
    indptr = reader.take("indptr", given.indptr, INTEGERS) if is_csr else None
    dy = None
    if request.HasField("gradient"):
        dy = reader.take("gradient", request.gradient, [values.dtype], values.shape)
    with device.call():
        indptr, indices, values, dy = device.upload([indptr, indices, values, dy])

        def array(values):  # type: ignore[no-untyped-def]
            return Csr(indptr, indices, values, shape) if is_csr else Coo(indices, values, shape)

        if dy is None:
            y = sparse_softmax(array(values), axis=request.axis, log=request.log)
        else:
            y = sparse_softmax_backward(
                array(values), array(dy), axis=request.axis, log=request.log
            )
        arrays = device.download([getattr(y, "indptr", None), y.indices, y.values])
    response.output.shape.extend(shape)
    for name, result in zip(("indptr", "indices", "values"), arrays, strict=True):
        if result is not None:
            output.add(getattr(response.output, name), result)
