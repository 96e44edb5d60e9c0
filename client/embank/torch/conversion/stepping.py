"""The hooks by which any optimizer's `step()` pushes the gradients of its stand-ins.

The push comes first, after the closure if there is one, so a refusal leaves the dense layers
unchanged too. A pushed stand-in shows no gradient until the step returns, so the optimizer passes
it over. Afterwards its gradient stays until `zero_grad`, as any other does.

Invariant: one step pushes a gradient once, also if it calls another optimizer's `step`, or raises
and is called again.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from embank.session import Session
from embank.torch.conversion import schedule, slots
from embank.torch.conversion.gradient import HeldGradient, to_push
from embank.torch.conversion.schedule import Group
from embank.torch.conversion.stand_in import StandIn, check_stamps
from embank.torch.guards import not_compiled
from embank.torch.joining import push_factors
from embank_kernels.errors import Error, InvalidArgument
from embank_protos.codecs.modes import Sync

Members = list[tuple[StandIn, Group]]
Call = tuple[tuple[Any, ...], dict[str, Any]]

_MOVED_TO = "_embank_moved_to"
_watched: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def retire(weight: Tensor, label: str) -> None:
    """Make whatever still trains the weight that a table replaced fail."""

    def refuse(grad: Tensor) -> None:
        raise InvalidArgument(
            f"the loss uses the weight that convert moved to {label}, so it is tied to something "
            "outside the converted modules; untie it, or leave it out by convert(..., include=...)"
        )

    setattr(weight, _MOVED_TO, label)
    if weight.requires_grad:
        weight.register_hook(refuse)  # type: ignore[no-untyped-call]


def _members(optimizer: torch.optim.Optimizer) -> Members:
    members = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if type(parameter) is StandIn:
                members.append((parameter, group))
            elif label := vars(parameter).get(_MOVED_TO):
                raise InvalidArgument(
                    f"this optimizer holds the weight that convert moved to {label}, and would "
                    "not train the table; make the optimizer after convert"
                )
    return members


@not_compiled
def _before_step(
    optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    members = _members(optimizer)
    if not members:
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise _searches(optimizer, members)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _push(optimizer, members)
        return None
    wrapped = _pushing_after(closure, optimizer, members)
    if len(args) > 1:
        return (args[0], wrapped, *args[2:]), kwargs
    return args, {**kwargs, "closure": wrapped}


def _pushing_after(
    closure: Callable[..., Any], optimizer: torch.optim.Optimizer, members: Members
) -> Callable[..., Any]:
    has_run = False

    @not_compiled
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if has_run:
            raise _searches(optimizer, members)
        has_run = True
        loss = closure(*args, **kwargs)
        _push(optimizer, members)
        return loss

    return evaluate


@not_compiled
def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if optimizer not in _watched:
        return
    for stand_in, _ in _members(optimizer):
        stand_in.end_step()
        stand_in.conversion.stepping.clear()


def _searches(optimizer: torch.optim.Optimizer, members: Members) -> InvalidArgument:
    return InvalidArgument(
        f"{type(optimizer).__name__} evaluates the model at points of its own choice, which "
        f"{members[0][0].label} cannot follow; use another optimizer, or give this one only the "
        "other parameters"
    )


def _push(optimizer: torch.optim.Optimizer, members: Members) -> None:
    members = [(stand_in, group) for stand_in, group in members if not stand_in.is_pushed]
    check_stamps([stand_in for stand_in, _ in members])
    _check_ranks(members)
    new_factors = schedule.changed_factors(optimizer, members)
    if optimizer not in _watched:
        slots.watch(optimizer)
        _watched.add(optimizer)
    # A GradScaler leaves unscaling and skipping to a fused optimizer, through these two.
    if bool(getattr(optimizer, "found_inf", False)):
        _mark_pushed(members)
        return
    scale = getattr(optimizer, "grad_scale", None)
    by_session: dict[Session, Members] = {}
    for member in members:
        by_session.setdefault(member[0].open_table.session, []).append(member)
    for session, own in by_session.items():
        session.queue.check_no_backlog()
        if factors := [new for new in new_factors if new[0].open_table.session is session]:
            schedule.send(session, factors)
        _push_to(session, own, 1.0 if scale is None else 1 / float(scale))


def _push_to(session: Session, members: Members, unscale: float) -> None:
    shares = push_factors()
    held, empty = [], []
    for stand_in, group in members:
        table, gradient = stand_in.open_table, stand_in.held()
        if gradient and gradient.parts:
            sign = -1 if group.get("maximize") else 1
            held.append((gradient, sign * unscale * shares.get(table.ref, 1.0)))
        elif table.spec.rule and isinstance(table.ref.mode, Sync):  # The other ranks wait for it.
            empty.append(HeldGradient(table, []).total())
    if gradients := [*to_push(held), *empty]:
        push = session.prepare_push(gradients)
        try:
            session.queue.push(push)
        except BaseException as error:
            # A push that was sent now owns the gradients, and `retry()` sends them again.
            if not isinstance(error, Error) or error._push is not None:  # noqa: SLF001
                _mark_pushed(members)
            raise
    for gradient, _ in held:
        gradient.scale(unscale)
    _mark_pushed(members)


def _mark_pushed(members: Members) -> None:
    for stand_in, _ in members:
        stand_in.mark_pushed()


def _check_ranks(members: Members) -> None:
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    for stand_in, _ in members:
        conversion, mode = stand_in.conversion, stand_in.open_table.ref.mode
        if ranks not in (None, conversion.world_size):
            raise InvalidArgument(
                f"{stand_in.label} was converted for {conversion.world_size} ranks, but the "
                f"process group has {ranks}; call convert after init_process_group, or in "
                "Lightning's configure_model"
            )
        if conversion.leaves_mode and isinstance(mode, Sync) and mode.trainers > 1:
            raise InvalidArgument(
                f"{stand_in.label} is Sync({mode.trainers}), so this one trainer would wait for "
                "the others; pass convert(..., update=embank.Async()) to train it alone"
            )
