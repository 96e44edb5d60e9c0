"""One shard's part of a table. The caller holds the shard's lock and brackets the device."""

from dataclasses import dataclass

import numpy as np

from embank_kernels.checks import first_where
from embank_kernels.cpu.group import distinct
from embank_kernels.device import Device, Update
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.optim.rule import Hyperparameter
from embank_kernels.program.graph import GRADIENT
from embank_protos import placement
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.modes import Async, Mode, Sync, encode_mode
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.specs import encode_spec
from embank_protos.limits import check_call_bytes
from embank_protos.spec import TableSpec
from embank_protos.v1 import table_pb2 as pb
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.index import Capacity, DenseIndex, Index, Watcher
from embank_server.tables.storage import Storage
from embank_server.tables.sync_steps import SyncSteps
from embank_server.tables.update_stats import UpdateStats

_FILL_BYTES = 1 << 20  # First values are made in pieces that stay in the cache.
_SLOT_PREFIX = "slot."


@dataclass
class Counts:
    """Since the process started. They are for metrics, and no part of the table's state."""

    updates: int = 0
    rows_updated: int = 0
    rows_skipped: int = 0
    ids_looked_up: int = 0
    pushes_rejected: int = 0
    pushes_repeated: int = 0
    pushes_stale: int = 0
    rows_evicted: int = 0


