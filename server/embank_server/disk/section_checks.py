"""Checks that a snapshot's sections make sense, before kernels are given them.

A checksum shows that a frame is as it was written, not that it was written right: a faulty writer,
memory or repair tool can seal nonsense. Kernels check no bounds, so a wrong position or id would
overwrite the shard's memory or other rows.

Invariant: whatever passes is a state that changes could have led to, as far as any kernel relies
on it. Row values are not judged, and keys and arrays that are not known here are left alone.
"""

import json
import math

import numpy as np
from google.protobuf.message import DecodeError

from embank_kernels.checks import as_finite, as_integer
from embank_kernels.cpu.group import distinct
from embank_kernels.cpu.time_tree import FREE
from embank_kernels.dtypes import BOOL, FLOAT64, INT64, TABLE_TYPES, UINT8, UINT64, Array, DType
from embank_kernels.errors import InvalidArgument, about
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.codecs.sites import check_sites
from embank_protos.codecs.specs import decode_spec
from embank_protos.codecs.usage import MOST_WAITING
from embank_protos.limits import MAX_COUNTER
from embank_protos.placement import rows_on
from embank_protos.spec import TableSpec
from embank_protos.v1 import move_pb2
from embank_protos.v1 import table_pb2 as pb
from embank_server.disk.frames import FIFTH_VERSION, Frame
from embank_server.disk.sections import END, Section, decode_section
from embank_server.state.state import State
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.sync_steps import SyncSteps
from embank_server.tables.table import Table

_DTYPES = {dtype.name: dtype for dtype in (*TABLE_TYPES.values(), INT64, UINT64, UINT8)}
_MOST_SECONDS = 2.0**53
_LARGEST_ID = 2**64 - 1
_ROWS_AT_ONCE = 1 << 18


def check_time(name: str, seconds: object) -> None:
    """Refuse a value that the serving clock cannot have."""
    if not 0 <= as_finite(name, seconds) <= _MOST_SECONDS:
        raise InvalidArgument(f"{name} is {seconds}, but must be from 0 to {_MOST_SECONDS:g}")


