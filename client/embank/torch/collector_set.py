"""The collectors of a module or an optimizer, worked on together.

While their gradients are whole batches, nothing here makes a Python call or a tensor operation for
each table: loops over the tables run in `map` and in sets, and the proxies are read in one `cat`.
"""

import operator
from collections.abc import Iterable, Mapping
from itertools import repeat
from types import MappingProxyType
from typing import Self

import numpy as np
import torch
from torch import Tensor

from embank.changes.gradient import BatchGradient, TableGradient, table_gradient_of
from embank.sharding.table_ref import TableRef
from embank.torch.collector import UNIT, Collector
from embank_kernels.cpu.batched import blocks
from embank_kernels.dtypes import INT64, Array

_GRAD = operator.attrgetter("grad")
_IS_CUDA = operator.attrgetter("is_cuda")


class CollectorSet:
    """At least one collector, all of one client."""

    def __init__(self, collectors: Iterable[Collector]) -> None:
        self.by_table = {collector.open_table.ref: collector for collector in collectors}
        self._tables = frozenset(self.by_table)
        self._numbers = {table: number for number, table in enumerate(self.by_table)}
        self._proxies = [collector.proxy for collector in self.by_table.values()]
        self._pending = next(iter(self.by_table.values())).pending

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def add(self, gradient: BatchGradient) -> None:
        """Collect a gradient of some of the tables, and keep it whole."""
        tables = gradient.tables
        faulty = None if gradient.is_finite else blocks.faulty_spans(gradient.terms, tables.formats)
        with self._pending.lock:
            self._follow_gpu()
            if faulty is not None:
                for span in np.flatnonzero(faulty).tolist():
                    self.by_table[tables.refs[span]].mark_not_finite()
            self._pending.add(gradient._replace(is_finite=faulty is None))

    def totals(
        self, scale: float, shares: Mapping[TableRef, float] = MappingProxyType({})
    ) -> tuple[list[TableGradient | BatchGradient], set[TableRef]]:
        """What has been collected, divided by the loss's scale and times any share, and its tables.

        It stays until `clear`.
        """
        gradients: list[TableGradient | BatchGradient] = []
        with self._pending.lock:
            batches = self._pending.within(self._tables)
            tables = self._pending.with_totals & self._tables
            for table in self.in_order(tables):
                if total := self.by_table[table].total(scale / shares.get(table, 1)):
                    gradients.append(table_gradient_of(total))
            if batches:
                factors = _values_of(self._grads()) / UNIT / scale
                if shares:
                    factors *= list(map(shares.get, self.by_table, repeat(1)))
                factors[np.isnan(factors)] = 1  # The push then says which value is not finite.
                gradients += [self._scaled(batch.gradient, factors) for batch in batches]
        return gradients, tables.union(*[batch.tables for batch in batches])

    def clear(self) -> None:
        with self._pending.lock:
            self._pending.discard(self._tables)
            for table in self._pending.with_totals & self._tables:
                self.by_table[table].clear()
            grads = self._grads()
            # Reading is the cheaper on the CPU, but on a GPU it would wait for the stream.
            if grads[0].is_cuda or (_values_of(grads) != UNIT).any():
                torch._foreach_zero_(grads)
                torch._foreach_add_(grads, UNIT)

    def in_order(self, tables: Iterable[TableRef]) -> list[TableRef]:
        return sorted(tables, key=self._numbers.__getitem__)

    def _grads(self) -> list[Tensor]:
        self._follow_gpu()
        grads = list(map(_GRAD, self._proxies))
        if any(map(operator.is_, grads, repeat(None))):
            return [collector.grad for collector in self.by_table.values()]
        return grads

    def _follow_gpu(self) -> None:
        if torch.cuda.is_initialized() and not all(map(_IS_CUDA, self._proxies)):  # type: ignore[no-untyped-call]
            for collector in self.by_table.values():
                collector.follow_gpu()

    def _scaled(self, gradient: BatchGradient, factors: Array) -> BatchGradient:
        if (factors == 1).all():
            return gradient
        tables, terms = gradient.tables, gradient.terms
        numbers = np.fromiter(map(self._numbers.__getitem__, tables.refs), INT64)
        scaled = terms.blocks._replace(values=terms.blocks.values.copy())
        blocks.scale(terms.spans, scaled, tables.formats, factors[numbers])
        return gradient._replace(terms=terms._replace(blocks=scaled), is_finite=False)


def _values_of(grads: list[Tensor]) -> Array:
    if grads[0].is_cuda and len(set(map(Tensor.get_device, grads))) > 1:
        grads = [grad.cpu() for grad in grads]
    return torch.cat(grads).numpy(force=True)
