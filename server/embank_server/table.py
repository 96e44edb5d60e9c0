"""One shard's part of a table. The caller holds the shard's lock and brackets the device."""

from dataclasses import dataclass

import numpy as np

from embank_kernels.checks import first_where
from embank_kernels.cpu.group import distinct
from embank_kernels.device import Device, Update
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.expr.graph import GRADIENT
from embank_kernels.optim.rule import Hyperparameter
from embank_protos import routing
from embank_protos.chunks import Chunk
from embank_protos.modes import Async, Mode, Sync, encode_mode
from embank_protos.rules import encode_hyperparameters
from embank_protos.spec import TableSpec, encode_spec
from embank_protos.v1 import table_pb2 as pb
from embank_server.index import DenseIndex, Index
from embank_server.sampling import Sampler
from embank_server.steps import Steps
from embank_server.storage import Storage

_FILL_BYTES = 1 << 20  # First values are made in pieces that stay in the cache.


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
        self.steps: Steps | None = None  # Set while the mode is Sync.
        self.updates = self.writes = 0
        self.hyperparameters: dict[str, Hyperparameter] = {}
        self.scalars: Array = np.empty(0)
        if spec.rule:
            self.set_hyperparameters(spec.rule.hyperparameters)
        self.index: Index = DenseIndex(spec.rows or 0, shard, shards)
        self.counts, self.sampler = Counts(), Sampler(spec)
        self._encoded_spec = encode_spec(spec)

    def allocate(self, device: Device, memory_limit: int) -> None:
        """Compile the rule and give every row its first values. Slow, so never under a lock."""
        spec, capacity = self.spec, self.index.capacity
        self._device = device
        self.run_update: Update | None = self._compile(device)
        most_rows = 0 if spec.rows else memory_limit // spec.row_bytes
        self.storage = Storage(device, spec, capacity, most_rows)
        step = max(1, _FILL_BYTES // spec.row_bytes)
        for start in range(0, capacity, step):
            with device.call():
                ids, positions = self.index.stored(start, start + step)
                self.storage.write(positions, self.storage.first_rows(ids))

    @property
    def bytes(self) -> int:
        return self.bytes_at(self.index.capacity) + (self.steps.bytes if self.steps else 0)

    def bytes_at(self, capacity: int) -> int:
        return capacity * self.spec.row_bytes + self.index.bytes_at(capacity)

    def grow(self, capacity: int) -> None:
        self.storage.grow(capacity)
        self.index.grow(capacity)

    def info(self) -> pb.TableInfo:
        return pb.TableInfo(
            id=self.id,
            lineage=self.lineage,
            spec=self._encoded_spec,
            stage=self.stage,
            mode=encode_mode(self.mode),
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
            self.steps = Steps(mode.trainers) if isinstance(mode, Sync) else None
        self.mode = mode

    def check_owned(self, ids: Array) -> None:
        if (
            self._shards > 1
            and (wrong := routing.shards_of(ids, self._shards) != self._shard).any()
        ):
            owner = routing.shards_of(ids[wrong][:1], self._shards)[0]
            raise InvalidArgument(
                f"{first_where('ids', ids, wrong)}, which belongs to shard {owner}, "
                f"but this is shard {self._shard} of {self._shards}"
            )

    def rows_for(self, ids: Array) -> tuple[Array, Array]:
        """Served rows on the device, and on the host each id's position in them."""
        positions = self.index.find(ids)
        if self.spec.rows or positions.min(initial=0) >= 0:
            return self.storage.served, positions
        # An unknown id is not stored, so the kernel gets a copy of just the rows that it needs.
        unique, places = distinct(ids)
        return self._device.upload([self.read(unique, slots=False).values])[0], places

    def read(self, ids: Array, slots: bool) -> Chunk:
        """Served rows, and their state if asked, with first values for unknown ids."""
        positions = self.index.find(ids)
        known = positions >= 0
        if known.all():
            return self.storage.read(ids, positions, False, slots)
        stored = self.storage.read(ids[known], positions[known], False, slots)
        first = self.storage.first_rows(ids[~known])
        fresh = 0 if self.spec.unknown == "zeros" else first.values
        assert stored.values is not None
        return Chunk(
            ids,
            _merged(known, stored.values, fresh),
            {name: _merged(known, slot, first.slots[name]) for name, slot in stored.slots.items()},
        )

    def place(self, ids: Array, now: float, admit_all: bool) -> Array:
        """The positions of distinct ids that are about to change. New rows get first values."""
        positions, new = self.index.place(ids, now, admit_all)
        if new is not None:
            self.storage.write(positions[new], self.storage.first_rows(ids[new]))
        return positions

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
