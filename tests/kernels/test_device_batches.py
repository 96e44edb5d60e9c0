"""Every device's work on many tables at once, against NumPy and its own calls for one table."""

import ctypes

import numpy as np
import pytest

from embank_kernels import optim
from embank_kernels.backends import open_device
from embank_kernels.cpu import threads
from embank_kernels.cpu.batched import grouping
from embank_kernels.cpu.batched.blocks import lay_out, term_of
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import GRADIENT, Kind
from embank_kernels.records import Field
from embank_kernels.types import EVERY_ENTRY, Blocks, Groups, RowFormat, SpanKind, Term, Terms
from tests.kernels.device_cases import (
    assert_same,
    joined,
    pooled_by_numpy,
    random_bags,
    sums_by_id,
    whole_numbers,
)

ROWS = 12
DIMS = (1, 3, 8, 48, 50, 130, 300)
FORMATS = [
    *(RowFormat(FLOAT32, dim) for dim in (*DIMS, 64)),
    *(RowFormat(FLOAT16, dim) for dim in (3, 8, 48)),
    *(RowFormat(BFLOAT16, dim) for dim in (50, 130)),
    *(RowFormat(FLOAT64, dim) for dim in (8, 300)),
]
# Widths such as 48 and 64, or 300 and 200, share a launch on a GPU, and 8 and 48 only a kernel.
RULES = [
    *((optim.RowwiseAdagrad(lr=0.5), RowFormat(FLOAT32, dim)) for dim in (*DIMS, 64, 200)),
    *((optim.Adam(lr=0.5), RowFormat(FLOAT16, dim)) for dim in (8, 48, 64)),
    *((optim.SGD(lr=0.5, momentum=0.9), RowFormat(FLOAT64, dim)) for dim in (3, 50)),
    (optim.Rprop(), RowFormat(BFLOAT16, 130)),
]

each_weight_type = pytest.mark.parametrize(
    ("seed", "weight_type"), list(enumerate([None, FLOAT32, FLOAT64])), ids=str
)


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threaded(request, device, monkeypatch):
    """The device. The CPU comes also with threads, which then share even the smallest work."""
    if request.param == 1:
        return device
    if device.name != "cpu":
        pytest.skip("only the CPU has threads")
    monkeypatch.setattr(threads, "_LEAST_WORK", 1)
    return open_device("cpu", request.param)


def shuffled(rng, items):
    return [items[number] for number in rng.permutation(len(items))]


def some_bags(rng):
    """One span's positions and bag sizes. Some spans have no bags, and some only empty ones."""
    sizes = rng.integers(0, 11, rng.choice([0, 1, 3, 7, 7])) * (rng.random() > 0.1)
    return rng.integers(0, ROWS, sizes.sum()), sizes


def barely_aligned(array):
    """A copy that starts at an odd multiple of 8 bytes, as an array in a payload may."""
    buffer = np.empty(array.nbytes + 24, UINT8)
    copy = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 16 + 8)
    copy[...] = array
    return copy


def random_weights(rng, spans, dtype):
    if dtype is None:
        return None
    return barely_aligned(rng.standard_normal(len(spans.ids)).astype(dtype))


class TestReader:
    @each_weight_type
    def test_each_block_is_its_tables_rows_sums_or_maxima(self, threaded, seed, weight_type):
        device, rng = threaded, np.random.default_rng(seed)
        cases = shuffled(rng, [(row, kind) for row in FORMATS for kind in SpanKind])
        formats, kinds = [row for row, _ in cases], np.array([kind for _, kind in cases], INT64)
        tables = [rng.standard_normal((ROWS, row.dim)).astype(row.dtype) for row in formats]
        on_device, read = device.upload(tables), device.reader(formats)
        bags = [some_bags(rng) for _ in cases]
        spans = joined(
            (device.address_of(table) + positions * row.stored_bytes, sizes)
            for table, row, (positions, sizes) in zip(on_device, formats, bags, strict=True)
        )
        weights = random_weights(rng, spans, weight_type)
        layout = lay_out(Formats(formats), kinds, spans.first_bags, spans.first_entries)
        with device.call():
            blocks = read(spans, kinds, weights, layout)

        values, winners = np.zeros(layout.value_bytes, UINT8), []
        for span, (row, kind) in enumerate(cases):
            own = None if weights is None else weights[slice(*spans.first_entries[span : span + 2])]
            block, won = pooled_by_numpy(tables[span], row.real, kind, *bags[span], own)
            np.ndarray(block.shape, block.dtype, values, layout.places[0, span])[...] = block
            winners.append(won)
        np.testing.assert_array_equal(blocks.values, values)
        assert_same(blocks.winners, np.concatenate(winners))
        assert_same(blocks.places, layout.places)

    def test_spans_without_bags_give_no_bytes(self, device):
        formats, kinds = FORMATS[:3], np.array(list(SpanKind), INT64)
        spans = joined([(np.empty(0, INT64), np.empty(0, INT64))] * 3)
        layout = lay_out(Formats(formats), kinds, spans.first_bags, spans.first_entries)
        blocks = device.reader(formats)(spans, kinds, None, layout)
        assert (blocks.values.size, blocks.winners.size) == (0, 0)


