"""Scanned rows in temporary files, for an export whose number of rows is not known in advance.

Most formats put that number in their header. So the rows are written to disk as they arrive, and
read back once all are there. Only the ids are ever in memory whole.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from embank.files.atomic import raw_bytes
from embank.files.interchange.vocabulary import Vocabulary
from embank.files.interchange.writers import IDS, WEIGHT, Stream
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import INT64, Array


class ExportSpool:
    """Append all rows, and then take `streams` once. `files` closes what is opened."""

    def __init__(self, row: Tensor, folder: Path, files: contextlib.ExitStack) -> None:
        self._ids = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._values = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._row = row
        self._rows = 0

    def append(self, ids: Array, values: Array) -> None:
        self._ids.write(raw_bytes(ids))
        self._values.write(raw_bytes(values))
        self._rows += len(ids)

    def streams(
        self, step: int, may_repeat: bool, words: Vocabulary | None = None
    ) -> dict[str, Stream]:
        """The ids and the rows, in pieces of at most `step` rows.

        If ids `may_repeat`, the last row of each is kept. With `words`, rows come in the
        vocabulary's order, which gensim takes for that of frequency.
        """
        keep = _last_of_each(self._all_ids()) if may_repeat else np.broadcast_to(True, self._rows)
        columns = {IDS: (self._ids, Tensor(INT64, ())), WEIGHT: (self._values, self._row)}
        if words is None:
            return {name: _replayed(*column, keep, step) for name, column in columns.items()}
        places = words.places_of(self._all_ids()[keep])
        order = np.flatnonzero(keep)[np.argsort(places)]
        return {name: _reordered(*column, order, step) for name, column in columns.items()}

    def _all_ids(self) -> Array:
        self._ids.seek(0)
        return np.frombuffer(self._ids.read(), INT64)


def _last_of_each(ids: Array) -> Array:
    """A mask of each id's last occurrence."""
    keep = np.zeros(len(ids), bool)
    _, from_the_end = np.unique(ids[::-1], return_index=True)
    keep[len(ids) - 1 - from_the_end] = True
    return keep


def _replayed(file: IO[bytes], row: Tensor, keep: Array, step: int) -> Stream:
    def pieces() -> Iterator[Array]:
        file.seek(0)
        for start in range(0, len(keep), step):
            piece = np.frombuffer(file.read(step * row.bytes), row.dtype)
            yield piece.reshape(-1, *row.shape)[keep[start : start + step]]

    return Stream(Tensor(row.dtype, (int(keep.sum()), *row.shape)), pieces())


def _reordered(file: IO[bytes], row: Tensor, order: Array, step: int) -> Stream:
    def pieces() -> Iterator[Array]:
        file.flush()
        size = row.bytes
        for start in range(0, len(order), step):
            offsets = (order[start : start + step] * size).tolist()
            data = b"".join([os.pread(file.fileno(), size, offset) for offset in offsets])
            yield np.frombuffer(data, row.dtype).reshape(-1, *row.shape)

    return Stream(Tensor(row.dtype, (len(order), *row.shape)), pieces())
