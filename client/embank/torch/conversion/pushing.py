"""One step's push: the gradients of an optimizer's stand-ins, after their learning rates.

Invariant: a gradient is pushed once, also if its step raises and is called again. From the push
until the step returns, a stand-in has `pushed_with`.
"""

import torch

from embank.changes.queue import took_the_gradients
from embank.session import Session
from embank.torch.conversion import schedule, slots
from embank.torch.conversion.gradient import HeldGradient, to_push
from embank.torch.conversion.rows import check_unedited
from embank.torch.conversion.schedule import Group
from embank.torch.conversion.stand_in import StandIn, check_stamps
from embank.torch.joining import push_factors
from embank.torch.ranks import group_size
from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.modes import Sync

Members = list[tuple[StandIn, Group]]


def push(optimizer: torch.optim.Optimizer, members: Members) -> None:
    """Push the members' gradients, and then hide them from the optimizer's own update."""
    by_session: dict[Session, Members] = {}
    for stand_in, group in members:
        own = by_session.setdefault(stand_in.open_table.session, [])
        if stand_in.pushed_with is None:
            own.append((stand_in, group))
    for session in by_session:
        session.queue.check_no_backlog()
    if unpushed := [member for own in by_session.values() for member in own]:
        _push_new(optimizer, unpushed, by_session)
    else:
        slots.forget(optimizer)
    for stand_in, _ in members:
        stand_in.hide()


def _push_new(
    optimizer: torch.optim.Optimizer, members: Members, by_session: dict[Session, Members]
) -> None:
    stand_ins = [stand_in for stand_in, _ in members]
    check_stamps(stand_ins)
    check_unedited(stand_ins)
    _check_ranks(stand_ins)
    new_factors = schedule.changed_factors(optimizer, members)
    slots.watch(optimizer)
    # A GradScaler leaves unscaling and skipping to a fused optimizer, through these two.
    if bool(getattr(optimizer, "found_inf", False)):
        _mark_pushed(members)
        return
    scale = getattr(optimizer, "grad_scale", None)
    for session, own in by_session.items():
        if factors := [new for new in new_factors if new[0].open_table.session is session]:
            schedule.send(session, factors)
        _push_to(session, own, 1.0 if scale is None else 1 / float(scale))


def _push_to(session: Session, members: Members, unscale: float) -> None:
    shares = push_factors()
    held = []
    empty = []
    for stand_in, group in members:
        table = stand_in.open_table
        gradient = stand_in.held()
        if gradient and gradient.parts:
            sign = -1 if group.get("maximize") else 1
            held.append((gradient, sign * unscale * shares.get(table.ref, 1.0)))
        elif table.spec.rule and isinstance(table.ref.mode, Sync):  # The other ranks wait for it.
            empty.append(HeldGradient(table, []).total())
    if gradients := [*to_push(held), *empty]:
        prepared = session.prepare_push(gradients)
        try:
            session.queue.push(prepared)
        except BaseException as error:
            if took_the_gradients(error):
                _mark_pushed(members)
            raise
    if unscale != 1:  # As a fused optimizer leaves them.
        for gradient, _ in held:
            gradient.scale(unscale)
    _mark_pushed(members)


def _mark_pushed(members: Members) -> None:
    together = [stand_in for stand_in, _ in members]
    for stand_in in together:
        stand_in.mark_pushed(together)


def _check_ranks(stand_ins: list[StandIn]) -> None:
    ranks = group_size()
    for stand_in in stand_ins:
        conversion = stand_in.conversion
        mode = stand_in.open_table.ref.mode
        if ranks not in (None, conversion.world_size):
            raise InvalidArgument(
                f"{stand_in.label} was converted for {conversion.world_size} ranks, but the "
                f"process group has {ranks}; call convert after init_process_group, or in "
                "Lightning's setup"
            )
        if not conversion.has_own_mode and isinstance(mode, Sync) and mode.trainers > 1:
            raise InvalidArgument(
                f"{stand_in.label} is Sync({mode.trainers}), so this one trainer would wait for "
                "the others; pass convert(..., update=embank.Async()) to train it alone"
            )
