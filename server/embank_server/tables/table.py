"""One shard's part of a table: its index and its storage, kept in step.

The index gives each id a position, and the storage has the row there. The `record` tells kernels
where both are, so that most lookups and pushes run no method of this class.

A change to rows goes in two phases. Before it is logged, `grow` allocates all that it needs, and
may refuse. Afterwards `place`, `restore_rows`, `delete` and `expire` cannot fail.

Invariant: before one of those alters a position, the next snapshot (`unsaved`) and the running one
(`watcher`) hear of it. Whatever moves an array writes its new address to the record.

The caller holds the shard's lock, and is within `Device.call`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from embank_kernels.checks import check_ids, first_where
from embank_kernels.cpu import routing
from embank_kernels.cpu.addresses import address_of, kernel_table
from embank_kernels.cpu.hashmap import MOST_POSITIONS
from embank_kernels.device import Device, Update
from embank_kernels.dtypes import FLOAT64, INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.optim.rule import Hyperparameter
from embank_kernels.records import Field
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.modes import Async, Mode, Sync, encode_mode
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.specs import encode_spec
from embank_protos.spec import CACHED_ROW_BYTES, TableSpec
from embank_protos.v1 import table_pb2 as pb
from embank_server.tables.backing import Backing
from embank_server.tables.cached_storage import CachedStorage
from embank_server.tables.counts import Counts, SearchCounts
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.index import Capacity, DenseIndex, Index, Watcher
from embank_server.tables.storage import Storage, compile_rule
from embank_server.tables.sync_steps import SyncSteps
from embank_server.tables.tracker import Tracker
from embank_server.tables.unsaved import Unsaved
from embank_server.tables.update_stats import UpdateStats

_FILL_BYTES = 1 << 20  # First values are made in pieces that stay in the cache.
_GPU_SPARE_SHARE = 8  # A table on a GPU grows by copying, and so by an eighth at a time.
# A table that grows makes spare rows ready, which kernels then add without any Python: an eighth of
# its rows, but at least so many bytes and at most so many rows, which bounds the pause.
_LEAST_SPARE_BYTES, _MOST_SPARE_ROWS = 256 << 10, 1 << 16


class Table:
    """Takes no memory until `allocate`, so that `bytes` can be asked first.

    `placement` lists the shards that hold the table, and is empty if all do. If `backing_for`
    gives one, the device holds only a `cache` of the rows.
    """

    def __init__(
        self,
        id: int,
        lineage: int,
        spec: TableSpec,
        shard: int,
        shards: int,
        placement: Sequence[int] = (),
        backing_for: Callable[[TableSpec], Backing | None] = lambda _: None,
    ) -> None:
        self.id = id
        self.lineage = lineage
        self.spec = spec
        self.placement = tuple(placement)
        self._shard, self._shards = shard, shards
        self._holders: Sequence[int] = self.placement or range(shards)
        part = self._holders.index(shard) if shard in self._holders else -1
        self.is_held = part >= 0  # Otherwise this is an empty entry, which never gets a row.
        backing = backing_for(spec)
        self.backing = backing if self.is_held else None
        self.cache: CachedStorage | None = None  # The same as `storage`, if it has a backing.
        self._memory_a_row = CACHED_ROW_BYTES if self.backing else spec.row_bytes

        # What kernels know of the table, and count for it. See `embank_kernels.records`.
        self.record = np.zeros(
            Field.SCALARS + (spec.rule.program.scalars if spec.rule else 0), INT64
        )
        self.record_address = address_of(self.record)
        self.scalars = self.record[Field.SCALARS :].view(FLOAT64)
        self.record[[Field.ROWS, Field.PART, Field.MAX_STALENESS]] = spec.rows or 0, part, -1

        self.stage = pb.STAGE_CREATING
        self.rename: pb.Rename | None = None  # This and the next are as in `TableInfo`.
        self.renamed_from = 0
        self.mode: Mode = Async()
        self._mode_chosen = False  # Trainers warn of a mode that is only the default.
        self.steps: SyncSteps | None = None  # Set while the mode is Sync. A cohort shares it.
        self.span_in_steps = 0  # Which span of the held gradients is this table's.
        self.writes = 0
        self.hyperparameters: dict[str, Hyperparameter] = {}
        if spec.rule:
            self.set_hyperparameters(spec.rule.hyperparameters)
        parts = len(self._holders)
        self.index: Index = (
            DenseIndex(spec.rows, part, parts)
            if spec.rows
            else HashIndex(spec, part, parts, self.record)
        )
        self.watcher = None
        self.tracker: Tracker | None = None
        self.unsaved = Unsaved(self.record)
        self.record[Field.BYTES_A_ROW] = self.bytes_at(Capacity(1)) - self.bytes_at(Capacity(0))
        self.stats = UpdateStats(spec, self.record)
        self.searches = SearchCounts()
        self._encoded_spec = encode_spec(spec)

    def allocate(self, device: Device, memory_limit: int, fill: bool = True) -> None:
        """Compile the rule and give every row its first values. Slow, so never under a lock.

        Without `fill` the rows are left to recovery, or to `restore_rows`.
        """
        spec = self.spec
        capacity = self.index.capacity
        parts = len(self._holders)
        self._device = device
        self.update: Update | None = compile_rule(device, spec)
        self._routing = kernel_table(
            (routing.any_foreign(parts) if parts > 1 else None, routing.blocks_kernel(parts))
        )
        self.record[[Field.ANY_FOREIGN, Field.BLOCKS]] = self._routing
        may_grow = self.is_held and not spec.rows
        self._grows_by_copying = may_grow and device.name != "cpu" and not self.backing
        self._most_rows = min(memory_limit // spec.row_bytes, MOST_POSITIONS) if may_grow else 0
        if self.backing:
            self.cache = CachedStorage(device, spec, self.backing, self.index, self.record)
            self.cache.grow(capacity)
            if isinstance(self.index, HashIndex):
                self.index.on_free = self.cache.forget
        self.storage = self.cache or Storage(device, spec, capacity, self._most_rows)
        self.record[Field.BYTES] = self.bytes_at(self.index.room)
        self.storage.describe(self.record)
        self.storage.publish(self.record)
        self.storage.first_rows(np.empty(0, INT64))  # Compiles what new rows will need.
        if not fill or self.cache:  # Behind a cache, a row that was never written needs no filling.
            return
        step = max(1, _FILL_BYTES // spec.row_bytes)
        for start in range(0, capacity, step):
            with device.call():
                ids, positions = self.index.stored(start, start + step)
                self.storage.write(positions, self.storage.first_rows(ids))

    @property
    def updates(self) -> int:
        return int(self.record[Field.UPDATES])

    @updates.setter
    def updates(self, count: int) -> None:
        self.record[Field.UPDATES] = count

    @property
    def counts(self) -> Counts:
        return Counts(*self.record[Field.NEW_UPDATES : Field.STALENESS_SUM].tolist())

    def forget_counts(self) -> None:
        self.record[Field.SAMPLE_DUE : Field.SEED] = 0
        self.stats = UpdateStats(self.spec, self.record)

    @property
    def watcher(self) -> Watcher | None:
        """Called before rows, slots or the index's bookkeeping change, with their positions.

        One change may call it several times, also with positions that the table has just grown by.
        If the watcher has a stash, an update calls it only when that is full.
        """
        return self._watcher

    @watcher.setter
    def watcher(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self.record[Field.STASH_ROOM] = 0
        self.record[Field.STASHED] = 0
        self.record[Field.BY_HAND] = watcher is not None or not self.index.is_plain

    def track(self, tracker: Tracker | None) -> None:
        """Start or stop telling a tracker of changes. Needs the shard's lock."""
        if tracker:
            tracker.cover(max(self.index.capacity, int(self.record[Field.ALLOCATED])))
        else:
            self.record[Field.CHANGED] = 0
        self.tracker = tracker
        if isinstance(self.index, HashIndex):
            self.index.on_removal = tracker.note_removed if tracker else None

    def note_changed(self, positions: Array) -> None:
        """Tell the tracker of rows that changed without a kernel's update, which marks its own."""
        if self.tracker:
            self.tracker.note_changed(positions)

    @property
    def bytes(self) -> int:
        """What the table counts against `--memory-limit`, with the gradients that it holds."""
        return self.bytes_at(self.index.room) + int(self.record[Field.HELD_BYTES])

    def bytes_at(self, room: Capacity) -> int:
        return room.rows * self._memory_a_row + self.index.bytes_at(room)

    def host_bytes_at(self, rows: int) -> int:
        """The host's memory for so many rows of a host table on a GPU. `bytes` leaves it out."""
        return rows * self.spec.row_bytes if self.backing and self.spec.storage == "host" else 0

    @property
    def snapshot_bytes(self) -> int:
        """About what it takes in a whole snapshot."""
        return self.bytes + self.host_bytes_at(self.index.capacity)

    @property
    def spare_bytes(self) -> int:
        """The GPU memory of rows that are allocated ahead of need. On a CPU those cost nothing."""
        if not self._grows_by_copying:
            return 0
        return self.storage.bytes - self.index.capacity * self.spec.row_bytes

    def spare_wanted(self, room: Capacity) -> int:
        """The `spare_bytes` that it would like to take in growing to this."""
        if not self._grows_by_copying or room.rows <= self.storage.rows:
            return 0
        rows = max(room.rows // _GPU_SPARE_SHARE, self._spare_rows(room.rows))
        return rows * self.spec.row_bytes

    def grow(self, room: Capacity, spare_bytes: int = 0) -> None:
        """Allocate `room` and some spare rows. Needs the exclusive lock, since arrays may move.

        `spare_bytes` is what a table on a GPU has been granted of `spare_wanted`.
        """
        stored = ready = int(self.record[Field.ALLOCATED])
        if room.rows > ready:
            stored = ready = room.rows + self._spare_rows(room.rows)
            if self._grows_by_copying:
                stored = max(self.storage.rows, room.rows + spare_bytes // self.spec.row_bytes)
                ready = min(ready, stored)
        if self.tracker:
            self.tracker.cover(ready)
        self.unsaved.cover(ready)
        try:
            self.storage.grow(stored)
        finally:  # Some arrays may have moved before another was refused.
            self.storage.publish(self.record)
        self.index.grow(room, ready - room.rows)
        self.record[Field.ALLOCATED] = ready
        self.record[Field.BYTES] = self.bytes_at(self.index.room)

    def shrink(self) -> None:
        """Give up `spare_bytes`. Under the exclusive lock, and with no update pending."""
        self.record[Field.ALLOCATED] = self.index.capacity
        try:
            self.storage.shrink(self.index.capacity)
        finally:
            self.storage.publish(self.record)

    def info(self) -> pb.TableInfo:
        return pb.TableInfo(
            id=self.id,
            lineage=self.lineage,
            spec=self._encoded_spec,
            stage=self.stage,
            mode=encode_mode(self.mode) if self._mode_chosen else None,
            hyperparameters=encode_hyperparameters(self.hyperparameters),
            rows=self.index.count,
            bytes=self.bytes,
            updates=self.updates,
            writes=self.writes,
            placement=self.placement,
            renamed_from=self.renamed_from,
            rename=self.rename,
            host_bytes=self.host_bytes_at(self.index.capacity),
        )

    def take_name(self, name: str, id: int, lineage: int) -> None:
        """Rename the table. That changes `id`, so code that releases the lock keeps a copy."""
        self.renamed_from = self.id
        self.id, self.lineage = id, lineage
        self.spec = replace(self.spec, name=name)
        self._encoded_spec = encode_spec(self.spec)

    def set_hyperparameters(self, values: dict[str, Hyperparameter]) -> None:
        assert self.spec.rule
        self.hyperparameters = values
        self.scalars[:] = self.spec.rule.scalars(values)

    def keeps_steps(self, mode: Mode) -> bool:
        """Whether steps in progress can go on under this mode."""
        return isinstance(mode, Sync) and bool(self.steps and self.steps.trainers == mode.trainers)

    def set_mode(self, mode: Mode) -> None:
        if not self.keeps_steps(mode):
            self.steps = SyncSteps(mode.trainers) if isinstance(mode, Sync) else None
        self.mode = mode
        self._mode_chosen = True
        staleness = mode.max_staleness if isinstance(mode, Async) else None
        self.record[Field.MAX_STALENESS] = -1 if staleness is None else staleness
        self.record[Field.IS_SYNC] = isinstance(mode, Sync)

    def check_protocol(self, protocol: int) -> None:
        """Refuse a client that cannot read int8, or would send ids to shards without the table."""
        if self.spec.is_quantized and not protocol:
            raise InvalidArgument(
                f"{self.spec.label} has dtype int8, which a client of protocol 0, such as embank "
                "0.1, cannot read; upgrade the client, or load the rows into a table of floats"
            )
        if self.placement and not protocol:
            raise InvalidArgument(
                f"{self.spec.label} is on {len(self.placement)} of the {self._shards} shards, "
                "which a client of protocol 0, such as embank 0.1, cannot use; upgrade the client, "
                "or create the table without `shards`"
            )

    def check_ids(self, ids: Array) -> None:
        """Refuse an id that is outside the table, or that is another shard's."""
        check_ids(ids, ids.min(initial=0), ids.max(initial=0), self.spec.rows)
        self.check_owned(ids)

    def check_owned(self, ids: Array) -> None:
        if self._shards == 1:
            return
        owners = np.asarray(self._holders)[routing.shards_of(ids, len(self._holders))]
        if (wrong := owners != self._shard).any():
            raise InvalidArgument(
                f"{first_where('ids', ids, wrong)}, which belongs to shard {owners[wrong][0]}, "
                f"but this is shard {self._shard} of {self._shards}"
            )

    def read(self, ids: Array, slots: bool, for_update: bool = False) -> Chunk:
        """Served rows, and their state if asked, with first values for unknown ids.

        `for_update` gives the rows as an update would find them, from the master copy if any.
        """
        positions = self.index.find(ids)
        known = positions >= 0
        if known.all():
            return self.storage.read(ids, positions, for_update, slots)
        stored = self.storage.read(ids[known], positions[known], for_update, slots)
        first = self.storage.first_rows(ids[~known], slots)
        fresh = 0 if self.spec.unknown == "zeros" and not for_update else first.values
        assert stored.values is not None
        return Chunk(
            ids,
            _merged(known, stored.values, fresh),
            {name: _merged(known, slot, first.slots[name]) for name, slot in stored.slots.items()},
        )

    def place(self, ids: Array, now: float, admit_all: bool) -> Array:
        """The positions of distinct ids that are about to change. New rows get first values."""
        positions, new, evicted = self.index.place(ids, now, admit_all, self._before_change)
        self.record[Field.ROWS_EVICTED] += evicted
        if new is not None:
            self._fill(ids[new], positions[new])
        return positions

    def restore_rows(
        self, chunk: Chunk, times: Array | None, now: float, may_overfill: bool
    ) -> None:
        """Set whole rows of distinct ids. `times` are their last updates, if the table evicts."""
        if times is None:
            placed = self.index.place(chunk.ids, now, True, self._before_change)
        else:
            assert isinstance(self.index, HashIndex)
            times = np.minimum(times, now)
            placed = self.index.restore_rows(chunk.ids, times, self._before_change, may_overfill)
        self.record[Field.ROWS_EVICTED] += placed.evicted
        kept = np.flatnonzero(placed.positions >= 0) if placed.evicted else slice(None)
        self.storage.write(placed.positions[kept], chunk.take(kept))
        self.note_changed(placed.positions)

    def trim(self) -> None:
        """Evict what `restore_rows` has put beyond this shard's share of `max_rows`."""
        if isinstance(self.index, HashIndex):
            self.record[Field.ROWS_EVICTED] += self.index.trim(self._before_change)

    def delete(self, ids: Array) -> int:
        """Remove distinct ids, and say how many had a row. With `rows`, they get first values."""
        count = self.remove(ids)
        self.record[Field.ROWS_DELETED] += count
        return count

    def remove(self, ids: Array) -> int:
        """As `delete`, but the metrics do not count them."""
        if isinstance(self.index, HashIndex):
            return self.index.delete(ids, self._before_change)
        positions = self.index.find(ids)
        self._before_change(positions)
        if self.cache:
            self.cache.forget(positions)
        else:
            self._fill(ids, positions)
        self.note_changed(positions)
        return len(ids)

    def expire(self, now: float) -> None:
        self.record[Field.ROWS_EVICTED] += self.index.expire(now, self._before_change)

    def _fill(self, ids: Array, positions: Array) -> None:
        step = max(1, _FILL_BYTES // self.spec.row_bytes)
        for start in range(0, len(ids), step):
            piece = slice(start, start + step)
            self.storage.write(positions[piece], self.storage.first_rows(ids[piece]))

    def _spare_rows(self, rows: int) -> int:
        if self.cache or not self.index.is_plain:
            return 0
        wanted = max(rows // 8, _LEAST_SPARE_BYTES // int(self.record[Field.BYTES_A_ROW]))
        return max(0, min(wanted, _MOST_SPARE_ROWS, self._most_rows - rows))

    def _before_change(self, positions: Array) -> None:
        self.unsaved.note(positions)
        if self.watcher and len(positions):
            self.watcher(positions)


def _merged(known: Array, stored: Array, fresh: Array | float | None) -> Array:
    merged = np.empty((len(known), *stored.shape[1:]), stored.dtype)
    merged[known], merged[~known] = stored, fresh
    return merged
