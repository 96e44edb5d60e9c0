"""A shard's state as the sections of a snapshot, and back. Each section is one frame."""

import collections
import itertools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from embank_kernels.dtypes import INT64, UINT8, UINT64, Array
from embank_kernels.records import Field
from embank_protos.codecs.modes import decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import move_pb2
from embank_protos.v1 import table_pb2 as pb
from embank_server.disk.frames import (
    FIFTH_VERSION,
    FIRST_VERSION,
    FOURTH_VERSION,
    SECOND_VERSION,
    SEVENTH_VERSION,
    Frame,
    FrameWriter,
)
from embank_server.disk.table_arrays import export_rows, import_rows, import_state
from embank_server.state.epochs import Mark
from embank_server.state.state import State
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.index import Capacity
from embank_server.tables.sync_steps import Held
from embank_server.tables.table import Table

_ALIGNMENT = 16


class Section(NamedTuple):
    kind: str
    values: dict[str, Any]
    arrays: dict[str, Array]

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


END = Section("end", {}, {})


def write_section(file: FrameWriter, section: Section) -> None:
    file.append(*_encoded(section))


def frame_of(section: Section) -> Frame:
    """As a file would give it back."""
    fields, parts = _encoded(section)
    payload = np.concatenate([np.empty(0, UINT8), *(np.frombuffer(part, UINT8) for part in parts)])
    return Frame(fields, payload.data)


