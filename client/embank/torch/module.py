"""What the modules on tables have in common: one round trip, at once or ahead of time."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from embank.lookups.query import Lookup, Query, prepared_query_of
from embank.lookups.round_trip import round_trip
from embank.session import Session
from embank.table import Table
from embank.tables.open_table import OpenTable
from embank.torch.autograd import tracked
from embank.torch.collector import Collector, collector_of
from embank_kernels.errors import InvalidArgument

Features = Mapping[str, Sequence[Tensor | None] | Tensor]
Output = TypeVar("Output")
Method = TypeVar("Method")


def _not_compiled(method: Method) -> Method:
    """`torch.compile` runs it as it is, since it cannot trace a call to the shards."""
    disable: Callable[[Method], Method] = torch.compiler.disable
    return disable(method)


class Need(NamedTuple):
    """One lookup of a forward pass."""

    query: Query
    device: torch.device  # of its result
    source: object = None  # The weights or the query, which may want a gradient.


# The lookups, and what makes the module's output of their results.
Plan = tuple[list[Need], Callable[..., Output]]


class Prefetched:
    """A lookup under way, from `module.prefetch`. Call that module with it, once and alone."""

    def __init__(self, module: torch.nn.Module, plan: Plan[Any], future: Future[list[Lookup]]):
        self._module = module
        self._plan = plan
        self._future: Future[list[Lookup]] | None = future

    def _take(self, module: torch.nn.Module) -> tuple[Plan[Any], list[Lookup]]:
        if module is not self._module:
            raise InvalidArgument(f"this was prefetched by {self._module}, so call that module")
        future, self._future = self._future, None
        if future is None:
            raise InvalidArgument("this prefetched lookup has been used; prefetch again")
        return self._plan, future.result()


class TableModule(torch.nn.Module, abc.ABC, Generic[Output]):
    """It has no parameters and no state, so only `embank.torch.Optimizer` trains it."""

    def __init__(self, tables: Iterable[Table]) -> None:
        super().__init__()
        self._collectors = [collector_of(table) for table in tables]
        self._requires_grad = True

    def prefetch(
        self, *inputs: Tensor | Features | None, **options: Tensor | Features | None
    ) -> Prefetched:
        """Start a forward pass's lookup in the background.

        It may miss the updates of steps that are made before it is used.

        Args:
            *inputs: The positional arguments of `forward`.
            **options: The keyword arguments of `forward`.

        Returns:
            The lookup under way. `module(prefetched)` finishes it, and raises the shards' errors.

        Raises:
            InvalidArgument: `forward` would refuse these arguments.
        """
        needs, finish = self._plan(*inputs, **options)
        future = self._session.in_background(self._round_trip(needs))
        return Prefetched(self, (needs, finish), future)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze this module. Weights and queries get their gradients either way.

        Call it on this module itself: on a parent, PyTorch visits only parameters.

        Args:
            requires_grad: Whether `backward()` collects a gradient for the tables.

        Returns:
            This module.
        """
        self._requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients collected for this module's tables, by any module.

        Args:
            set_to_none: Ignored. It is there for PyTorch's signature.
        """
        for collector in self._collectors:
            collector.clear()

    @property
    def _session(self) -> Session:
        return self._collectors[0].open_table.session

    @abc.abstractmethod
    def _plan(self, *inputs: Any, **options: Any) -> Plan[Output]:
        """Takes the arguments of `forward`, and checks them."""

    @_not_compiled
    def _forward(self, first: Any, *rest: Any) -> Output:
        if not isinstance(first, Prefetched):
            needs, finish = self._plan(first, *rest)
            lookups = self._round_trip(needs)()
        elif all(other is None for other in rest):
            plan, lookups = first._take(self)  # noqa: SLF001
            needs, finish = plan
        else:
            raise InvalidArgument("a prefetched lookup goes alone: give prefetch all the arguments")
        return finish(*map(self._tensor, needs, lookups))

    def _round_trip(self, needs: list[Need]) -> Callable[[], list[Lookup]]:
        return round_trip(self._session, [prepared_query_of(need.query) for need in needs])

    def _tensor(self, need: Need, lookup: Lookup) -> Tensor:
        ref = prepared_query_of(need.query).table.ref
        collector = next(own for own in self._collectors if own.open_table.ref is ref)
        trains = self._requires_grad and ref.spec.rule is not None
        return tracked(lookup, need.device, collector if trains else None, need.source)


def collectors_of(module: TableModule[Any]) -> list[Collector]:
    """Unwrap a module: a collector for each of its tables."""
    return module._collectors  # noqa: SLF001


class OneTableModule(TableModule[Tensor]):
    def __init__(self, table: Table) -> None:
        super().__init__([table])

    @property
    def table(self) -> Table:
        """The table that holds the rows."""
        return self._collectors[0].table

    @property
    def _open_table(self) -> OpenTable:
        return self._collectors[0].open_table

    def extra_repr(self) -> str:
        """Describe the settings, for `repr`."""
        return f"{self._open_table.spec.label}, dim={self.table.dim}"
