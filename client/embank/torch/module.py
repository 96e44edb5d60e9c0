"""What the modules on tables have in common: one round trip, at once or ahead of time."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from embank.torch.collector_set import CollectorSet
from embank.torch.feature_input import KeyedJagged
from embank.torch.guards import check_forward, not_compiled
from embank.torch.holder import TableHolder
from embank_kernels.errors import InvalidArgument

Features = Mapping[str, Sequence[Tensor | None] | Tensor]
Output = TypeVar("Output")


class Need(NamedTuple):
    """One lookup of a forward pass."""

    query: Query
    device: torch.device  # of its result
    source: object = None  # The weights or the query, which may want a gradient.


# The lookups, and what makes the module's output of their results.
Plan = tuple[list[Need], Callable[..., Output]]


class Prefetched:
    """A lookup under way, from `module.prefetch`. Call that module with it, once and alone."""

    def __init__(self, module: torch.nn.Module, finish: Callable[[], object]) -> None:
        self._module = module
        self._finish: Callable[[], object] | None = finish

    def _take(self, module: torch.nn.Module) -> Callable[[], object]:
        if module is not self._module:
            raise InvalidArgument(f"this was prefetched by {self._module}, so call that module")
        finish, self._finish = self._finish, None
        if finish is None:
            raise InvalidArgument("this prefetched lookup has been used; prefetch again")
        return finish


class TableModule(TableHolder, Generic[Output]):
    """It has no parameters and no state, so only `embank.torch.Optimizer` trains it."""

    def __init__(self, tables: Iterable[Table]) -> None:
        super().__init__()
        self._collectors = [collector_of(table) for table in tables]
        self._collector_set = CollectorSet(self._collectors)
        self._requires_grad = True

    def prefetch(
        self,
        *inputs: Tensor | Features | KeyedJagged | None,
        **options: Tensor | Features | KeyedJagged | None,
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
        return Prefetched(self, self._prefetch(*inputs, **options))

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
        self._collector_set.clear()

    @property
    def _session(self) -> Session:
        return self._collectors[0].open_table.session

    def _held_tables(self) -> list[OpenTable]:
        return [collector.open_table for collector in self._collectors]

    @abc.abstractmethod
    def _plan(self, *inputs: Any, **options: Any) -> Plan[Output]:
        """Takes the arguments of `forward`, and checks them."""

    @not_compiled
    def _forward(self, first: Any, *rest: Any) -> Output:
        check_forward(self, self._requires_grad)
        if not isinstance(first, Prefetched):
            needs, finish = self._plan(first, *rest)
            return finish(*map(self._tensor, needs, self._round_trip(needs)()))
        if any(other is not None for other in rest):
            raise InvalidArgument("a prefetched lookup goes alone: give prefetch all the arguments")
        output: Output = self._finish_prefetched(first)
        return output

    def _prefetch(self, *inputs: Any, **options: Any) -> Callable[[], object]:
        """Start the lookup, and return what finishes it."""
        return self._run_ahead(self._plan(*inputs, **options))

    def _finish_prefetched(self, prefetched: Prefetched) -> Any:
        return prefetched._take(self)()  # noqa: SLF001

    def _run_ahead(self, plan: Plan[Output]) -> Callable[[], Output]:
        needs, finish = plan
        future = self._session.in_background(self._round_trip(needs))
        return lambda: finish(*map(self._tensor, needs, future.result()))

    def _round_trip(self, needs: list[Need]) -> Callable[[], list[Lookup]]:
        return round_trip(self._session, [prepared_query_of(need.query) for need in needs])

    def _tensor(self, need: Need, lookup: Lookup) -> Tensor:
        ref = prepared_query_of(need.query).table.ref
        collector = self._collector_set.by_table[ref]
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
