"""The optimizer that pushes what the modules have collected."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from embank.changes.gradient import BatchGradient, TableGradient, table_gradient_of
from embank.changes.queue import took_the_gradients
from embank.sharding.table_ref import TableRef
from embank.tables.open_table import OpenTable
from embank.torch.collector import Collector
from embank.torch.collector_set import CollectorSet
from embank.torch.freezing import FrozenParents
from embank.torch.guards import not_compiled
from embank.torch.joining import push_factors
from embank.torch.module import TableModule, collectors_of
from embank.torch.param_groups import ShardHyperparameters, rule_of, trainers_of
from embank.torch.proxy import proxy_of
from embank_kernels.dtypes import INT64
from embank_kernels.errors import InvalidArgument
from embank_kernels.optim.rule import Hyperparameter
from embank_protos.codecs.modes import Sync
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.v1 import table_pb2 as pb

Loss = TypeVar("Loss")


class Optimizer(torch.optim.Optimizer):
    """Trains the tables of a model's embank modules, each with the rule it was created with.

    Each table that is not frozen has a group in `param_groups`, with its name under `"table"` and
    its optimizer's hyperparameters. The shards get all changed values at the next `step()`, in one
    round trip. The group's one parameter stands for the table: its `.grad` can be measured, scaled,
    clamped and zeroed, as `clip_grad_norm_`, `clip_grad_value_` and a `GradScaler` do.

    With one trainer, the groups start at the tables' current values. With several they start at
    those of creation, so that a rank which comes late does not begin its schedule from another's.

    Args:
        model: A model, or several. Pass the model itself, not its `parameters()`.

    Raises:
        InvalidArgument: `model` has no embank module on a table with an optimizer, or its tables
            come from more than one client.
        NotFound: A table has been dropped.
    """

    _step_supports_amp_scaling = True  # GradScaler then calls `step` even after an overflow.

    def __init__(self, model: torch.nn.Module | Iterable[torch.nn.Module]) -> None:
        roots = _roots_of(model)
        collectors = _collectors_in(roots)
        self._session = collectors[0].open_table.session
        self._collectors = CollectorSet(collectors)
        self._tables = list(self._collectors.by_table)
        self._hyperparameters = ShardHyperparameters(self._session, self._tables)
        self._frozen_parents = FrozenParents(roots)
        self._sync_tables: frozenset[TableRef] = frozenset()
        self._generation: object = None  # That of `TableRef` when those were picked.
        starts = list(map(_start_of, self._tables, self._hyperparameters.fetch()))
        # Schedulers that cycle a momentum look for it among the defaults.
        shared = {name: v for name, v in starts[0].items() if all(name in s for s in starts)}
        super().__init__(
            [
                {"params": [proxy_of(self._collectors, ref)], "table": own.table.name, **start}
                for ref, own, start in zip(self._tables, collectors, starts, strict=True)
            ],
            shared,
        )
        self._collectors.pending.neglect.claim(self, self._collectors.tables)

    def __getstate__(self) -> NoReturn:
        raise InvalidArgument(
            "embank.torch.Optimizer cannot be copied or pickled, since it holds a connection; "
            "save its state_dict()"
        )

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Make one push of all the tables' gradients, and discard them.

        Every `Sync` table is pushed to, with an empty gradient if it has none or a `GradScaler`
        found an overflow, so that the other ranks do not wait.

        Args:
            closure: Evaluates the model again, before the step, and returns the loss.

        Returns:
            What `closure` returned, or `None`.

        Raises:
            InvalidArgument: A gradient is not finite, or a hyperparameter is refused. Nothing was
                pushed, and the gradients stay until `zero_grad()`.
            Error: As for `Client.push`. If the push failed on its way, the gradients pass to the
                error: call its `retry()` or its `abandon()`. Otherwise they stay.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._step()
        except BaseException:
            # GradScaler removes these only if the step returns. Left here, they would make the next
            # step apply the scale twice.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    @not_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the collected gradients, which `model.zero_grad()` does not reach.

        Args:
            set_to_none: Ignored. It is there for PyTorch's signature.
        """
        self._collectors.clear()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse a further group: the groups are those of the model's tables.

        Args:
            param_group: The group that would be added.

        Raises:
            InvalidArgument: Always, once the optimizer has been made.
        """
        if len(self.param_groups) == len(self._tables):
            raise InvalidArgument(
                "this optimizer trains only its model's tables; give parameters to one of "
                "torch.optim, and more modules to a new embank.torch.Optimizer"
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Give the hyperparameters. The slots are not in it: `client.save` saves them.

        Returns:
            PyTorch's usual layout, with a group for each table. The groups list no parameters,
            since `torch.distributed.checkpoint` would look for them in the model.
        """
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group["params"] = []
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the hyperparameters, which the shards get at the next `step()`.

        The slots are not in it: `client.save` saves them with the tables.

        Args:
            state_dict: From `state_dict()` of an optimizer with the same tables, in the same order.
                Or the merged one from `get_state_dict`, whose other optimizers' parts are ignored.

        Raises:
            ValueError: It has another number of groups.
        """
        groups = state_dict["param_groups"]
        own = [group for group in groups if "table" in group] or groups
        numbered = [{**group, "params": [number]} for number, group in enumerate(own)]
        super().load_state_dict({**state_dict, "state": {}, "param_groups": numbered})
        for collector, values in zip(
            self._collectors.by_table.values(), self.param_groups, strict=True
        ):
            values["table"] = collector.table.name
        self._hyperparameters.forget()

    @not_compiled
    def _step(self) -> None:
        self._frozen_parents.check()
        self._collectors.pending.neglect.stepped(self)
        session = self._session
        session.queue.check_no_backlog()  # New hyperparameters must not overtake a failed push.
        self._hyperparameters.send(self.param_groups)
        if gradients := self._gradients():
            push = session.prepare_push(gradients)
            try:
                session.queue.push(push)
            except BaseException as error:
                if took_the_gradients(error):
                    self.zero_grad()
                raise
        self.zero_grad()

    def _gradients(self) -> list[TableGradient | BatchGradient]:
        # A GradScaler sets these two for the length of a step.
        overflowed = bool(getattr(self, "found_inf", False))
        scale = getattr(self, "grad_scale", None)
        divisor = 1.0 if scale is None else float(scale)
        gradients: list[TableGradient | BatchGradient] = []
        covered: set[TableRef] = set()
        if not overflowed:
            gradients, covered = self._collectors.totals(divisor, push_factors())
        for ref in self._collectors.in_order(self._current_sync_tables() - covered):
            table = self._collectors.by_table[ref].table
            empty = table.gradient(np.empty(0, INT64), np.empty((0, table.dim)))
            gradients.append(table_gradient_of(empty))
        return gradients

    def _current_sync_tables(self) -> frozenset[TableRef]:
        if self._generation is not TableRef.generation:
            self._generation = TableRef.generation
            self._sync_tables = frozenset(t for t in self._tables if isinstance(t.mode, Sync))
        return self._sync_tables


def _start_of(table: TableRef, info: pb.TableInfo) -> dict[str, Hyperparameter]:
    """The hyperparameters that a table's group starts with."""
    trainers = trainers_of(table)
    if trainers <= 1:
        return decode_hyperparameters(info.hyperparameters)
    if info.mode.WhichOneof("kind") is None:
        warnings.warn(
            f"{table.spec.label} is Async by default, so every push of the "
            f"{trainers} trainers is an update; pass update=embank.Sync({trainers}) to "
            "create_table to train as one model, or update=embank.Async() to keep this",
            stacklevel=3,
        )
    return dict(rule_of(table).hyperparameters)


def _roots_of(model: Any) -> list[torch.nn.Module]:
    several = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
    roots = list(model) if several else [model]
    for root in roots:
        if not isinstance(root, torch.nn.Module):
            raise InvalidArgument(
                f"Optimizer was given a {type(root).__name__}, but takes the model itself: "
                "its embank modules are not among its parameters"
            )
    return roots


def _collectors_in(roots: list[torch.nn.Module]) -> list[Collector]:
    """One for each table that can be trained, in the model's order."""
    found: dict[Collector, OpenTable] = {}
    for root in roots:
        for module in root.modules():
            if isinstance(module, TableModule):
                for collector in collectors_of(module):
                    if collector.open_table.spec.rule:
                        found[collector] = collector.open_table
    if not found:
        raise InvalidArgument(
            "the model has no embank module on a table with an optimizer; "
            "pass the model itself, not its parameters. A converted model needs only your own "
            "optimizer"
        )
    first, *others = found.values()
    for table in others:
        first.session.check_own(table.ref)
    return list(found)