class Table:
    """Takes no memory until `allocate`, so that `bytes` can be asked first."""

    def __init__(self, id: int, lineage: int, spec: TableSpec, shard: int, shards: int) -> None:
        self.id, self.lineage, self.spec = id, lineage, spec
        self._shard, self._shards = shard, shards
        self.stage = pb.STAGE_CREATING
        self.mode: Mode = Async()
        self._mode_chosen = False  # Trainers warn of a mode that is only the default.
        self.steps: SyncSteps | None = None  # Set while the mode is Sync.
        self.updates = self.writes = 0
        self.hyperparameters: dict[str, Hyperparameter] = {}
        self.scalars: Array = np.empty(0)
        if spec.rule:
            self.set_hyperparameters(spec.rule.hyperparameters)
        self.index: Index = (
            DenseIndex(spec.rows, shard, shards) if spec.rows else HashIndex(spec, shard, shards)
        )
        # Called before rows, slots or the index's bookkeeping change, with their positions. One
        # change may call it several times, also with positions that the table has just grown by.
        self.watcher: Watcher | None = None
        self.counts, self.stats = Counts(), UpdateStats(spec)
        self._encoded_spec = encode_spec(spec)

    def allocate(self, device: Device, memory_limit: int, fill: bool = True) -> None:
        """Compile the rule and give every row its first values. Slow, so never under a lock.

        Without `fill` the rows are left to `import_rows`.
        """
        spec, capacity = self.spec, self.index.capacity
        self._device = device
        self.run_update: Update | None = self._compile(device)
        most_rows = 0 if spec.rows else memory_limit // spec.row_bytes
        self.storage = Storage(device, spec, capacity, most_rows)
        self.storage.first_rows(np.empty(0, INT64))  # Compiles what new rows will need.
        step = max(1, _FILL_BYTES // spec.row_bytes)
        for start in range(0, capacity if fill else 0, step):
            with device.call():
                ids, positions = self.index.stored(start, start + step)
                self.storage.write(positions, self.storage.first_rows(ids))

    @property
    def bytes(self) -> int:
        return self.bytes_at(self.index.room) + (self.steps.bytes if self.steps else 0)

    def bytes_at(self, room: Capacity) -> int:
        return room.rows * self.spec.row_bytes + self.index.bytes_at(room)

    def grow(self, room: Capacity) -> None:
        self.storage.grow(room.rows)
        self.index.grow(room)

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
        )

    def set_hyperparameters(self, values: dict[str, Hyperparameter]) -> None:
        assert self.spec.rule
        self.hyperparameters, self.scalars = values, self.spec.rule.scalars(values)

    def keeps_steps(self, mode: Mode) -> bool:
        """Whether steps in progress can go on under this mode."""
        return isinstance(mode, Sync) and bool(self.steps and self.steps.trainers == mode.trainers)

    def set_mode(self, mode: Mode) -> None:
        if not self.keeps_steps(mode):
            self.steps = SyncSteps(mode.trainers) if isinstance(mode, Sync) else None
        self.mode, self._mode_chosen = mode, True

    def check_owned(self, ids: Array) -> None:
        if (
            self._shards > 1
            and (wrong := placement.shards_of(ids, self._shards) != self._shard).any()
        ):
            owner = placement.shards_of(ids[wrong][:1], self._shards)[0]
            raise InvalidArgument(
                f"{first_where('ids', ids, wrong)}, which belongs to shard {owner}, "
                f"but this is shard {self._shard} of {self._shards}"
            )

    def rows_for(self, ids: Array, most_bytes: int) -> tuple[Array, Array]:
        """Served rows on the device, and on the host each id's position in them."""
        positions = self.index.find(ids)
        if self.spec.rows or positions.min(initial=0) >= 0:
            return self.storage.served, positions
        # An unknown id is not stored, so the kernel gets a copy of just the rows that it needs.
        unique, places = distinct(ids)
        size = len(unique) * self.spec.dim * self.spec.compute_type.itemsize
        check_call_bytes(
            f"{self.spec.label}: the rows of a lookup with unknown ids", size, most_bytes
        )
        return self._device.upload([self.read(unique, slots=False).values])[0], places

    def read(self, ids: Array, slots: bool) -> Chunk:
        """Served rows, and their state if asked, with first values for unknown ids."""
        positions = self.index.find(ids)
        known = positions >= 0
        if known.all():
            return self.storage.read(ids, positions, False, slots)
        stored = self.storage.read(ids[known], positions[known], False, slots)
        first = self.storage.first_rows(ids[~known], slots)
        fresh = 0 if self.spec.unknown == "zeros" else first.values
        assert stored.values is not None
        return Chunk(
            ids,
            _merged(known, stored.values, fresh),
            {name: _merged(known, slot, first.slots[name]) for name, slot in stored.slots.items()},
        )

    def place(self, ids: Array, now: float, admit_all: bool) -> Array:
        """The positions of distinct ids that are about to change. New rows get first values."""
        positions, new, evicted = self.index.place(ids, now, admit_all, self._before_change)
        self.counts.rows_evicted += evicted
        if new is not None:
            self.storage.write(positions[new], self.storage.first_rows(ids[new]))
        return positions

    def expire(self, now: float) -> None:
        self.counts.rows_evicted += self.index.expire(now, self._before_change)

    def export_state(self) -> dict[str, Array]:
        """A copy of what belongs to no one position. `capacity` says how many positions exist.

        Snapshots hold the keys of this and of `export_rows`, so they never change.
        """
        return self.index.export_state()

    def export_rows(self, positions: Array) -> dict[str, Array]:
        """A copy, on the host, of all that these positions hold, be they in use or free."""
        _, values, slots = self.storage.read(positions, positions, exact=True, slots=True)
        assert values is not None
        named = {_SLOT_PREFIX + name: slot for name, slot in slots.items()}
        return {"values": values, **named, **self.index.export_rows(positions)}

    def import_state(self, state: dict[str, Array]) -> None:
        """On a new table: this, then `import_rows` for every position, then `finish_import`."""
        self.index.import_state(state)
        self.storage.grow(self.index.capacity)

    def import_rows(self, positions: Array, arrays: dict[str, Array]) -> None:
        slots = {name: arrays[_SLOT_PREFIX + name] for name in self.spec.slots}
        self.storage.write(positions, Chunk(positions, arrays["values"], slots))
        self.index.import_rows(positions, arrays)

    def finish_import(self) -> None:
        self.index.finish_import()

    def _before_change(self, positions: Array) -> None:
        if self.watcher and len(positions):
            self.watcher(positions)

    def _compile(self, device: Device) -> Update | None:
        spec = self.spec
        if spec.rule is None:
            return None
        program, dtypes = spec.rule.program, [spec.exact_type]
        dtypes.insert(GRADIENT, spec.compute_type)
        dtypes += [column.dtype for column in spec.slots.values()]
        if spec.master_weights:
            program, dtypes = program.with_served_copy(), [*dtypes, spec.dtype]
        return device.compile_update(program, dtypes, spec.dim)


def _merged(known: Array, stored: Array, fresh: Array | float | None) -> Array:
    merged = np.empty((len(known), *stored.shape[1:]), stored.dtype)
    merged[known], merged[~known] = stored, fresh
    return merged