def _encoded(section: Section) -> tuple[bytes, list[memoryview]]:
    layout = {}
    parts = []
    offset = 0
    for name, array in section.arrays.items():
        layout[name] = {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        gap = -array.nbytes % _ALIGNMENT
        parts += [np.ascontiguousarray(array).reshape(-1).view(UINT8).data, memoryview(bytes(gap))]
        offset += array.nbytes + gap
    fields = {"kind": section.kind, **section.values, "arrays": layout}
    return json.dumps(fields, separators=(",", ":")).encode(), parts


def decode_section(frame: Frame) -> Section:
    values = json.loads(frame.fields)
    arrays: dict[str, Array] = {
        name: np.ndarray(array["shape"], np.dtype(array["dtype"]), frame.payload, array["offset"])
        for name, array in values.pop("arrays").items()
    }
    return Section(values.pop("kind"), values, arrays)


def version_for(state: State) -> int:
    """The lowest format version of a snapshot of this state.

    The counts of deletes need none: a release that ignores them has no delete to answer.
    """
    tables = state.all_tables()
    if any(table.spec.needs_late_format for table in tables):
        return SEVENTH_VERSION
    indexes = (table.index for table in tables if isinstance(table.index, HashIndex))
    if state.move.is_active or any(index.was_overfilled for index in indexes):
        return FIFTH_VERSION
    if any(table.record[Field.HOLES] or table.rename for table in tables):
        return FOURTH_VERSION
    return SECOND_VERSION if any(table.spec.shards for table in tables) else FIRST_VERSION


def capture(state: State) -> list[Section]:
    """Copy everything but the rows. Call under the lock; later changes do not alter the copy."""
    epoch, position = state.history.mark
    values = {"cluster": state.cluster, "time": state.now(), "epoch": epoch, "position": position}
    if state.purges.is_unfinished:
        values["purging"] = True
    arrays = {
        "clients": _pairs(state.clients.last.items()),
        "epochs": _pairs(state.history.ends.items()),
        "dropped": np.fromiter(state.dropped, UINT64),
    }
    if counts := state.clients.counts:
        arrays["counts"] = _pairs((client, count) for client, (_, count) in counts.items())
    if state.move.is_active:
        arrays["move"] = np.frombuffer(state.move.stored.SerializeToString(), UINT8)
    sections = [Section("shard", values, arrays)]
    for table in state.all_tables():
        sections += _capture_table(table)
    return sections


def capture_rows(table: Table, id: int, positions: Array) -> Section:
    """`positions` are ascending and distinct, and there is at least one.

    `id` is the table's at the snapshot's moment. A rename may have given it another since.
    """
    return rows_section(id, positions, export_rows(table, positions))


def rows_section(id: int, positions: Array, rows: dict[str, Array]) -> Section:
    arrays = {f"rows.{name}": array for name, array in rows.items()}
    start = int(positions[0])
    count = len(positions)
    if positions[-1] - start >= count:  # They have gaps, so `start` and `count` do not give them.
        arrays["positions"] = positions
    return Section("rows", {"table": id, "start": start, "count": count}, arrays)


def row_positions(section: Section) -> Array:
    """The positions that a section of rows holds."""
    if "positions" in section.arrays:
        return section.arrays["positions"]
    start = section.values["start"]
    return np.arange(start, start + section.values["count"], dtype=INT64)


def row_arrays(section: Section) -> dict[str, Array]:
    """The arrays of a section of rows, by the names that `rows_section` was given."""
    return _within("rows.", section.arrays)


def _capture_table(table: Table) -> list[Section]:
    arrays = {f"index.{name}": array for name, array in table.index.export_state().items()}
    arrays["info"] = np.frombuffer(table.info().SerializeToString(), UINT8)
    sections = [Section("table", {}, arrays)]
    if steps := table.steps:
        values = {"round": steps.round, "step": steps.step, "opened": steps.opened}
        members = {"left": np.fromiter(steps.left, INT64), "owners": _pairs(steps.owners.items())}
        sections.append(Section("steps", {"table": table.id, **values}, members))
        sections += [
            Section("held", {"table": table.id, "rank": rank}, _held_arrays(held, table))
            for rank, queue in steps.held.items()
            for held in queue
        ]
    return sections


def _held_arrays(held: Held, table: Table) -> dict[str, Array]:
    ids, rows = held.rows_of(table.span_in_steps)
    return {"ids": ids, "rows": rows}


def _pairs(items: Iterable[tuple[int, int]]) -> Array:
    return np.fromiter(itertools.chain.from_iterable(items), UINT64).reshape(-1, 2)


def restore(state: State, section: Section) -> None:
    """Put sections, in their order, into a state that nothing else uses yet."""
    _RESTORERS[section.kind](state, section)


def _restore_shard(state: State, section: Section) -> None:
    _, values, arrays = section
    state.cluster = values["cluster"] or state.cluster
    state.history.mark = Mark(values["epoch"], values["position"])
    state.history.ends = dict(arrays["epochs"].tolist())
    if values.get("purging"):
        state.purges.due = values["position"]
        state.purges.is_unfinished = True
    state.dropped = dict.fromkeys(arrays["dropped"].tolist())
    if "move" in arrays:
        state.move.store(move_pb2.MoveState.FromString(arrays["move"].tobytes()))
    counts = dict(arrays["counts"].tolist()) if "counts" in arrays else {}
    for client, number in arrays["clients"].tolist():
        if client in counts:
            state.clients.keep_count(client, number, counts[client])
        state.clients.record(client, number)


def _restore_table(state: State, section: Section) -> None:
    arrays = section.arrays
    info = pb.TableInfo.FromString(arrays["info"].tobytes())
    table = state.new_table(info.id, info.lineage, decode_spec(info.spec), info.placement)
    table.stage = info.stage
    table.rename = info.rename if info.HasField("rename") else None
    table.renamed_from = info.renamed_from
    table.updates = info.updates
    table.writes = info.writes
    if info.HasField("mode"):
        table.set_mode(decode_mode(info.mode))
    if table.spec.rule:
        table.set_hyperparameters(decode_hyperparameters(info.hyperparameters))
    capacity = arrays["index.capacity"].item()
    beside, what = state.row_cache.needs_of_new(table, capacity)
    # A host table takes other memory on another kind of device.
    size = table.bytes_at(Capacity(capacity)) if table.spec.storage == "host" else info.bytes
    state.memory.require(size + beside, what)
    table.allocate(state.device, state.memory.limit, fill=False)
    with state.device.call():
        import_state(table, _within("index.", arrays))
    state.add(table)


def _restore_steps(state: State, section: Section) -> None:
    _, values, arrays = section
    steps = state.tables[values["table"]].steps
    assert steps
    steps.round = values["round"]
    steps.step = values["step"]
    steps.opened = values["opened"]
    steps.left = set(arrays["left"].tolist())
    steps.owners = dict(arrays["owners"].tolist())


def _restore_held(state: State, section: Section) -> None:
    _, values, arrays = section
    table = state.tables[values["table"]]
    held = Held.of_rows(arrays["ids"], arrays["rows"])
    assert table.steps
    table.steps.held.setdefault(values["rank"], collections.deque()).append(held)
    table.record[Field.HELD_BYTES] += held.table_bytes()[0]


def _restore_rows(state: State, section: Section) -> None:
    table = state.tables[section.values["table"]]
    with state.device.call():
        import_rows(table, row_positions(section), row_arrays(section))


def _restore_end(state: State, section: Section) -> None:
    for table in state.all_tables():
        table.index.finish_import()


def _within(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


_RESTORERS = {
    "shard": _restore_shard,
    "table": _restore_table,
    "steps": _restore_steps,
    "held": _restore_held,
    "rows": _restore_rows,
    "end": _restore_end,
}
