"""`top_k` through a shard, beside Faiss's flat index in this process, and its pause of pushes.

Each side has one thread. Faiss scores unit vectors for the cosine, and their making is not timed.
"""

import contextlib
import importlib.util
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.embank_steps import local_shards
from benchmarks.timing import PACE, Comparison, Figure, Result, Skipped, in_turns, repeat_for
from embank_kernels.dtypes import Array

ROWS = 1_000_000
DIM = 64
K = 10
QUERY_COUNTS = (1, 256)
_PUSHED_ROWS = 64
_MOST_PAUSE_MS = 20


def speed(*metrics: str) -> Iterator[Result]:
    if importlib.util.find_spec("faiss") is None:
        yield Skipped("top_k beside Faiss", "pip install faiss-cpu")
        return
    rows, queries = _vectors()
    with _table_of(rows) as table:
        for metric in metrics:
            yield from _beside_faiss(table, rows, queries, metric)


def pauses() -> Iterator[Result]:
    """The whole time of the slowest push, so its own time counts as a pause."""
    rows, queries = _vectors()
    seconds = (PACE.turns or 5) * (PACE.seconds or 1)
    with _table_of(rows) as table:
        ids = np.random.default_rng(1).integers(0, ROWS, (100, _PUSHED_ROWS))

        def push(number: int) -> None:
            table.push(ids[number % len(ids)], rows[:_PUSHED_ROWS])

        push(0)
        table.top_k(queries[0], K)
        alone = max(repeat_for(seconds, push))
        for count in QUERY_COUNTS:
            with _scanning(table, queries[:count]):
                times = repeat_for(seconds, push)
            note = f"median {np.median(times):.2f} ms, longest without scans {alone:.2f} ms"
            work = f"the longest push during top_k, {_counted(count)}"
            yield Figure(work, max(times), "ms", _MOST_PAUSE_MS, note=note)


def _vectors() -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((ROWS, DIM), np.float32)
    return rows, rng.standard_normal((max(QUERY_COUNTS), DIM), np.float32)


@contextlib.contextmanager
def _table_of(rows: Array) -> Iterator[embank.Table]:
    with local_shards() as (_, client):
        table = client.create_table("items", rows=ROWS, dim=DIM, optimizer=embank.optim.SGD())
        table.write(np.arange(ROWS), rows)
        yield table


def _beside_faiss(
    table: embank.Table, rows: Array, queries: Array, metric: str
) -> Iterator[Result]:
    import faiss

    faiss.omp_set_num_threads(1)
    # By default Faiss would score 256 queries one by one, which is several times slower than BLAS.
    faiss.cvar.distance_compute_blas_threshold = 2 * DIM
    if metric == "cosine":
        rows, queries = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (rows, queries))
    index = faiss.IndexFlatL2(DIM) if metric == "l2" else faiss.IndexFlatIP(DIM)
    index.add(rows)

    def compare(batch: Array) -> Result:
        ids, scores = table.top_k(batch, K, metric=metric)
        peer_scores, peer_ids = index.search(batch, K)
        np.testing.assert_allclose(scores, peer_scores, rtol=1e-4)
        assert (ids == peer_ids).mean() > 0.99  # Rounding may swap rows that nearly tie.
        calls = {
            "ours": lambda _: table.top_k(batch, K, metric=metric),
            "peer": lambda _: index.search(batch, K),
        }
        times = in_turns(calls, turns=5, seconds=0.3)
        work = f"top_k of {ROWS:,} x {DIM}, {metric}, {_counted(len(batch))}"
        return Comparison(work, "Faiss's flat index", times["ours"], times["peer"], 0.8)

    return (compare(queries[:count]) for count in QUERY_COUNTS)


@contextlib.contextmanager
def _scanning(table: embank.Table, queries: Array) -> Iterator[None]:
    """Scan again and again, on another thread."""
    done = threading.Event()

    def scan() -> None:
        while not done.is_set():
            table.top_k(queries, K)

    with ThreadPoolExecutor(1) as thread:
        scans = thread.submit(scan)
        try:
            yield
        finally:
            done.set()
        scans.result()


def _counted(queries: int) -> str:
    return "1 query" if queries == 1 else f"{queries} queries"


PARTS = {"speed": Part(speed, ("dot", "cosine", "l2")), "pauses": Part(pauses)}

if __name__ == "__main__":
    main(PARTS, __doc__)
