"""Framing, payloads and the codecs behind them, in this process.

Framing must read exactly what protobuf reads. A codec must refuse, or return arrays that a kernel
can trust: kernels check no bounds.
"""

import contextlib

import numpy as np
from google.protobuf.message import DecodeError

import embank
from embank_kernels.cpu.batched.blocks import term_of
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.types import RowFormat, Terms
from embank_protos.codecs import batches, chunks, gradients, modes, specs, usage
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import assemble, framed, parse
from embank_protos.wire.payload import PayloadReader
from tests.fuzz.mutations import mutate_bytes, mutate_call
from tests.fuzz.valid_requests import Requests
from tests.fuzz.verdicts import refusal

_MOST_BYTES = 1 << 20  # As --max-call-bytes.


def _try(choices):
    requests = Requests(choices, first_id=1)
    builders = (requests.queries, requests.batch, requests.push, requests.push_batch)
    call = choices.pick((*builders, requests.write, requests.restore, requests.create))()
    payload = call.payload
    for _ in range(choices.pick((1, 1, 0, 2, 3))):
        payload = mutate_call(choices, call.request, payload)
    frames = _frames(choices, call.request, payload)
    if choices.one_in(4):
        at = choices.below(len(frames))
        size = choices.pick((len(frames[at]), 16))  # Often within the head.
        frames[at] = mutate_bytes(choices, frames[at][:size]) + frames[at][size:]
    request, payload = _read(type(call.request), frames)
    specs_by_id = requests.specs

    def spec_of(id):
        return specs_by_id.get(id, specs_by_id[1])

    decode = _decode_lookup if isinstance(request, pb.LookupRequest) else _decode_change
    decode(request, PayloadReader(payload, _MOST_BYTES), spec_of)


def _frames(choices, request, payload):
    """With the aligned head or without it, in one message or in several."""
    cuts = sorted(choices.below(len(payload) + 1) for _ in range(choices.pick((0, 0, 1, 3))))
    if cuts and not request.payload_size:
        request.payload_size = len(payload)
    fields = request.SerializeToString(deterministic=True)
    frames = []
    for start, stop in zip([0, *cuts], [*cuts, len(payload)], strict=True):
        piece = payload[start:stop]
        if choices.one_in(3):
            frames.append(fields + type(request)(payload=piece).SerializeToString())
        else:
            frames.append(framed([piece], len(piece), fields).joined())
        fields = b""
    return frames


def _read(kind, frames):
    expected = [_as_protobuf_reads(kind, frame) for frame in frames]
    try:
        request, first = parse(kind, frames[0])
    except embank.Error:
        assert expected[0] is None, "valid protobuf was refused"
        raise
    assert expected[0] is not None, "invalid protobuf was read"
    fields, piece = expected[0]
    # A second, empty payload would replace the first, but no encoder writes an empty one.
    assert piece in (first, b"")
    request.ClearField("padding")
    assert request.SerializeToString(deterministic=True) == fields
    if request.payload_size > _MOST_BYTES:
        raise embank.ResourceExhausted("its caller checks this before `assemble`")
    rest = iter(frames[1:])
    payload = assemble(request, first, lambda: next(rest, b""))
    assert len(payload) == (request.payload_size or len(first))
    later = b"".join(piece for _, piece in filter(None, expected[1:]))
    assert (bytes(first) + later).startswith(payload) or not all(expected) or not later
    return request, payload


def _as_protobuf_reads(kind, frame):
    """The other fields and the payload, or `None` for an invalid message."""
    try:
        message = kind.FromString(frame)
    except DecodeError:
        return None
    payload = message.payload
    message.ClearField("payload")
    message.ClearField("padding")
    return message.SerializeToString(deterministic=True), payload


def _decode_lookup(request, reader, spec_of):
    for query in request.queries:
        if query.HasField("bags"):
            spec = spec_of(query.table)
            _check_bags(*gradients.decode_bags(query.bags, reader, spec), spec.rows)
    if request.HasField("batch"):
        _decode_batch(request.batch, reader, spec_of, line_count=4)


def _decode_change(request, reader, spec_of):
    for gradient in request.push.gradients:
        spec = spec_of(gradient.table)
        _check_term(gradients.decode_term(gradient, reader, spec), spec.dim, spec.rows)
    if request.HasField("push_batch"):
        batch, formats = _decode_batch(request.push_batch.batch, reader, spec_of, line_count=6)
        blocks = batches.decode_blocks(request.push_batch.blocks, reader, batch.layout)
        terms = Terms(batch.spans, blocks, batch.weights)
        batches.check_terms(terms, formats, str)
        for span, row in enumerate(formats.rows):
            _check_term(term_of(terms, formats, span), row.dim, None)
    if request.HasField("write"):
        spec = spec_of(request.write.table)
        chunk = chunks.decode_chunk(request.write.rows, reader, spec)
        chunks.check_values(chunk, spec)
        for array in (chunk.values, *chunk.slots.values()):
            assert array is None or (len(array) == len(chunk.ids) and np.isfinite(array).all())
    if request.restore.HasField("waiting"):
        waiting = usage.decode_waiting(request.restore.waiting, reader)
        usage.check_waiting(waiting, spec_of(request.restore.table))
        assert waiting.pushes.shape == waiting.ids.shape
    if request.HasField("create_table"):
        mode = modes.decode_mode(request.create_table.mode)
        assert modes.decode_mode(modes.encode_mode(mode)) == mode
        spec = specs.decode_spec(request.create_table.spec)
        assert not specs.differences(spec, specs.decode_spec(specs.encode_spec(spec)))


def _decode_batch(message, reader, spec_of, line_count):
    lines = batches.decode_lines(message, reader, line_count)
    tables = [spec_of(id) for id in lines[0].tolist()]
    formats = Formats([RowFormat(spec.dtype, spec.dim) for spec in tables])
    batch = batches.decode_batch(message, reader, lines, formats, str, _MOST_BYTES)
    spans = batch.spans
    _check_bags(spans.ids, spans.offsets, None)
    assert np.diff(spans.first_bags).tolist() == lines[2].tolist()
    assert np.diff(spans.offsets[spans.first_bags]).tolist() == lines[3].tolist()
    return batch, formats


def _check_bags(ids, offsets, rows):
    assert ids.dtype == offsets.dtype == np.int64
    assert offsets[0] == 0
    assert offsets[-1] == len(ids)
    assert (offsets[1:] >= offsets[:-1]).all()
    assert rows is None or ((ids >= 0) & (ids < rows)).all()


def _check_term(term, dim, rows):
    _check_bags(term.ids, term.offsets, rows)
    assert term.values.shape == (len(term.offsets) - 1, dim)
    assert np.isfinite(term.values).all()
    if term.weights is not None:
        assert term.weights.shape == term.ids.shape
        assert np.isfinite(term.weights).all()
    if term.winners is not None:
        for bag, winners in enumerate(term.winners.tolist()):
            assert set(winners) <= {-1, -2, *range(*term.offsets[bag : bag + 2])}


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    def run(choices):
        try:
            _try(choices)
        except embank.Error as error:
            outcomes[refusal(error)] += 1
        else:
            outcomes["OK"] += 1

    yield run
