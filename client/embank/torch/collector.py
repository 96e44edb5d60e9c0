"""A table's gradient between `backward()` and `step()`."""

import math
import threading
import weakref
from typing import NoReturn, Self

import torch

from embank.changes.gradient import Gradient, TableGradient, table_gradient_of
from embank.lookups.query import checked_table
from embank.sharding.table_ref import TableRef
from embank.table import Table
from embank_kernels.cpu.scans import all_finite
from embank_kernels.errors import InvalidArgument

_MOST_TERMS = 64  # Beyond this they are summed, so that memory follows the rows touched.
# The proxy gradient's first value. A power of two, so that a factor applied to it is read back
# exactly, and so small that it adds nothing to a gradient norm.
_UNIT = 2.0**-200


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
            self.proxy = torch.zeros((), dtype=torch.float64, device="cpu", requires_grad=True)
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._total: TableGradient | None = None
        self.clear()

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
        with self._lock:
            total = added if self._total is None else self._total.plus(added)
            self._total = total.coalesce() if len(total.terms) > _MOST_TERMS else total
            self._follow_gpu()
            if not finite:
                self._grad.fill_(math.nan)

    def total(self, scale: float) -> Gradient | None:
        """What has been collected, divided by the loss's scale. It stays until `clear`."""
        if (total := self._total) is None:
            return None
        factor = self._grad.item() / _UNIT / scale
        if factor == 1 or math.isnan(factor):  # The push then says which value is not finite.
            return Gradient(total)
        terms = tuple(term._replace(values=term.values * factor) for term in total.terms)
        return Gradient(total._replace(terms=terms))

    def clear(self) -> None:
        with self._lock:
            self._total = None
            self._follow_gpu()
            self._grad.fill_(_UNIT)

    @property
    def _grad(self) -> torch.Tensor:
        if self.proxy.grad is None:
            with torch.inference_mode(False):
                self.proxy.grad = torch.full_like(self.proxy, _UNIT, device=self.proxy.device)
        return self.proxy.grad

    def _follow_gpu(self) -> None:
        """Move the proxy to the GPU once CUDA is in use."""
        # A GradScaler on a GPU copies its scale to the CPU without synchronising, so a gradient
        # there could be unscaled by a value that has not arrived.
        if not self.proxy.is_cuda and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            with torch.inference_mode(False):
                grad = self._grad
                self.proxy.grad = None
                self.proxy.data = self.proxy.data.cuda()
                self.proxy.grad = grad.to(self.proxy.device)


_collectors: "weakref.WeakValueDictionary[TableRef, Collector]" = weakref.WeakValueDictionary()


def collector_of(table: Table) -> Collector:
    new = Collector(table)
    return _collectors.setdefault(new.open_table.ref, new)
