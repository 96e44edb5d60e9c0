"""The parameter that stands for a converted table in `model.parameters()`.

A lookup's backward pass leaves the table's gradient in `pending`, and gives autograd a ticket in
its place. Autograd adds up the tickets of one pass and calls `_arrive`, which takes so many of the
pending gradients. `_accumulate` runs only if that pass is to fill `.grad`.

Python reads `.grad` as a `GradTensor`. Autograd and DDP see a plain tensor, which with several
ranks holds a sketch of the gradient, so that DDP's average gives the norm of the averaged gradient.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from embank.table import Table
from embank.tables.handle import open_table_of
from embank.torch.conversion import stamp
from embank.torch.conversion.gradient import HeldGradient, Part, Source
from embank.torch.grad_tensor import GradTensor, grad_tensor, not_traced
from embank.torch.guards import not_compiled
from embank_kernels.cpu import sketch
from embank_kernels.errors import InvalidArgument

# A ticket is a 1 at one of these places. Half precision counts exactly only so far, so there the
# tickets move on to the next place. Place 0 stays 0, unless the loss uses the stand-in itself.
_TICKET_PLACES = 64
_HALF_TICKETS_A_PLACE = 256

_plain_grad: Any = Tensor.grad


@dataclass(eq=False)
class Conversion:
    """What the tables of one call of `convert` share."""

    world_size: int
    follows_schedule: bool
    reference_lr: float | None
    has_own_mode: bool  # Otherwise its tables keep whatever update mode they had.
    has_warned_of_schedule: bool = False


@not_traced
class StandIn(torch.nn.Parameter):
    """It has the type and the device of the weight that it replaces, and is frozen if that was.

    `has_reference` says that state dicts hold a reference in place of the table's rows.
    """

    def __new__(
        cls, table: Table, conversion: Conversion, weight: Tensor, has_reference: bool
    ) -> Self:
        size = sketch.SIZE if conversion.world_size > 1 else _TICKET_PLACES + 1
        if size == table.dim:  # It must not broadcast into a plain model's weight.
            size += 1
        device = "cpu" if weight.is_meta else weight.device
        # It is 2-D, since code picks weights by that, to initialise them or to group them.
        with torch.inference_mode(False):
            return super().__new__(cls, torch.zeros(1, size, dtype=weight.dtype, device=device))

    def __init__(
        self, table: Table, conversion: Conversion, weight: Tensor, has_reference: bool
    ) -> None:
        self.table = table
        self.open_table = open_table_of(table)
        self.conversion = conversion
        self.has_reference = has_reference
        self.stamp = stamp.Stamp(self.open_table.ref.lineage)
        self.stamp.write(self)
        self.pending: list[Source] = []
        # From its push until the step has ended: all that were pushed with it.
        self.pushed_with: list[StandIn] | None = None
        # In a step that decides by itself whether to update: what to call before `.grad` is read.
        self.before_read: Callable[[], None] | None = None
        self.last_pushed: list[Part] = []  # Kept only for a reference.
        self.lr_factor: tuple[int, float] | None = None  # With the id of the table that has it.
        self.is_reloaded = False  # Whether rows were loaded over trained ones, since the last step.
        self.is_overwritten = False  # By a later `convert`.
        self.saved_rows: tuple[Tensor, int] | None = None  # See `rows.check_unedited`.
        self._arrived: list[Part] | None = None
        self._held: HeldGradient | None = None
        self._shown: GradTensor | None = None
        self._is_hidden = False
        self._hidden_plain: Tensor | None = None
        self._user_hooks = collections.OrderedDict[int, Callable[[Tensor], Tensor | None]]()
        self._constants = _Constants(self)
        # Autograd's list of hooks must not keep the parameter alive.
        itself = weakref.proxy(self)
        Tensor.register_hook(self, functools.partial(StandIn._arrive, itself))  # type: ignore[no-untyped-call]
        self.register_post_accumulate_grad_hook(StandIn._accumulate)  # type: ignore[no-untyped-call]
        self.requires_grad_(weight.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the stand-in of {self.label}>"

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise self.cannot_be_copied()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise self.cannot_be_copied()

    @property
    def label(self) -> str:
        return self.open_table.spec.label

    def cannot_be_copied(self) -> InvalidArgument:
        return InvalidArgument(
            f"a model with the converted {self.label} cannot be copied or pickled, since the copy "
            "would share its rows. Save its state_dict(), which also loads into a model that was "
            "not converted"
        )

    @property
    @not_compiled
    def grad(self) -> Tensor | None:
        if self.before_read is not None:
            self.before_read()
        if (held := self.held()) is None:
            return None
        if self._shown is None:
            self._shown = grad_tensor(held, self._constants.like)
        return self._shown

    @grad.setter
    @not_compiled
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self._held = self._shown = self._hidden_plain = None
            _plain_grad.__set__(self, None)
        elif value is not self._shown:
            held = self._held_by(value, "assigned to .grad")
            self._held = held
            self._shown = value if isinstance(value, GradTensor) else None
            plain = self._constants.zeros.clone() if held.sketch is None else held.sketch
            _plain_grad.__set__(self, plain)

    def held(self) -> HeldGradient | None:
        """The gradient that `.grad` shows."""
        if self._is_hidden:
            return None
        if self.conversion.world_size > 1 and (plain := _plain_grad.__get__(self)) is not None:
            # DDP also fills the gradient of a table that only other ranks have used.
            self._held = self._held or HeldGradient(self.open_table, [])
            self._held.sketch = plain
        return self._held

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """As on any tensor. What the hook returns is carried to the table, or refused."""
        handle = RemovableHandle(self._user_hooks)
        self._user_hooks[handle.id] = hook
        return handle

    def ticket_for(self, source: Source) -> Tensor:
        """What a lookup's backward pass returns as the stand-in's gradient."""
        number = len(self.pending)
        self.pending.append(source)
        if number < _HALF_TICKETS_A_PLACE or self.dtype.itemsize > 2:
            return self._constants.first_ticket
        if (place := 1 + number // _HALF_TICKETS_A_PLACE) > _TICKET_PLACES:
            raise InvalidArgument(
                f"one backward pass has over {number} lookups of {self.label}, which is too many "
                f"in {self.dtype}; look more ids up in each call"
            )
        return self._constants.ticket_at(place)

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        if (device, dtype) == (self.device, self.dtype):
            return
        plain = _plain_grad.__get__(self)
        _plain_grad.__set__(self, None)
        self.data = self.data.to(device, dtype)
        _plain_grad.__set__(self, None if plain is None else plain.to(device, dtype))
        self._constants = _Constants(self)
        self._shown = None

    def mark_pushed(self, together: list["StandIn"]) -> None:
        if self.has_reference and self._held and self._held.parts:
            self.last_pushed = self._held.parts
        self.pushed_with = together
        self.is_reloaded = False
        self.pending.clear()  # Left by a backward pass that raised.
        self.stamp.advance()
        self.stamp.write(self)

    def hide(self) -> None:
        """Hide `.grad`, so that the optimizer skips it. Compiled code reads the plain one."""
        if not self._is_hidden:
            self._is_hidden = True
            self._hidden_plain = _plain_grad.__get__(self)
            _plain_grad.__set__(self, None)

    def end_step(self) -> None:
        self.pushed_with = self.before_read = None
        if self._is_hidden:
            self._is_hidden = False
            _plain_grad.__set__(self, self._hidden_plain)
            self._hidden_plain = None

    @not_compiled
    def _arrive(self, tickets: Tensor | None) -> Tensor | None:
        """Autograd's hook on the summed tickets: claim so many of the pending gradients."""
        # If a step has not ended, it raised and was given up. What it pushed is not pushed again.
        for stand_in in self.pushed_with or ():
            stand_in.end_step()
            stand_in.grad = None
        self._arrived = None
        if tickets is None:
            return None
        first = len(self.pending) - self._count(tickets)
        held = HeldGradient(self.open_table, [Part(source) for source in self.pending[first:]])
        del self.pending[first:]
        constants = self._constants
        if self.conversion.world_size > 1:
            held.sketch = constants.zeros.clone()
            held.sketch[0, : sketch.SIZE] = held.own_sketch()
        for hook in list(self._user_hooks.values()):
            if (changed := hook(grad_tensor(held, constants.like))) is not None:
                held = self._held_by(changed, "returned by a hook")
        self._arrived = held.parts
        # `autograd.grad` hands this tensor to its caller.
        plain = constants.zeros if held.sketch is None else held.sketch
        return grad_tensor(held, constants.like, plain)

    def _count(self, tickets: Tensor) -> int:
        """How many tickets were summed. It raises if the loss used the stand-in itself."""
        if tickets is self._constants.first_ticket:
            return 1
        own_use, *counts = tickets[0, : _TICKET_PLACES + 1].tolist()
        count = sum(counts)
        is_a_count = count % 1 == 0 and 0 <= count <= len(self.pending)
        if own_use or not is_a_count:
            raise InvalidArgument(
                f"the loss depends on the parameter that stands for {self.label}, as through a "
                "penalty on model.parameters(), but it has none of the rows. Leave it out, and "
                "give the table's optimizer a weight_decay"
            )
        return int(count)

    @not_compiled
    def _accumulate(self) -> None:
        """Autograd's hook after `.grad` is filled: add the claimed gradients to the held one."""
        if (parts := self._arrived) is not None:
            self._arrived = None
            self._held = self._held or HeldGradient(self.open_table, [])
            self._held.add(parts)

    def _held_by(self, value: Tensor, how: str) -> HeldGradient:
        table = self.open_table
        if isinstance(value, GradTensor):
            held = value.collected
            if isinstance(held, HeldGradient) and held.table is table:
                return held
        elif isinstance(value, Tensor) and not value.any():
            is_sketched = self.conversion.world_size > 1
            return HeldGradient(table, [], self._constants.zeros.clone() if is_sketched else None)
        raise InvalidArgument(
            f"the tensor that was {how} cannot be carried to {self.label}. Its gradient can be "
            "scaled by a number, clamped around 0 or zeroed; write anything else into the table's "
            "rule, or leave this parameter out"
        )


