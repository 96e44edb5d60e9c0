"""The tables' gradients between `backward()` and `step()`.

A table's gradient is the sum of two parts. Its `Collector` holds what came for that table alone.
The client's `PendingBatches` holds the gradients of many tables, each whole, so that its push
costs nothing for each table and reuses its lookup's route. A batch is broken up among its tables'
collectors only when some of them are stepped or cleared without the others, or when there are many.
"""

import math
import threading
import weakref
from typing import NamedTuple, NoReturn, Self

import torch

from embank.changes.gradient import BatchGradient, Gradient, TableGradient, table_gradient_of
from embank.lookups.query import checked_table
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.table import Table
from embank_kernels.cpu.scans import all_finite
from embank_kernels.errors import InvalidArgument

_MOST_TERMS = 64  # Beyond this they are summed, so that memory follows the rows touched.
# The proxy gradient's first value. A power of two, so that a factor applied to it is read back
# exactly, and so small that it adds nothing to a gradient norm.
UNIT = 2.0**-200


class Batch(NamedTuple):
    gradient: BatchGradient
    tables: frozenset[TableRef]


class PendingBatches:
    """One for each client. Hold `lock` to use it, or to change one of the client's collectors."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Autograd has a thread for each device.
        self.with_totals: set[TableRef] = set()  # Tables whose collectors hold a gradient.
        self._batches: list[Batch] = []

    def add(self, gradient: BatchGradient) -> None:
        self._batches.append(Batch(gradient, frozenset(gradient.tables.refs)))
        if len(self._batches) > _MOST_TERMS:
            batches, self._batches = self._batches, []
            _break_up(batches)

    def within(self, tables: frozenset[TableRef]) -> list[Batch]:
        """The batches of only these tables. Those that have other tables too are broken up."""
        inside, kept, mixed = [], [], []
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

    def discard(self, tables: frozenset[TableRef]) -> None:
        """Take these tables out of the batches, and keep the other tables' gradients."""
        batches = self._batches
        self._batches = [batch for batch in batches if batch.tables.isdisjoint(tables)]
        overlapping = [batch for batch in batches if not batch.tables.isdisjoint(tables)]
        _break_up([batch for batch in overlapping if not batch.tables <= tables], but=tables)


def _break_up(batches: list[Batch], but: frozenset[TableRef] = frozenset()) -> None:
    for batch in batches:
        for gradient in batch.gradient.by_table():
            if gradient.table not in but and (collector := _collectors.get(gradient.table)):
                collector.add(Gradient(gradient))


class Collector:
    """One for each table of a client, so that modules which share a table share its gradient.

    `GradScaler` works on `.grad`, where a sparse gradient in bag form cannot be. So `proxy.grad`
    stands in for it: it is NaN if the gradient is not finite, and whatever it has been multiplied
    by is applied to the gradient.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self.open_table = checked_table(table)
        with torch.inference_mode(False):  # It outlives whatever mode its first module is made in.
            self.proxy = torch.zeros(1, dtype=torch.float64, device="cpu", requires_grad=True)
        self.pending = _pending.setdefault(self.open_table.session, PendingBatches())
        self._total: TableGradient | None = None
        self.follow_gpu()
        self.grad.fill_(UNIT)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(
            f"a module on {self.open_table.spec.label} cannot be pickled, since it holds a "
            "connection; save the model's state_dict(), and the table with client.save"
        )

    def add(self, gradient: Gradient) -> None:
        added = table_gradient_of(gradient)
        floats = (array for term in added.terms for array in (term.values, term.weights))
        finite = all(array is None or all_finite(array) for array in floats)
        with self.pending.lock:
            total = added if self._total is None else self._total.plus(added)
            self._total = total.coalesce() if len(total.terms) > _MOST_TERMS else total
            self.pending.with_totals.add(self.open_table.ref)
            self.follow_gpu()
            if not finite:
                self.mark_not_finite()

    def mark_not_finite(self) -> None:
        self.grad.fill_(math.nan)

    def total(self, scale: float) -> Gradient | None:
        """What it holds itself, divided by the loss's scale. It stays until `clear`."""
        if (total := self._total) is None:
            return None
        factor = self.grad.item() / UNIT / scale
        if factor == 1 or math.isnan(factor):  # The push then says which value is not finite.
            return Gradient(total)
        terms = tuple(term._replace(values=term.values * factor) for term in total.terms)
        return Gradient(total._replace(terms=terms))

    def clear(self) -> None:
        """Discard what it holds itself. `CollectorSet.clear` reaches the batches too."""
        with self.pending.lock:
            self._total = None
            self.pending.with_totals.discard(self.open_table.ref)
            self.follow_gpu()
            self.grad.fill_(UNIT)

    @property
    def grad(self) -> torch.Tensor:
        if self.proxy.grad is None:
            with torch.inference_mode(False):
                self.proxy.grad = torch.full_like(self.proxy, UNIT, device=self.proxy.device)
        return self.proxy.grad

    def follow_gpu(self) -> None:
        """Move the proxy to the GPU once CUDA is in use."""
        # A GradScaler on a GPU copies its scale to the CPU without synchronising, so a gradient
        # there could be unscaled by a value that has not arrived.
        if not self.proxy.is_cuda and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            with torch.inference_mode(False):
                grad = self.grad
                self.proxy.grad = None
                self.proxy.data = self.proxy.data.cuda()
                self.proxy.grad = grad.to(self.proxy.device)


_collectors: "weakref.WeakValueDictionary[TableRef, Collector]" = weakref.WeakValueDictionary()
_pending: "weakref.WeakValueDictionary[Session, PendingBatches]" = weakref.WeakValueDictionary()


def collector_of(table: Table) -> Collector:
    new = Collector(table)
    ref = new.open_table.ref
    with new.pending.lock:
        collector = _collectors.setdefault(ref, new)
        if collector is new:  # A gradient does not outlive the table's modules and optimizers.
            new.pending.discard(frozenset([ref]))
            new.pending.with_totals.discard(ref)
    return collector
