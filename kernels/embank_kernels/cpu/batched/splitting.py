"""Spans split by the shard that owns each id, and their blocks split and merged to match."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.cpu import routing, rows
from embank_kernels.cpu.addresses import kernel_table
from embank_kernels.cpu.batched.arguments import BlocksIn, SpansIn
from embank_kernels.cpu.batched.blocks import empty_blocks, lay_out
from embank_kernels.cpu.batched.formats import Formats, SizesIn
from embank_kernels.cpu.batched.reading import UNUSED
from embank_kernels.dtypes import FLOAT32, FLOAT64, INT64, UINT64, Array, DType
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.compile import kernel, linear_kernel
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.values import Value, select
from embank_kernels.offsets import running_totals
from embank_kernels.types import NO_ENTRY, BlockLayout, Blocks, RowFormat, SpanKind, Spans


class Placements:
    """For each span, the shards that hold its table. It is made once, and serves many batches."""

    def __init__(self, holders: Sequence[Sequence[int]]) -> None:
        kinds = dict.fromkeys(holders)
        starts = dict(
            zip(kinds, running_totals([len(own) for own in kinds]).tolist(), strict=False)
        )
        self.counts = np.array([len(own) for own in holders], INT64)
        self.holders = np.array([shard for own in kinds for shard in own], INT64)
        self.starts = np.array([starts[own] for own in holders], INT64)  # into `holders`
        self.shard_count = int(self.holders.max(initial=0)) + 1
        self.only_shard = int(self.holders[0]) if len(self.holders) == 1 else None
        self.kernels = kernel_table(
            routing.shards_kernel(n) if n > 1 else None for n in self.counts.tolist()
        )


class SpanPart(NamedTuple):
    """One shard's entries, in their order, in just the bags that have any."""

    shard: int
    spans: Spans
    entries: Array | None  # Their numbers in the whole batch. `None` stands for the whole batch.
    bag_numbers: Array | None

    def of_entries(self, array: Array | None) -> Array | None:
        return array if array is None or self.entries is None else array[self.entries]


def split(spans: Spans, placements: Placements) -> list[SpanPart]:
    """A part for each shard that owns any of the ids."""
    if not len(spans.ids):
        return []
    if placements.only_shard is not None:
        return [SpanPart(placements.only_shard, spans, None, None)]
    count = len(placements.counts)
    shards = placements.shard_count
    owners = np.empty(len(spans.ids), INT64)
    sizes = np.zeros(shards, INT64)
    where = (placements.starts, placements.holders, placements.kernels)
    _find_owners()(count, *spans, *where, owners, sizes)
    # Each shard has a stretch of each output, one place longer than its entries for the offsets.
    starts = running_totals(sizes + 1)
    ids, entries, offsets, bag_numbers = np.empty((4, starts[-1]), INT64)
    firsts = np.empty((shards, 2, count + 1), INT64)
    cursors = np.empty((shards, 2), INT64)
    outputs = (ids, entries, offsets, bag_numbers, firsts)
    _place()(count, *spans, owners, shards, starts, cursors, *outputs)
    parts = []
    for shard, (start, (bags, size)) in enumerate(
        zip(starts.tolist(), firsts[:, :, -1].tolist(), strict=False)
    ):
        if size:
            own = slice(start, start + size)
            ends = offsets[start : start + bags + 1]
            numbers = bag_numbers[start + 1 : start + bags + 1]
            own_spans = Spans(ids[own], ends, firsts[shard, 0], firsts[shard, 1])
            parts.append(SpanPart(shard, own_spans, entries[own], numbers))
    return parts


@linear_kernel
def _find_owners(k: Builder) -> None:
    count = k.integer()
    spans = SpansIn(k)
    starts, holders, kernels, owners, sizes = (k.array(INT64) for _ in range(5))
    for span in k.range(count):
        first = spans.first_entries[span]
        size = spans.entries(span)
        with k.when(kernels[span].equals(0)):
            k.clear(owners + first, size * INT64.itemsize)
        with k.when(~kernels[span].equals(0)):
            k.call(kernels[span], spans.ids + first, size, owners + first)
        own = holders + starts[span]
        for entry in k.range(first, first + size):
            owners[entry] = shard = own[owners[entry]]
            sizes[shard] += 1


@linear_kernel
def _place(k: Builder) -> None:
    count = k.integer()
    spans = SpansIn(k)
    owners = k.array(INT64)
    shards = k.integer()
    starts = k.array(INT64)
    cursors = k.array(INT64)
    ids, entries, offsets, bag_numbers, firsts = (k.array(INT64) for _ in range(5))

    # For each shard, `cursors` has the place of its latest bag, and that of its next entry.
    def note_progress(span: Value) -> None:
        for shard in k.range(shards):
            for line in range(2):
                done = cursors[2 * shard + line] - starts[shard]
                firsts[(2 * shard + line) * (count + 1) + span] = done

    for shard in k.range(shards):
        start = starts[shard]
        cursors[2 * shard], cursors[2 * shard + 1] = start, start
        bag_numbers[start], offsets[start] = -1, 0
    for span in k.range(count):
        note_progress(span)
        for bag in k.range(spans.first_bags[span], spans.first_bags[span + 1]):
            for entry in k.range(spans.offsets[bag], spans.offsets[bag + 1]):
                shard = owners[entry]
                slot = cursors[2 * shard]
                at = cursors[2 * shard + 1]
                slot += (~bag_numbers[slot].equals(bag)).to(INT64)
                ids[at], entries[at] = spans.ids[entry], entry
                bag_numbers[slot], offsets[slot] = bag, at + 1 - starts[shard]
                cursors[2 * shard], cursors[2 * shard + 1] = slot, at + 1
    note_progress(count)


