"""The hand-framed messages are ordinary protobuf, and the other way round."""

import numpy as np
import pytest

from embank_kernels.dtypes import BFLOAT16
from embank_protos.limits import FRAME_BYTES
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import assemble, parse
from embank_protos.wire.payload import PayloadReader, PayloadWriter


@pytest.mark.parametrize(
    "size", [0, 1, 100, 20_000, FRAME_BYTES // 2 - 8, FRAME_BYTES, FRAME_BYTES + 5]
)
@pytest.mark.parametrize("through_protobuf", [False, True])
def test_arrays_come_back_whole_and_aligned(size, through_protobuf):
    arrays = [np.arange(3, dtype=np.int32), (np.arange(2 * size) % 251).astype(BFLOAT16)[::2]]
    response, writer = pb.LookupResponse(), PayloadWriter()
    for array in arrays:
        writer.add(response.results.add().values, array)
    frames = list(writer.frames(response))
    assert max(map(len, frames)) < 4 << 20
    if through_protobuf:
        messages = [pb.LookupResponse.FromString(frame) for frame in frames]
        for message in messages:
            message.ClearField("padding")
        frames = [message.SerializeToString() for message in messages]
    message, start = parse(pb.LookupResponse, frames[0])
    reader = PayloadReader(assemble(message, start, iter(frames[1:]).__next__))
    for result, array in zip(message.results, arrays, strict=True):
        taken = reader.take("array", result.values, [array.dtype], array.shape)
        assert taken.tobytes() == array.tobytes()
        assert not size or taken.ctypes.data % 16 == 0
