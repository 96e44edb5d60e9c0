"""Reading a snapshot with the segments that it builds on, as if it were one whole snapshot.

First come the snapshot's own frames. The rows that it lacks follow, from the newest segment to the
oldest, each position once. So recovery, and a follower that makes a full copy, know nothing of
segments, and no row is loaded only to be replaced.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from embank_kernels.dtypes import BOOL, INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_server.disk import frames
from embank_server.disk.folder import Folder
from embank_server.disk.frames import Frame, FrameReader, damaged
from embank_server.disk.section_checks import (
    checked_section,
    id_and_capacity,
    positions_of,
    table_id_of,
)
from embank_server.disk.sections import END, Section, frame_of


class ListedSnapshot:
    """The snapshot that the manifest lists now, with its segments. Iterate over it once."""

    def __init__(self, folder: Folder) -> None:
        manifest = folder.manifest
        numbers = (manifest.snapshot, *reversed(manifest.segments))
        self._files = [folder.read(frames.SNAPSHOT, number) for number in numbers]
        self._since = manifest.since
        self._lacking: dict[int, Array] = {}  # For each table, which positions are yet to come.
        self._file = self._files[0]
        self._frame_start = frames.HEAD_BYTES
        self.paths = [file.path for file in self._files]
        self.version = self._file.head.version
        self.bytes = sum(path.stat().st_size for path in self.paths)

    def __iter__(self) -> Iterator[Frame]:
        newest, *segments = self._files
        if not segments:
            yield from self._frames(newest)
            return
        for frame, section in self._sections(newest):
            with self.blaming():
                self._note(section)
            yield frame
        for segment in segments:
            for frame, section in self._sections(segment):
                with self.blaming():
                    lacking = self._lacking_part(frame, section)
                if lacking:
                    yield lacking
        self._file, self._frame_start = newest, frames.HEAD_BYTES
        yield frame_of(END)

    @property
    def path(self) -> Path:
        """The file that gave the last frame."""
        return self._file.path

    def blaming(self) -> contextlib.AbstractContextManager[None]:
        """Report a refusal of the last frame as damage."""
        return frames.blaming(self.path, self._frame_start)

    def broken_off(self) -> Exception:
        return damaged(self.path, f"it breaks off at byte {self._file.end}")

    def _frames(self, file: FrameReader) -> Iterator[Frame]:
        self._file, self._frame_start = file, file.end
        for frame in file:
            yield frame
            self._frame_start = file.end
        if file.torn:
            raise self.broken_off()

    def _sections(self, file: FrameReader) -> Iterator[tuple[Frame, Section]]:
        """A file's sections, without its end, which it must have."""
        has_ended = False
        for frame in self._frames(file):
            with self.blaming():
                if has_ended:
                    raise InvalidArgument("nothing may follow the end")
                section = checked_section(frame)
            has_ended = section.kind == END.kind
            if not has_ended:
                yield frame, section
        if not has_ended:
            raise self.broken_off()

    def _note(self, section: Section) -> None:
        """Note which positions the newest snapshot lacks."""
        if section.kind == "table":
            id, capacity = id_and_capacity(section, self.bytes)
            if id in self._since:
                self._lacking[id] = np.ones(capacity, BOOL)
        elif section.kind == "rows" and (id := table_id_of(section)) in self._lacking:
            self._lacking[id][positions_of(section, len(self._lacking[id]))] = False

    def _lacking_part(self, frame: Frame, section: Section) -> Frame | None:
        """The rows of a segment's frame that no later file has given, if there are any."""
        if section.kind != "rows" or (id := table_id_of(section)) not in self._lacking:
            return None
        if self._file.head.number < self._since[id]:
            return None
        lacking = self._lacking[id]
        where = positions_of(section, len(lacking))
        wanted = np.flatnonzero(lacking[where])
        lacking[where] = False
        count = section.values["count"]
        if len(wanted) == count:
            return frame
        if not len(wanted):
            return None
        if any(array.shape[:1] != (count,) for array in section.arrays.values()):
            raise InvalidArgument(f"each of its arrays must have {count} rows")
        arrays = {name: array[wanted] for name, array in section.arrays.items()}
        if isinstance(where, slice):
            arrays["positions"] = (where.start + wanted).astype(INT64)
        values = {"table": id, "start": int(arrays["positions"][0]), "count": len(wanted)}
        return frame_of(Section("rows", values, arrays))
