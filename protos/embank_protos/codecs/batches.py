"""Batches of many tables to and from protobuf. Decoding checks all but where the ids belong."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embank_kernels.checks import first_where
from embank_kernels.cpu.batched import packing
from embank_kernels.cpu.batched.blocks import NO_WINNERS, faulty_spans, lay_out, term_of
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.cpu.batched.packing import Packed
from embank_kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import BlockLayout, Blocks, SpanKind, Spans, Terms
from embank_protos.codecs.gradients import check_term, check_winners
from embank_protos.limits import MAX_QUERIES, check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter

Label = Callable[[int], str]  # How a message names the table of a span.


class Line(enum.IntEnum):
    """The lines of `Batch.spans`."""

    TABLE = 0
    KIND = 1
    BAGS = 2
    ENTRIES = 3
    SEEN = 4
    STEP = 5


LOOKUP_LINES, PUSH_LINES = Line.ENTRIES + 1, Line.STEP + 1


class DecodedBatch(NamedTuple):
    spans: Spans
    kinds: Array
    weights: Array | None
    layout: BlockLayout


def encode_batch(
    message: pb.Batch, payload: PayloadWriter, lines: Array, packed: Packed, weights: Array | None
) -> None:
    """`lines` is complete but for the counts, which this fills in."""
    lines[Line.BAGS : Line.ENTRIES + 1] = packed.counts
    payload.add(message.spans, lines)
    payload.add(message.ids, packed.ids)
    if packed.lengths is not None:
        payload.add(message.lengths, packed.lengths)
    if weights is not None:
        payload.add(message.weights, weights)


def decode_lines(message: pb.Batch, payload: PayloadReader, count: int) -> Array:
    lines = payload.take("spans", message.spans, (INT64,), (count, None))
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
    """Refuses one whose blocks would take over `most_bytes`, before it takes any memory."""
    kinds, counts = lines[Line.KIND], lines[Line.BAGS : Line.ENTRIES + 1]
    lowest_kind = SpanKind.ROWS if len(lines) == LOOKUP_LINES else SpanKind.SUM
    firsts = np.empty((2, len(kinds) + 1), INT64)
    if (span := packing.add_up(kinds, counts, lowest_kind, firsts)) >= 0:
        raise about(label(span), _impossible_span(lines[:, span].tolist(), lowest_kind))
    first_bags, first_entries = firsts[0], firsts[1]
    bags, entries = firsts[:, -1].tolist()
    layout = lay_out(formats, kinds, first_bags, first_entries)
    size = layout.value_bytes + layout.winner_count * INT32.itemsize
    check_call_bytes("the batch's values", size, most_bytes)

    ids = payload.take("ids", message.ids, INTEGERS, (entries,)).astype(INT64)
    lengths = weights = None
    if message.HasField("lengths"):
        lengths = payload.take("lengths", message.lengths, (UINT8, INT32), (bags,))
    elif bags > entries:  # Or a few bytes could ask for gigabytes of offsets.
        span = int((counts[0] > counts[1]).argmax())
        wrong = InvalidArgument("the batch has more bags than entries, so it needs lengths")
        raise about(label(span), wrong)
    if message.HasField("weights"):
        weights = payload.take("weights", message.weights, (FLOAT32, FLOAT64), (entries,))
    spans = Spans(ids, np.empty(bags + 1, INT64), first_bags, first_entries)
    if (span := packing.fill_offsets(spans, lengths)) >= 0:
        own = None if lengths is None else lengths[first_bags[span] : first_bags[span + 1]]
        raise about(label(span), _wrong_lengths(own, *counts[:, span].tolist()))
    return DecodedBatch(spans, kinds, weights, layout)


def _impossible_span(line: list[int], lowest_kind: SpanKind) -> InvalidArgument:
    allowed = [kind for kind in SpanKind if kind >= lowest_kind]
    if line[Line.KIND] not in allowed:
        names = ", ".join(f"{kind.value} ({kind.name})" for kind in allowed)
        return InvalidArgument(f"its kind is {line[Line.KIND]}, but must be one of {names}")
    return InvalidArgument(
        f"it has {line[Line.BAGS]} bags and {line[Line.ENTRIES]} entries, but neither may be "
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