class SectionChecks:
    """For one snapshot of `file_bytes`. Its methods raise `InvalidArgument`."""

    def __init__(self, state: State, file_bytes: int, version: int) -> None:
        self._version = version
        self._state = state
        self._unclaimed_bytes = file_bytes
        self._last_kind: str | None = None
        self._names: set[str] = set()
        self._seen: dict[int, Array] = {}  # For each table, which positions have had their rows.
        self._last_updates: dict[int, float] = {}  # Of the tables that keep their rows' times.

    def section_of(self, frame: Frame) -> Section:
        """Decode and check the next section. The one before it must have been restored."""
        section = checked_section(frame)
        checks = {
            "shard": self._check_shard,
            "table": self._check_table,
            "steps": self._check_steps,
            "held": self._check_held,
            "rows": self._check_rows,
            END.kind: self._check_end,
        }
        kind = section.kind
        if kind not in checks:
            raise InvalidArgument(f"its kind is {kind!r:.40}, but must be one of {list(checks)}")
        if (kind == "shard") != (self._last_kind is None) or self._last_kind == END.kind:
            raise InvalidArgument(f"{kind!r} may not follow {self._last_kind or 'the head'}")
        checks[kind](section)
        self._last_kind = kind
        return section

    def check_indexes(self) -> None:
        """When all has been restored: each stored id is this shard's, and leads to its own row."""
        for table in self._state.all_tables():
            if table.spec.rows is not None:
                continue
            count = 0
            for start in range(0, table.index.capacity, _ROWS_AT_ONCE):
                ids, positions = table.index.stored(start, start + _ROWS_AT_ONCE)
                _check_own_ids(table, ids)
                if not np.array_equal(table.index.find(ids), positions):
                    raise InvalidArgument(f"{table.spec.label} has two rows for one id")
                count += len(ids)
            if count != table.index.count:
                raise InvalidArgument(
                    f"{table.spec.label} has {count} rows, but its count is {table.index.count}"
                )

    def _check_shard(self, section: Section) -> None:
        cluster = section.values.get("cluster")
        if not isinstance(cluster, str) or cluster.encode(errors="ignore").decode() != cluster:
            raise InvalidArgument(f"cluster is {cluster!r:.40}, but must be text")
        check_time("time", section.values.get("time"))
        _number(section, "epoch", _LARGEST_ID)
        _number(section, "position", MAX_COUNTER)
        _array(section, "clients", UINT64, (None, 2))
        _array(section, "epochs", UINT64, (None, 2))
        _array(section, "dropped", UINT64, (None,))
        if "counts" in section.arrays:
            _array(section, "counts", UINT64, (None, 2))
        if "move" in section.arrays:
            _check_move(_array(section, "move", UINT8, (None,)))

    def _check_table(self, section: Section) -> None:
        info = _info_of(section)
        spec = decode_spec(info.spec)
        has_name = info.stage != pb.STAGE_REPLACED
        if info.id in self._seen or (has_name and spec.name in self._names):
            raise InvalidArgument(f"{spec.label} has the name or the id of an earlier table")
        spec.check_placement(info.placement, self._state.config.shards)
        try:
            _check_info(info, spec)
            capacity = self._check_index(section, info, spec)
        except InvalidArgument as error:
            raise about(spec.label, error) from None
        # Before any memory is taken for them: the rows must be in the file.
        row_bytes = spec.stored_width * spec.exact_type.itemsize
        if spec.storage == "disk":
            row_bytes = min(row_bytes, INT64.itemsize)
        self._unclaimed_bytes -= capacity * row_bytes
        if self._unclaimed_bytes < 0:
            raise InvalidArgument(f"it breaks off before all {capacity} rows of {spec.label}")
        if has_name:
            self._names.add(spec.name)
        self._seen[info.id] = np.zeros(capacity, BOOL)

    def _check_index(self, section: Section, info: pb.TableInfo, spec: TableSpec) -> int:
        """Returns the table's capacity."""
        config = self._state.config
        holders = list(info.placement) or range(config.shards)
        part = holders.index(config.shard) if config.shard in holders else None
        capacity = _array(section, "index.capacity", INT64, (1,)).item()
        if spec.rows is not None:
            rows = 0 if part is None else rows_on(spec.rows, part, len(holders))
            return as_integer("index.capacity", capacity, rows, rows)
        most = 0 if part is None else spec.share_of_max_rows(part, len(holders)) or MAX_COUNTER
        may_overfill = most and self._version >= FIFTH_VERSION
        capacity = as_integer("index.capacity", capacity, 0, MAX_COUNTER if may_overfill else most)
        is_receiving = self._state.move.stored.phase == move_pb2.MOVE_PHASE_RECEIVING
        count = _array(section, "index.count", INT64, (1,)).item()
        as_integer("index.count", count, 0, capacity if is_receiving else min(capacity, most))
        if part is not None and spec.evicts:
            last_update = _array(section, "index.last_update", FLOAT64, (1,)).item()
            check_time("index.last_update", last_update)
            self._last_updates[info.id] = last_update
        if part is not None and spec.counts_pushes:
            ids = _array(section, "index.waiting_ids", INT64, (None,))
            as_integer("the number of waiting ids", len(ids), 0, MOST_WAITING)
            _check_distinct("index.waiting_ids", ids)
            _array(section, "index.waiting_pushes", UINT8, ids.shape)
        return capacity

    def _check_steps(self, section: Section) -> None:
        steps = _steps_of(self._table_of(section))
        _number(section, "round", MAX_COUNTER)
        _number(section, "step", MAX_COUNTER)
        check_time("opened", section.values.get("opened"))
        left = _array(section, "left", INT64, (None,))
        owners = _array(section, "owners", UINT64, (None, 2))
        for rank in (*left.tolist(), *owners[:, 0].tolist()):
            as_integer("a rank", rank, 0, steps.trainers - 1)

    def _check_held(self, section: Section) -> None:
        table = self._table_of(section)
        spec = table.spec
        _number(section, "rank", _steps_of(table).trainers - 1)
        if spec.rule is None:
            raise InvalidArgument(f"{spec.label} is frozen, so it can hold no gradient")
        ids = _array(section, "ids", INT64, (None,))
        _array(section, "rows", spec.compute_type, (len(ids), spec.dim))
        _check_distinct("ids", ids)
        _check_own_ids(table, ids)

    def _check_rows(self, section: Section) -> None:
        table = self._table_of(section)
        spec = table.spec
        seen = self._seen[table.id]
        positions = positions_of(section, len(seen))
        count = section.values["count"]
        if seen[positions].any():
            raise InvalidArgument(f"{spec.label} has had some of these positions before")
        seen[positions] = True
        if spec.storage == "disk" and "rows.addresses" in section.arrays:
            if _array(section, "rows.addresses", INT64, (count,)).min(initial=0) < 0:
                raise InvalidArgument("rows.addresses must not be negative")
        else:
            _array(section, "rows.values", spec.exact_type, (count, spec.stored_width))
            for name, column in spec.slots.items():
                _array(section, f"rows.slot.{name}", column.dtype, (count, *column.shape))
        if spec.rows is None:
            _array(section, "rows.ids", INT64, (count,))
        if "rows.holes" in section.arrays:
            _array(section, "rows.holes", UINT8, (count,))
        if (latest := self._last_updates.get(table.id)) is not None:
            times = _array(section, "rows.update_times", FLOAT64, (count,))
            if not ((times == FREE) | (np.isfinite(times) & (times <= latest))).all():
                raise InvalidArgument(f"rows.update_times must be numbers of at most {latest}")

    def _check_end(self, section: Section) -> None:
        for id, seen in self._seen.items():
            table = self._state.tables[id]
            label = table.spec.label
            if not seen.all():
                raise InvalidArgument(f"it ends without position {seen.argmin()} of {label}")
            if isinstance(table.index, HashIndex) and table.index.end > len(seen):
                raise InvalidArgument(f"{label} has more rows and holes than {len(seen)} positions")
            if table.steps and table.steps.held and table.steps.is_complete:
                raise InvalidArgument(f"{label} has an open step that waits for no rank")

    def _table_of(self, section: Section) -> Table:
        id = table_id_of(section)
        if id not in self._seen:
            raise InvalidArgument(f"table is {id}, but no earlier frame has a table with that id")
        return self._state.tables[id]


