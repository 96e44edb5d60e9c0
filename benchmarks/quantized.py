"""Tables of int8 beside float32 and FBGEMM's 8-bit kernel: memory, error, pooling and `top_k`.

Pooling sums 4,096 bags of 0 to 40 ids, on one thread. A table has 1,000,000 rows up to a width of
64, and a wider one as many values. FBGEMM reads the very same bytes, through PyTorch.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import local_shards
from benchmarks.timing import Comparison, Figure, Result, in_turns
from embank_kernels.backends import HOST
from embank_kernels.dtypes import UINT8, Array
from embank_kernels.offsets import running_totals
from embank_kernels.quantizing import quantize

ROWS = 1_000_000
DIM = 64
_BAGS = 4096
_LONGEST = 40
_BATCHES = 16
_CACHED_ROWS = 1000
_WIDTHS = ("8", "16", "32", "50", "64", "100", "128", "300", "768")


def pooling(*widths: str) -> Iterator[Result]:
    for dim in map(int, widths):
        yield from _pooling(min(ROWS, ROWS * DIM // dim), dim, 1 if dim == DIM else None)


def cached(*widths: str) -> Iterator[Result]:
    """A table that fits in the processor's cache, where decoding counts and memory does not."""
    for dim in map(int, widths):
        yield from _pooling(_CACHED_ROWS, dim, None)


def served() -> Iterator[Result]:
    """Through a shard."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, DIM), np.float32)
    ids = np.arange(ROWS)
    batches, offsets = _bags(ROWS)
    with local_shards() as (_, client):
        coded, floats = (
            client.create_table(dtype, rows=ROWS, dim=DIM, optimizer=None, dtype=dtype)
            for dtype in ("int8", "float32")
        )
        for table in coded, floats:
            table.write(ids, values)
        share = 100 * coded.info().bytes / floats.info().bytes
        yield Figure(f"memory of {ROWS:,} x {DIM}", share, "% of float32's", 30)
        steps = np.ptp(values, axis=1) / 255
        errors = np.abs(coded.read(ids) - values).max(axis=1) / steps
        note = f"{errors.max():.6f} with the rounding to float32"
        yield Figure("the largest error", float(errors.max()), "steps", 0.5001, note=note)

        def compare(
            work: str, call: Callable[[embank.Table, int], object], target: float | None = None
        ) -> Result:
            calls = {table.name: functools.partial(call, table) for table in (coded, floats)}
            times = in_turns(calls, turns=5)
            return Comparison(work, "float32", times["int8"], times["float32"], target)

        def look_up(table: embank.Table, number: int) -> object:
            return table.embedding_bag(batches[number % _BATCHES], offsets[:-1], mode="sum")

        yield compare("embedding_bag", look_up, target=1)
        yield compare("top_k, 1 query", lambda table, _: table.top_k(values[0], 10))
        yield compare("top_k, 64 queries", lambda table, _: table.top_k(values[:64], 10))


def _pooling(rows: int, dim: int, target: float | None) -> Iterator[Result]:
    values = np.random.default_rng(0).random((rows, dim), np.float32)
    floats = _as_a_shard_keeps(values)
    coded = _as_a_shard_keeps(quantize(values))
    batches, offsets = _bags(rows)
    peer_rows = torch.from_numpy(coded.view(UINT8))
    peer_offsets = torch.from_numpy(offsets[:-1])
    peer_batches = [torch.from_numpy(ids) for ids in batches]
    peer = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    calls: dict[str, Callable[[int], Array]] = {
        "int8": lambda number: HOST.pool(coded, batches[number % _BATCHES], offsets),
        "float32": lambda number: HOST.pool(floats, batches[number % _BATCHES], offsets),
        "peer": lambda number: peer(peer_rows, peer_batches[number % _BATCHES], peer_offsets),
    }
    np.testing.assert_allclose(calls["int8"](0), calls["peer"](0), atol=1e-4)
    np.testing.assert_allclose(calls["int8"](0), calls["float32"](0), atol=_LONGEST / 510)
    times = in_turns(calls, turns=5, seconds=0.08)
    work = f"pooling {rows:,} x {dim}"
    yield Comparison(work, "float32", times["int8"], times["float32"], target)
    yield Comparison(work, "FBGEMM 8-bit", times["int8"], times["peer"])


def _bags(rows: int) -> tuple[list[Array], Array]:
    """Several batches of ids, and the offsets that they share."""
    rng = np.random.default_rng(1)
    offsets = running_totals(rng.integers(0, _LONGEST + 1, _BAGS))
    return list(rng.integers(0, rows, (_BATCHES, offsets[-1]))), offsets


def _as_a_shard_keeps(rows: Array) -> Array:
    kept = HOST.allocate(rows.shape, rows.dtype)
    kept[...] = rows
    return kept


PARTS = {
    "pooling": Part(pooling, _WIDTHS),
    "cached": Part(cached, ("16", "64", "300")),
    "served": Part(served),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
