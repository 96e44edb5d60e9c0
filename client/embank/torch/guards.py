"""Refusing the features of PyTorch that would silently leave a lookup out.

A tracer sees only tensor operations, so it would record one lookup's result as a constant. Every
forward pass therefore calls `check_forward`, from within a method that is `not_compiled`. Its
tensors go through `arrays.to_host`, which refuses those that cannot be sent, and nested ones
through `nested.py` first.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from embank.torch import internals
from embank.torch.holder import PLAIN_MODEL, described
from embank.torch.joining import check_join
from embank_kernels.errors import InvalidArgument

Method = TypeVar("Method")

_MODULE_CALL = torch.nn.Module.__call__  # fx replaces it while it traces, on any thread.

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
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise _unrecordable("torch.jit.trace, which ONNX export also uses,", module)
    may_be_fx = torch.nn.Module.__call__ is not _MODULE_CALL
    if (may_be_fx and _is_within_fx()) or internals.has_fake_tensors():
        raise _unrecordable("tracing, as by torch.export, torch.fx or fake tensors,", module)
    if trains and internals.is_transforming() and torch.is_grad_enabled():
        raise InvalidArgument(
            f"torch.func cannot transform {described(module)}, whose gradient is not a tensor. "
            "Look the rows up outside the transformed function and pass them in"
        )
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        raise InvalidArgument(
            f"a CUDA graph cannot capture {described(module)}, whose rows are on the shards; "
            "capture only the layers after the lookup"
        )
    if (parallel := internals.running_ddp()) is not None:
        check_join(parallel)


def _is_within_fx() -> bool:
    """Whether it is this thread that traces. Another may be compiling."""
    tracing = inspect.unwrap(torch.fx.Tracer.trace).__code__
    return any(frame.f_code is tracing for frame, _ in traceback.walk_stack(None))


def _unrecordable(tracer: str, module: torch.nn.Module) -> InvalidArgument:
    return InvalidArgument(
        f"{tracer} cannot record {described(module)}, whose rows are on the shards. {PLAIN_MODEL}"
    )
