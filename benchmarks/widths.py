"""Kernels at many widths, on plain NumPy arrays, with 4,096 bags of 0 to 40 ids.

A table has 1,000,000 rows up to a width of 64. A wider one has fewer, and as many bytes.
"""

import statistics
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import plain_model
from benchmarks.command import Part, main
from benchmarks.fbgemm_peer import WIDTH_MULTIPLE
from benchmarks.in_process import DEVICE, pooling_beside_torch, update_beside_fbgemm
from benchmarks.timing import Comparison, Figure, Result, Timing, in_turns
from benchmarks.workloads import BATCHES, WIDE, Shape, Uneven
from embank_kernels.dtypes import Array
from embank_kernels.offsets import running_totals

_WIDTHS = (8, 10, 16, 24, 32, 48, 50, 64, 96, 100, 128, 300, 768)


def pooling(*widths: str) -> Iterator[Result]:
    results = []
    for workload in map(_workload, widths):
        results.append(pooling_beside_torch(workload, workload.first_rows(0), "sum", 0.9))
        yield results[-1]
    if len(widths) == len(_WIDTHS):
        ours = _geometric_mean([result.ours for result in results])
        peer = _geometric_mean([result.peer for result in results])
        work = "pooling, the geometric mean over the widths"
        yield Comparison(work, "torch embedding_bag", ours, peer, 1.1)


def update(*widths: str) -> Iterator[Result]:
    for workload in map(_workload, widths):
        yield from update_beside_fbgemm(workload, np.empty, seconds=0.08)


def attention(*widths: str) -> Iterator[Result]:
    """The three kernels of a shard's attention. An element is one column of one id's row."""
    workloads = {width: _workload(width) for width in widths}
    calls = {width: _checked_attention(workload) for width, workload in workloads.items()}
    for width, timing in in_turns(calls, seconds=0.08).items():
        ids = statistics.mean(len(batch.ids) for batch in workloads[width].batches())
        nanoseconds = timing.median * 1e6 / (ids * int(width))
        work = f"attention (dot, softmax, pool), {width} columns"
        yield Figure(work, nanoseconds, "ns an element", note=f"{timing.median:.3f} ms")


def _workload(width: str) -> Uneven:
    dim = int(width)
    shape = Shape(min(WIDE.rows, WIDE.rows * WIDE.dim // dim), dim)
    return Uneven(f"{dim} columns", (shape,), WIDE.bags, longest=2 * WIDE.bag_size)


def _geometric_mean(timings: list[Timing]) -> Timing:
    turns = zip(*(timing.turns for timing in timings), strict=True)
    return Timing([statistics.geometric_mean(turn) for turn in turns])


def _checked_attention(workload: Uneven) -> Callable[[int], Array]:
    rows = workload.first_rows(0)
    batches = workload.batches()
    offsets = [running_totals(batch.lengths[0]) for batch in batches]

    def attend(number: int) -> Array:
        ids, _, queries = batches[number % BATCHES]  # Any random vectors serve as queries.
        bounds = offsets[number % BATCHES]
        scores = DEVICE.dot(rows, ids, bounds, queries)
        weights, _ = DEVICE.softmax(scores.reshape(-1, 1), bounds)
        return DEVICE.pool(rows, ids, bounds, weights.reshape(-1))

    ids, lengths, queries = batches[0]
    expected = plain_model.attend(rows, ids, lengths[0], queries)
    np.testing.assert_allclose(attend(0), expected, atol=1e-4)
    return attend


PARTS = {
    "pooling": Part(pooling, [str(dim) for dim in _WIDTHS]),
    "update": Part(update, [str(dim) for dim in _WIDTHS if dim % WIDTH_MULTIPLE == 0]),
    "attention": Part(attention, ("48", "50", "64")),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
