"""Reading the rest of a request whose payload takes several frames of its stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

from embank_kernels.errors import Error
from embank_protos.limits import FRAME_BYTES
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import assemble, parse
from embank_server.state.claims import Claim


def read_payload(
    request: Any, first: memoryview, frames: Iterator[bytes], claim: Claim
) -> memoryview:
    """Read the whole payload. The claim notes how long each frame takes, to detect a stall."""

    def next_frame() -> bytes:
        claim.await_message()
        return next(frames, b"")

    payload = assemble(request, first, next_frame)
    claim.wire = None
    return payload


def read_outline(
    request: pb.ChangeRequest, first: memoryview, frames: Iterator[bytes]
) -> memoryview:
    """Read a repeat's payload, and keep only a push's spans, which its answer depends on."""
    start = request.push_batch.batch.spans.offset
    kept = bytearray()
    passed = 0
    piece = first
    while True:
        kept += piece[max(0, start - passed) :][: FRAME_BYTES - len(kept)]
        passed += len(piece)
        if passed >= request.payload_size:
            break
        if not (piece := parse(type(request), next(frames, b""))[1]):
            break
    if request.HasField("push_batch"):
        request.push_batch.batch.spans.offset = 0
    return memoryview(kept)


def skip(kind: Any, unread: int, frames: Iterator[bytes]) -> None:
    """Read the rest of a refused request, so that the stream's next message starts a call."""
    with contextlib.suppress(Error):
        while unread > 0 and (piece := parse(kind, next(frames, b""))[1]):
            unread -= len(piece)
