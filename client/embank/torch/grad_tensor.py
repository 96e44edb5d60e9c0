"""A tensor that stands in `.grad` for a table's gradient.

A table's gradient is in bag form, which no tensor can hold, and most steps never look at it. So
`GradTensor` holds no values. PyTorch hands it every operation through `__torch_function__`, and it
passes on those that training loops use: norms, scaling, clamping, zeroing and the unscaling of a
`GradScaler`. Other reads get a dense copy, if there can be one.

Invariant: an edit either reaches the table's gradient or raises. None is dropped.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._dynamo import config as compiler_config

from embank_kernels.errors import InvalidArgument

Function = Callable[..., Any]
Kind = TypeVar("Kind", bound=type)


class Collected(abc.ABC):
    """A table's gradient between `backward()` and a step, as a `GradTensor` works on it."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """How messages name the table."""

    @abc.abstractmethod
    def norm(self, order: float) -> float:
        """Of the summed rows, as one vector."""

    @abc.abstractmethod
    def is_finite(self) -> bool: ...

    @abc.abstractmethod
    def scale(self, factor: float) -> None: ...

    @abc.abstractmethod
    def clamp(self, low: float, high: float) -> None:
        """Of the summed rows. `low <= 0 <= high`, so rows without a gradient stay so."""

    @abc.abstractmethod
    def zero(self) -> None: ...

    def dense(self) -> Tensor:
        """A copy with a row for every id."""
        raise InvalidArgument(
            f"the gradient of {self.label} is not a dense tensor, so its elements cannot be read; "
            "it gives grad.norm(), and works with clip_grad_norm_"
        )

    @abc.abstractmethod
    def copy(self) -> "Collected": ...


def not_traced(kind: Kind) -> Kind:
    """Have `torch.compile` treat a class of tensors as plain objects, and not replace them."""
    # Before PyTorch 2.7 there is no such list. Its compiler then meets `_memory`, and is refused.
    getattr(compiler_config, "nontraceable_tensor_subclasses", set[type]()).add(kind)
    return kind


@not_traced
class GradTensor(Tensor):
    """A tensor without values, whose operations go to `collected`. `grad_tensor` makes one."""

    collected: Collected
    like: Tensor  # A plain tensor with its shape, type and device.

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        first = args[0] if args else None
        if isinstance(first, GradTensor) and "out" not in kwargs:
            if name in _DESCRIPTIONS:
                return func(first.like, *args[1:], **kwargs)
            if (method := _METHODS.get(name)) and not _grads_in((args[1:], kwargs)):
                result = method(first, func, *args[1:], **kwargs)
                if result is not NotImplemented:
                    return result
        elif name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, *args, **kwargs)
        elif name.startswith("_foreach_") and name.removeprefix("_foreach_") in _METHODS:
            return _for_each(func, name.removeprefix("_foreach_"), *args, **kwargs)
        return _read(func, name, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.collected.label}>"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise InvalidArgument(f"the gradient of {self.collected.label} cannot be pickled")

    def __deepcopy__(self, memo: object) -> "GradTensor":
        return grad_tensor(self.collected.copy(), self.like)


def grad_tensor(collected: Collected, like: Tensor, data: Tensor | None = None) -> GradTensor:
    """`like` is a plain tensor that gives the shape, type and device. It may be an expanded one.

    `data` is what autograd's own code sees, if that is not to be `like`.
    """
    tensor = (like if data is None else data).as_subclass(GradTensor)
    tensor.collected = collected
    tensor.like = like
    return tensor


class _ReadOnly(Tensor):
    """A view of a gradient's dense copy, where an edit would be lost."""

    label: str

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        edited = kwargs.get("out", args[0] if args and _is_in_place(name) else None)
        for view in _tensors_in(edited):
            if isinstance(view, _ReadOnly):
                raise _cannot_be_carried(name, view.label)
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if not any(isinstance(tensor, _ReadOnly) for tensor in _tensors_in(result)):
            return result
        views = [view for view in _tensors_in((args, kwargs)) if isinstance(view, _ReadOnly)]
        return _guarded(result, [(view.label, view) for view in views])


