"""All that a shard holds, and the locks that guard it.

The locks are taken in this order:

1. `creating`, while a new table is allocated or a rename is checked.
2. `changing`, by one change at a time, from its check until it has been applied. Holding it is
   called a *turn*. It gives changes, and so the log, their order.
3. `lock`, which lookups share. A change takes it exclusively to apply itself, or to move an array.

So the state stands still for whoever holds `changing` or shares `lock`.
"""

import threading
import time
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from embank_kernels.cpu.batched.counting import read_fields
from embank_kernels.cpu.memory import total_memory
from embank_kernels.device import Device
from embank_kernels.dtypes import INT64, UINT64
from embank_kernels.errors import NotFound
from embank_kernels.records import Field
from embank_protos.codecs.status import WrongShard
from embank_protos.spec import TableSpec
from embank_protos.v1 import move_pb2, shard_pb2
from embank_protos.v1 import table_pb2 as pb
from embank_server.config import Config, Share, usable_cores
from embank_server.state.cohorts import Cohorts
from embank_server.state.dedup import ClientNumbers
from embank_server.state.epochs import Epochs
from embank_server.state.group_cache import GroupCache
from embank_server.state.memory import Memory
from embank_server.state.memory_rule import MemoryRule
from embank_server.state.move import Move, MoveCounts
from embank_server.state.purges import Purges
from embank_server.state.row_cache import RowCache
from embank_server.state.rwlock import ReadWriteLock
from embank_server.state.trackers import Trackers
from embank_server.state.turns import Turns
from embank_server.tables.table import Table
from embank_server.tables.table_list import TableList

_MOST_DROPPED = 65_536
_MOST_LISTED_SPANS = 1 << 18  # Over all the lists of tables that are remembered.
_SPANS_A_LIST = 32  # What a list itself costs, in spans.
_SERVED = (pb.STAGE_READY, pb.STAGE_REPLACED)


