"""The tables' slots in an optimizer's state dict.

They lie in the parameter groups, by the stand-in's place in its group. Under "state" they would be
cast to the stand-in's type and moved to its device, and some optimizers insist on their own keys
there. We first meet an optimizer at its first step, so slots that it loaded before wait for that.
"""

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embank.tables.warning import warn
from embank.torch.arrays import as_tensor, to_host
from embank.torch.conversion.stand_in import StandIn
from embank_kernels.errors import InvalidArgument

_KEY = "embank_slots"
_watched: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def watch(optimizer: torch.optim.Optimizer) -> None:
    """Hook into the optimizer's state dict, and restore slots that it has loaded already.

    Call it before each of the optimizer's pushes. Only the first call does anything.
    """
    if optimizer in _watched:
        return
    _restore(optimizer, is_first_step=True)
    optimizer.register_state_dict_post_hook(_save)
    optimizer.register_load_state_dict_post_hook(functools.partial(_restore, is_first_step=False))
    _watched.add(optimizer)


def forget(optimizer: torch.optim.Optimizer) -> None:
    """Drop the saved slots of an inner optimizer. Under ZeRO, it copies the outer one's groups."""
    if optimizer not in _watched:
        for group in optimizer.param_groups:
            group.pop(_KEY, None)


def _with_slots(group: Mapping[str, Any]) -> Iterator[tuple[str, StandIn]]:
    for place, parameter in enumerate(group["params"]):
        if type(parameter) is StandIn and not parameter.has_reference:
            yield str(place), parameter


def _save(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    for group, packed in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        saved = {place: _read(stand_in) for place, stand_in in _with_slots(group)}
        if saved:
            packed[_KEY] = saved


def _read(stand_in: StandIn) -> dict[str, Tensor]:
    slots = stand_in.table.state(np.arange(stand_in.open_table.spec.rows or 0))
    return {name: as_tensor(slot) for name, slot in slots.items()}


def _restore(optimizer: torch.optim.Optimizer, is_first_step: bool) -> None:
    for group in optimizer.param_groups:
        saved = group.get(_KEY, {})
        for place, stand_in in _with_slots(group):
            rule = stand_in.open_table.spec.rule
            state = optimizer.state.get(stand_in) or {}  # ZeRO leaves `None` for other ranks'.
            # Without saved slots, reset them in two cases: a state dict from before the first step
            # was loaded, or the optimizer is new and the model's rows were reloaded, as for another
            # fold.
            starts_again = not is_first_step or stand_in.is_reloaded
            if _is_of_a_weight(stand_in, state):
                _take_over(stand_in, state, type(optimizer).__name__)
                del optimizer.state[stand_in]
            elif place in saved:
                _write(stand_in, saved[place])
            elif starts_again and rule:
                _write(stand_in, {slot.name: slot.first for slot in rule.slots})
        group.pop(_KEY, None)


def _write(stand_in: StandIn, slots: Mapping[str, Tensor | float]) -> None:
    """A slot that is one number is that of every row."""
    spec = stand_in.open_table.spec
    if slots.keys() != spec.slots.keys():
        raise InvalidArgument(
            f"the optimizer's state dict has the slots {list(slots)} for {spec.label}, whose rule "
            f"has {list(spec.slots)}; convert with the optimizer that it was saved with"
        )
    assert spec.rows
    state = {name: to_host(slot) for name, slot in slots.items()}
    for name, column in spec.slots.items():
        if np.ndim(state[name]) == 0:
            state[name] = np.broadcast_to(state[name], (spec.rows, *column.shape))
    if state:
        stand_in.table.write(np.arange(spec.rows), state=state)


def _is_of_a_weight(stand_in: StandIn, state: Mapping[str, object]) -> bool:
    """Whether it was saved by the optimizer of a model that was not converted."""
    spec = stand_in.open_table.spec
    shape = (spec.rows, spec.dim)
    return any(isinstance(value, Tensor) and value.shape == shape for value in state.values())


def _take_over(stand_in: StandIn, state: Mapping[str, Any], optimizer: str) -> None:
    """Copy a plain model's optimizer state into the table's slots, if the rules match."""
    spec = stand_in.open_table.spec
    if spec.rule is None:
        return
    if spec.rule.name in optimizer and spec.slots.keys() <= state.keys():
        dense = {name: torch.as_tensor(state[name]).to_dense() for name in spec.slots}
        _write(stand_in, dense)
    else:
        warn(
            f"the loaded state of {optimizer} for {spec.label} is not used, because the table's "
            f"{spec.rule.name} has the slots {list(spec.slots)}; those stay as they are"
        )
