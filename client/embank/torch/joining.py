"""Uneven inputs under DistributedDataParallel, for a model with `Sync` tables.

A rank that runs out of batches leaves its tables, so that the other ranks' pushes do not wait for
it. `Sync`'s mean then divides by the ranks that pushed, while DDP by default goes on dividing by
all. So the ranks count the active ones before each forward pass, and scale their pushes.

DDP must be the first `Joinable`, or it does not learn the number that it divides by. Our count
therefore comes last in each turn of a joined rank, and stands for the next forward pass:

    an active rank:   count | DDP's collectives, count | DDP's collectives, count ...
    a joined rank:    count, on leaving the block | DDP's main hook, our main hook | ...
"""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from embank.sharding.table_ref import TableRef
from embank.tables.open_table import OpenTable
from embank.torch.holder import tables_in
from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.modes import Sync


class _ActiveRanks(Joinable, JoinHook):
    """Counts the ranks that still have batches, with one all-reduce for each forward pass."""

    def __init__(self, model: DistributedDataParallel) -> None:
        Joinable.__init__(self)
        self._model = model
        self._count = torch.tensor([_world_size(model)])
        self._work: Any = None
        self.has_counted = False

    @property
    def join_device(self) -> torch.device:
        device: torch.device = self._model.join_device
        return device

    @property
    def join_process_group(self) -> Any:
        return self._model.join_process_group

    def join_hook(self, **options: Any) -> JoinHook:
        return self

    def main_hook(self) -> None:
        self._report(is_active=False)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, model: torch.nn.Module, inputs: object) -> None:
        self.has_counted = True
        self._report(is_active=True)

    def share(self) -> float:
        """The active part of the ranks, as of the last forward pass."""
        self.wait()
        return self._count.item() / _world_size(self._model)

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._work = None

    def _report(self, is_active: bool) -> None:
        self.wait()
        self._count = torch.tensor([float(is_active)], dtype=torch.float32, device=self.join_device)
        self._work = dist.all_reduce(self._count, group=self.join_process_group, async_op=True)


# The tables whose pushes are scaled, during a join.
_scaled: dict[TableRef, _ActiveRanks] = {}
_counters: dict[torch.nn.Module, _ActiveRanks] = {}  # The same, by model.
# For each model, the settings of its last join that needs no warning, or has had one. PyTorch
# leaves them on the model after the block, so only their identity tells one join from the next.
_known_joins: "weakref.WeakKeyDictionary[torch.nn.Module, object]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def join(
    model: DistributedDataParallel,
    divide_by_initial_world_size: bool = True,
    enable: bool = True,
    throw_on_early_termination: bool = False,
    *,
    joinables: Sequence[Joinable] = (),
) -> Iterator[None]:
    """`model.join()` for a model with `Sync` tables, whose ranks have uneven numbers of batches.

    A rank that reaches the end of the block leaves the tables, and the others go on without it.
    Every rank is a member again in the next block. Ranks must step after the same forward passes.

    Args:
        model: The model, wrapped in `DistributedDataParallel`.
        divide_by_initial_world_size: Whether a mean over the ranks divides by all of them, or by
            those that still have batches. It applies to the tables with `reduce="mean"` too.
        enable: `False` makes the block a plain one.
        throw_on_early_termination: Whether every rank raises `RuntimeError` as soon as one has run
            out of batches.
        joinables: What else takes part in PyTorch's `Join`, such as a `ZeroRedundancyOptimizer`.

    Returns:
        A context manager, to put around one epoch's loop.

    Raises:
        InvalidArgument: `model` is not a `DistributedDataParallel`, or a table is `Sync` with
            another number of trainers than the model has ranks. Or the block calls
            `model.forward`, which skips its hooks, in place of `model`.
    """
    if not isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel):
        raise InvalidArgument(
            f"model is a {type(model).__name__}, but join takes the DistributedDataParallel that "
            "wraps it"
        )
    model = getattr(model, "_orig_mod", model)  # As `torch.compile` was given it.
    tables = _shared_tables(model) if enable and not throw_on_early_termination else []
    _check_trainers(tables, _world_size(model))
    averaged = [table.ref for table in tables if _sync_of(table).reduce == "mean"]
    ranks = _ActiveRanks(model) if averaged and divide_by_initial_world_size else None
    context = Join(
        [model, *joinables] if ranks is None else [model, *joinables, ranks],
        enable,
        throw_on_early_termination,
        divide_by_initial_world_size=divide_by_initial_world_size,
    )
    _known_joins[model] = model._join_config  # noqa: SLF001
    with context:
        with contextlib.nullcontext() if ranks is None else _scaling(model, averaged, ranks):
            yield
        for table in tables:
            table.leave()
        if ranks is not None:
            ranks.main_hook()
    if ranks is not None:
        ranks.wait()


@contextlib.contextmanager
def _scaling(model: torch.nn.Module, tables: list[TableRef], ranks: _ActiveRanks) -> Iterator[None]:
    with model.register_forward_pre_hook(ranks.before_forward):
        _scaled.update(dict.fromkeys(tables, ranks))
        _counters[model] = ranks
        try:
            yield
        finally:
            del _counters[model]
            for table in tables:
                _scaled.pop(table, None)


def push_factors() -> dict[TableRef, float]:
    """What to multiply this rank's gradients by as they are pushed, where that is not 1."""
    shares = {ranks: ranks.share() for ranks in set(_scaled.values())}
    return {ref: shares[ranks] for ref, ranks in _scaled.items() if shares[ranks] != 1}


def check_join(model: DistributedDataParallel) -> None:
    """Notice a join that would hang. Call it during the model's forward pass.

    Under PyTorch's own `join`, a rank that runs out of batches calls nothing of ours, so it cannot
    leave. It is no error, since the inputs may be even, or the loop may call `leave` itself.
    """
    if (ranks := _counters.get(model)) is not None and not ranks.has_counted:
        raise InvalidArgument(
            "embank.torch.join counts the ranks in a hook, which model.forward(...) skips; "
            "call model(...)"
        )
    settings = model._join_config  # noqa: SLF001
    if not settings.enable or _known_joins.get(model) is settings:
        return
    _known_joins[model] = settings
    if not settings.throw_on_early_termination and (tables := _shared_tables(model)):
        mode = _sync_of(tables[0])
        warnings.warn(
            f"{tables[0].spec.label} is Sync({mode.trainers}), and PyTorch's join() does not make "
            f"a rank that runs out of batches leave it: the others would wait {mode.timeout:g} s "
            "and fail. Use `with embank.torch.join(model):` in its place",
            stacklevel=1,
        )


def _shared_tables(model: torch.nn.Module) -> list[OpenTable]:
    """Those whose steps wait for other ranks."""
    return [
        table
        for table in tables_in(model)
        if table.spec.rule and isinstance(table.ref.mode, Sync) and table.ref.mode.trainers > 1
    ]


def _check_trainers(tables: list[OpenTable], world_size: int) -> None:
    for table in tables:
        if (trainers := _sync_of(table).trainers) != world_size:
            raise InvalidArgument(
                f"{table.spec.label} is Sync({trainers}), but the model has {world_size} ranks; "
                f"join needs update=embank.Sync({world_size})"
            )


def _sync_of(table: OpenTable) -> Sync:
    assert isinstance(table.ref.mode, Sync)
    return table.ref.mode


def _world_size(model: DistributedDataParallel) -> int:
    return dist.get_world_size(model.process_group)