def checked_section(frame: Frame) -> Section:
    """Decode a frame whose arrays lie within it. What they hold is not yet checked."""
    _check_layout(frame)
    return decode_section(frame)


def id_and_capacity(section: Section, most: int) -> tuple[int, int]:
    """The id and the capacity in a table's section."""
    capacity = _array(section, "index.capacity", INT64, (1,)).item()
    return _info_of(section).id, as_integer("index.capacity", capacity, 0, most)


def table_id_of(section: Section) -> int:
    """The id of the table that a section belongs to."""
    return _number(section, "table", _LARGEST_ID)


def positions_of(section: Section, capacity: int) -> Array | slice:
    """The checked positions of a section of rows. They rise, and are as many as its `count`."""
    count = _number(section, "count", capacity)
    start = _number(section, "start", capacity - count)
    if "positions" not in section.arrays:
        return slice(start, start + count)
    listed = _array(section, "positions", INT64, (count,))
    if (listed[1:] <= listed[:-1]).any() or ((listed < 0) | (listed >= capacity)).any():
        raise InvalidArgument(f"positions must rise, and be from 0 to {capacity - 1}")
    return listed


def _info_of(section: Section) -> pb.TableInfo:
    try:
        return pb.TableInfo.FromString(_array(section, "info", UINT8, (None,)).tobytes())
    except DecodeError:
        raise InvalidArgument("info is not a valid TableInfo") from None


