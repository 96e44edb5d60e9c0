"""Putting spans together: from one table's arrays at a time, or from other batches."""

from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.batched.arguments import BlocksIn, SpansIn
from embank_kernels.cpu.batched.blocks import empty_blocks, lay_out
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.dtypes import INT32, INT64, UINT8, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.jit.values import select
from embank_kernels.offsets import running_totals
from embank_kernels.types import EVERY_ENTRY, Blocks, SpanKind, Spans, Term, Terms

_NO_IDS = np.empty(0, INT64)


def spans_of(ids: Sequence[Array], offsets: Sequence[Array]) -> Spans:
    """A span for each pair of ids and offsets."""
    if len(ids) == 1:
        bags = np.array((0, len(offsets[0]) - 1))
        return Spans(ids[0], offsets[0], bags, np.array((0, len(ids[0]))))
    first_entries = running_totals([len(own) for own in ids])
    first_bags = running_totals([len(own) - 1 for own in offsets])
    joined = np.concatenate([*[own[:-1] for own in offsets], first_entries[-1:]])
    joined[:-1] += first_entries[:-1].repeat(np.diff(first_bags))
    return Spans(np.concatenate([_NO_IDS, *ids]), joined, first_bags, first_entries)


def first_spans(spans: Spans, count: int) -> Spans:
    """The first so many spans, as views."""
    ids, offsets, first_bags, first_entries = spans
    if count == len(first_bags) - 1:
        return spans
    ids = ids[: first_entries[count]]
    offsets = offsets[: first_bags[count] + 1]
    return Spans(ids, offsets, first_bags[: count + 1], first_entries[: count + 1])


def weights_of(weights: Sequence[Array | None], first_entries: Array) -> Array | None:
    """The spans' weights end to end, with ones for a span that has none, unless none has any."""
    given = [(span, own) for span, own in enumerate(weights) if own is not None]
    if not given or len(weights) == 1:
        return given[0][1] if given else None
    joined = np.ones(first_entries[-1], np.result_type(*{own.dtype for _, own in given}))
    for span, own in given:
        joined[first_entries[span] : first_entries[span + 1]] = own
    return joined


def terms_of(terms: Sequence[Term], formats: Formats, spans: Spans | None = None) -> Terms:
    """A span for each term. `spans` saves work, if the caller has them already."""
    if spans is None:
        spans = spans_of([term.ids for term in terms], [term.offsets for term in terms])
    kinds = np.array([SpanKind.SUM if t.winners is None else SpanKind.MAX for t in terms], INT64)
    layout = lay_out(formats, kinds, spans.first_bags, spans.first_entries)
    weights = weights_of([term.weights for term in terms], spans.first_entries)
    if len(terms) == 1 and terms[0].values.nbytes == layout.value_bytes and not layout.winner_count:
        values = terms[0].values.reshape(-1).view(UINT8)
        return Terms(spans, Blocks(values, np.empty(0, INT32), layout.places), weights)
    blocks = empty_blocks(layout)
    for term, values_at, winners_at in zip(terms, *layout.places.tolist(), strict=True):
        values = term.values
        np.ndarray(values.shape, values.dtype, blocks.values, values_at)[...] = values
        if term.winners is not None:
            blocks.winners[winners_at : winners_at + values.size] = term.winners.reshape(-1)
    return Terms(spans, blocks, weights)


def kinds_of(blocks: Blocks) -> Array:
    """The `SpanKind` of each block of a gradient."""
    return (blocks.places[1] >= 0) + np.int64(SpanKind.SUM)  # type: ignore[no-any-return]


def join(sources: Sequence[tuple[Terms, Array]], formats: Formats) -> Terms:
    """Gradients in one batch, whose spans have these formats.

    Each source comes with the span that each of its own goes to, or -1 to leave it out. What goes
    to one span lies there in the order given, which is then the order of its rows' sums.
    """
    count = len(formats.rows)
    # Each row has a spare place at its end, where what is left out is counted.
    bags, entries, winners = np.zeros((3, count + 1), INT64)
    for terms, targets in sources:
        np.add.at(bags, targets, np.diff(terms.spans.first_bags))
        np.add.at(entries, targets, np.diff(terms.spans.first_entries))
        np.add.at(winners, targets, terms.blocks.places[1] >= 0)
    first_bags, first_entries = running_totals(bags[:-1]), running_totals(entries[:-1])
    offsets = np.empty(first_bags[-1] + 1, INT64)
    offsets[-1] = first_entries[-1]
    spans = Spans(np.empty(first_entries[-1], INT64), offsets, first_bags, first_entries)
    kinds = np.where(winners[:-1], SpanKind.MAX, SpanKind.SUM)
    blocks = empty_blocks(lay_out(formats, kinds, first_bags, first_entries))
    types = {terms.weights.dtype for terms, _ in sources if terms.weights is not None}
    weights = np.ones(len(spans.ids), np.result_type(*types)) if types else None
    cursors = np.stack((first_bags[:-1], first_entries[:-1]), axis=1)
    for terms, targets in sources:
        own = _NO_IDS.view(UINT8)
        joined = own
        size = 0
        if weights is not None and terms.weights is not None:
            own = terms.weights.astype(weights.dtype, copy=False).view(UINT8)
            joined = weights.view(UINT8)
            size = weights.itemsize
        source = (len(targets), targets, *terms.spans, *terms.blocks, own)
        _append()(*source, count, formats.sizes, *spans, *blocks, joined, size, cursors)
    return Terms(spans, blocks, weights)


@kernel
def _append(k: Builder) -> None:
    count = k.integer()
    targets = k.array(INT64)
    spans = SpansIn(k)
    blocks = BlocksIn(k, count)
    weights = k.array(UINT8)
    out_count = k.integer()
    sizes = SizesIn(k)
    out_spans = SpansIn(k)
    out_blocks = BlocksIn(k, out_count)
    out_weights = k.array(UINT8)
    weight_size = k.integer()
    cursors = k.array(INT64)
    for span in k.range(count):
        target = targets[span]
        with k.when(target >= 0):
            bags = spans.bags(span)
            entries = spans.entries(span)
            origin = spans.first_entries[span]
            bag = cursors[2 * target]
            entry = cursors[2 * target + 1]
            cursors[2 * target], cursors[2 * target + 1] = bag + bags, entry + entries

            k.copy(out_spans.ids + entry, spans.ids + origin, entries * INT64.itemsize)
            own_weights = weights + origin * weight_size
            k.copy(out_weights + entry * weight_size, own_weights, entries * weight_size)
            offsets = spans.offsets + spans.first_bags[span]
            for number in k.range(bags):
                out_spans.offsets[bag + number] = offsets[number] + (entry - origin)

            row = bag - out_spans.first_bags[target]
            size = sizes.real_bytes(target)
            dim = sizes.dim(target)
            k.copy(out_blocks.values(target) + row * size, blocks.values(span), bags * size)
            with k.when(out_blocks.has_winners(target)):
                winners = out_blocks.winners(target) + row * dim
                shift = entry - out_spans.first_entries[target]
                for index in k.range(bags * dim):
                    winner = k.variable(EVERY_ENTRY)
                    with k.when(blocks.has_winners(span)):
                        winner.value = blocks.winners(span)[index]
                    winners[index] = select(winner.value < 0, winner.value, winner.value + shift)