class Twins:
    """Two copies of a table: one that batches reach by its record, and one updated by itself."""

    def __init__(self, device, rng, optimizer, row):
        self.device = device
        self.row = row
        rule = trace(optimizer)
        weight, program = rng.standard_normal((ROWS, row.dim)).astype(row.real), rule.program
        arrays = [weight]
        for _, kind, first in rule.slots:
            shape = weight.shape if kind is Kind.ELEMENT else (ROWS,)
            arrays.append(np.full(shape, first, INT64 if kind is Kind.COUNTER else row.real))
        if row.dtype != row.real:
            program = program.with_served_copy()
            arrays.append(weight.astype(row.dtype))
        dtypes = [array.dtype for array in arrays]
        dtypes.insert(GRADIENT, row.real)
        self.update = device.compile_update(program, dtypes, row.dim)
        self.record = np.zeros(Field.SCALARS + program.scalars, INT64)
        self.scalars = self.record[Field.SCALARS :].view(FLOAT64)
        self.scalars[:] = rule.scalars(rule.hyperparameters)
        self.alone = device.upload([array.copy() for array in arrays])
        self.batched = device.upload(arrays)
        self.move()

    def move(self):
        """Give the batched copy new addresses, as growth does."""
        device = self.device
        self.batched = device.upload([array.copy() for array in device.download(self.batched)])
        addresses = [device.address_of(array) for array in self.batched]
        self.record[Field.OPERANDS : Field.OPERANDS + len(addresses)] = addresses

    def update_alone(self, positions, groups, term):
        device = self.device
        with device.call():
            (positions,) = device.upload([positions])
            groups, term = Groups(*device.upload(groups)), Term(*device.upload(term))
            return int(self.update(self.alone, self.scalars, positions, groups, term))

    def assert_equal(self):
        for got, expected in zip(
            *map(self.device.download, (self.batched, self.alone)), strict=True
        ):
            np.testing.assert_array_equal(got.view(UINT8), expected.view(UINT8))


class Batch:
    def __init__(self, device, rng, rules):
        self.tables = [Twins(device, rng, *rule) for rule in rules]
        self.formats = Formats([table.row for table in self.tables])
        records = np.array([table.record.ctypes.data for table in self.tables], INT64)
        self.update = device.updates([table.update for table in self.tables], records)

    def random_terms(self, rng, bags, weight_type=None):
        """About half of the spans have winners."""
        spans, kinds = joined(bags), rng.choice([SpanKind.SUM, SpanKind.MAX], len(bags))
        layout = lay_out(self.formats, kinds, spans.first_bags, spans.first_entries)
        values = barely_aligned(np.zeros(layout.value_bytes, UINT8))
        blocks = Blocks(values, np.zeros(layout.winner_count, INT32), layout.places)
        terms = Terms(spans, blocks, random_weights(rng, spans, weight_type))
        for span in range(len(bags)):
            term = term_of(terms, self.formats, span)
            term.values[...] = rng.standard_normal(term.values.shape)
            if term.winners is not None:
                starts, stops = term.offsets[:-1, None], term.offsets[1:, None]
                drawn = rng.integers(starts - 2, stops, term.winners.shape)
                term.winners[...] = np.where(drawn < starts, drawn - starts, drawn)
                term.winners[::3, ::2] = EVERY_ENTRY
        return terms

    def push(self, terms, active, left_out=()):
        """Update both copies of each table, and compare them. Returns the skipped rows."""
        groups = grouping.group(terms.spans)
        positions = np.where(np.isin(groups.ids, left_out), -1, groups.ids)
        positions[~active.repeat(np.diff(groups.first_groups))] = 1 << 60  # Not to be read.
        skipped = self.update(active, positions, groups, terms)
        expected = np.zeros(len(active), INT64)
        for span in np.flatnonzero(active):
            own = positions[slice(*groups.first_groups[span : span + 2])]
            gradient = grouping.groups_of(groups, span), term_of(terms, self.formats, span)
            expected[span] = self.tables[span].update_alone(own, *gradient)
        assert_same(skipped, expected)
        for table in self.tables:
            table.assert_equal()
        return skipped


