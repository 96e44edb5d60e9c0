"""The private names of PyTorch that guard against misuse, where it has no public one.

Training itself needs none of them. So if a later PyTorch drops one, lookups go on without that
guard, and importing this warns of it.
"""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def _find(path: str, otherwise: object, unnoticed: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        warnings.warn(
            f"PyTorch {torch.__version__} lacks torch.{path}, so embank cannot notice {unnoticed}; "
            "upgrade embank",
            stacklevel=1,
        )
        return otherwise


def _never(*arguments: object) -> bool:
    return False


_TRANSFORMS = "a lookup within torch.func"
_FAKE_TENSORS = "a lookup that is traced with fake tensors"
_FAKE_MODE = _find("_C._TorchDispatchModeKey.FAKE", None, _FAKE_TENSORS)
_dispatch_mode = _find("_C._get_dispatch_mode", _never, _FAKE_TENSORS)
_find("nn.parallel.DistributedDataParallel._active_ddp_module", None, "a plain ddp.join()")

is_transforming: Callable[[], bool] = _find(
    "_C._are_functorch_transforms_active", _never, _TRANSFORMS
)
is_wrapped: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_functorch_wrapped_tensor", _never, _TRANSFORMS
)
is_batched: Callable[[Tensor], bool] = _find(
    "_C._functorch.is_legacy_batchedtensor", _never, "is_grads_batched"
)
# A number for the backward pass that is running, or -1.
backward_pass: Callable[[], int] = _find(
    "_C._current_graph_task_id", lambda: -1, "recomputation, or a forgotten Optimizer"
)
# PyTorch 2.4 lacks it. A node then keeps its ids for as long as it lives.
retains_graph: Callable[[], bool] = getattr(
    getattr(torch._C, "_autograd", None),  # noqa: SLF001
    "_get_current_graph_task_keep_graph",
    lambda: True,
)


def has_fake_tensors() -> bool:
    return _FAKE_MODE is not None and bool(_dispatch_mode(_FAKE_MODE))


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass this is."""
    return getattr(DistributedDataParallel, "_active_ddp_module", None)