def _check_layout(frame: Frame) -> None:
    """The fields are JSON, and each array is of numbers, aligned and within the payload."""
    try:
        values = json.loads(frame.fields)
        if not isinstance(values["kind"], str):
            raise TypeError
        layouts = [
            (name, _DTYPES[layout["dtype"]], layout["offset"], layout["shape"])
            for name, layout in values["arrays"].items()
        ]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InvalidArgument("its fields are not a JSON object with `kind` and `arrays`") from None
    size = len(frame.payload)
    for name, dtype, offset, shape in layouts:
        is_valid = (
            isinstance(shape, list)
            and len(shape) <= 2
            and all(type(number) is int and 0 <= number < 2**48 for number in (offset, *shape))
            and offset % dtype.itemsize == 0
            and offset + math.prod(shape) * dtype.itemsize <= size
        )
        if not is_valid:
            raise InvalidArgument(
                f"{name:.40} has shape {shape!r:.40} at offset {offset!r:.40}, but must be aligned "
                f"and lie within the payload of {size} bytes"
            )


def _check_move(encoded: Array) -> None:
    try:
        stored = move_pb2.MoveState.FromString(encoded.tobytes())
    except DecodeError:
        raise InvalidArgument("move is not a valid MoveState") from None
    as_integer("the move's phase", stored.phase, 0, move_pb2.MOVE_PHASE_SEALED)
    check_time("the move's `since`", stored.since)
    as_finite("the move's max_pause", stored.max_pause)
    if stored.phase and not (stored.id and stored.sources.shards and stored.targets.shards):
        raise InvalidArgument("a move must have an id, sources and targets")
    check_sites(stored.sources, stored.targets, *(origin.site for origin in stored.origins))


def _check_info(info: pb.TableInfo, spec: TableSpec) -> None:
    as_integer("stage", info.stage, pb.STAGE_CREATING, pb.STAGE_REPLACED)
    if info.HasField("rename") != (info.stage in (pb.STAGE_RENAMING, pb.STAGE_REPLACED)):
        raise InvalidArgument("it must have a rename exactly if it is RENAMING or REPLACED")
    if info.stage == pb.STAGE_RENAMING and info.rename.table != info.id:
        raise InvalidArgument("its rename is of another table")
    as_integer("updates", info.updates, 0, MAX_COUNTER)
    as_integer("writes", info.writes, 0, MAX_COUNTER)
    if spec.rule:
        values = decode_hyperparameters(info.hyperparameters)
        if missing := spec.rule.hyperparameters.keys() - values.keys():
            raise InvalidArgument(f"hyperparameter {min(missing)!r} is missing")
        spec.rule.changed(spec.rule.hyperparameters, values)


def _number(section: Section, name: str, most: int) -> int:
    return as_integer(name, section.values.get(name), 0, most)


def _array(section: Section, name: str, dtype: DType, shape: tuple[int | None, ...]) -> Array:
    """In `shape`, `None` stands for any length."""
    if (array := section.arrays.get(name)) is None:
        raise InvalidArgument(f"the array {name} is missing")
    fits = array.ndim == len(shape) and all(
        wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True)
    )
    if array.dtype != dtype or not fits:
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise InvalidArgument(
            f"{name} is {array.shape} of {array.dtype}, but must be ({wanted}) of {dtype}"
        )
    return array


def _steps_of(table: Table) -> SyncSteps:
    if table.steps is None:
        raise InvalidArgument(f"{table.spec.label} has no steps, since its mode is {table.mode}")
    return table.steps


def _check_distinct(name: str, ids: Array) -> None:
    if len(distinct(ids)[0]) < len(ids):
        raise InvalidArgument(f"{name} has an id twice")


def _check_own_ids(table: Table, ids: Array) -> None:
    try:
        table.check_ids(ids)
    except InvalidArgument as error:
        raise about(table.spec.label, error) from None
