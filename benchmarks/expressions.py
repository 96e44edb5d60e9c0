"""Fused rules against the NumPy interpreter, and dense Rprop against PyTorch's."""

from collections.abc import Iterator

import numpy as np
import torch

import embank_kernels as kernels
from benchmarks.timing import Comparison, Result, in_turns
from embank_kernels import optim
from embank_kernels.backends import open_device
from embank_kernels.dtypes import Array
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import Kind
from embank_kernels.program.interpret import interpret

_TARGETS = {1_024: 8.0, 1_048_576: 4.0}
_DIM = 64
_GRADIENTS = 4


def _normal(count: int, *shape: int) -> list[Array]:
    rng = np.random.default_rng(count)
    return [rng.standard_normal(shape, np.float32) for _ in range(count)]


def _fused_against_unfused(optimizer: optim.Optimizer, elements: int) -> Comparison:
    """Both sides get the same program, operands and scalars."""
    rule = trace(optimizer)
    device = open_device("cpu")
    rows = elements // _DIM
    program = rule.program
    scalars = rule.scalars(rule.hyperparameters)
    weight, *grads = _normal(1 + _GRADIENTS, rows, _DIM)

    def operands() -> list[list[Array]]:
        state = [
            np.full(
                (rows, _DIM if slot.kind is Kind.ELEMENT else 1),
                slot.first,
                np.int64 if slot.kind is Kind.COUNTER else np.float32,
            )
            for slot in rule.slots
        ]
        own = weight.copy()
        return [[own, grad, *state] for grad in grads]

    fused = operands()
    unfused = operands()
    for ours, theirs in zip(fused, unfused, strict=True):
        device.run(program, ours, scalars)
        interpret(program, theirs, scalars)
    for ours_array, their_array in zip(fused[0], unfused[0], strict=True):
        np.testing.assert_allclose(ours_array, their_array, rtol=1e-5, atol=1e-7)
    times = in_turns(
        {
            "fused": lambda i: device.run(program, fused[i % _GRADIENTS], scalars),
            "unfused": lambda i: interpret(program, unfused[i % _GRADIENTS], scalars),
        },
        seconds=0.05,
    )
    work = f"{rule.name} fused, {elements:,} elements"
    return Comparison(work, "interpreted", times["fused"], times["unfused"], _TARGETS[elements])


def _dense_rprop(elements: int, target: float | None) -> Comparison:
    weight, *grads = _normal(1 + _GRADIENTS, elements)
    prev = np.zeros_like(weight)
    step_size = np.full_like(weight, 0.01)
    parameter = torch.tensor(weight, requires_grad=True)
    peer = torch.optim.Rprop([parameter])
    peer_grads = [torch.from_numpy(grad) for grad in grads]

    def ours(i: int) -> None:
        kernels.rprop_(weight, grads[i % _GRADIENTS], prev, step_size)

    def theirs(i: int) -> None:
        parameter.grad = peer_grads[i % _GRADIENTS]
        peer.step()

    for i in range(2):
        ours(i)
        theirs(i)
    np.testing.assert_array_equal(weight, parameter.detach().numpy())
    times = in_turns({"ours": ours, "torch": theirs}, turns=5, seconds=0.1)
    work = f"rprop_, {elements:,} elements"
    return Comparison(work, "torch.optim.Rprop", times["ours"], times["torch"], target)


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    for optimizer in (optim.Rprop(), optim.Adagrad(), optim.Adam()):
        for elements in _TARGETS:
            yield _fused_against_unfused(optimizer, elements)
    yield _dense_rprop(1_024, None)
    yield _dense_rprop(2**24, 20.0)
