"""Parsed rows in a temporary file, since parsing takes far longer than reading them back."""

import contextlib
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from embank.files.atomic import file_errors, raw_bytes
from embank.files.interchange.keys import PLAIN_INTEGER
from embank.files.interchange.source import Piece, quoted
from embank.files.safetensors_header import Tensor
from embank.hashing import hash_ids
from embank.tables.warning import warn
from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import Error, about

_ODD_SPACE = re.compile(r"\w[\xa0\u202f\u200b]\w")


class Spool:
    def __init__(self, dtype: DType, dim: int, files: contextlib.ExitStack) -> None:
        self.dtype = dtype
        self.dim = dim
        self.rows = 0
        self.integer_keys = 0  # How many keys are written as plain integers.
        with _temporary_errors():
            self._file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._blocks: list[tuple[int, int]] = []  # The bytes of each one's keys, and its rows.
        self._hashes: list[Array] = []
        self._keep: Array | None = None
        self._lookalike: str | None = None

    @property
    def weight(self) -> Tensor:
        rows = self.rows if self._keep is None else int(self._keep.sum())
        return Tensor(self.dtype, (rows, self.dim))

    def append(self, keys: list[str] | None, values: Array) -> None:
        if keys is not None:
            self._hashes.append(hash_ids(keys))
            self.integer_keys += sum(1 for _ in filter(PLAIN_INTEGER.fullmatch, keys))
            if self._lookalike is None and not "".join(keys).isascii():
                self._lookalike = next(filter(_is_lookalike, keys), None)
        encoded = json.dumps(keys).encode()
        with _temporary_errors():
            for data in (memoryview(encoded), raw_bytes(values.astype(self.dtype, copy=False))):
                while data:
                    data = data[self._file.write(data) :]
        self._blocks.append((len(encoded), len(values)))
        self.rows += len(values)

    def repeats(self, winner: Literal["first", "last"]) -> tuple[Array, str | None]:
        """A mask of the one row to keep for each key, and some key that is repeated."""
        hashes = np.concatenate(self._hashes)
        keep = np.zeros(self.rows, bool)
        order = slice(None, None, 1 if winner == "first" else -1)
        keep[order][np.unique(hashes[order], return_index=True)[1]] = True
        if keep.all():
            return keep, None
        row = int(keep.argmin())
        for keys, values in self._read_blocks():
            if keys and row < len(values):
                break
            row -= len(values)
        return keep, keys[row] if keys else None

    def drop_repeats(self, winner: Literal["first", "last"]) -> None:
        keep, example = self.repeats(winner)
        if example is not None:
            self._keep = keep
            warn(
                f"{self.rows - keep.sum():,} of the file's rows are left out because their word or "
                f"id is repeated, such as {quoted(example)}; the {winner} row of each is imported"
            )

    def warn_of_lookalikes(self) -> None:
        """Warn of a word that is not in NFC. Normalizing could merge distinct words."""
        if self._lookalike is not None:
            warn(
                f"words are hashed as they are, and {self._lookalike[:60]!a} is not in the usual "
                "form (NFC, with plain spaces), so its id is not that of the word as it is typed"
            )

    def pieces(self, step: int) -> Iterator[Piece]:
        start = 0
        for keys, values in self._read_blocks():
            stop = start + len(values)
            if self._keep is not None and keys is not None:
                kept = np.flatnonzero(self._keep[start:stop])
                keys = [keys[place] for place in kept.tolist()]
                values = values[kept]
            start = stop
            for first in range(0, len(values), step):
                own = slice(first, first + step)
                yield Piece(None if keys is None else keys[own], values[own])

    def _read_blocks(self) -> Iterator[tuple[list[str] | None, Array]]:
        with _temporary_errors():
            self._file.seek(0)
            for key_bytes, rows in self._blocks:
                keys = json.loads(self._file.read(key_bytes))
                data = self._file.read(rows * self.dim * self.dtype.itemsize)
                yield keys, np.frombuffer(data, self.dtype).reshape(rows, self.dim)


def _is_lookalike(word: str) -> bool:
    return not unicodedata.is_normalized("NFC", word) or _ODD_SPACE.search(word) is not None


@contextlib.contextmanager
def _temporary_errors() -> Iterator[None]:
    try:
        with file_errors("use a temporary file in", Path(tempfile.gettempdir())):
            yield
    except Error as error:
        raise about("parsed rows need room in $TMPDIR", error) from None
