"""The collectors of a module or an optimizer, worked on together.

While their gradients are whole batches, nothing here makes a Python call for each table: loops over
the tables run in `map`, in sets and in dicts.
"""

import warnings
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Self

from embank.changes.arithmetic import norms_of, not_finite_tables, scaled_batch
from embank.changes.gradient import BatchGradient, TableGradient, table_gradient_of
from embank.sharding.table_ref import TableRef
from embank.torch.collector import Collector

Totals = tuple[list[TableGradient | BatchGradient], set[TableRef]]


class CollectorSet:
    """At least one collector, all of one client."""

    def __init__(self, collectors: Iterable[Collector]) -> None:
        self.by_table = {collector.open_table.ref: collector for collector in collectors}
        self.tables = frozenset(self.by_table)
        first = next(iter(self.by_table.values()))
        self.pending = first.pending
        self._session = first.open_table.session
        self._numbers = {table: number for number, table in enumerate(self.by_table)}
        self._norms: dict[TableRef, float] = {}  # Before their factors.
        self._norms_version = -1

    def __deepcopy__(self, memo: object) -> Self:
        if trained := [table for table in self.by_table if table.spec.rule]:
            warnings.warn(
                f"a copy of a module shares {trained[0].spec.label} with the original, so its rows "
                "go on changing; for a snapshot, a target network or an average of the weights, "
                "give the copy the module's to_torch(), or a table of its own",
                stacklevel=1,
            )
        return self

    def add(self, gradient: BatchGradient) -> None:
        """Collect a gradient of some of the tables, and keep it whole."""
        faulty = not_finite_tables(gradient)
        with self.pending.lock:
            self.pending.not_finite |= faulty
            self.pending.add(gradient._replace(is_finite=not faulty))

    def totals(
        self, scale: float, shares: Mapping[TableRef, float] = MappingProxyType({})
    ) -> Totals:
        """The collected gradients, and the tables that have any. They stay until `clear`.

        Each is divided by the loss's `scale`, and multiplied by its table's share in `shares`.
        """
        with self.pending.lock:
            factors = self.pending.factors
            if scale != 1 or shares:
                factors = {
                    table: factors.get(table, 1) * shares.get(table, 1) / scale
                    for table in self.by_table
                }
            return self._totals(factors)

    def norm(self, table: TableRef) -> float:
        """The Euclidean norm of one table's gradient. The first call works out all the tables'."""
        with self.pending.lock:
            if self._norms_version != self.pending.version:
                self._norms = norms_of(self._session.table_lists, self._totals({})[0])
                self._norms_version = self.pending.version
            if table not in self._norms:
                return 0.0
            return self._norms[table] * abs(self.pending.factors.get(table, 1))

    def clear(self) -> None:
        with self.pending.lock:
            self.pending.clear(self.tables)
            self.pending.neglect.reset(self.tables)

    def in_order(self, tables: Iterable[TableRef]) -> list[TableRef]:
        return sorted(tables, key=self._numbers.__getitem__)

    def _totals(self, factors: Mapping[TableRef, float]) -> Totals:
        gradients: list[TableGradient | BatchGradient] = []
        batches = self.pending.within(self.tables)
        tables = self.pending.with_totals & self.tables
        for table in self.in_order(tables):
            if total := self.by_table[table].total(factors.get(table, 1)):
                gradients.append(table_gradient_of(total))
        gradients += [scaled_batch(batch.gradient, factors) for batch in batches]
        return gradients, tables.union(*[batch.tables for batch in batches])
