"""Sparse softmax of a caller's array, on the shard's device."""

from embank_kernels.dtypes import FLOATS
from embank_kernels.sparse.arrays import Coo, Csr, with_values
from embank_kernels.sparse.softmax import backward, forward
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter
from embank_server.state import working_bytes
from embank_server.state.state import State

# At most, to sort the entries, add those at one index, and group them.
_BYTES_AN_INDEX = 56
_BYTES_A_VALUE = 40


def serve_softmax(
    state: State,
    request: pb.SoftmaxRequest,
    payload: memoryview,
    response: pb.SoftmaxResponse,
    output: PayloadWriter,
) -> None:
    reader = PayloadReader(payload, state.config.max_call_bytes)
    given = request.input
    values = reader.take("values", given.values, FLOATS.values())
    indices = reader.take("indices", given.indices, INTEGERS)
    indptr = reader.take("indptr", given.indptr, INTEGERS) if given.HasField("indptr") else None
    dy = None
    if request.HasField("gradient"):
        dy = reader.take("gradient", request.gradient, [values.dtype], values.shape)
    entries = indices.size + (0 if indptr is None else indptr.size)
    state.memory.calls.take(
        entries * _BYTES_AN_INDEX
        + values.size * _BYTES_A_VALUE
        + working_bytes.of_answer(len(payload))
    )
    device = state.device
    shape = tuple(given.shape)
    with device.call():
        indptr, indices, values, dy = device.upload([indptr, indices, values, dy])
        x = Coo(indices, values, shape) if indptr is None else Csr(indptr, indices, values, shape)
        if dy is None:
            y = forward(x, request.axis, request.log)
        else:
            y = backward(x, with_values(x, dy), request.axis, request.log)
        results = {"values": y.values}
        if y.indices is not indices:
            results["indices"] = y.indices
            if isinstance(y, Csr):
                results["indptr"] = y.indptr
        arrays = device.download(list(results.values()))
    response.output.shape.extend(shape)
    for name, array in zip(results, arrays, strict=True):
        output.add(getattr(response.output, name), array)
