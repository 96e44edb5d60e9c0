"""Making room for the rows that a change adds, or refusing it, before it is logged."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, about
from embank_server.state import working_bytes
from embank_server.state.memory import Memory
from embank_server.tables.table import Table

Need = tuple[Table, list[Array]]  # A table, and the ids that are to change in it.
_NO_LOCK = contextlib.nullcontext()
_LEAST_IDS_AT_ONCE = 1 << 17


def may_not_fit(memory: Memory, needs: Sequence[Need], other_bytes: int) -> bool:
    """Whether `make_room` could refuse. It looks at no id, and so is quick."""
    size = other_bytes
    for table, parts in needs:
        room = table.index.room_at_most(sum(map(len, parts)))
        if room is None:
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
    growing = []
    for table, parts in needs:
        if table.spec.rows is None and parts:
            ids = parts[0] if len(parts) == 1 else distinct_ids(parts, memory.calls.take)
            queues = table.steps.held.values() if table.steps else ()
            try:
                room = table.index.room_for(ids, admit_all, max(map(len, queues), default=1))
            except Error as error:
                raise about(table.spec.label, error) from None
            if room != table.index.room:
                growing.append((table, room))
    size = sum(table.bytes_at(room) - table.bytes_at(table.index.room) for table, room in growing)
    if not growing:
        memory.require(other_bytes, purpose)
        return
    # Until the tables count their growth, a new table or a large call could take it too.
    with memory.reserve(size + other_bytes, adding_rows(growing[0][0])), exclusive:
        free = memory.limit - memory.used
        for table, room in growing:
            table.grow(room, memory.spare_room.grant(table.spare_wanted(room), free))


def distinct_ids(parts: Sequence[Array], take: Callable[[int], None]) -> Array:
    """In order of first appearance. The memory follows their number, however often they repeat.

    `take` counts that memory, and with it what placing the ids will need.
    """
    known = np.empty(0, INT64)
    waiting: list[Array] = []
    waiting_ids = most_ids = 0
    for number, part in enumerate(parts, 1):
        waiting.append(part)
        waiting_ids += len(part)
        if number == len(parts) or waiting_ids >= max(len(known), _LEAST_IDS_AT_ONCE):
            more_ids = max(0, len(known) + waiting_ids - most_ids)
            take(more_ids * working_bytes.CHANGE_ENTRY)
            most_ids += more_ids
            known = distinct(np.concatenate([known, *waiting]))[0].copy()
            waiting = []
            waiting_ids = 0
    return known


def adding_rows(table: Table) -> str:
    return f"adding rows to {table.spec.label}"
