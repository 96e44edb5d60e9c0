"""The parameter that stands for a converted table in `model.parameters()`.

Its gradient. A lookup's backward pass leaves the table's gradient in `pending`, and gives autograd
a ticket in its place. Autograd adds up the tickets of one pass and calls `_arrive`, which takes so
many of the pending gradients. `_accumulate` runs only if that pass is to fill `.grad`. Python reads
`.grad` as a `GradTensor`. Autograd and DDP see a plain tensor, which with several ranks holds a
sketch of the gradient, so that DDP's average gives the norm of the averaged gradient.

Its value. The first two elements are a stamp, plus and minus, that changes at every step. So any
edit shows: a new initialisation, a clamp, an average, and even putting back an earlier copy.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from embank.table import Table
from embank.tables.handle import open_table_of
from embank.torch.conversion.gradient import HeldGradient, Part, Source
from embank.torch.grad_tensor import GradTensor, grad_tensor, not_traced
from embank.torch.guards import not_compiled
from embank_kernels.cpu import sketch
from embank_kernels.errors import InvalidArgument

# Stamps go round from 64 to 128 in steps that float32 holds exactly.
_FIRST_STAMP = 64.0
_STAMPS = 1 << 16
_STAMP_STEP = _FIRST_STAMP / _STAMPS

_plain_grad: Any = Tensor.grad


@dataclass(eq=False)
class Conversion:
    """What the tables of one call of `convert` share."""

    world_size: int
    follows_schedule: bool
    reference_lr: float | None
    leaves_mode: bool  # No update mode was asked for, and none was set by default.
    has_warned_of_schedule: bool = False
    # Those whose gradients have been pushed, in a step that has not returned.
    stepping: list["StandIn"] = field(default_factory=list)

    def abandon_step(self) -> None:
        """A new forward or backward pass shows that the step raised. Its gradients are dropped."""
        for stand_in in self.stepping:
            if stand_in.is_pushed:
                stand_in.end_step()
                stand_in.grad = None
        self.stepping.clear()


@not_traced
class StandIn(torch.nn.Parameter):
    """It takes the device of the weight that it replaces, and whether that requires a gradient.

    `has_reference` says that state dicts hold a reference in place of the table's rows.
    """

    def __new__(
        cls, table: Table, conversion: Conversion, weight: Tensor, has_reference: bool
    ) -> Self:
        size = sketch.SIZE if conversion.world_size > 1 else 2
        dtype = getattr(torch, open_table_of(table).spec.compute_type.name)
        device = "cpu" if weight.is_meta else weight.device
        with torch.inference_mode(False):
            data = torch.zeros(size, dtype=dtype, device=device)
            return super().__new__(cls, data)

    def __init__(
        self, table: Table, conversion: Conversion, weight: Tensor, has_reference: bool
    ) -> None:
        self.table = table
        self.open_table = open_table_of(table)
        self.conversion = conversion
        self.has_reference = has_reference
        self.is_pushed = False  # While it is, `.grad` is `None`, so the optimizer passes it over.
        self.last_pushed: list[Part] = []  # Kept only for a reference.
        self.lr_factor: tuple[int, float] | None = None  # With the id of the table that has it.
        self.pending: list[Source] = []
        self._arrived: list[Part] | None = None
        self._hidden: Tensor | None = None
        self._held: HeldGradient | None = None
        self._shown: GradTensor | None = None
        self._user_hooks = collections.OrderedDict[int, Callable[[Tensor], Tensor | None]]()
        self._constants = _Constants(self)
        self._steps = 0
        self._write_stamp()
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

    @property
    def has_stepped(self) -> bool:
        return self._steps > 0

    def cannot_be_copied(self) -> InvalidArgument:
        return InvalidArgument(
            f"a model with the converted {self.label} cannot be copied or pickled, since the copy "
            "would share its rows. Save its state_dict(), which also loads into a model that was "
            "not converted"
        )

    @property
    @not_compiled
    def grad(self) -> Tensor | None:
        if (held := self.held()) is None:
            return None
        if self._shown is None:
            self._shown = grad_tensor(held, self._constants.like)
        return self._shown

    @grad.setter
    @not_compiled
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self._held = self._shown = self._hidden = None
            _plain_grad.__set__(self, None)
        elif value is not self._shown:
            held = self._held_by(value, "assigned to .grad")
            self._held = held
            self._shown = value if isinstance(value, GradTensor) else None
            _plain_grad.__set__(self, self._plain_form(held))

    def held(self) -> HeldGradient | None:
        """The gradient that `.grad` shows."""
        if self.is_pushed:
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
        self.pending.append(source)
        return self._constants.ticket

    def move_to(self, device: torch.device) -> None:
        if device == self.device:
            return
        plain = _plain_grad.__get__(self)
        _plain_grad.__set__(self, None)
        self.data = self.data.to(device)
        _plain_grad.__set__(self, None if plain is None else plain.to(device))
        self._constants = _Constants(self)
        self._shown = None

    def mark_pushed(self) -> None:
        """Hide the gradient until `end_step`. Compiled code reads the plain one, so that too."""
        if self.has_reference and self._held and self._held.parts:
            self.last_pushed = self._held.parts
        self.is_pushed = True
        self.conversion.stepping.append(self)
        self._hidden = _plain_grad.__get__(self)
        _plain_grad.__set__(self, None)
        self.pending.clear()  # Left by a backward pass that raised.
        self._steps += 1
        self._write_stamp()

    def end_step(self) -> None:
        if self.is_pushed:
            self.is_pushed = False
            _plain_grad.__set__(self, self._hidden)
            self._hidden = None

    def check_stamp(self, first: float, second: float) -> None:
        ahead = ((first - _FIRST_STAMP) / _STAMP_STEP - self._steps) % _STAMPS
        is_stamp = _FIRST_STAMP <= first < 2 * _FIRST_STAMP and first == -second and not ahead % 1
        if is_stamp and not ahead:
            return
        # After uneven inputs, DDP copies the parameters of the rank that made the most steps.
        if is_stamp and self.conversion.world_size > 1 and ahead < _STAMPS / 2:
            self._steps += int(ahead)
            return
        self._write_stamp()
        raise InvalidArgument(
            f"the parameter that stands for {self.label} was changed, as by an initialisation, an "
            "average of weights or a hand-written update, but its rows were not. Initialise before "
            "convert, train by optimizer.step(), and set rows by load_state_dict or "
            "module.table.write; leave this parameter out of anything else"
        )

    def _write_stamp(self) -> None:
        stamp = _FIRST_STAMP + self._steps % _STAMPS * _STAMP_STEP
        data = self.detach()
        if data.is_cpu:
            data.numpy()[:2] = stamp, -stamp
        else:
            data[:2] = torch.tensor([stamp, -stamp])

    @not_compiled
    def _arrive(self, tickets: Tensor | None) -> Tensor | None:
        if self.is_pushed:
            self.conversion.abandon_step()
        self._arrived = None
        if tickets is None:
            return None
        count, other = (tickets if len(tickets) == 2 else tickets[:2]).tolist()
        if other or count % 1 or not 0 <= count <= len(self.pending):
            raise InvalidArgument(
                f"the loss depends on the parameter that stands for {self.label}, as through a "
                "penalty on model.parameters(), but it has none of the rows. Leave it out, and "
                "give the table's optimizer a weight_decay"
            )
        first = len(self.pending) - int(count)
        held = HeldGradient(self.open_table, [Part(source) for source in self.pending[first:]])
        del self.pending[first:]
        if self.conversion.world_size > 1:
            held.sketch = held.own_sketch().to(self.device, self.dtype)
        for hook in list(self._user_hooks.values()):
            if (changed := hook(grad_tensor(held, self._constants.like))) is not None:
                held = self._held_by(changed, "returned by a hook")
        self._arrived = held.parts
        # `autograd.grad` hands this tensor to its caller.
        return grad_tensor(held, self._constants.like, self._plain_form(held, is_shared=True))

    @not_compiled
    def _accumulate(self) -> None:
        if (parts := self._arrived) is not None:
            self._arrived = None
            self._held = self._held or HeldGradient(self.open_table, [])
            self._held.add(parts)

    def _plain_form(self, held: HeldGradient, is_shared: bool = False) -> Tensor:
        if held.sketch is not None:
            return held.sketch
        return self._constants.zeros if is_shared else self._constants.zeros.clone()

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
    """Tensors that depend only on a stand-in's device."""

    def __init__(self, stand_in: StandIn) -> None:
        spec = stand_in.open_table.spec
        with torch.inference_mode(False):
            self.zeros = torch.zeros_like(stand_in.detach())
            self.ticket = self.zeros.clone()
            self.ticket[0] = 1
            self.like = self.zeros.new_full((), torch.nan).expand(spec.rows or 1, spec.dim)


def check_stamps(stand_ins: Sequence[StandIn]) -> None:
    """Refuse to go on if any was edited. Those on one GPU are read together."""
    by_device: dict[torch.device, list[StandIn]] = {}
    for stand_in in stand_ins:
        if stand_in.is_cpu and stand_in.conversion.world_size == 1:
            stand_in.check_stamp(*stand_in.tolist()[:2])
        else:
            by_device.setdefault(stand_in.device, []).append(stand_in)
    for own in by_device.values():
        stamps = torch.stack([stand_in.detach()[:2] for stand_in in own]).tolist()
        for stand_in, stamp in zip(own, stamps, strict=True):
            stand_in.check_stamp(*stamp)