class _Constants:
    """Tensors that depend only on a stand-in's device and type."""

    def __init__(self, stand_in: StandIn) -> None:
        spec = stand_in.open_table.spec
        with torch.inference_mode(False):
            self.zeros = torch.zeros_like(stand_in.detach())
            self.first_ticket = self.ticket_at(1)
            self.like = self.zeros.new_full((), torch.nan).expand(spec.rows or 1, spec.dim)

    def ticket_at(self, place: int) -> Tensor:
        ticket = self.zeros.clone()
        ticket[0, place] = 1
        return ticket


def check_stamps(stand_ins: Sequence[StandIn]) -> None:
    """Raise if a stand-in was edited. Its values are restored, so the error comes only once."""
    for stand_in, values in zip(stand_ins, stamp.read_all(stand_ins), strict=True):
        own = stand_in.stamp
        if values == own.values:
            continue
        # After uneven inputs, DDP copies the parameters of the rank that made the most steps.
        if stand_in.conversion.world_size > 1 and (ahead := own.steps_until(values)):
            own.advance(ahead)
            continue
        own.write(stand_in)
        raise InvalidArgument(
            f"the parameter that stands for {stand_in.label} was changed, as by an initialisation, "
            "a copy or an average of weights or a hand-written update, but its rows were not. "
            "Initialise before convert, train by optimizer.step(), and set rows by "
            "load_state_dict or module.table.write; leave this parameter out of anything else"
        )
