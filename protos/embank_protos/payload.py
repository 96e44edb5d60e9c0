"""Arrays in one aligned payload, and messages around it, copied as rarely as gRPC allows."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Protocol, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from embank_kernels import dtypes
from embank_kernels.dtypes import UINT8, Array, DType
from embank_kernels.errors import InvalidArgument
from embank_protos.buffers import Buffer, Buffers
from embank_protos.limits import FRAME_BYTES, MAX_ARRAY_DIMENSIONS, check_call_bytes
from embank_protos.v1 import arrays_pb2 as pb

DTYPES: dict[int, DType] = {
    pb.D_TYPE_FLOAT32: dtypes.FLOAT32,
    pb.D_TYPE_FLOAT64: dtypes.FLOAT64,
    pb.D_TYPE_FLOAT16: dtypes.FLOAT16,
    pb.D_TYPE_BFLOAT16: dtypes.BFLOAT16,
    pb.D_TYPE_INT32: dtypes.INT32,
    pb.D_TYPE_INT64: dtypes.INT64,
    pb.D_TYPE_UINT8: dtypes.UINT8,
}
CODES: dict[DType, pb.DType] = {dtype: code for code, dtype in DTYPES.items()}  # type: ignore[misc]
INTEGERS = (dtypes.INT32, dtypes.INT64)

ALIGNMENT = 16
_PADDING_TAG, _PAYLOAD_TAG = 0x0A, 0x12  # Fields 1 and 2, of bytes.
_NOTHING = memoryview(b"")


class Envelope(Protocol):
    """A request or response of a stream."""

    payload: bytes
    payload_size: int

    def SerializeToString(self) -> bytes: ...

    def ParseFromString(self, serialized: bytes, /) -> int: ...

    def ClearField(self, field_name: str, /) -> None: ...


E = TypeVar("E", bound=Envelope)


class PayloadWriter:
    """Collects arrays without copying them: they must stay unchanged until they are sent."""

    def __init__(self) -> None:
        self._parts: list[Buffer] = []
        self.size = 0

    def add(self, field: pb.Array, array: Array) -> None:
        """Append `array`, and describe it in `field`."""
        field.dtype, field.offset = CODES[array.dtype], self.size
        field.shape.extend(array.shape)
        self._parts.append(array if array.flags.c_contiguous else np.ascontiguousarray(array))
        if gap := -array.nbytes % ALIGNMENT:
            self._parts.append(bytes(gap))
        self.size += array.nbytes + gap

    def messages(self, message: Envelope) -> list[Buffers]:
        """The serialized messages that carry `message` and this payload on a stream."""
        if self.size <= FRAME_BYTES:
            return [_framed(self._parts, self.size, message.SerializeToString())]
        message.payload_size = self.size
        rest, fields, messages = (
            Buffers(self._parts.copy(), self.size),
            message.SerializeToString(),
            [],
        )
        while size := min(rest.size, FRAME_BYTES):
            messages.append(_framed(rest.take(size), size, fields))
            fields = b""
        return messages

    def frames(self, message: Envelope) -> Iterator[bytes]:
        """As `messages`, each copied into one piece when its turn comes."""
        return map(Buffers.joined, self.messages(message))

    def whole(self, message: Envelope) -> bytes:
        """As one serialized message, whatever the size."""
        return _framed(self._parts, self.size, message.SerializeToString()).joined()


def _framed(parts: list[Buffer], size: int, fields: bytes) -> Buffers:
    """Valid protobuf that starts with the padding and the payload, so that it starts aligned."""
    if not size:
        return Buffers([fields], len(fields))
    return Buffers([_head(size), *parts, fields], ALIGNMENT + size + len(fields))


@functools.lru_cache(maxsize=256)
def _head(size: int) -> bytes:
    length = varint(size)
    padding = ALIGNMENT - 3 - len(length)
    return b"%c%c%b%c%b" % (_PADDING_TAG, padding, bytes(padding), _PAYLOAD_TAG, length)


@functools.lru_cache(maxsize=256)
def _size_in(head: bytes) -> int:
    """The reverse of `_head`, or -1 for what that does not make."""
    if len(head) < ALIGNMENT or head[0] != _PADDING_TAG:
        return -1
    size = 0
    for byte in reversed(head[3 + head[1] :]):
        size = size << 7 | byte & 0x7F
    return size if size < 2**32 and head == _head(size) else -1


def varint(number: int) -> bytes:
    """Seven bits a byte, the lowest first."""
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def parse(kind: type[E], frame: bytes | memoryview) -> tuple[E, memoryview]:
    """A message without its payload, and that payload. One from `PayloadWriter` is not copied."""
    message, payload, fields = kind(), _NOTHING, frame
    if 0 <= (size := _size_in(bytes(frame[:ALIGNMENT]))) <= len(frame) - ALIGNMENT:
        payload, fields = memoryview(frame)[ALIGNMENT : ALIGNMENT + size], frame[ALIGNMENT + size :]
    try:
        message.ParseFromString(bytes(fields))
    except DecodeError:
        raise InvalidArgument(f"the message is not a valid {kind.__name__}") from None
    if ordinary := message.payload:
        message.ClearField("payload")
        payload = memoryview(ordinary)
    return message, payload


def assemble(
    message: Envelope, start: memoryview, next_frame: Callable[[], bytes | memoryview]
) -> memoryview:
    """The whole payload that `start` begins. The caller has approved of `payload_size`."""
    size = message.payload_size
    if size in (0, len(start)):
        return start
    whole, filled, piece = np.empty(size, UINT8).data, 0, start
    while filled + len(piece) <= size:
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == size:
            return whole
        piece = parse(type(message), next_frame())[1]
        if not piece:
            break
    raise InvalidArgument(
        f"payload_size is {size}, but the payload has {filled + len(piece)} bytes"
    )


class PayloadReader:
    """Hands out arrays as views of a payload, having checked what describes them."""

    def __init__(self, payload: memoryview, limit: int = 2**63) -> None:
        self._payload, self._limit = payload, limit
        self._taken = 0  # Arrays may overlap, so they could describe far more than the payload.

    def owned(self, array: Array) -> Array:
        """An array from `take`, fit to be a caller's: writable, and keeping little else alive."""
        return (
            array
            if array.flags.writeable and 2 * array.nbytes > len(self._payload)
            else array.copy()
        )

    def take(
        self,
        name: str,
        field: pb.Array,
        allowed: Collection[DType],
        shape: tuple[int | None, ...] | None = None,
    ) -> Array:
        """In `shape`, `None` stands for any length."""
        dtype, found, offset = DTYPES.get(field.dtype), tuple(field.shape), field.offset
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
