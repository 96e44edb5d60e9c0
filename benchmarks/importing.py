"""`embank import` of word2vec text beside gensim's load of it, and the command's peak memory.

Each side is a process of its own, timed from its start to its end. At the full size the file, and
the command's temporary file, take 4.7 GB in `$TMPDIR`.
"""

import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.timing import PACE, Comparison, Figure, Result, Skipped, Timing
from embank_kernels.dtypes import Array

_ROWS = {"100k": 100_000, "1M": 1_000_000}
_DIM = 300
_DISTINCT_ROWS = 1009  # They repeat under other words, since formatting all would take minutes.
_MOST_MEGABYTES = 300
_EMBANK = "from embank.cli import main; main()"
_GENSIM = """
import sys
from gensim.models import KeyedVectors
assert len(KeyedVectors.load_word2vec_format(sys.argv[1])) == int(sys.argv[2])
"""
# The child reports its own peak, since that of `getrusage` starts at its parent's.
_REPORT = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"


class _Cost(NamedTuple):
    milliseconds: float
    megabytes: float


def word2vec(*sizes: str) -> Iterator[Result]:
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            yield from _compare(
                f"word2vec text, {size} x {_DIM}", _ROWS[size], Path(folder, "w.txt")
            )


def _compare(work: str, rows: int, path: Path) -> Iterator[Result]:
    vectors = _write_file(path, rows)
    has_gensim = importlib.util.find_spec("gensim") is not None
    ours = []
    theirs = []
    for _ in range(PACE.turns or 1):
        ours.append(_import(path, rows, vectors))
        if has_gensim:
            theirs.append(_run(_GENSIM, str(path), str(rows)))
    peak = max(cost.megabytes for cost in ours)
    note = f"gensim {max(cost.megabytes for cost in theirs):.0f} MB" if theirs else ""
    yield Figure(f"{work}, the client's memory", peak, "MB", _MOST_MEGABYTES, note=note)
    if not has_gensim:
        yield Skipped(work, "gensim is not installed")
        return
    timings = [Timing([cost.milliseconds for cost in costs]) for costs in (ours, theirs)]
    yield Comparison(work, "gensim", timings[0], timings[1], target=1.0)


def _write_file(path: Path, rows: int) -> Array:
    """With the digits that gensim writes. Returns the distinct rows."""
    vectors = np.random.default_rng(0).normal(0, 0.1, (_DISTINCT_ROWS, _DIM)).astype(np.float32)
    lines = [" ".join(map(str, vector)).encode() for vector in vectors]
    with path.open("wb") as file:
        file.write(b"%d %d\n" % (rows, _DIM))
        file.writelines(b"word%d %s\n" % (row, lines[row % len(lines)]) for row in range(rows))
    return vectors


def _import(path: Path, rows: int, vectors: Array) -> _Cost:
    with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        addresses = ",".join(cluster.addresses)
        cost = _run(_EMBANK, "import", "words", str(path), "--addresses", addresses)
        table = client.table("words")
        some = np.linspace(0, rows - 1, 1000).astype(int)
        found = table.read(embank.hash_ids([f"word{row}" for row in some]))
        assert table.info().rows == rows
        assert np.array_equal(found, vectors[some % len(vectors)])
    return cost


def _run(program: str, *arguments: str) -> _Cost:
    command = [sys.executable, "-c", f"{_REPORT}\n{program}", *arguments]
    start = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    milliseconds = (time.perf_counter() - start) * 1e3
    kibibytes = int(output.partition("VmHWM:")[2].split()[0])
    return _Cost(milliseconds, kibibytes * 1024 / 1e6)


PARTS = {"word2vec": Part(word2vec, tuple(_ROWS))}

if __name__ == "__main__":
    main(PARTS, __doc__)
