"""Sparse softmax beside NumPy's `reduceat` and `torch.sparse.softmax`, with every check on."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

import embank_kernels as kernels
from benchmarks.timing import Comparison, Result, in_turns
from embank_kernels.dtypes import Array

ROWS = 100_000
COLUMNS = 100_000
PER_ROW = 20
SHAPE = (ROWS, COLUMNS)


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    # Adding 0, 1, 2, ... to sorted draws makes a row's columns distinct.
    draws = np.sort(rng.integers(0, COLUMNS - PER_ROW, (ROWS, PER_ROW)), axis=1)
    columns = (draws + np.arange(PER_ROW)).reshape(-1)
    values, gradient = rng.standard_normal((2, len(columns)), np.float32)
    yield from _csr(columns, values, gradient)
    indices = np.stack([np.repeat(np.arange(ROWS), PER_ROW), columns])
    yield _coo("last", 1, indices, values, gradient)
    yield _coo("first", 0, indices, values, gradient)


def _csr(columns: Array, values: Array, gradient: Array) -> Iterator[Result]:
    indptr = np.arange(ROWS + 1) * PER_ROW
    starts = indptr[:-1]
    sizes = np.diff(indptr)
    x, dy = (kernels.Csr(indptr, columns, array, SHAPE) for array in (values, gradient))
    y = kernels.sparse_softmax(x)

    def forward() -> Array:
        powers = np.exp(values - np.repeat(np.maximum.reduceat(values, starts), sizes))
        return powers / np.repeat(np.add.reduceat(powers, starts), sizes)

    def backward() -> Array:
        sums = np.add.reduceat(y.values * gradient, starts)
        return y.values * (gradient - np.repeat(sums, sizes))

    peer = "NumPy reduceat"
    yield _compare("CSR forward", lambda: kernels.sparse_softmax(x).values, peer, forward, 2)
    yield _compare(
        "CSR backward", lambda: kernels.sparse_softmax_backward(y, dy).values, peer, backward, 2
    )


def _coo(name: str, axis: int, indices: Array, values: Array, gradient: Array) -> Result:
    x, dy = (kernels.Coo(indices, array, SHAPE) for array in (values, gradient))
    torch_x, torch_dy = (
        torch.sparse_coo_tensor(indices, array, SHAPE, is_coalesced=True, check_invariants=True)
        for array in (values, gradient)
    )
    torch_x.requires_grad_()

    def ours() -> Array:
        return kernels.sparse_softmax_backward(kernels.sparse_softmax(x, axis), dy, axis).values

    def theirs() -> Array:
        (dx,) = torch.autograd.grad(torch.sparse.softmax(torch_x, axis), torch_x, torch_dy)
        return dx._values().numpy()

    work = f"COO {name} axis, forward with backward"
    return _compare(work, ours, "torch.sparse.softmax", theirs, 10)


def _compare(
    work: str, ours: Callable[[], Array], peer_name: str, peer: Callable[[], Array], target: float
) -> Result:
    np.testing.assert_allclose(ours(), peer(), rtol=1e-4, atol=1e-6)
    times = in_turns({"ours": lambda _: ours(), "peer": lambda _: peer()}, turns=5, seconds=0.15)
    return Comparison(f"sparse softmax, {work}", peer_name, times["ours"], times["peer"], target)