def _name_of(func: Function) -> str:
    name: str = getattr(func, "__name__", "")
    if name == "__get__":
        return str(getattr(func.__self__, "__name__", name))  # type: ignore[attr-defined]
    return name.removeprefix("linalg_")


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _grads_in(value: object) -> list[GradTensor]:
    return [tensor for tensor in _tensors_in(value) if isinstance(tensor, GradTensor)]


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    if isinstance(value, tuple) and not isinstance(value, torch.Size):  # As `max(dim)` returns.
        return type(value)([_mapped(item, change) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return value


def _cannot_be_carried(name: str, label: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name} with the gradient of {label} cannot be carried to the table. That gradient can be "
        "scaled by a number, clamped around 0 or zeroed, and is applied by optimizer.step(); write "
        "anything else into the table's rule, or leave this parameter out"
    )


def _read(func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any other operation, on dense copies."""
    tensors = list(_tensors_in((args, kwargs)))
    grads = _grads_in(tensors)
    # A parameter among the arguments is the stand-in, which has none of the rows.
    has_parameter = any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors)
    if _is_in_place(name) or "out" in kwargs or has_parameter:
        raise _cannot_be_carried(name, grads[0].collected.label)
    copies = {id(grad): grad.collected.dense().to(grad.like) for grad in grads}
    args, kwargs = _mapped((args, kwargs), lambda tensor: copies.get(id(tensor), tensor))
    sources = [(grad.collected.label, copies[id(grad)]) for grad in grads]
    result = func(*args, **kwargs)
    if name in ("numpy", "__array__"):
        result.flags.writeable = False
    return _guarded(result, sources)


def _guarded(result: Any, sources: list[tuple[str, Tensor]]) -> Any:
    """Its views of the sources become read-only, and its other tensors plain."""
    labels = {source.untyped_storage().data_ptr(): label for label, source in sources}

    def guard(tensor: Tensor) -> Tensor:
        label = labels.get(tensor.untyped_storage().data_ptr()) if not tensor.is_sparse else None
        if label is None:
            return tensor.as_subclass(Tensor) if isinstance(tensor, _ReadOnly) else tensor
        view = tensor.as_subclass(_ReadOnly)
        view.label = label
        return view

    return _mapped(result, guard)


def _number(value: object) -> float | None:
    if isinstance(value, Tensor):
        return float(value.detach()) if value.numel() == 1 else None
    return float(value) if isinstance(value, int | float) or hasattr(value, "__float__") else None


# Each of the following takes the tensor, PyTorch's function and its other arguments. It returns
# `NotImplemented` for arguments that it cannot carry.


def _itself(grad: GradTensor, func: Function, *args: Any, **kwargs: Any) -> GradTensor:
    return grad


def _cast(grad: GradTensor, func: Function, *args: Any, **kwargs: Any) -> GradTensor:
    probe = grad.like.new_full((), math.nan)
    cast = func(probe, *args, **kwargs)
    if cast is probe:
        return grad
    return grad_tensor(grad.collected.copy(), cast.expand(grad.like.shape))


def _norm(grad: GradTensor, func: Function, *args: Any, **kwargs: Any) -> Any:
    order = args[0] if args else kwargs.get("p", kwargs.get("ord"))
    # Given an order, `linalg.norm` takes a norm of the matrix.
    is_of_matrix = func is torch.linalg.norm and order not in (None, "fro")
    if len(args) > 1 or kwargs.get("dim") is not None or kwargs.get("keepdim"):
        return NotImplemented
    if is_of_matrix or (order := 2.0 if order in (None, "fro") else _number(order)) is None:
        return NotImplemented
    if order <= 0:  # These depend on the rows that have no gradient.
        return NotImplemented
    return grad.like.new_tensor(grad.collected.norm(order), dtype=kwargs.get("dtype"))


def _test(grad: GradTensor, func: Function) -> Any:
    """`isfinite`, `isnan` and `isinf`.

    The result has a single element if all values are finite, or if there can be no dense copy.
    """
    value = 0.0
    if not grad.collected.is_finite():
        with contextlib.suppress(InvalidArgument):
            return func(grad.collected.dense().to(grad.like))
        value = grad.collected.norm(2.0)
    return func(grad.like.new_full((1,) * grad.like.ndim, value))


def _zero(grad: GradTensor, func: Function) -> GradTensor:
    grad.collected.zero()
    return grad


def _multiply(grad: GradTensor, func: Function, other: object) -> Any:
    if (factor := _number(other)) is None:
        return NotImplemented
    grad.collected.scale(factor)
    return grad


def _divide(grad: GradTensor, func: Function, other: object, rounding_mode: object = None) -> Any:
    if (divisor := _number(other)) is None or rounding_mode is not None:
        return NotImplemented
    grad.collected.scale(1 / divisor if divisor else math.inf)
    return grad


def _negate(grad: GradTensor, func: Function) -> Any:
    return _multiply(grad, func, -1.0)


def _clamp(grad: GradTensor, func: Function, min: object = None, max: object = None) -> Any:
    low = -math.inf if min is None else _number(min)
    high = math.inf if max is None else _number(max)
    if low is None or high is None or not low <= 0 <= high:
        return NotImplemented
    grad.collected.clamp(low, high)
    return grad


def _clamp_max(grad: GradTensor, func: Function, max: object) -> Any:
    return _clamp(grad, func, max=max)


def _memory(grad: GradTensor, func: Function) -> NoReturn:
    raise InvalidArgument(
        f"the gradient of {grad.collected.label} has no memory of its own, which tracers and "
        "kernels need. To export, load the model's state_dict() into a plain model. Before PyTorch "
        "2.7, keep model.parameters() out of compiled code"
    )


def _on_a_copy(edit: Function) -> Function:
    def method(grad: GradTensor, func: Function, *args: Any, **kwargs: Any) -> Any:
        return edit(grad_tensor(grad.collected.copy(), grad.like), func, *args, **kwargs)

    return method


def _for_each(func: Function, name: str, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """PyTorch's `_foreach_` functions. An argument is one for all the tensors, or a list."""
    if others := _grads_in((args, kwargs)):
        raise _cannot_be_carried(name, others[0].collected.label)
    results = []
    for number, tensor in enumerate(tensors):
        own = [arg[number] if isinstance(arg, tuple | list) else arg for arg in args]
        results.append(getattr(tensor, name)(*own, **kwargs))
    return None if _is_in_place(name) else tuple(results)


def _unscale(func: Function, grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """What a `GradScaler` does to all gradients at once."""
    if plain := [grad for grad in grads if not isinstance(grad, GradTensor)]:
        func(plain, found_inf, inv_scale)
    factor = float(inv_scale)
    for grad in _grads_in(grads):
        if not grad.collected.is_finite():
            found_inf.fill_(1)
        grad.collected.scale(factor)


_DESCRIPTIONS = frozenset(
    [
        *("dtype", "device", "layout", "shape", "ndim", "size", "dim", "numel", "nelement"),
        *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_leaf", "get_device"),
        *("is_floating_point", "is_complex", "element_size", "requires_grad", "grad_fn", "grad"),
        "__len__",
    ]
)
_IN_PLACE_OPERATORS = frozenset(
    [
        *("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__"),
        *("__itruediv__", "__ifloordiv__", "__imod__", "__ipow__"),
    ]
)
_METHODS: dict[str, Function] = {
    **dict.fromkeys(("data", "detach", "detach_", "requires_grad_", "contiguous"), _itself),
    **dict.fromkeys(("to", "cpu", "cuda", "float", "double", "half", "bfloat16"), _cast),
    **dict.fromkeys(("norm", "vector_norm"), _norm),
    **dict.fromkeys(("isfinite", "isnan", "isinf"), _test),
    **dict.fromkeys(("data_ptr", "untyped_storage", "storage", "storage_offset"), _memory),
    "zero_": _zero,
    **dict.fromkeys(("mul_", "multiply_", "__imul__"), _multiply),
    **dict.fromkeys(("div_", "divide_", "true_divide_", "__idiv__", "__itruediv__"), _divide),
    "neg_": _negate,
    **dict.fromkeys(("clamp_", "clip_", "clamp_min_"), _clamp),
    "clamp_max_": _clamp_max,
    "clone": _on_a_copy(_itself),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _on_a_copy(_multiply)),
    **dict.fromkeys(("div", "__truediv__"), _on_a_copy(_divide)),
    "neg": _on_a_copy(_negate),
    **dict.fromkeys(("clamp", "clip"), _on_a_copy(_clamp)),
}
