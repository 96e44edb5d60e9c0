"""The tables' gradients between `backward()` and `step()`.

A table's gradient is the sum of two parts. Its `Collector` holds what came for that table alone.
The client's `PendingBatches` holds the gradients of many tables, each whole, so that its push
costs nothing for each table and reuses its lookup's route. A batch is broken up among its tables'
collectors only when some of them are stepped or cleared without the others, or when there are many.

Scaling a gradient, as clipping does, only records a factor. It is applied to both parts when they
are pushed, or before more is added.
"""

import math
import threading
import weakref
from typing import NamedTuple, NoReturn, Self

from embank.changes.arithmetic import MOST_TERMS, is_finite, scaled, scaled_batch
from embank.changes.gradient import BatchGradient, Gradient, TableGradient, table_gradient_of
from embank.lookups.query import checked_table
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.table import Table
from embank.torch.neglect import Neglect
from embank_kernels.errors import InvalidArgument


class Batch(NamedTuple):
    gradient: BatchGradient
    tables: frozenset[TableRef]


class PendingBatches:
    """One for each client. Hold `lock` to use it, or to change one of the client's collectors."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Autograd has a thread for each device.
        self.with_totals: set[TableRef] = set()  # Tables whose collectors hold a gradient.
        self.not_finite: set[TableRef] = set()
        self.factors: dict[TableRef, float] = {}
        self.version = 0  # It rises when a gradient changes by anything but its factor.
        self.neglect = Neglect()
        self._batches: list[Batch] = []

    def add(self, gradient: BatchGradient) -> None:
        tables = frozenset(gradient.tables.refs)
        self.before_adding(tables)
        self._batches.append(Batch(gradient, tables))
        if len(self._batches) > MOST_TERMS:
            batches, self._batches = self._batches, []
            _break_up(batches)
        if not tables <= self.neglect.tended:
            size = gradient.terms.blocks.values.nbytes + gradient.terms.spans.ids.nbytes
            self.neglect.note(tables, size, self.clear)

    def before_adding(self, tables: frozenset[TableRef]) -> None:
        """Apply any recorded factors of these tables, so that they spare the new gradient."""
        self.version += 1
        if not tables.isdisjoint(self.factors):
            self._apply_factors()

    def within(self, tables: frozenset[TableRef]) -> list[Batch]:
        """The batches of only these tables. Those that have other tables too are broken up."""
        inside = []
        kept = []
        mixed = []
        for batch in self._batches:
            if batch.tables <= tables:
                inside.append(batch)
                kept.append(batch)
            elif batch.tables.isdisjoint(tables):
                kept.append(batch)
            else:
                mixed.append(batch)
        self._batches = kept
        _break_up(mixed)
        return inside

    def clear(self, tables: frozenset[TableRef]) -> None:
        """Discard these tables' gradients, and keep the others'."""
        self.version += 1
        batches = self._batches
        self._batches = [batch for batch in batches if batch.tables.isdisjoint(tables)]
        overlapping = [batch for batch in batches if not batch.tables.isdisjoint(tables)]
        _break_up([batch for batch in overlapping if not batch.tables <= tables], but=tables)
        for collector in filter(None, map(_collectors.get, self.with_totals & tables)):
            collector.own = None
        self.with_totals -= tables
        self.not_finite -= tables
        if self.factors:
            self.factors = {table: self.factors[table] for table in self.factors.keys() - tables}

    def _apply_factors(self) -> None:
        factors, self.factors = self.factors, {}
        self._batches = [
            batch._replace(gradient=scaled_batch(batch.gradient, factors))
            for batch in self._batches
        ]
        for table, factor in factors.items():
            if (collector := _collectors.get(table)) and collector.own:
                collector.own = scaled(collector.own, factor)
            if not math.isfinite(factor):
                self.not_finite.add(table)


def _break_up(batches: list[Batch], but: frozenset[TableRef] = frozenset()) -> None:
    """Hand each table's part of the batches to its collector, except for the tables in `but`."""
    for batch in batches:
        for gradient in batch.gradient.by_table():
            if gradient.table not in but and (collector := _collectors.get(gradient.table)):
                collector.hold(gradient)


class Collector:
    """One for each table of a client, so that modules which share a table share its gradient."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.open_table = checked_table(table)
        self.pending = _pending.setdefault(self.open_table.session, PendingBatches())
        self.own: TableGradient | None = None  # What it holds itself, before its factor.
        self._tables = frozenset([self.open_table.ref])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(
            f"a module on {self.open_table.spec.label} cannot be pickled, since it holds a "
            "connection; save the model's state_dict(), and the table with client.save"
        )

    def add(self, gradient: Gradient) -> None:
        added = table_gradient_of(gradient)
        pending = self.pending
        finite = is_finite(added)
        with pending.lock:
            pending.before_adding(self._tables)
            self.hold(added)
            if not finite:
                pending.not_finite.add(self.open_table.ref)
            if not self._tables <= pending.neglect.tended:
                size = sum(term.values.nbytes + term.ids.nbytes for term in added.terms)
                pending.neglect.note(self._tables, size, pending.clear)

    def hold(self, gradient: TableGradient) -> None:
        """Add to `own`, with none of the bookkeeping of a new gradient."""
        total = gradient if self.own is None else self.own.plus(gradient)
        self.own = total.coalesce() if len(total.terms) > MOST_TERMS else total
        self.pending.with_totals.add(self.open_table.ref)

    def total(self, factor: float) -> Gradient | None:
        """What it holds itself, times `factor`."""
        return None if self.own is None else Gradient(scaled(self.own, factor))


_collectors: "weakref.WeakValueDictionary[TableRef, Collector]" = weakref.WeakValueDictionary()
_pending: "weakref.WeakValueDictionary[Session, PendingBatches]" = weakref.WeakValueDictionary()


def collector_of(table: Table) -> Collector:
    new = Collector(table)
    ref = new.open_table.ref
    with new.pending.lock:
        collector = _collectors.setdefault(ref, new)
        if collector is new:  # A gradient does not outlive the table's modules and optimizers.
            new.pending.clear(frozenset([ref]))
            new.pending.neglect.reset(frozenset([ref]))
    return collector