class State:
    def __init__(self, config: Config, device: Device) -> None:
        self.config = config
        self.device = device
        self.cluster = config.cluster
        self.tables: dict[int, Table] = {}  # By id.
        self.dropped: dict[int, None] = {}  # Ids that are never to be created, oldest first.
        self.clients = ClientNumbers(config.max_clients)
        self.history = Epochs()
        self.purges = Purges()
        self.move = Move(self.now, is_replica=bool(config.replica_of))
        self.lock = ReadWriteLock()
        self.group_cache = GroupCache()
        self.changing = threading.Lock()
        self.creating = threading.Lock()
        # Held, before `lock`, for a piece of a top-k scan. A change waits for all pieces that have
        # begun, so no more begin than there are processors for.
        self.scanning = Turns(max(1, usable_cores() // config.threads))
        self.cohorts = Cohorts(self.tables.__getitem__, self.lock.exclusive)
        self._lists: dict[bytes, TableList] = {}
        self._listed_spans = 0
        self.memory = Memory(_memory_rule(config, device), self._bytes_in_tables)
        cache_bytes = _bytes_of(config.row_cache, self.memory.limit)
        self.row_cache = RowCache(cache_bytes, device, self.lock, self.changing, self.memory.calls)
        self.memory.require_on_host = self.row_cache.require_on_host
        self._catalog_changed()
        self.trackers = Trackers(self.all_tables, self.lock.shared, self.memory)
        self.start_clock(0.0)

    def start_clock(self, served: float) -> None:
        """Go on from so many seconds of serving. Time spent stopped does not count."""
        self._clock_zero = time.monotonic() - served

    def now(self) -> float:
        return time.monotonic() - self._clock_zero

    def check_addressee(self, to: shard_pb2.Addressee) -> None:
        """Refuse a request that is meant for another shard."""
        config = self.config
        if to.shards:
            if (to.shard, to.shards) != (config.shard, config.shards):
                raise WrongShard(f"shard {config.shard} of {config.shards} answers at this address")
            if to.cluster != self.cluster and to.cluster and self.cluster:
                raise WrongShard("a shard of another cluster answers at this address")

    def forget_counts(self) -> None:
        """Start the metrics from zero: what recovery applied is not new work."""
        for table in self.all_tables():
            table.forget_counts()
        self.move.counts = MoveCounts()

    def all_tables(self) -> list[Table]:
        """Safe without the lock."""
        return list(self.tables.values())

    def named(self, name: str) -> Table | None:
        """The table that has this name. A replaced one no longer does."""
        named = (table for table in self.all_tables() if table.spec.name == name)
        return next((table for table in named if table.stage != pb.STAGE_REPLACED), None)

    def renames(self) -> list[pb.Rename]:
        """The renames that have begun on this shard, and are yet to switch."""
        renaming = (table for table in self.all_tables() if table.stage == pb.STAGE_RENAMING)
        return [rename for table in renaming if (rename := table.rename)]

    def table(self, id: int, stages: Collection[int] | None = _SERVED) -> Table:
        """The table with this id, if it is at one of the stages. `None` stands for any."""
        table = self.tables.get(id)
        if table is None:
            if id in self.dropped:
                raise NotFound("the table has been dropped or renamed")
            raise NotFound(f"the table with id {id} does not exist")
        if stages is not None and table.stage not in stages:
            if table.stage == pb.STAGE_REPLACED:
                raise NotFound(
                    f"{table.spec.label} takes no changes: a rename is replacing it. If the rename "
                    "was cut short, opening the table by its name finishes it"
                )
            stage = pb.Stage.Name(table.stage).removeprefix("STAGE_").lower()
            raise NotFound(f"{table.spec.label} cannot be used: it is still {stage}")
        return table

    def table_list(self, key: bytes) -> TableList:
        """The served tables with these ids, from `key_of`. Safe without the lock."""
        lists = self._lists  # If a table goes meanwhile, a new list lands in a discarded cache.
        if (known := lists.get(key)) is None:
            known = TableList([*map(self.table, np.frombuffer(key, UINT64).tolist())], self.device)
            self._listed_spans += len(known.tables) + _SPANS_A_LIST
            if self._listed_spans > _MOST_LISTED_SPANS:
                lists.clear()
                self._listed_spans = 0
            lists[key] = known
        return known

    def check_ready(self, key: bytes) -> None:
        """Raise `NotFound` unless all the tables with these ids take pushes."""
        tables = self.table_list(key)
        if self._any_replaced:
            for table in tables.tables:
                self.table(table.id, (pb.STAGE_READY,))

    def new_table(self, id: int, lineage: int, spec: TableSpec, placement: Sequence[int]) -> Table:
        """A table for this shard, which is yet to be allocated and added."""
        config = self.config
        backing_for = self.row_cache.backing_for
        return Table(id, lineage, spec, config.shard, config.shards, placement, backing_for)

    def add(self, table: Table) -> None:
        self.tables[table.id] = table
        self._catalog_changed()

    def set_stage(self, table: Table, stage: pb.Stage) -> None:
        self.set_stages([table], stage)

    def set_stages(self, tables: Iterable[Table], stage: pb.Stage) -> None:
        for table in tables:
            table.stage = stage
        self._catalog_changed()

    def discard(self, tables: Iterable[Table]) -> None:
        """As `drop`, but their ids may be created again."""
        for table in tables:
            self.cohorts.separate(table)
            self.tables.pop(table.id, None)
        self._catalog_changed()

    def drop(self, id: int) -> None:
        """Remove a table, if it is there, and remember its id so that it is never created again."""
        if table := self.tables.get(id):
            self.cohorts.separate(table)
            del self.tables[id]
            self._catalog_changed()
        self.dropped[id] = None
        if len(self.dropped) > _MOST_DROPPED:
            del self.dropped[next(iter(self.dropped))]

    def clear(self) -> None:
        """Forget everything, for a copy of another member's state. Under both locks."""
        for id in list(self.tables):
            self.drop(id)
        self.dropped = {}
        self.clients = ClientNumbers(self.config.max_clients)
        self.history = Epochs()
        self.purges.due = 0
        self.purges.is_unfinished = False
        self.move.store(move_pb2.MoveState())

    def fit_spare_room(self) -> None:
        """Have tables give up the spare room that no longer fits. Call at the end of a turn."""
        memory = self.memory
        if memory.spare_room.most_bytes > (free := memory.limit - memory.used):
            memory.spare_room.fit(self.all_tables(), free, self._shrink)

    def _shrink(self, table: Table) -> None:
        with self.lock.exclusive, self.device.call():
            table.shrink()

    def _catalog_changed(self) -> None:
        self._lists = {}
        self._listed_spans = 0
        # The records go with their addresses, so that a reader without the lock keeps them alive.
        tables = self.all_tables()
        addresses = np.array([table.record_address for table in tables], INT64)
        self._records = addresses, [table.record for table in tables]
        self._any_replaced = any(table.stage == pb.STAGE_REPLACED for table in tables)
        self.row_cache.set_tables(tables)

    def _bytes_in_tables(self) -> int:
        addresses, _alive = self._records
        in_records = int(read_fields(addresses, Field.BYTES, 2).sum())  # With HELD_BYTES.
        return in_records + self.row_cache.counted_bytes


def _bytes_of(size: int | Share, whole: int) -> int:
    return int(whole * size.fraction) if isinstance(size, Share) else size


def _memory_rule(config: Config, device: Device) -> MemoryRule:
    on_device = device.total_memory()
    return MemoryRule(
        _bytes_of(config.memory_limit, on_device),
        config.max_bytes_in_flight,
        total_memory(),
        None if device.name == "cpu" else on_device,
    )
