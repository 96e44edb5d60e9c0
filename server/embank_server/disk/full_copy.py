"""A snapshot as a follower needs it: with the rows of disk tables in the place of their addresses.

The follower's recovery writes those rows to row files of its own.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from embank_kernels.dtypes import INT64
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import table_pb2
from embank_server.disk.frames import Frame
from embank_server.disk.sections import decode_section, frame_of, rows_section
from embank_server.disk.table_arrays import ADDRESSES, named_arrays
from embank_server.tables.row_files import RowFile
from embank_server.tables.stored_rows import StoredRows

_PREFIX = "rows."


def with_rows(frames: Iterable[Frame], files: dict[int, RowFile], key: int) -> Iterator[Frame]:
    """`files` are those that were there when the snapshot was listed."""
    layouts: dict[int, StoredRows] = {}
    for frame in frames:
        section = decode_section(frame)
        if section.kind == "table":
            info = table_pb2.TableInfo.FromString(section.arrays["info"].tobytes())
            if info.spec.storage == table_pb2.STORAGE_DISK:
                layouts[info.id] = StoredRows(decode_spec(info.spec), key)
        addresses = section.arrays.get(_PREFIX + ADDRESSES)
        if addresses is None or not addresses.any():
            yield frame
            continue
        id, start, count = (section.values[name] for name in ("table", "start", "count"))
        positions = section.arrays.get("positions", np.arange(start, start + count, dtype=INT64))
        for is_written in (False, True):
            if not len(entries := np.flatnonzero((addresses != 0) == is_written)):
                continue
            arrays = {
                name.removeprefix(_PREFIX): array[entries]
                for name, array in section.arrays.items()
                if name.startswith(_PREFIX)
            }
            if is_written:
                stored = layouts[id].read(files, positions[entries], arrays.pop(ADDRESSES))
                arrays |= named_arrays(layouts[id].unpack(stored))
            yield frame_of(rows_section(id, positions[entries], arrays))
