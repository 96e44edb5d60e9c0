"""Making room for the rows that a change adds, or refusing it, before it is logged."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, about
from embank_server.state.memory import Memory
from embank_server.tables.table import Table

Need = tuple[Table, list[Array]]  # A table, and the ids that are to change in it.
_NO_LOCK = contextlib.nullcontext()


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
            ids = parts[0] if len(parts) == 1 else distinct(np.concatenate(parts))[0]
            queues = table.steps.held.values() if table.steps else ()
            try:
                room = table.index.room_for(ids, admit_all, max(map(len, queues), default=1))
            except Error as error:
                raise about(table.spec.label, error) from None
            if room != table.index.room:
                growing.append((table, room))
    size = sum(table.bytes_at(room) - table.bytes_at(table.index.room) for table, room in growing)
    memory.require(size + other_bytes, adding_rows(growing[0][0]) if growing else purpose)
    if growing:
        with exclusive:
            for table, room in growing:
                table.grow(room)


def adding_rows(table: Table) -> str:
    return f"adding rows to {table.spec.label}"
