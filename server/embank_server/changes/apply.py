"""Running tables' rules on gradients, and making room for the rows that this adds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embank_kernels.backends import HOST
from embank_kernels.cpu.group import distinct
from embank_kernels.device import Device
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, about
from embank_kernels.gradient import row_term, summed
from embank_kernels.types import Groups, Term
from embank_protos.codecs.modes import Sync
from embank_server.state.memory import Memory
from embank_server.tables.sync_steps import Held
from embank_server.tables.table import Table

Need = tuple[Table, list[Array]]  # A table, and the ids that are to change in it.


class Pending(NamedTuple):
    """A gradient for one update, grouped, on the host."""

    table: Table
    groups: Groups
    term: Term


def may_not_fit(memory: Memory, needs: Sequence[Need], held_bytes: int) -> bool:
    """Whether `make_room` could refuse. It looks at no id, and so is quick."""
    size = held_bytes
    for table, parts in needs:
        room = table.index.room_at_most(sum(map(len, parts)))
        if room is None:
            return True
        size += table.bytes_at(room) - table.bytes_at(table.index.room)
    return memory.used + size > memory.limit


def make_room(
    memory: Memory, needs: Sequence[Need], held_bytes: int = 0, admit_all: bool = False
) -> None:
    """Grow each table to take its ids, or refuse. Each array's ids are distinct. No row changes.

    Tables grow by just what they need, so the whole limit is usable, and recovery needs no more
    memory than the changes took at first.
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
    what = f"adding rows to {growing[0][0].spec.label}" if growing else "holding the gradient"
    memory.require(size + held_bytes, what)
    for table, room in growing:
        table.grow(room)


def finished_steps(table: Table, now: float, complete_only: bool = True) -> list[Pending]:
    """End the steps of a Sync table that can end, and return an update for each."""
    assert table.steps
    assert isinstance(table.mode, Sync)
    updates = []
    while gradients := table.steps.take_step(now, complete_only):
        term = _reduced(gradients, table.mode.reduce == "mean")
        updates.append(Pending(table, HOST.group(term.ids, term.offsets), term))
    return updates


def _reduced(gradients: list[Held], mean: bool) -> Term:
    if len(gradients) == 1:
        return row_term(*gradients[0])
    term = row_term(*(np.concatenate(arrays) for arrays in zip(*gradients, strict=True)))
    if not mean:
        return term
    ids, rows = summed(HOST, term)
    rows /= len(gradients)
    return row_term(ids, rows)


def apply_updates(device: Device, updates: Sequence[Pending], now: float) -> None:
    """One update of each table, in order, with one copy to the device unless a table recurs."""
    if len({update.table.id for update in updates}) < len(updates):
        for update in updates:
            apply_updates(device, [update], now)
        return
    placed = [table.place(groups.ids, now, admit_all=False) for table, groups, _ in updates]
    needed: list[Array | None] = []
    for positions, (_, groups, term) in zip(placed, updates, strict=True):
        needed += (positions, *groups[1:], term.values, term.weights, term.winners)
    arrays, outcomes = device.upload(needed), []
    for number, (table, groups, term) in enumerate(updates):
        where, starts, entries, bags, values, weights, winners = arrays[7 * number : 7 * number + 7]
        sampled = table.stats.before(
            table.storage, table.hyperparameters, placed[number], groups, term
        )
        assert table.run_update
        skipped = table.run_update(
            table.storage.operands,
            table.scalars,
            where,
            Groups(groups.ids, starts, entries, bags),
            Term(term.ids, term.offsets, values, weights, winners),
        )
        outcomes.append((skipped, sampled))
    for (table, _, _), positions, (skipped, sampled) in zip(updates, placed, outcomes, strict=True):
        admitted = len(positions) if table.spec.rows else int(np.count_nonzero(positions >= 0))
        skipped = int(skipped)
        table.updates += 1
        table.counts.updates += 1
        table.counts.rows_updated += admitted - skipped
        table.counts.rows_skipped += skipped
        if sampled:
            sampled()
