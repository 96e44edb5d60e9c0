"""Writing one table's files, in full or as a delta.

A tracked save starts a round of the shards' trackers before it reads any row, and keeps the cursor.
A delta has the rows that changed after its parent's cursor, as they are when read, and the ids that
were removed after it. What happens during a save is therefore in the next delta, and may be in this
one too, which does no harm.

Invariant: no position of a shard gives the chain two rows, so the chain fits wherever a full save
would. That is why removed ids are read after the rows, and up to that later moment.
"""

import contextlib
import functools
from collections.abc import Iterable
from concurrent.futures import Future

from embank.files.checkpoint import chunks
from embank.files.checkpoint.folder import Draft
from embank.files.checkpoint.manifest import Delta, SavedFile, SavedTable, Tracking
from embank.files.checkpoint.reading import AgedChunk
from embank.files.checkpoint.source import Source, Untracked
from embank.files.progress import Meter
from embank.rpc.workers import Workers
from embank.session import Session
from embank_kernels.errors import InvalidArgument, about
from embank_protos.codecs.cursors import Cursor
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.v1 import table_pb2 as pb


class TableWriter:
    """For one save of one table."""

    def __init__(self, session: Session, info: pb.TableInfo, draft: Draft, meter: Meter) -> None:
        self._source = Source(session, info)
        self._info = info
        self._draft = draft
        self._meter = meter
        self._chunks: list[SavedFile] = []
        self._removed: list[SavedFile] = []
        self.whole_shards: list[int] = []  # Those that gave all their rows.

    def write(self, track: bool, parents: list[SavedTable]) -> SavedTable:
        """Write the table's files: a delta if one of `parents` is this table, under any name."""
        source = self._source
        # The counts go first, so that an id which is admitted meanwhile is found among the rows.
        waiting = [
            self._draft.add("safetensors", *chunks.encode_waiting_file(ids))
            for ids in source.waiting()
        ]
        tracking = source.start_round() if track else None
        base = next((parent for parent in parents if _goes_on(parent.tracking, tracking)), None)
        shards = source.table.shards
        for part, shard in enumerate(shards):
            since = base.tracking.cursor.parts[part] if base and base.tracking else None
            if since is None or not self._write_changes(shard, since):
                self._write_rows(source.all_rows(shard))
                self.whole_shards.append(shard)
        delta = None
        if base and len(self.whole_shards) < len(shards):
            delta = Delta(base.spec.name, self._removed, list(map(shards.index, self.whole_shards)))
        return SavedTable(
            source.spec,
            decode_hyperparameters(self._info.hyperparameters),
            source.table.mode if self._info.mode.WhichOneof("kind") else None,
            self._chunks,
            source.spec.evicts and bool(self._chunks or delta),
            waiting,
            tracking,
            delta,
        )

    def _write_changes(self, shard: int, since: Cursor) -> bool:
        """Write one shard's changes. False, with nothing written, if it has forgotten some."""
        chunks_before, removed_before = len(self._chunks), len(self._removed)
        try:
            self._write_rows(self._source.changed_rows(shard, since))
            for ids in self._source.removed_ids(shard, since):
                file = self._draft.add("safetensors", *chunks.encode_removed_file(ids))
                self._removed.append(file)
        except Untracked:
            self._draft.take_back(self._chunks[chunks_before:] + self._removed[removed_before:])
            del self._chunks[chunks_before:], self._removed[removed_before:]
            return False
        return True

    def _write_rows(self, rows: Iterable[AgedChunk]) -> None:
        spec = self._source.spec
        files: list[Future[SavedFile]] = []
        disk = Workers("embank-save", threads=1, places=1)  # Writes a chunk while the next comes.
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(disk.wait)
                stack.callback(disk.stop)
                for chunk, ages in rows:
                    try:
                        chunks.check_chunk(chunk, spec)
                    except InvalidArgument as error:
                        raise about(f"{spec.label} could not be loaded again", error) from None
                    if files:
                        files[-1].result()
                    parts = chunks.encode_chunk_file(chunk, ages)
                    add = functools.partial(self._draft.add, "safetensors", *parts)
                    files.append(disk.submit(add))
                    self._meter.advance(len(chunk.ids) * chunks.saved_row_bytes(spec))
        except Untracked:
            self._draft.take_back([file.result() for file in files])
            raise
        self._chunks += [file.result() for file in files]


def _goes_on(earlier: Tracking | None, now: Tracking | None) -> bool:
    """Whether both are of one table. A tracker's id is random, and outlasts a rename."""
    if not (earlier and now) or len(earlier.cursor.parts) != len(now.cursor.parts):
        return False
    pairs = zip(earlier.cursor.parts, now.cursor.parts, strict=True)
    return any(old.tracker and old.tracker == new.tracker for old, new in pairs)
