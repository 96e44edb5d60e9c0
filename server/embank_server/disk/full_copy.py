"""A snapshot as a follower needs it: with the rows of disk tables in the place of their addresses.

Addresses mean nothing in another folder. The follower's recovery writes the rows to row files of
its own.
"""

from collections.abc import Iterable, Iterator

from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import table_pb2
from embank_server.disk.frames import Frame
from embank_server.disk.sections import (
    Section,
    decode_section,
    frame_of,
    row_arrays,
    row_positions,
    rows_section,
)
from embank_server.disk.table_arrays import ADDRESSES, named_arrays
from embank_server.tables.row_files import RowFile
from embank_server.tables.stored_rows import StoredRows


def with_rows(frames: Iterable[Frame], files: dict[int, RowFile], key: int) -> Iterator[Frame]:
    """A snapshot's frames, with each address replaced by its row.

    `files` are the row files from when the snapshot was listed, and `key` seeds their checksums.
    """
    layouts: dict[int, StoredRows] = {}  # By table.
    for frame in frames:
        section = decode_section(frame)
        if section.kind == "table":
            info = table_pb2.TableInfo.FromString(section.arrays["info"].tobytes())
            if info.spec.storage == table_pb2.STORAGE_DISK:
                layouts[info.id] = StoredRows(decode_spec(info.spec), key)
        addresses = row_arrays(section).get(ADDRESSES)
        if addresses is not None and addresses.any():
            yield from map(frame_of, _resolved(section, layouts[section.values["table"]], files))
        else:
            yield frame


def _resolved(section: Section, layout: StoredRows, files: dict[int, RowFile]) -> Iterator[Section]:
    """Split a section into the rows that were never written, which keep address 0, and the rest."""
    table = section.values["table"]
    positions = row_positions(section)
    arrays = row_arrays(section)
    is_written = arrays[ADDRESSES] != 0
    if not is_written.all():
        unwritten = {name: array[~is_written] for name, array in arrays.items()}
        yield rows_section(table, positions[~is_written], unwritten)
    written = {name: array[is_written] for name, array in arrays.items()}
    stored = layout.read(files, positions[is_written], written.pop(ADDRESSES))
    yield rows_section(table, positions[is_written], written | named_arrays(layout.unpack(stored)))
