"""The hooks by which any optimizer's `step()` pushes the gradients of its stand-ins.

The push comes at the last moment before the update: after the closure and the optimizer's own
hooks, so that their clipping counts, and before any dense layer changes, so that a refusal leaves
those too. From then on a stand-in shows no gradient, and the optimizer passes it over. When the
step returns, the gradient is back until `zero_grad`, as any other.

Some `step` methods only clip, count or log, and call another one to update. If that is another
optimizer's, its own hooks push. If it is a base class's, which has no hooks, the push comes when
that method first reads a stand-in's gradient.
"""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from embank.torch.conversion.pushing import Members, push
from embank.torch.conversion.stand_in import StandIn
from embank.torch.guards import not_compiled
from embank_kernels.errors import InvalidArgument

Call = tuple[tuple[Any, ...], dict[str, Any]]
Closure = Callable[..., Any]

_retired: dict[int, str] = {}  # By the `id` of each replaced weight that is alive: its table.
_own_hooks: "weakref.WeakKeyDictionary[Optimizer, RemovableHandle]" = weakref.WeakKeyDictionary()


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)


def retire(weight: Tensor, label: str) -> None:
    """Make whatever still trains the weight that a table replaced fail."""

    def refuse(grad: Tensor) -> None:
        raise InvalidArgument(
            f"the loss uses the weight that convert moved to {label}, so it is tied to something "
            "outside the converted modules; untie it, or leave it out by convert(..., include=...)"
        )

    _retired[id(weight)] = label
    weakref.finalize(weight, _retired.pop, id(weight))
    if weight.requires_grad:
        weight.register_hook(refuse)  # type: ignore[no-untyped-call]


def _members(optimizer: Optimizer) -> Members:
    """The stand-ins among an optimizer's parameters, each with its group.

    It runs for every optimizer in the process, so it makes no Python call for each parameter.
    """
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    if moved := _retired.keys() & map(id, parameters):
        raise InvalidArgument(
            f"this optimizer holds the weight that convert moved to {_retired[min(moved)]}, and "
            "would not train the table; make the optimizer after convert"
        )
    return [(own, group) for group in groups for own in group["params"] if type(own) is StandIn]


@not_compiled
def _before_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Register `_before_step` as the optimizer's last pre-hook.

    Global hooks run before the optimizer's own, but the push must come after those.
    """
    if _members(optimizer):
        if handle := _own_hooks.get(optimizer):
            handle.remove()
        _own_hooks[optimizer] = optimizer.register_step_pre_hook(_before_step)


@not_compiled
def _after_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if optimizer in _own_hooks:
        for stand_in, _ in _members(optimizer):
            stand_in.end_step()


@not_compiled
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    if not (members := _members(optimizer)):
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise _searches(optimizer, members)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if callable(closure):
        _check_not_repeated(members)
    finish = functools.partial(push, optimizer, members)
    kind: type = type(optimizer)
    is_passed_on, base_step = _delegation_of(kind)
    if is_passed_on:
        if base_step is None:
            return None
        _push_when_read_by(base_step, finish, members)
    if not callable(closure):
        if not is_passed_on:
            finish()
        return None
    wrapped = _Evaluation(closure, None if is_passed_on else finish, optimizer, members)
    if len(args) > 1:
        return (args[0], wrapped, *args[2:]), kwargs
    return args, {**kwargs, "closure": wrapped}


@functools.cache
def _delegation_of(kind: type) -> tuple[bool, CodeType | None]:
    """Whether an optimizer class's `step` calls another `step`, judged by its bytecode's names.

    If so, it also gives the code of the first base class's `step` that does the update itself, or
    `None` if there is none, as in a wrapper around another optimizer.
    """
    methods = [vars(base)["step"] for base in kind.__mro__ if "step" in vars(base)]
    # PyTorch puts a wrapper of the inherited method on every class that has an instance.
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    if codes[0] is None or "step" not in codes[0].co_names:
        return False, None
    abstract = inspect.unwrap(Optimizer.step).__code__
    updating = (code for code in codes if code and "step" not in code.co_names)
    return True, next((code for code in updating if code is not abstract), None)


def _push_when_read_by(step: CodeType, finish: Callable[[], None], members: Members) -> None:
    """Call `finish` when `step` first reads a stand-in's gradient, outside its closure."""
    evaluation = inspect.unwrap(_Evaluation.__call__).__code__

    def before_read() -> None:
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        if next((code for code in callers if code in (step, evaluation)), None) is step:
            for stand_in, _ in members:
                stand_in.before_read = None
            finish()

    for stand_in, _ in members:
        stand_in.before_read = before_read


class _Evaluation:
    """Wraps a step's closure: it pushes afterwards, and refuses a second evaluation."""

    def __init__(
        self,
        closure: Closure,
        finish: Callable[[], None] | None,
        optimizer: Optimizer,
        members: Members,
    ) -> None:
        self._closure = closure
        self._finish = finish
        self._optimizer = optimizer
        self._members = members
        self._has_run = False

    @not_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_run:
            raise _searches(self._optimizer, self._members)
        self._has_run = True
        loss = self._closure(*args, **kwargs)
        if self._finish:
            self._finish()
        return loss


def _check_not_repeated(members: Members) -> None:
    """After a failed push, a closure might compute the same gradient again, or the next one."""
    for stand_in, _ in members:
        if stand_in.pushed_with and (held := stand_in.held()) and held.parts:
            raise InvalidArgument(
                f"the last step raised after it had sent the gradient of {stand_in.label}, and "
                "this closure could send it again. Call optimizer.step() without a closure to "
                "finish that step, or optimizer.zero_grad() to go on to the next"
            )


def _searches(optimizer: Optimizer, members: Members) -> InvalidArgument:
    return InvalidArgument(
        f"{type(optimizer).__name__} evaluates the model at points of its own choice, which "
        f"{members[0][0].label} cannot follow; use another optimizer, or give this one only the "
        "other parameters"
    )
