"""Arrays in one aligned payload, which neither the writer nor the reader copies.

A message does not hold its arrays. Their bytes lie one after another in its payload, each padded to
16 bytes, and a `pb.Array` field gives each one's dtype, shape and offset. The writer keeps
references to the caller's arrays until they are sent. The reader returns views of the payload.

Invariant: descriptions come from the peer, and kernels check no bounds. So `take` returns a view
only if its dtype and shape are those expected, its offset is a multiple of 8, and it lies within
the payload. Checking the values in it is left to the caller.
"""

import math
from collections.abc import Collection, Iterator

import numpy as np

from embank_kernels import dtypes
from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import InvalidArgument
from embank_protos.limits import FRAME_BYTES, MAX_ARRAY_DIMENSIONS, PIECE_BYTES, check_call_bytes
from embank_protos.v1 import arrays_pb2 as pb
from embank_protos.wire.buffers import Buffer, Buffers
from embank_protos.wire.framing import ALIGNMENT, Envelope, framed

DTYPES: dict[int, DType] = {
    pb.D_TYPE_FLOAT32: dtypes.FLOAT32,
    pb.D_TYPE_FLOAT64: dtypes.FLOAT64,
    pb.D_TYPE_FLOAT16: dtypes.FLOAT16,
    pb.D_TYPE_BFLOAT16: dtypes.BFLOAT16,
    pb.D_TYPE_INT32: dtypes.INT32,
    pb.D_TYPE_INT64: dtypes.INT64,
    pb.D_TYPE_UINT8: dtypes.UINT8,
    pb.D_TYPE_INT8: dtypes.INT8,
}
CODES: dict[DType, pb.DType] = {dtype: code for code, dtype in DTYPES.items()}  # type: ignore[misc]
INTEGERS = (dtypes.INT32, dtypes.INT64)


class PayloadWriter:
    """Collects arrays without copying them: they must stay unchanged until they are sent."""

    def __init__(self) -> None:
        self._parts: list[Buffer] = []
        self.size = 0

    def add(self, field: pb.Array, array: Array) -> None:
        """Append `array`, and describe it in `field`."""
        field.dtype = CODES[array.dtype]
        field.offset = self.size
        field.shape.extend(array.shape)
        self._parts.append(array if array.flags.c_contiguous else np.ascontiguousarray(array))
        if gap := -array.nbytes % ALIGNMENT:
            self._parts.append(bytes(gap))
        self.size += array.nbytes + gap

    def add_bytes(self, data: Array) -> int:
        """Append bytes that several fields will describe, and return where they start."""
        start = self.size
        self.add(pb.Array(), data)
        return start

    @classmethod
    def of(cls, payload: memoryview) -> "PayloadWriter":
        """For bytes that are a whole payload already. They are not padded."""
        writer = cls()
        writer._parts = [payload]
        writer.size = len(payload)
        return writer

    def messages(self, message: Envelope, announced: bool = True) -> list[Buffers]:
        """The serialized messages that carry `message` and this payload on a stream.

        A payload of several messages is `announced` by one that has none of it. A shard reads only
        that one until it has memory for the rest.
        """
        if self.size <= FRAME_BYTES:
            return [framed(self._parts, self.size, message.SerializeToString())]
        message.payload_size = self.size
        rest = Buffers(self._parts.copy(), self.size)
        first = 0 if announced else PIECE_BYTES
        messages = [framed(rest.take(first), first, message.SerializeToString())]
        while size := min(rest.size, PIECE_BYTES):
            messages.append(framed(rest.take(size), size, b""))
        return messages

    def frames(self, message: Envelope) -> Iterator[bytes]:
        """The messages of an answer, each copied into one piece when its turn comes."""
        return map(Buffers.joined, self.messages(message, announced=False))

    def whole(self, message: Envelope) -> bytes:
        """As one serialized message, whatever the size."""
        return framed(self._parts, self.size, message.SerializeToString()).joined()


def describe_array(field: pb.Array, dtype: DType, shape: tuple[int, ...], offset: int) -> None:
    """Point `field` into bytes from `PayloadWriter.add_bytes`."""
    field.dtype = CODES[dtype]
    field.offset = offset
    field.shape.extend(shape)


class PayloadReader:
    """Hands out arrays as views of a payload, having checked what describes them."""

    def __init__(self, payload: memoryview, limit: int = 2**63) -> None:
        self._payload = payload
        self._limit = limit
        # Bytes handed out. Arrays may overlap, so the payload's size does not bound their total.
        self._taken = 0

    def owned(self, array: Array) -> Array:
        """An array from `take`, copied if it is read-only or would pin a much larger payload."""
        if array.flags.writeable and 2 * array.nbytes > len(self._payload):
            return array
        return array.copy()

    def take(
        self,
        name: str,
        field: pb.Array,
        allowed: Collection[DType],
        shape: tuple[int | None, ...] | None = None,
    ) -> Array:
        """A view of the array that `field` describes. In `shape`, `None` stands for any length."""
        dtype = DTYPES.get(field.dtype)
        found = tuple(field.shape[:])
        offset = field.offset
        if dtype is None or dtype not in allowed:
            has = "is missing or has no known type" if dtype is None else f"has type {dtype}"
            raise InvalidArgument(f"{name} {has}, but must be {' or '.join(map(str, allowed))}")
        if found != shape and not _fits(found, shape):
            wanted = "a shape that an array can have" if shape is None else _shape_text(shape)
            raise InvalidArgument(f"{name} has shape {found[:8]}, but must have {wanted}")
        size = math.prod(found) * dtype.itemsize
        if offset % 8 or offset + size > len(self._payload):
            raise InvalidArgument(
                f"{name} takes {size} bytes from offset {offset}, but offsets must be multiples "
                f"of 8, and the payload has {len(self._payload)} bytes"
            )
        self._taken += size
        if self._taken > self._limit:
            check_call_bytes("the request's arrays", self._taken, self._limit)
        try:
            return np.ndarray(found, dtype, self._payload, offset)
        except ValueError:  # No elements, and an absurd length along another axis.
            raise InvalidArgument(f"{name} has shape {found}, which is too large") from None


def _fits(found: tuple[int, ...], shape: tuple[int | None, ...] | None) -> bool:
    if shape is None:
        return len(found) <= MAX_ARRAY_DIMENSIONS
    if shape == (None,):
        return len(found) == 1
    return len(found) == len(shape) and all(
        b in (None, a) for a, b in zip(found, shape, strict=True)
    )


def _shape_text(shape: tuple[int | None, ...]) -> str:
    return f"shape ({', '.join('any' if length is None else str(length) for length in shape)})"
