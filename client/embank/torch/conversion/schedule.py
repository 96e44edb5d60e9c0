"""Scaling the tables' learning rates as a scheduler scales that of their parameter groups."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from embank.session import Session
from embank.tables.hyperparameters import change_hyperparameters
from embank.tables.warning import warn
from embank.torch.conversion.stand_in import StandIn
from embank_kernels.errors import Error, InvalidArgument
from embank_kernels.optim.rule import Rule

# These keys lie in the group, so that they are in the optimizer's checkpoints.
_REFERENCE = "embank_reference_lr"  # The group's lr at which a table has its rule's own.
_IS_ASSUMED = "embank_reference_is_assumed"
_FIRST = "embank_first_lr"
_ROUNDING = 1 + 1e-6

Group = dict[str, Any]


def changed_factors(
    optimizer: torch.optim.Optimizer, members: Iterable[tuple[StandIn, Group]]
) -> list[tuple[StandIn, float]]:
    """The tables whose shards need a new learning rate, with its share of the rule's own."""
    changed = []
    for stand_in, group in members:
        table = stand_in.open_table
        rule = table.spec.rule
        if rule is None or not stand_in.conversion.follows_schedule or group.get("lr") is None:
            continue
        if "lr" not in rule.in_use:
            _warn_if_scheduled(stand_in, rule, group)
            continue
        factor = _factor(optimizer, stand_in, group)
        if stand_in.lr_factor != (table.ref.id, factor):
            changed.append((stand_in, factor))
    return changed


class _NothingSent:
    """Gives `retry()` and `abandon()` to the error of a step that failed before its push."""

    def retry(self) -> None:
        """The next `step()` sends the learning rates and the gradients."""

    def abandon(self) -> None:
        """The gradients stay until `zero_grad()`."""


def warn_of_kept_lr(stand_in: StandIn) -> None:
    """Warn if a kept table still has the learning rate that an earlier run's schedule left."""
    rule = stand_in.open_table.spec.rule
    if rule and "lr" in rule.in_use:
        own, now = rule.hyperparameters["lr"], stand_in.table.info().hyperparameters["lr"]
        if own != now:
            warn(
                f"{stand_in.label} keeps lr={now} from an earlier run, and not its rule's {own}; "
                "change it with module.table.set_hyperparameters"
            )


def send(session: Session, factors: list[tuple[StandIn, float]]) -> None:
    """Set each table's learning rate to its rule's times its factor, in one round trip."""
    changes = {}
    for stand_in, factor in factors:
        ref = stand_in.open_table.ref
        assert ref.spec.rule
        own: Any = ref.spec.rule.hyperparameters["lr"]
        changes[ref] = ref.spec.rule.typed({"lr": own * factor})
        stand_in.lr_factor = None  # If the change fails, some shards may have it.
    try:
        change_hyperparameters(session, changes, stacklevel=1)
    except Error as error:
        # The caller cannot tell this from a failed push, so the same calls must mend both.
        error._push = error._push or _NothingSent()  # noqa: SLF001
        raise
    for stand_in, factor in factors:
        stand_in.lr_factor = (stand_in.open_table.ref.id, factor)


def _factor(optimizer: torch.optim.Optimizer, stand_in: StandIn, group: Group) -> float:
    lr = float(group["lr"])
    if reference := stand_in.conversion.reference_lr:
        return lr / reference
    if _REFERENCE not in group:
        _choose_reference(optimizer, stand_in, group)
    reference = float(group[_REFERENCE])
    if lr != reference and group[_IS_ASSUMED] and _scheduled_peak(group) != reference:
        raise _unknown_reference(stand_in, lr)
    if lr > reference * _ROUNDING and not stand_in.conversion.has_warned_of_schedule:
        stand_in.conversion.has_warned_of_schedule = True
        warn(
            f"lr has risen from {reference:g} to {lr:g}, so that of {stand_in.label} rises above "
            "its rule's in proportion. If the rule's is meant as the peak, as for CyclicLR or a "
            "warm-up, pass the group's peak as convert(..., reference_lr=...)"
        )
    return lr / reference


def _choose_reference(optimizer: torch.optim.Optimizer, stand_in: StandIn, group: Group) -> None:
    """Record the group's lr at which a table has its rule's own.

    A scheduler records where it started, but a loop that sets `lr` by hand does not. An lr that is
    not the optimizer's default is then either the group's own or the start of a warm-up. If the
    groups differ it is assumed to be the group's own, and `_factor` raises once it changes.
    """
    lr = float(group["lr"])
    peak = _scheduled_peak(group)
    default = optimizer.defaults.get("lr")
    is_assumed = not peak and (default is None or lr != float(default))
    are_alike = all(other.get("lr") == group["lr"] for other in optimizer.param_groups)
    if not (peak or lr) or (is_assumed and are_alike):
        raise _unknown_reference(stand_in, lr)
    group[_REFERENCE] = peak or lr
    group[_IS_ASSUMED] = is_assumed


def _scheduled_peak(group: Mapping[str, Any]) -> float:
    """0 without a scheduler. `OneCycleLR` starts far below its peak, which it calls `max_lr`."""
    return float(group.get("max_lr", group.get("initial_lr", 0)))


def _unknown_reference(stand_in: StandIn, lr: float) -> InvalidArgument:
    return InvalidArgument(
        f"the parameter group of {stand_in.label} has lr={lr:g}, which is not from a scheduler or "
        "the optimizer's default, so it is unclear which lr stands for the table's own; pass that "
        "one as convert(..., reference_lr=...), or pass schedule=False"
    )


def _warn_if_scheduled(stand_in: StandIn, rule: Rule, group: Group) -> None:
    lr = float(group["lr"])
    conversion = stand_in.conversion
    first = group.setdefault(_FIRST, _scheduled_peak(group) or lr)
    if lr != first and not conversion.has_warned_of_schedule:
        conversion.has_warned_of_schedule = True
        warn(
            f"{stand_in.label} does not follow the schedule of the learning rate, because "
            f"{rule.name} adapts its own steps; pass convert(..., schedule=False) to say so"
        )
