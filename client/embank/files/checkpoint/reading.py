"""A saved table's files, read one at a time. One that is not as saved raises `DataLoss`."""

from collections.abc import Iterator
from pathlib import Path

from embank.files.checkpoint import chunks
from embank.files.checkpoint.folder import read_file
from embank.files.checkpoint.manifest import SavedTable, damaged
from embank.files.progress import Meter
from embank_kernels.dtypes import Array
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.usage import Waiting


def file_bytes(table: SavedTable) -> int:
    return sum(file.bytes for file in [*table.chunks, *table.waiting])


def saved_rows(
    folder: Path, table: SavedTable, meter: Meter, check: bool
) -> Iterator[tuple[Chunk, Array | None]]:
    """Each chunk, and its rows' ages if they were saved. `check` looks at ids and values too."""
    for file in table.chunks:
        data = read_file(folder, file)
        try:
            if table.has_ages:
                chunk, ages = chunks.decode_aged_chunk_file(data, table.spec)
            else:
                chunk, ages = chunks.decode_chunk_file(data, table.spec), None
            if check:
                chunks.check_chunk(chunk, table.spec)
        except ValueError as error:
            raise damaged(folder / file.name, error) from None
        yield chunk, ages
        meter.advance(file.bytes)


def saved_waiting(folder: Path, table: SavedTable, meter: Meter) -> Iterator[Waiting]:
    for file in table.waiting:
        data = read_file(folder, file)
        try:
            waiting = chunks.decode_waiting_file(data, table.spec)
        except ValueError as error:
            raise damaged(folder / file.name, error) from None
        yield waiting
        meter.advance(file.bytes)
