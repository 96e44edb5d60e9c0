"""Batches of many tables to and from protobuf. Decoding checks all but where the ids belong."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.checks import first_where
from embank_kernels.cpu.batched import packing
from embank_kernels.cpu.batched.blocks import NO_WINNERS, faulty_spans, term_of
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.cpu.batched.packing import Line, Packed
from embank_kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import BlockLayout, Blocks, SpanKind, Spans, Terms
from embank_protos.codecs.gradients import check_term, check_winners
from embank_protos.limits import MAX_QUERIES, check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter

Label = Callable[[int], str]  # How a message names the table of a span.


class DecodedBatch(NamedTuple):
    spans: Spans
    kinds: Array
    weights: Array | None
    layout: BlockLayout


def encode_batch(
    message: pb.Batch,
    payload: PayloadWriter,
    lines: Sequence[Array],
    packed: Packed,
    weights: Array | None,
) -> None:
    """Write a batch. `lines` has an int64 array for each `Line`, including `packed.counts`."""
    count = packed.counts.shape[1]
    joined = b"".join(lines)  # type: ignore[arg-type]
    payload.add(message.spans, np.ndarray((len(joined) // (8 * count), count), INT64, joined))
    payload.add(message.ids, packed.ids)
    if packed.lengths is not None:
        payload.add(message.lengths, packed.lengths)
    if weights is not None:
        payload.add(message.weights, weights)


def decode_lines(message: pb.Batch, payload: PayloadReader, count: int) -> Array:
    lines = payload.take("spans", message.spans, (INT64,))
    if lines.ndim != 2 or len(lines) != count:
        raise InvalidArgument(f"spans has shape {lines.shape}, but must have shape ({count}, any)")
    if not 0 < lines.shape[1] <= MAX_QUERIES:
        raise InvalidArgument(f"there are {lines.shape[1]} spans, but 1 to {MAX_QUERIES} may be")
    return lines


def decode_batch(
    message: pb.Batch,
    payload: PayloadReader,
    lines: Array,
    formats: Formats,
    label: Label,
    most_bytes: int,
) -> DecodedBatch:
    """Decode a batch's bags. One whose blocks would pass `most_bytes` is refused beforehand."""
    measured = packing.measure(lines, formats)
    if isinstance(measured, int):
        raise about(label(measured), _impossible_span(lines[:, measured].tolist()))
    first_bags, _, bags, entries, layout = measured
    size = layout.value_bytes + layout.winner_count * INT32.itemsize
    check_call_bytes("the batch's values", size, most_bytes)

    ids = payload.take("ids", message.ids, INTEGERS, (entries,))
    lengths = weights = None
    if message.HasField("lengths"):
        lengths = payload.take("lengths", message.lengths, (UINT8, INT32), (bags,))
    elif bags > entries:  # Or a few bytes could ask for gigabytes of offsets.
        span = int((lines[Line.BAGS] > lines[Line.ENTRIES]).argmax())
        wrong = InvalidArgument("the batch has more bags than entries, so it needs lengths")
        raise about(label(span), wrong)
    if message.HasField("weights"):
        weights = payload.take("weights", message.weights, (FLOAT32, FLOAT64), (entries,))
    spans = packing.unpack(measured, ids, lengths)
    if isinstance(spans, int):
        own = None if lengths is None else lengths[first_bags[spans] : first_bags[spans + 1]]
        raise about(label(spans), _wrong_lengths(own, *lines[[Line.BAGS, Line.ENTRIES], spans]))
    return DecodedBatch(spans, lines[Line.KIND], weights, layout)


def _impossible_span(column: list[int]) -> InvalidArgument:
    allowed = [kind for kind in SpanKind if kind >= packing.lowest_kind(len(column))]
    if column[Line.KIND] not in allowed:
        names = ", ".join(f"{kind.value} ({kind.name})" for kind in allowed)
        return InvalidArgument(f"its kind is {column[Line.KIND]}, but must be one of {names}")
    for name, value in zip(("seen_updates", "step"), column[Line.SEEN :], strict=False):
        if value < -1:
            return InvalidArgument(f"{name} is {value}, but must be -1 or more")
    return InvalidArgument(
        f"it has {column[Line.BAGS]} bags and {column[Line.ENTRIES]} entries, but neither may be "
        f"negative, and a batch has at most {packing.MOST_IN_A_BATCH} of each"
    )


def _wrong_lengths(lengths: Array | None, bags: int, entries: int) -> InvalidArgument:
    if lengths is None:
        return InvalidArgument(f"there are {entries} ids, which do not make {bags} equal bags")
    if (negative := lengths < 0).any():
        return InvalidArgument(f"{first_where('lengths', lengths, negative)}, but must be >= 0")
    return InvalidArgument(f"its lengths add up to {lengths.sum()}, but it has {entries} ids")


def encode_blocks(message: pb.Blocks, payload: PayloadWriter, blocks: Blocks) -> None:
    payload.add(message.values, blocks.values)
    if len(blocks.winners):
        payload.add(message.winners, blocks.winners)


def decode_blocks(message: pb.Blocks, payload: PayloadReader, layout: BlockLayout) -> Blocks:
    values = payload.take("values", message.values, (UINT8,), (layout.value_bytes,))
    winners = NO_WINNERS
    if layout.winner_count or message.HasField("winners"):
        winners = payload.take("winners", message.winners, (INT32,), (layout.winner_count,))
    return Blocks(values, winners, layout.places)


def check_terms(terms: Terms, formats: Formats, label: Label) -> None:
    """Refuse floats that are not finite, and winners outside their bags."""
    if (faulty := faulty_spans(terms, formats)) is None:
        return
    span = int(faulty.argmax())
    term = term_of(terms, formats, span)
    try:
        check_winners(term)
        check_term(term)
    except Error as error:
        raise about(label(span), error) from None
    raise AssertionError("a kernel found a fault that the checks do not")
