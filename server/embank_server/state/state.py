"""All that a shard holds: what changes change, and what lookups read."""

import threading
import time
from collections.abc import Collection

from embank_kernels.device import Device
from embank_kernels.errors import NotFound
from embank_protos.v1 import table_pb2 as pb
from embank_server.config import Config, Share
from embank_server.state.dedup import ClientNumbers
from embank_server.state.epochs import Epochs
from embank_server.state.group_cache import GroupCache
from embank_server.state.memory import Memory
from embank_server.state.rwlock import ReadWriteLock
from embank_server.tables.table import Counts, Table
from embank_server.tables.update_stats import UpdateStats

_MOST_DROPPED = 65_536
_READY = (pb.STAGE_READY,)


class State:
    def __init__(self, config: Config, device: Device) -> None:
        self.config, self.device = config, device
        self.cluster = config.cluster
        self.tables: dict[int, Table] = {}  # By id.
        self.dropped: dict[int, None] = {}  # Ids that are never to be created, oldest first.
        self.clients, self.history = ClientNumbers(config.max_clients), Epochs()
        self.lock, self.group_cache = ReadWriteLock(), GroupCache()
        self.creating = threading.Lock()  # Held, before `lock`, while a new table is allocated.
        limit = config.memory_limit
        self.memory = Memory(
            int(device.total_memory() * limit.fraction) if isinstance(limit, Share) else limit,
            lambda: sum(table.bytes for table in self.all_tables()),
        )
        self.start_clock(0.0)

    def start_clock(self, served: float) -> None:
        """Go on from so many seconds of serving. Time spent stopped does not count."""
        self._clock_zero = time.monotonic() - served

    def now(self) -> float:
        return time.monotonic() - self._clock_zero

    def forget_counts(self) -> None:
        """Start the metrics from zero: what recovery applied is not new work."""
        for table in self.all_tables():
            table.counts, table.stats = Counts(), UpdateStats(table.spec)

    def all_tables(self) -> list[Table]:
        """Safe without the lock."""
        return list(self.tables.values())

    def named(self, name: str) -> Table | None:
        return next((table for table in self.all_tables() if table.spec.name == name), None)

    def table(self, id: int, stages: Collection[int] | None = _READY) -> Table:
        """The table with this id, if it is at one of the stages. `None` stands for any."""
        table = self.tables.get(id)
        if table is None:
            was = "has been dropped" if id in self.dropped else f"with id {id} does not exist"
            raise NotFound(f"the table {was}")
        if stages is not None and table.stage not in stages:
            stage = pb.Stage.Name(table.stage).removeprefix("STAGE_").lower()
            raise NotFound(f"{table.spec.label} cannot be used: it is still {stage}")
        return table

    def drop(self, id: int) -> None:
        self.tables.pop(id, None)
        self.dropped[id] = None
        if len(self.dropped) > _MOST_DROPPED:
            del self.dropped[next(iter(self.dropped))]
