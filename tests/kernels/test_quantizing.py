"""Rows of int8: making them on the host, and reading them on every device."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from embank_kernels.cpu.batched.blocks import lay_out
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.dtypes import FLOAT32, INT8, INT64
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Constant, Normal, Uniform, first_values
from embank_kernels.quantizing import as_read, check_quantizable, check_quantized, quantize
from embank_kernels.types import RowFormat, SpanKind
from tests.harness.int8_model import (
    assert_within_half_a_step,
    decoded,
    random_rows,
    rows_of_every_size,
)
from tests.harness.needs import REPOSITORY
from tests.kernels.device_cases import assert_same, joined, pooled_by_numpy, random_bags, score

LARGEST = np.finfo(np.float32).max
SMALLEST = np.finfo(np.float32).smallest_subnormal
PRINT_DIGEST = """
import hashlib
from embank_kernels.quantizing import as_read, quantize
from tests.harness.int8_model import rows_of_every_size

rows = quantize(rows_of_every_size(19))
print(hashlib.sha256(rows.tobytes() + as_read(rows).tobytes()).hexdigest()[:16])
"""


class TestQuantizing:
    @pytest.mark.parametrize("dim", [1, 2, 19, 64])
    def test_each_value_is_within_half_a_step_whatever_the_size_of_its_row(self, dim):
        values = rows_of_every_size(dim)
        check_quantizable("values", values)
        rows = quantize(values)
        check_quantized("rows", rows)
        assert_same(as_read(rows), decoded(rows))
        assert_within_half_a_step(decoded(rows), values)

    @pytest.mark.parametrize("dim", [2, 19])
    def test_quantizing_what_was_read_changes_no_value(self, dim):
        read = decoded(quantize(rows_of_every_size(dim)))
        read = read[np.ptp(read, axis=1) > 1e-40]
        assert_same(decoded(quantize(read)), read)

    def test_constant_rows_and_the_least_denormals_are_exact(self):
        values = np.array(
            [
                *([value] * 3 for value in (0, 0.1, -LARGEST, LARGEST, SMALLEST)),
                [-100 * SMALLEST, 3 * SMALLEST, 155 * SMALLEST],
                [np.nextafter(LARGEST, np.float32(0)), LARGEST, LARGEST],
            ],
            np.float32,
        )
        assert_same(decoded(quantize(values)), values)

    def test_the_widest_rows_stay_finite(self):
        values = np.array([[0, 0.3, 1], [-1, 0, -0.5], [-0.5, 0, 0.5]], np.float32) * LARGEST
        check_quantizable("values", values)
        check_quantized("rows", quantize(values))
        assert_within_half_a_step(decoded(quantize(values)), values)

    @pytest.mark.parametrize(
        ("row", "message"),
        [
            ([-2e38, 0, 2e38], r"values\[1\] goes from -2e\+38 to 2e\+38, but .* at most 3.4"),
            ([0, np.nan, 1], r"values\[1, 1\] is nan"),
            ([np.inf] * 3, r"values\[1, 0\] is inf"),
        ],
    )
    def test_a_row_that_codes_cannot_stand_for_is_refused(self, row, message):
        with pytest.raises(InvalidArgument, match=message):
            check_quantizable("values", np.array([[1, 2, 3], row], np.float32))

    @pytest.mark.parametrize(
        "trailer",
        [(np.nan, 0), (0, np.inf), (np.inf, 0), (-1, 0), (0.1, 0), (2.0**121, -LARGEST)],
        ids=str,
    )
    def test_a_scale_or_an_offset_that_kernels_cannot_take_is_refused(self, trailer):
        rows = random_rows(np.random.default_rng(0), 3, 5)
        rows[2, -8:] = np.array(trailer, np.float32).view(INT8)
        with pytest.raises(InvalidArgument, match=r"rows\[2\] has scale"):
            check_quantized("rows", rows)

    def test_pytorch_reads_the_same_bytes_as_the_same_values(self):
        rows = quantize(np.random.default_rng(0).standard_normal((50, 64), np.float32))
        unpacked = torch.ops.quantized.embedding_bag_byte_unpack(torch.tensor(rows.view(np.uint8)))
        assert_same(as_read(rows), unpacked.numpy())

    def test_the_bits_are_frozen_and_the_same_without_fused_multiply_add(self):
        for cpu in ["native", "x86-64-v2"] if os.uname().machine == "x86_64" else ["native"]:
            environment = {**os.environ, "EMBANK_CPU": cpu}
            printed = subprocess.check_output(
                [sys.executable, "-c", PRINT_DIGEST], cwd=REPOSITORY, env=environment, text=True
            )
            assert printed.strip() == "f61e3c4175ae0e87", cpu

    @pytest.mark.parametrize("init", [Normal(), Uniform(-3, 5), Constant(0.3), Constant(-0.0)])
    def test_first_values_are_those_of_float32_quantized(self, init):
        ids = np.array([0, 7, -1, 2**62])
        floats = first_values(init, 5, ids, 19, FLOAT32)
        assert_same(first_values(init, 5, ids, 19, INT8), quantize(floats))


class TestReading:
    @pytest.mark.parametrize("dim", [1, 6, 19, 64, 300, 1032])
    def test_pooling_has_the_bits_of_the_values_summed_in_order(self, device, dim):
        rng = np.random.default_rng(dim)
        rows = random_rows(rng, 30, dim)
        positions, offsets = random_bags(rng, 30, dim)
        weights = rng.standard_normal(len(positions), np.float32)
        queries = rng.standard_normal((len(offsets) - 1, dim), np.float32)
        with_spare = np.where(positions < 20, positions, ~(positions - 20))
        with device.call():
            stored, where, bounds, factors, vectors, spare, mixed = device.upload(
                [rows, positions, offsets, weights, queries, rows[20:], with_spare]
            )
            means, weighted, maxima, winners, products, gathered = device.download(
                [
                    device.pool(stored, where, bounds, mean=True),
                    device.pool(stored, mixed, bounds, factors, spare=spare),
                    *device.pool_max(stored, where, bounds),
                    device.dot(stored, mixed, bounds, vectors, spare),
                    device.gather(stored, where),
                ]
            )

        values, sizes = decoded(rows), np.diff(offsets)

        def expected(kind, weights=None):
            return pooled_by_numpy(values, FLOAT32, kind, positions, sizes, weights)

        assert_same(means, expected(SpanKind.SUM)[0] / sizes.clip(1)[:, None].astype(FLOAT32))
        assert_same(weighted, expected(SpanKind.SUM, weights)[0])
        assert_same(maxima, expected(SpanKind.MAX)[0])
        assert_same(winners.reshape(-1), expected(SpanKind.MAX)[1])
        assert_same(gathered, rows[positions])
        dots = (values[positions].astype(float) * queries.repeat(sizes, axis=0)).sum(axis=1)
        np.testing.assert_allclose(products, dots, atol=1e-5 * dim)

    def test_a_batch_mixes_int8_with_floats(self, device):
        rng = np.random.default_rng(0)
        tables = [random_rows(rng, 12, dim) for dim in (1, 6, 64, 300)]
        formats = [RowFormat(INT8, table.shape[1] - 8) for table in tables]
        tables.insert(2, rng.standard_normal((12, 64), np.float32))
        formats.insert(2, RowFormat(FLOAT32, 64))
        kinds = np.repeat(np.array(list(SpanKind), INT64), len(tables))
        tables, formats = tables * len(SpanKind), formats * len(SpanKind)
        bags = [(rng.integers(0, 12, 13), np.array([3, 0, 9, 1])) for _ in tables]
        on_device = device.upload(tables)
        spans = joined(
            (device.address_of(table) + positions * row.stored_bytes, sizes)
            for table, row, (positions, sizes) in zip(on_device, formats, bags, strict=True)
        )
        layout = lay_out(Formats(formats), kinds, spans.first_bags, spans.first_entries)
        with device.call():
            blocks = device.reader(formats)(spans, kinds, None, layout)
        for table, kind, bag, start in zip(tables, kinds, bags, layout.places[0], strict=True):
            values = decoded(table) if table.dtype == INT8 and kind != SpanKind.ROWS else table
            block, _ = pooled_by_numpy(values, FLOAT32, kind, *bag, None)
            assert_same(np.ndarray(block.shape, block.dtype, blocks.values, start), block)

    @pytest.mark.parametrize(("dim", "metric"), [(1, "l2"), (19, "cosine"), (64, "dot")])
    def test_a_score_has_the_bits_that_float32_rows_give(self, device, dim, metric):
        rng = np.random.default_rng(dim)
        rows, queries = random_rows(rng, 101, dim), rng.standard_normal((8, dim), np.float32)
        rows[:2] = quantize(decoded(rows[:2]) * np.array([[1e30], [1e-30]], np.float32))
        for count, start, stop in [(8, 0, 101), (1, 3, 101), (3, 37, 69)]:
            given = (queries[:count], metric, start, stop)
            assert_same(score(device, rows, *given), score(device, decoded(rows), *given))