class TestUpdates:
    @each_weight_type
    def test_each_table_gets_the_bits_of_its_own_update(self, threaded, seed, weight_type):
        rng = np.random.default_rng(seed)
        batch = Batch(threaded, rng, shuffled(rng, RULES))
        for _ in range(3):
            terms = batch.random_terms(rng, [some_bags(rng) for _ in RULES], weight_type)
            batch.push(terms, rng.random(len(RULES)) < 0.8, left_out=[2, 7])

    @each_weight_type
    def test_hot_ids_are_summed_as_in_a_table_by_itself(self, threaded, seed, weight_type):
        rng = np.random.default_rng(seed)
        group_sizes = [[3, 64], [65, 1, 200], [], [70, 4097, 64], [5000], [4096, 129], [300]]
        rules = [RULES[number] for number in (2, 6, 2, 2, 1, 1, 8)]
        batch, bags = Batch(threaded, rng, rules), []
        for sizes in group_sizes:
            positions = rng.permutation(np.arange(len(sizes)).repeat(sizes))
            bags.append((positions, rng.multinomial(len(positions), [1 / 40] * 40)))
        terms = batch.random_terms(rng, bags, weight_type)
        batch.push(terms, np.ones(len(rules), bool))
        batch.push(terms, np.arange(len(rules)) % 2 == 0)

    def test_sgd_subtracts_each_ids_summed_gradient(self, threaded):
        rng = np.random.default_rng(0)
        batch = Batch(threaded, rng, [(optim.SGD(lr=1.0), RowFormat(FLOAT32, d)) for d in (8, 48)])
        terms = batch.random_terms(rng, [some_bags(rng) for _ in range(2)], FLOAT64)
        expected = [threaded.download(table.batched)[0].copy() for table in batch.tables]
        batch.push(terms, np.ones(2, bool))
        for span, table in enumerate(batch.tables):
            ids, sums = sums_by_id(term_of(terms, batch.formats, span))
            assert len(ids)
            expected[span][ids] -= sums
            assert_same(threaded.download(table.batched)[0], expected[span])

    def test_skipped_rows_are_counted_for_their_own_span(self, threaded):
        rng = np.random.default_rng(0)
        batch = Batch(threaded, rng, [RULES[number] for number in (3, 6, 7, 3)])
        terms = batch.random_terms(rng, [(np.arange(5), np.ones(5, INT64))] * 4)
        for span, count in enumerate([1, 3, 2, 0]):
            term_of(terms, batch.formats, span).values[:count, 0] = np.inf
        terms.blocks.winners[:] = EVERY_ENTRY
        assert batch.push(terms, np.ones(4, bool)).tolist() == [1, 3, 2, 0]

    def test_addresses_and_scalars_are_read_anew_on_each_call(self, device):
        rng = np.random.default_rng(0)
        batch = Batch(device, rng, RULES[2:4])
        terms = batch.random_terms(rng, [(np.arange(5), np.array([2, 3]))] * 2)
        batch.push(terms, np.ones(2, bool))
        batch.tables[0].move()
        batch.tables[1].scalars *= 0.5
        batch.push(terms, np.ones(2, bool))

    def test_a_batch_with_no_active_span_changes_nothing(self, device):
        rng = np.random.default_rng(0)
        batch = Batch(device, rng, RULES[2:4])
        terms = batch.random_terms(rng, [(np.arange(5), np.array([2, 3]))] * 2)
        assert batch.push(terms, np.zeros(2, bool)).tolist() == [0, 0]


class TestWritePieces:
    def test_each_piece_arrives_and_nothing_else_changes(self, device):
        rng = np.random.default_rng(0)
        starts = np.array([[0, 34, 0], [100, 201, 256], [10_000, 20_002, 30_000]])
        sizes = np.array([[32, 6, 0], [12, 3, 9000], [8192, 4098, 0]])
        expected = rng.integers(0, 256, 30_000, UINT8)
        (memory,) = device.upload([expected.copy()])
        targets = starts + device.address_of(memory)
        targets[0, 2] = 0

        def write(places):
            assert places.shape == sizes.shape
            assert places[0, 2] == 0
            for place, start, size in zip(places.flat, starts.flat, sizes.flat, strict=True):
                expected[start : start + size] = piece = rng.integers(0, 256, size, UINT8)
                if size:
                    ctypes.memmove(int(place), piece.ctypes.data, int(size))

        with device.call():
            device.write_pieces(targets, sizes, write)
        np.testing.assert_array_equal(device.download([memory])[0], expected)

    @pytest.mark.parametrize("shape", [(0,), (2, 3)])
    def test_there_may_be_nothing_to_write(self, device, shape):
        given = []
        device.write_pieces(np.zeros(shape, INT64), np.zeros(shape, INT64), given.append)
        assert_same(given[0], np.zeros(shape, INT64))


@pytest.mark.parametrize("row", [FORMATS[number] for number in (1, 6, 10, 13)], ids=str)
def test_negative_positions_read_spare_rows(device, row):
    rng = np.random.default_rng(0)
    rows, spare = (whole_numbers(rng, (count, row.dim), row.dtype) for count in (ROWS, 3))
    positions, offsets = random_bags(rng, ROWS + 3, row.dim)
    positions -= 3
    queries = whole_numbers(rng, (len(offsets) - 1, row.dim), row.real)
    *bags, on_device, extra = device.upload([rows, positions, offsets, queries, spare])
    results = [device.pool(*bags, spare=extra), device.dot(*bags, on_device, extra)]
    pooled, products = device.download(results)

    both, sizes = np.concatenate([rows, spare[::-1]]), np.diff(offsets)
    assert_same(pooled, pooled_by_numpy(both, row.real, SpanKind.SUM, positions, sizes, None)[0])
    expected = (both[positions].astype(row.real) * queries.repeat(sizes, axis=0)).sum(axis=1)
    assert_same(products, expected)
