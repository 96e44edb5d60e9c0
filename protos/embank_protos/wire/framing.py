"""Messages around a payload, written and read so that the payload is not copied.

Protobuf copies a bytes field when it serializes and again when it parses, and leaves it at any
alignment. But it accepts fields in any order, so this file writes the first two by hand:

    | field 1: padding | field 2: tag, length | the payload | all other fields |
    |<-------------- 16 bytes --------------->|

The padding makes the head 16 bytes whatever the payload's length. `parse` recognises such a head,
takes the payload as a view, and gives protobuf only the rest.

Invariant: what is written is valid protobuf, and any valid protobuf is read. A client made from the
.proto files alone works, at the cost of the copies.

A payload too large for one message goes in several. The first has the other fields and the total,
`payload_size`. The rest have only payload, and `assemble` copies them all into one buffer.
"""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from embank_kernels.dtypes import UINT8
from embank_kernels.errors import InvalidArgument, ResourceExhausted
from embank_protos.wire.buffers import Buffer, Buffers

ALIGNMENT = 16
_PADDING_TAG, _PAYLOAD_TAG = 0x0A, 0x12  # Fields 1 and 2, of bytes.
_FIXED_BYTES = 3  # In a head: the two tags, and the padding's length.
_NOTHING = memoryview(b"")


class Envelope(Protocol):
    """A request or response of a stream."""

    payload: bytes
    payload_size: int

    def SerializeToString(self) -> bytes: ...

    def ParseFromString(self, serialized: bytes, /) -> int: ...

    def ClearField(self, field_name: str, /) -> None: ...


E = TypeVar("E", bound=Envelope)


def framed(parts: list[Buffer], size: int, fields: bytes) -> Buffers:
    """Valid protobuf that starts with the padding and the payload, so that it starts aligned."""
    if not size:
        return Buffers([fields], len(fields))
    return Buffers([_head(size), *parts, fields], ALIGNMENT + size + len(fields))


@functools.lru_cache(maxsize=256)
def _head(size: int) -> bytes:
    length = varint(size)
    padding = ALIGNMENT - _FIXED_BYTES - len(length)
    return b"%c%c%b%c%b" % (_PADDING_TAG, padding, bytes(padding), _PAYLOAD_TAG, length)


@functools.lru_cache(maxsize=256)
def _size_in(head: bytes) -> int:
    """The payload size in a head that `_head` wrote, or -1 for any other bytes."""
    if len(head) < ALIGNMENT or head[0] != _PADDING_TAG:
        return -1
    size = 0
    padding = head[1]
    for byte in reversed(head[_FIXED_BYTES + padding :]):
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
    message = kind()
    payload = _NOTHING
    fields = frame
    size = _size_in(bytes(frame[:ALIGNMENT]))
    if 0 <= size <= len(frame) - ALIGNMENT:
        payload = memoryview(frame)[ALIGNMENT : ALIGNMENT + size]
        fields = frame[ALIGNMENT + size :]
    try:
        message.ParseFromString(bytes(fields))
    except DecodeError:
        raise InvalidArgument(f"the message is not a valid {kind.__name__}") from None
    if ordinary := message.payload:  # Another encoder wrote it, without the aligned head.
        message.ClearField("payload")
        payload = memoryview(ordinary)
    return message, payload


def assemble(
    message: Envelope, start: memoryview, next_frame: Callable[[], bytes | memoryview]
) -> memoryview:
    """The whole payload that `start` begins. A shard has checked `payload_size`."""
    size = message.payload_size
    if size in (0, len(start)):
        return start
    whole = _NOTHING
    filled = len(start)
    piece = _NOTHING
    while filled < size and (piece := parse(type(message), next_frame())[1]):
        if filled + len(piece) > size:
            break
        if not whole:  # Only now, so that one damaged message takes no memory.
            whole = _buffer_of(size)
            whole[:filled] = start
        whole[filled : filled + len(piece)] = piece
        filled += len(piece)
        if filled == size:
            return whole
    raise InvalidArgument(
        f"payload_size is {size}, but the payload has {filled + len(piece)} bytes"
    )


def _buffer_of(size: int) -> memoryview:
    try:
        return np.empty(size, UINT8).data
    except (MemoryError, ValueError):
        raise ResourceExhausted(f"there is no memory for a payload of {size} bytes") from None
