"""What the modules on tables have in common: one round trip, at once or ahead of time."""

import abc
import operator
import warnings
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
from embank.torch.recomputation import Recomputations, is_recomputing
from embank_kernels.errors import InvalidArgument

Features = Mapping[str, Sequence[Tensor | None] | Tensor]
Output = TypeVar("Output")
_RULE = operator.attrgetter("spec.rule")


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
        if finish is None and is_recomputing():
            raise InvalidArgument(
                "activation checkpointing cannot run a prefetched lookup again; finish it outside "
                "the checkpointed function, and pass the result in"
            )
        if finish is None:
            raise InvalidArgument("this prefetched lookup has been used; prefetch again")
        return finish


class TableModule(TableHolder, Generic[Output]):
    """The base of the modules on tables.

    It has no parameters and no state, so only `embank.torch.Optimizer` trains it.
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        super().__init__()
        self._collectors = [collector_of(table) for table in tables]
        self._collector_set = CollectorSet(self._collectors)
        self._requires_grad = True
        self._was_told = False  # Whether `requires_grad_` has been called.
        self._recomputations = Recomputations()

    @not_compiled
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
        self._was_told = True
        return self

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients collected for this module's tables, by any module.

        Args:
            set_to_none: Ignored. It is there for PyTorch's signature.
        """
        self._collector_set.clear()

    @property
    def _session(self) -> Session:
        return self._collectors[0].open_table.session

    @property
    def _trains(self) -> bool:
        return self._requires_grad and any(map(_RULE, self._collector_set.tables))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch casts and moves a model through this."""
        # A cast gives both probes the same type, while a move to a device keeps their types.
        probes = [torch.empty(0, dtype=own, device="cpu") for own in (torch.half, torch.double)]
        first, second = (str(fn(probe).dtype).removeprefix("torch.") for probe in probes)
        others = [table.spec for table in self._held_tables() if table.spec.read_type.name != first]
        if first == second and others:
            warnings.warn(
                f"casting a model to {first} does not reach {others[0].label}, whose rows stay "
                f"{others[0].dtype.name}; cast the module's output, or create the table with "
                f'dtype="{first}"',
                stacklevel=1,
            )
        module: Self = super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return module

    def _held_tables(self) -> list[OpenTable]:
        return [collector.open_table for collector in self._collectors]

    @abc.abstractmethod
    def _plan(self, *inputs: Any, **options: Any) -> Plan[Output]:
        """Check the arguments of `forward`, and return the lookups that they ask for."""

    @not_compiled
    def _forward(self, first: Any, *rest: Any) -> Output:
        check_forward(self, self._trains)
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
        self._recomputations.check(self, ref, lookup)
        collector = self._collector_set.by_table[ref]
        trains = self._requires_grad and ref.spec.rule is not None
        return tracked(lookup, need.device, collector if trains else None, need.source)


def collectors_of(module: TableModule[Any]) -> list[Collector]:
    """Unwrap a module: a collector for each of its tables."""
    return module._collectors  # noqa: SLF001


def trains_by_default(module: TableModule[Any]) -> bool:
    """Whether it trains a table without having been told to."""
    return module._trains and not module._was_told  # noqa: SLF001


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
        """Describe the module, for `repr`.

        Returns:
            Its settings, on one line.
        """
        return f"{self._open_table.spec.label}, dim={self.table.dim}"
