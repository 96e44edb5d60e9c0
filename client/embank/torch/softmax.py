"""Softmax of sparse tensors, computed in the caller's process."""

from typing import Any

import torch
from torch import Tensor

import embank_kernels as kernels
from embank.torch.arrays import KERNEL_DEVICES, as_array, as_tensor, kernels_on
from embank.torch.graph import first_order
from embank_kernels.errors import InvalidArgument
from embank_kernels.sparse.arrays import Coo, Csr, Sparse

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr)
_TWICE = "sparse_softmax; use softmax on a dense tensor that is -inf where nothing is stored"


def sparse_softmax(x: Tensor, dim: int = -1, log: bool = False) -> Tensor:
    """Compute `torch.sparse.softmax` in this process, also for CSR and half precision.

    Entries that are not stored count as minus infinity.

    Args:
        x: A sparse tensor, COO or CSR.
        dim: The dimension to normalise along.
        log: Whether to return the log-softmax.

    Returns:
        A tensor with the layout of `x`, and sorted, unique indices. It carries autograd.

    Raises:
        InvalidArgument: `x` is not a COO or CSR tensor of floats, or `dim` is out of range.
    """
    if not isinstance(x, Tensor) or x.layout not in _LAYOUTS:
        given = f"has layout {x.layout}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise InvalidArgument(f"x {given}, but must be a sparse tensor, COO or CSR")
    if x.device.type not in KERNEL_DEVICES:
        return sparse_softmax(x.cpu(), dim, log).to(x.device)
    y: Tensor = _Softmax.apply(x, dim, log)  # type: ignore[no-untyped-call]
    return y


class SparseSoftmax(torch.nn.Module):
    """`sparse_softmax` as a module.

    Args:
        dim: The dimension to normalise along.
        log: Whether to return the log-softmax.
    """

    def __init__(self, dim: int = -1, log: bool = False) -> None:
        super().__init__()
        self.dim = dim
        self.log = log

    def forward(self, x: Tensor) -> Tensor:
        """Apply `sparse_softmax`.

        Args:
            x: A sparse tensor, COO or CSR.

        Returns:
            A tensor with the layout of `x`, and sorted, unique indices. It carries autograd.

        Raises:
            InvalidArgument: `x` is not a COO or CSR tensor of floats, or `dim` is out of range.
        """
        return sparse_softmax(x, self.dim, self.log)

    def extra_repr(self) -> str:
        """Describe the module, for `repr`.

        Returns:
            Its settings, on one line.
        """
        return f"dim={self.dim}, log={self.log}"


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, log: bool) -> Tensor:
        with kernels_on(x.device):
            y = _tensor(kernels.sparse_softmax(_arrays(x), dim, log))
        ctx.dim = dim
        ctx.log = log
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (y,) = ctx.saved_tensors
        with kernels_on(y.device):
            given = as_array(dy) if dy.layout == torch.strided else _arrays(dy)
            dx = _tensor(kernels.sparse_softmax_backward(_arrays(y), given, ctx.dim, ctx.log))
        return first_order(dx, _TWICE, dy, y), None, None


def _arrays(x: Tensor) -> Sparse:
    x = x.detach()
    shape = tuple(x.shape)
    if x.layout == torch.sparse_csr:
        return Csr(
            as_array(x.crow_indices()), as_array(x.col_indices()), as_array(x.values()), shape
        )
    x = x if x.is_sparse else x.to_sparse()  # A gradient may come in any layout.
    # The public `indices()` and `values()` refuse a tensor that is not coalesced.
    return Coo(as_array(x._indices()), as_array(x._values()), shape)  # noqa: SLF001


def _tensor(x: Sparse) -> Tensor:
    # The kernels' result may share its input's indices, which `t_()` and others change in place.
    indices, values = as_tensor(x.indices).clone(), as_tensor(x.values)
    if isinstance(x, Csr):
        indptr = as_tensor(x.indptr).clone()
        return torch.sparse_csr_tensor(indptr, indices, values, x.shape, check_invariants=False)
    return torch.sparse_coo_tensor(
        indices, values, x.shape, is_coalesced=True, check_invariants=False
    )
