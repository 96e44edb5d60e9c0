"""The demo's data: docstrings from the running Python's standard library, as bags of ids."""

import ast
import itertools
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from embank_kernels.dtypes import Array
from embank_kernels.errors import NotFound

# Packages that every distribution of Python 3.11 and later ships.
PACKAGES = (
    "asyncio",
    "collections",
    "concurrent",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "wsgiref",
    "xml",
)
ROWS = 2**18
_FEWEST_WORDS = 5
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Examples:
    bags: list[Array]  # Each docstring's words and adjacent pairs, hashed to ids below `ROWS`.
    labels: Array  # Positions in `PACKAGES`.

    def __len__(self) -> int:
        return len(self.bags)

    def __getitem__(self, part: slice) -> "Examples":
        return Examples(self.bags[part], self.labels[part])

    def batch(self) -> tuple[Array, Array]:
        """The ids and offsets of all the bags."""
        sizes = np.array([len(bag) for bag in self.bags])
        return np.concatenate(self.bags), np.cumsum(sizes) - sizes


def read_examples() -> Examples:
    """Shuffled, the same way every time. No text occurs twice, so held-out ones are new."""
    library = Path(sysconfig.get_path("stdlib"))
    labels: dict[tuple[str, ...], int] = {}
    for label, package in enumerate(PACKAGES):
        for docstring in _docstrings(library / package):
            words = tuple(re.findall(r"[a-z0-9']+", docstring.lower()))
            if len(words) >= _FEWEST_WORDS:
                labels.setdefault(words, label)
    if len(set(labels.values())) < 2:
        raise NotFound(
            f"the demo learns from the standard library's .py files, but {library} lacks them; "
            "run it with a full installation of Python"
        )
    texts = list(labels)
    texts = [texts[i] for i in np.random.RandomState(0).permutation(len(texts))]
    return Examples([_bag(words) for words in texts], np.array([labels[words] for words in texts]))


def _docstrings(package: Path) -> Iterator[str]:
    # Parsed, not imported: importing would run them, and some run on Windows alone.
    for path in sorted(package.rglob("*.py")):
        if "test" not in path.relative_to(package).parts:
            yield from _within(ast.parse(path.read_bytes()))


def _within(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED) and (docstring := ast.get_docstring(node, clean=False)):
        yield docstring
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield from _within(child)


def _bag(words: tuple[str, ...]) -> Array:
    features = [*words, *map(" ".join, itertools.pairwise(words))]
    return np.array([xxhash.xxh32_intdigest(feature.encode()) % ROWS for feature in features])
