"""Refusing the features of PyTorch that would silently leave a lookup out.

A tracer sees only tensor operations, so it would record one lookup's result as a constant. Every
forward pass therefore calls `check_forward`, from within a method that is `not_compiled`. Its
tensors go through `arrays.to_host`, which refuses those that cannot be sent, and nested ones
through `nested.py` first.

PyTorch has no public way to ask for most of these states. The private ones used here are in all
supported versions, from 2.4, and the tests run the tracers and transforms against them.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import _symbolic_trace
from torch.nn.parallel import DistributedDataParallel

from embank.torch.holder import PLAIN_MODEL, described
from embank.torch.joining import check_join
from embank_kernels.errors import InvalidArgument

Method = TypeVar("Method")

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE  # noqa: SLF001
_dispatch_mode = torch._C._get_dispatch_mode  # noqa: SLF001
_is_jit_tracing = torch._C._is_tracing  # noqa: SLF001
_is_transforming = torch._C._are_functorch_transforms_active  # noqa: SLF001

_GRAPH_BREAK = (
    "embank looks rows up on its shards, which no graph can hold. Compile without fullgraph=True, "
    "or compile only the layers after the lookup. To export, replace the module by its to_torch(), "
    "or load a converted model's state_dict() into one that was not converted"
)


def not_compiled(method: Method) -> Method:
    """`torch.compile` runs it as it is. With `fullgraph`, its error names the way out."""
    disable: Callable[..., Method] = torch.compiler.disable
    options: dict[str, Any] = {}
    if "reason" in inspect.signature(disable).parameters:  # From PyTorch 2.7.
        options["reason"] = _GRAPH_BREAK
    return disable(method, **options)


def check_forward(module: torch.nn.Module, trains: bool = True) -> None:
    """Refuse a forward pass that is being traced or transformed, and warn of a plain `ddp.join()`.

    `trains` says whether the module's tables take gradients. If not, they are constants, which
    `vmap` can pass through.
    """
    if _is_jit_tracing():
        raise _unrecordable("torch.jit.trace, which ONNX export also uses,", module)
    may_be_fx = _symbolic_trace._is_fx_tracing_flag  # noqa: SLF001
    if (may_be_fx and _is_within_fx()) or _dispatch_mode(_FAKE_MODE):
        raise _unrecordable("tracing, as by torch.export, torch.fx or fake tensors,", module)
    if trains and _is_transforming() and torch.is_grad_enabled():
        raise InvalidArgument(
            f"torch.func cannot transform {described(module)}, whose gradient is not a tensor. "
            "Look the rows up outside the transformed function and pass them in"
        )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise InvalidArgument(
            f"a CUDA graph cannot capture {described(module)}, whose rows are on the shards; "
            "capture only the layers after the lookup"
        )
    if (parallel := DistributedDataParallel._active_ddp_module) is not None:  # noqa: SLF001
        check_join(parallel)


def _is_within_fx() -> bool:
    """The flag of fx is shared by all threads, and another may be compiling."""
    tracing = inspect.unwrap(torch.fx.Tracer.trace).__code__
    return any(frame.f_code is tracing for frame, _ in traceback.walk_stack(None))


def _unrecordable(tracer: str, module: torch.nn.Module) -> InvalidArgument:
    return InvalidArgument(
        f"{tracer} cannot record {described(module)}, whose rows are on the shards. {PLAIN_MODEL}"
    )
