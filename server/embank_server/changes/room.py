"""Making room for the rows that a change adds, or refusing it, before it is logged."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager

from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, about
from embank_server.changes.id_pieces import count_unknown, distinct_ids
from embank_server.state.memory import Memory
from embank_server.state.state import State
from embank_server.state.working_bytes import CHANGE_ENTRY
from embank_server.tables.hash_index import HashIndex
from embank_server.tables.index import Capacity
from embank_server.tables.table import Table

Need = tuple[Table, list[Array]]  # A table, and the ids that are to change in it.
_NO_LOCK = contextlib.nullcontext()


def may_not_fit(memory: Memory, needs: Sequence[Need], other_bytes: int) -> bool:
    """Whether `make_room` could refuse. It looks at no id, and so is quick."""
    size = other_bytes
    for table, parts in needs:
        ids = sum(map(len, parts))
        room = table.index.room_at_most(ids)
        if room is None or table.host_bytes_at(ids):
            return True
        if not table.index.is_plain and ids * CHANGE_ENTRY > memory.calls.usual_bytes():
            return True
        size += table.bytes_at(room) - table.bytes_at(table.index.room)
    return memory.used + size > memory.limit


def make_room(
    memory: Memory,
    needs: Sequence[Need],
    other_bytes: int = 0,
    admit_all: bool = False,
    exclusive: AbstractContextManager[object] = _NO_LOCK,
    purpose: str = "holding the gradient",
) -> None:
    """Grow each table to take its ids, or refuse. Each array's ids are distinct. No row changes.

    `other_bytes` must fit too, and `purpose` names them. Tables grow under `exclusive`. They count
    just what they need, so the whole limit is usable, and recovery needs no more memory than the
    changes took at first.
    """
    rooms = []
    for table, parts in needs:
        if table.spec.rows is None and parts:
            try:
                rooms.append((table, _room_for(memory, table, parts, admit_all)))
            except Error as error:
                raise about(table.spec.label, error) from None
    if not grow_tables(memory, rooms, exclusive, other_bytes):
        memory.require(other_bytes, purpose)


def grow_tables(
    memory: Memory,
    rooms: Sequence[tuple[Table, Capacity]],
    exclusive: AbstractContextManager[object],
    other_bytes: int = 0,
) -> bool:
    """Give each table that room, or refuse. Returns whether any had less."""
    growing = [(table, room) for table, room in rooms if room != table.index.room]
    if not growing:
        return False
    size = sum(table.bytes_at(room) - table.bytes_at(table.index.room) for table, room in growing)
    on_host = sum(table.host_bytes_at(room.rows - table.index.capacity) for table, room in growing)
    memory.require_on_host(on_host, adding_rows(growing[0][0]))
    # Until the tables count their growth, a new table or a large call could take it too.
    with memory.reserve(size + other_bytes, adding_rows(growing[0][0])), exclusive:
        free = memory.limit - memory.used
        for table, room in growing:
            table.grow(room, memory.spare_room.grant(table.spare_wanted(room), free))
    return True


def hold_rows(state: State, needs: Sequence[Need], are_replaced: bool = False) -> None:
    """Bring the rows into the caches of those tables that have one, or refuse.

    A change calls it once, after `make_room`, with each table once. Rows that `are_replaced` whole
    are not read.
    """
    calls = state.memory.calls
    cached = [
        (table, parts[0] if len(parts) == 1 else distinct_ids(parts, calls))
        for table, parts in needs
        if table.cache and parts
    ]
    if cached:
        state.row_cache.hold(cached, are_replaced)


def check_rows_can_be_held(state: State, table: Table, parts: list[Array]) -> None:
    """Refuse a gradient for a Sync step if the push that ends it could not `hold_rows`."""
    cache = table.cache
    calls = state.memory.calls
    assert cache
    if cache.excess_bytes(sum(map(len, parts))):
        calls.take_briefly(cache.excess_bytes(len(distinct_ids(parts, calls))))


def _room_for(memory: Memory, table: Table, parts: list[Array], admit_all: bool) -> Capacity:
    index = table.index
    assert isinstance(index, HashIndex)
    if len(parts) > 1 and index.is_plain:
        return index.room_for_new(count_unknown(parts, index.find, memory.calls))
    ids = parts[0] if len(parts) == 1 else distinct_ids(parts, memory.calls)
    queues = table.steps.held.values() if table.steps else ()
    return index.room_for(ids, admit_all, max(map(len, queues), default=1))


def adding_rows(table: Table) -> str:
    return f"adding rows to {table.spec.label}"
