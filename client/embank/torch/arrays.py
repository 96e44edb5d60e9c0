"""Tensors as NumPy or CuPy arrays, and back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from embank.torch.internals import is_batched, is_wrapped
from embank_kernels.backends import open_device
from embank_kernels.dtypes import BFLOAT16, Array
from embank_kernels.errors import InvalidArgument

KERNEL_DEVICES = ("cpu", "cuda")


def to_host(value: Any) -> Any:
    """A tensor on any device as a NumPy array, which may share its memory. Others pass as given.

    It refuses a tensor that is more than its values, so that nothing is silently dropped.
    """
    if not isinstance(value, Tensor):
        return value
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise InvalidArgument(f"a tensor is {kind}, but lookups take dense tensors")
    if value.is_floating_point() and forward_ad.unpack_dual(value).tangent is not None:  # type: ignore[no-untyped-call]
        raise InvalidArgument(
            "a lookup's weights or query has a tangent, but the shards have no forward-mode AD; "
            "look the rows up with Embedding, and pool them in PyTorch"
        )
    return gradient_to_host(value)


def gradient_to_host(tensor: Tensor) -> Array:
    """As `to_host`, for a dense tensor of which only the values matter."""
    if tensor.is_meta:
        raise InvalidArgument("a tensor is on the meta device, but lookups need its values")
    # Under a transform, even a plain tensor may be wrapped by an operation on it.
    if is_batched(tensor) or is_wrapped(host := tensor.detach().cpu()):
        raise InvalidArgument(
            "a tensor is batched or tracked by torch.func, vmap or is_grads_batched, so it cannot "
            "go to the shards; look the rows up outside the transform, and pass them in"
        )
    return as_array(host)


def as_array(tensor: Tensor) -> Array:
    """A view of the tensor. On a GPU, take it and use it within `kernels_on`."""
    if tensor.dtype == torch.bfloat16:  # PyTorch does not hand this type to NumPy.
        return as_array(tensor.detach().view(torch.int16)).view(BFLOAT16)
    if not tensor.is_cuda:
        return tensor.numpy(force=True)
    import cupy

    array: Array = cupy.from_dlpack(tensor.detach().resolve_conj().resolve_neg())
    return array


def as_tensor(array: Array) -> Tensor:
    """A view of a NumPy or CuPy array."""
    if array.dtype == BFLOAT16:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    return torch.utils.dlpack.from_dlpack(array)


def device_of(value: object) -> torch.device:
    return value.device if isinstance(value, Tensor) else torch.device("cpu")


@contextlib.contextmanager
def kernels_on(device: torch.device) -> Iterator[None]:
    """Have CuPy work on this GPU, in order with PyTorch's current stream there."""
    if device.type == "cpu":
        yield
        return
    open_device(str(device))  # It says what to install if CuPy is missing.
    import cupy

    stream = _Stream(torch.cuda.current_stream(device).cuda_stream)
    with (
        torch.cuda.device(device),
        cupy.cuda.Device(device.index),
        cupy.cuda.Stream.from_external(stream),
    ):
        yield


class _Stream:
    """The CUDA stream protocol, which the streams of older PyTorch versions lack."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address
