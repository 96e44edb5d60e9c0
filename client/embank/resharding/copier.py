"""Keeping the targets' tables like the sources', which are made, dropped and renamed meanwhile."""

import collections
import functools
import math
import threading
from collections.abc import Callable

import numpy as np

from embank.changes.delivery import Delivery, to_each
from embank.files.progress import Meter, Progress
from embank.resharding.comparison import steps_by_table
from embank.resharding.pump import MovingTable, Pump
from embank.resharding.room import Room
from embank.resharding.side import Looks, Side
from embank.rpc.workers import Workers
from embank.sharding.table_ref import TableRef
from embank_kernels.errors import DataLoss, Unavailable
from embank_protos.codecs.sites import moved_id
from embank_protos.codecs.usage import MOST_WAITING
from embank_protos.v1 import move_pb2, shard_pb2, table_pb2

_MOST_THREADS = 8


class Copier:
    """Making one checks the targets' room for the tables in `looks`, and copies nothing."""

    def __init__(self, sources: Side, targets: Side, move: int, room: Room, looks: Looks) -> None:
        self._sources = sources
        self._targets = targets
        self._move = move
        self._room = room
        self._tables: dict[int, MovingTable] = {}  # By their ids on the sources.
        self._created: set[MovingTable] = set()  # On the targets.
        self._meter = Meter(None, "", 0)
        self._counting = threading.Lock()
        self._is_stopped = False
        self.bytes_sent = 0
        self._admit(looks)
        self._readers = Workers("embank-move", _MOST_THREADS, places=math.inf)
        self._senders = Workers("embank-move", _MOST_THREADS, places=math.inf)
        self._pumps = []
        ahead = targets.clock_offsets()
        for shard, offset in enumerate(sources.clock_offsets()):
            gaps = [each - offset for each in ahead]
            self._pumps.append(Pump(sources, shard, targets, gaps, self._senders, self._on_sent))

    def stop(self) -> None:
        self._is_stopped = True
        self._readers.stop()
        self._senders.stop()

    def uncopied_bytes(self, looks: Looks) -> int:
        """The size of the tables that the next round must copy in full."""
        copied = {table.source.id for table in self._created if not table.is_spoilt}
        return sum(info.bytes for look in looks for info in look.tables if info.id not in copied)

    @property
    def is_whole(self) -> bool:
        """Whether the last round left every table that it began with up to date."""
        return not any(table.is_spoilt for table in self._tables.values())

    def copy_round(self, looks: Looks, progress: Progress | None, activity: str) -> None:
        """Bring the targets up to date. `looks` list the sources' tables.

        Tables that are gone or spoilt are discarded, and new ones created, before the rows are
        copied.
        """
        ready = _ready_everywhere(looks)
        self._discard([t for id, t in self._tables.items() if t.is_spoilt or id not in ready])
        self._admit(looks)
        new = [table for table in self._tables.values() if table not in self._created]
        total = sum(ready[table.source.id] * table.bytes_a_row for table in new)
        self._meter = Meter(progress, activity, total)
        for table in new:
            self._create(table)
        self._on_each_source(Pump.copy_round)
        self._meter.finish()

    def copy_admission_counts(self) -> dict[str, int]:
        """Copy the counts. Returns how many each table loses to a shard's limit on them."""
        self._meter = Meter(None, "", 0)
        self._on_each_source(Pump.copy_admission_counts)
        lost = {}
        for table in self._tables.values():
            sent = collections.Counter[int]()
            for (_, target), count in table.waiting.items():
                sent[target] += count
            if excess := sum(max(0, count - MOST_WAITING) for count in sent.values()):
                lost[table.source.spec.label] = excess
        return lost

    def check_rows(self, looks: Looks) -> dict[str, int]:
        """With the sources frozen, check that the targets have as many rows as they do.

        Returns how many rows each table is to lose to `max_rows`.
        """
        rows = _ready_everywhere(looks)
        parts = _rows_by_shard(self._targets.look_at_tables())
        evicted = {}
        for id, table in self._tables.items():
            spec = table.source.spec
            holders = table.target.shards
            arrived = np.array([parts[shard].get(table.target.id, 0) for shard in holders])
            if arrived.sum() != rows[id]:
                raise DataLoss(
                    f"{spec.label} has {rows[id]} rows, but the new shards have {arrived.sum()}"
                )
            if count := self._room.check_shares(spec, arrived, holders):
                evicted[spec.label] = count
        return evicted

    def seal_step(self, looks: Looks, attempt: int) -> move_pb2.Move:
        """The step that gives the targets the frozen sources' modes, settings and Sync steps."""
        step = move_pb2.Move(step=move_pb2.Move.STEP_SEAL, id=self._move, attempt=attempt)
        updates = collections.Counter[int]()
        for info in (info for look in looks for info in look.tables):
            updates[info.id] = max(updates[info.id], info.updates)
        for info in looks[0].tables:
            step.arrivals.add(
                table=moved_id(info.id, self._move),
                mode=info.mode,
                hyperparameters=info.hyperparameters,
                updates=updates[info.id],
                renamed_from=info.renamed_from,
            )
        unsent = set(steps_by_table(looks))
        for barrier in (barrier for look in looks for barrier in look.move_report.barriers):
            if tables := unsent.intersection(barrier.tables):
                unsent -= tables
                step.barriers.append(barrier)
                step.barriers[-1].tables[:] = [moved_id(table, self._move) for table in tables]
        return step

    def _admit(self, looks: Looks) -> None:
        """Place the new tables, the largest first, so that small ones even the load out."""
        rows = _ready_everywhere(looks)
        new = []
        for brief in looks[0].tables:
            if brief.id in rows and brief.id not in self._tables:
                named = self._sources.describe(0, brief.spec.name).tables  # With the rule's graph.
                new += [info for info in named if info.id == brief.id]
        refs = [(TableRef.fixed(info, len(looks)), info) for info in new]
        refs.sort(key=lambda pair: rows[pair[0].id] * pair[0].spec.row_bytes, reverse=True)
        parts = _rows_by_shard(looks) if refs else []
        for source, info in refs:
            moved = table_pb2.TableInfo(
                id=moved_id(info.id, self._move),
                lineage=info.lineage,
                spec=info.spec,
                placement=self._room.place(source, rows[info.id]),
            )
            target = TableRef.fixed(moved, len(self._targets.shards))
            self._tables[info.id] = MovingTable(
                moved, source, target, [own.get(info.id, 0) for own in parts]
            )

    def _create(self, table: MovingTable) -> None:
        create = shard_pb2.CreateTable(
            table=table.info.id,
            lineage=table.info.lineage,
            spec=table.info.spec,
            stage=table_pb2.STAGE_LOADING,
            placement=table.info.placement,
        )
        requests = to_each(self._targets.shards, shard_pb2.ChangeRequest(create_table=create))
        Delivery(self._targets.sequence, requests).send()
        self._created.add(table)

    def _discard(self, tables: list[MovingTable]) -> None:
        if not tables:
            return
        ids = [table.target.id for table in tables]
        self._targets.send(
            move_pb2.Move(step=move_pb2.Move.STEP_DISCARD, id=self._move, tables=ids)
        )
        for table in tables:
            del self._tables[table.source.id]
            self._created.discard(table)
            self._room.release(table.source.id)

    def _on_each_source(self, work: Callable[[Pump, list[MovingTable]], None]) -> None:
        tables = list(self._tables.values())
        jobs = [self._readers.add(functools.partial(work, pump, tables)) for pump in self._pumps]
        for job in jobs:
            job.result()

    def _on_sent(self, size: int) -> None:
        if self._is_stopped:
            raise Unavailable("the move has ended")
        with self._counting:
            self.bytes_sent += size
            self._meter.advance(size)


def _rows_by_shard(looks: Looks) -> list[dict[int, int]]:
    return [{info.id: info.rows for info in look.tables} for look in looks]


def _ready_everywhere(looks: Looks) -> dict[int, int]:
    """The rows of each table that is READY on every shard, by its id."""
    rows = collections.Counter[int]()
    shards = collections.Counter[int]()
    for info in (info for look in looks for info in look.tables):
        rows[info.id] += info.rows
        shards[info.id] += info.stage == table_pb2.STAGE_READY
    return {id: rows[id] for id, count in shards.items() if count == len(looks)}
