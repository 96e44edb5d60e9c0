"""A saved table's files, read one at a time. One that is not as saved raises `DataLoss`.

The layers of a delta are read newest first, and each leaves out the ids that a newer one has
changed or removed. So the rows come as from a full checkpoint, and only those ids stay in memory.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from embank.files.checkpoint import chunks
from embank.files.checkpoint.folder import read_file
from embank.files.checkpoint.manifest import Layer, SavedFile, SavedTable, damaged
from embank.files.progress import Meter
from embank_kernels.dtypes import BOOL, INT64, Array
from embank_protos import placement
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.usage import Waiting
from embank_protos.spec import TableSpec

T = TypeVar("T")
AgedChunk = tuple[Chunk, Array | None]


def row_file_bytes(table: SavedTable) -> int:
    tables = [table, *(base.table for base in table.bases)]
    return sum(file.bytes for each in tables for file in each.row_files)


def file_bytes(table: SavedTable) -> int:
    return row_file_bytes(table) + sum(file.bytes for file in table.waiting)


def saved_rows(folder: Path, table: SavedTable, meter: Meter, check: bool) -> Iterator[AgedChunk]:
    """Each chunk, and its rows' ages if they were saved. `check` looks at ids and values too."""

    def decode(data: bytes, spec: TableSpec) -> AgedChunk:
        if table.has_ages:
            chunk, ages = chunks.decode_aged_chunk_file(data, spec)
        else:
            chunk = chunks.decode_chunk_file(data, spec)
            ages = None
        if check:
            chunks.check_chunk(chunk, spec)
        return chunk, ages

    newer = _NewerLayers(table)
    for place, layer in (Layer(folder, table), *table.bases):
        settled = []
        for chunk, ages in _decoded(place, layer.chunks, table.spec, decode, meter):
            if layer is not table:
                chunk, ages = newer.remaining(layer, chunk, ages)
            if layer.delta:
                settled.append(chunk.ids.copy())  # A view would keep the whole file.
            if len(chunk.ids):
                yield chunk, ages
        if delta := layer.delta:
            settled += _decoded(place, delta.removed, table.spec, chunks.decode_removed_file, meter)
            newer.add(settled, delta.whole_parts)


def saved_waiting(folder: Path, table: SavedTable, meter: Meter) -> Iterator[Waiting]:
    return _decoded(folder, table.waiting, table.spec, chunks.decode_waiting_file, meter)


class _NewerLayers:
    """What the layers that have been read say about the rows of older ones."""

    def __init__(self, newest: SavedTable) -> None:
        self._tracking = newest.tracking
        self._ids = np.empty(0, INT64)  # Ascending.
        self._is_whole = np.zeros(len(newest.tracking.cursor.parts) if newest.tracking else 0, BOOL)

    def add(self, ids: list[Array], whole_parts: list[int]) -> None:
        self._ids = np.concatenate([self._ids, *ids])
        self._ids.sort(kind="stable")  # It is quick on what is in order already.
        self._is_whole[whole_parts] = True

    def remaining(self, layer: SavedTable, chunk: Chunk, ages: Array | None) -> AgedChunk:
        """The rows of an older layer that still count, with their ages at the newest save."""
        assert self._tracking
        assert layer.tracking
        ids = np.require(chunk.ids, INT64, ["C", "A"])
        parts = placement.shards_of(ids, len(self._is_whole))
        is_gone = self._is_whole[parts]
        if len(self._ids):
            is_gone |= self._ids.take(self._ids.searchsorted(ids), mode="clip") == ids
        kept = np.flatnonzero(~is_gone) if is_gone.any() else slice(None)
        if ages is not None:
            elapsed = np.subtract(self._tracking.clocks, layer.tracking.clocks)
            ages = (ages + elapsed[parts])[kept]
        return chunk.take(kept), ages


def _decoded(
    folder: Path,
    files: list[SavedFile],
    spec: TableSpec,
    decode: Callable[[bytes, TableSpec], T],
    meter: Meter,
) -> Iterator[T]:
    for file in files:
        data = read_file(folder, file)
        try:
            decoded = decode(data, spec)
        except ValueError as error:
            raise damaged(folder / file.name, error) from None
        yield decoded
        meter.advance(file.bytes)