class _PartIn:
    """The arguments that the kernels below share: the whole batch's blocks, and one part's."""

    def __init__(self, k: Builder) -> None:
        self.count = k.integer()
        self.sizes = SizesIn(k)
        self.whole = SpansIn(k)
        self.whole_blocks = BlocksIn(k, self.count)
        self.part = SpansIn(k)
        self.part_blocks = BlocksIn(k, self.count)
        self.entries = k.array(INT64)
        self.bag_numbers = k.array(INT64)

    def copying(self, span: Value, by_entry: bool) -> tuple[Pointer | Value, ...]:
        """The arguments of `copy_rows` and `add_rows`, for a row an entry or a row a bag."""
        own = self.part.first_bags
        whole = self.whole.first_bags
        size = self.sizes.real_bytes(span)
        numbers = self.bag_numbers
        if by_entry:
            own = self.part.first_entries
            whole = self.whole.first_entries
            size = self.sizes.stored_bytes(span)
            numbers = self.entries
        packed = self.part_blocks.values(span).address - own[span] * size
        base = self.whole_blocks.values(span).address - whole[span] * size
        return own[span], own[span + 1], packed, base, size, numbers, own[span + 1]


def part_of_blocks(
    formats: Formats, kinds: Array, spans: Spans, blocks: Blocks, part: SpanPart
) -> Blocks:
    """A shard's share of a gradient."""
    if part.entries is None:
        return blocks
    out = empty_blocks(lay_out(formats, kinds, *part.spans[2:]))
    places = np.empty(len(spans.ids) if len(out.winners) else 0, INT64)
    shared = (len(kinds), formats.sizes, *spans, *blocks, *part.spans, *out, *part[2:])
    _take_part()(*shared, formats.kernels(_gatherer), places)
    return out


def _gatherer(row: RowFormat) -> Kernel:
    return rows.copy_rows(row.real_bytes, False)


@kernel
def _take_part(k: Builder) -> None:
    given = _PartIn(k)
    gatherers = k.array(INT64)
    places = k.array(INT64)
    part = given.part
    whole = given.whole
    for span in k.range(given.count):
        k.call(gatherers[span], *given.copying(span, by_entry=False))
        with k.when(given.part_blocks.has_winners(span)):
            first = part.first_entries[span]
            size = part.entries(span)
            dim = given.sizes.dim(span)
            own = given.entries + first
            origin = whole.first_entries[span]
            # `places` is unset for other shards' entries, so trust one only if it maps back.
            for number in k.range(size):
                places[own[number]] = number
            for bag in k.range(part.bags(span)):
                number = given.bag_numbers[part.first_bags[span] + bag] - whole.first_bags[span]
                for column in k.range(dim):
                    winner = k.variable(given.whole_blocks.winners(span)[number * dim + column])
                    with k.when(winner.value >= 0):
                        entry = winner.value + origin
                        place = select(places[entry].to(UINT64) < size.to(UINT64), places[entry], 0)
                        winner.value = select(own[place].equals(entry), place, NO_ENTRY)
                    given.part_blocks.winners(span)[bag * dim + column] = winner.value


def merge(
    formats: Formats,
    kinds: Array,
    spans: Spans,
    layout: BlockLayout,
    total: Blocks,
    part: SpanPart,
    blocks: Blocks,
) -> None:
    """Add a shard's results to `total`, which has this layout and starts as `zero_blocks`."""
    scatterers = formats.kernels(_scatterer) if layout.kinds >> SpanKind.ROWS & 1 else UNUSED
    adders = formats.kernels(_adder) if layout.kinds >> SpanKind.SUM & 1 else UNUSED
    shared = (len(kinds), formats.sizes, *spans, *total, *part.spans, *blocks, *part[2:])
    _merge()(*shared, kinds, scatterers, adders)


def _scatterer(row: RowFormat) -> Kernel:
    return rows.copy_rows(row.stored_bytes, True)


def _adder(row: RowFormat) -> Kernel:
    return rows.add_rows(row.real, row.dim)


@kernel
def _merge(k: Builder) -> None:
    given = _PartIn(k)
    kinds = k.array(INT64)
    scatterers = k.array(INT64)
    adders = k.array(INT64)
    for span in k.range(given.count):
        with k.when(kinds[span].equals(SpanKind.ROWS)):
            k.call(scatterers[span], *given.copying(span, by_entry=True))
        with k.when(kinds[span].equals(SpanKind.SUM)):
            k.call(adders[span], *given.copying(span, by_entry=False))
        for real in (FLOAT32, FLOAT64):
            with k.when(kinds[span].equals(SpanKind.MAX) & given.sizes.is_of(span, real)):
                _merge_maxima(k, given, span, real)


def _merge_maxima(k: Builder, given: _PartIn, span: Value, real: DType) -> None:
    """Of equal values, the earliest entry wins."""
    part = given.part
    whole = given.whole
    dim = given.sizes.dim(span)
    own = given.entries + part.first_entries[span]
    size = part.entries(span).to(UINT64)
    values = given.part_blocks.values(span).view(real)
    winners = given.part_blocks.winners(span)
    for bag in k.range(part.bags(span)):
        number = given.bag_numbers[part.first_bags[span] + bag] - whole.first_bags[span]
        best = given.whole_blocks.values(span).view(real) + number * dim
        leaders = given.whole_blocks.winners(span) + number * dim
        for column in k.range(dim):
            value, winner = values[bag * dim + column], winners[bag * dim + column]
            entry = own[select(winner.to(UINT64) < size, winner, 0)] - whole.first_entries[span]
            old = best[column]
            leader = leaders[column]
            wins = (leader < 0) | (value > old) | (value.equals(old) & (entry < leader))
            best[column], leaders[column] = select(wins, value, old), select(wins, entry, leader)
