"""The kernels that a shard runs, without a network: backward with the update, and pooling."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

import embank_kernels as kernels
from benchmarks.fbgemm_peer import FusedTables
from benchmarks.timing import Comparison, Result, in_turns
from benchmarks.workloads import BATCHES, LR, UNIFORM, WIDE, Workload
from embank_kernels import optim
from embank_kernels.backends import open_device
from embank_kernels.device import Device
from embank_kernels.dtypes import FLOAT32, Array
from embank_kernels.optim.optimizer import trace
from embank_kernels.types import Term

_DEVICE = open_device("cpu", threads=1)
_POOLING_TARGETS = {"sum": 1.1, "mean": 1.8, "max": 8}


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    yield from _beside_fbgemm(WIDE)
    yield from _beside_fbgemm(UNIFORM)
    yield _beside_dense_rprop(WIDE)
    yield from _pooling(WIDE)


def _stored(workload: Workload, values: Array | float) -> Array:
    rows = _DEVICE.allocate((workload.rows, workload.dim), FLOAT32)
    rows[:] = values
    return rows


def fused_update(
    workload: Workload, optimizer: str, device: Device = _DEVICE
) -> tuple[Array, Callable[[int], None]]:
    """A table, and the grouping and update that a shard runs on it for a push."""
    rule = trace(getattr(optim, optimizer)(lr=LR))
    weight = _stored(workload, workload.first_rows(0))
    operands = [weight, *(_stored(workload, slot.first) for slot in rule.slots)]
    update = device.compile_update(rule.program, [FLOAT32] * (len(operands) + 1), workload.dim)
    scalars = rule.scalars(rule.hyperparameters)
    batches = zip(workload.ids()[:, 0], workload.gradients()[:, 0], strict=True)
    terms = [Term(ids.ravel(), workload.offsets, gradient) for ids, gradient in batches]

    def push(number: int) -> None:
        term = terms[number % BATCHES]
        groups = device.group(term.ids, term.offsets)
        update(operands, scalars, groups.ids, groups, term)

    return weight, push


def _checked_fused(workload: Workload, optimizer: str) -> Callable[[int], None]:
    (weight, push), ids = fused_update(workload, optimizer), workload.ids()

    def step(number: int) -> Array:
        pooled = weight[ids[number]].sum(axis=2)
        push(number)
        return pooled

    workload.check(optimizer, step, f"embank's {optimizer}")
    return push


def _beside_fbgemm(workload: Workload) -> Iterator[Result]:
    tables = FusedTables(workload)
    ids = torch.from_numpy(workload.ids()).flatten(1)
    gradients = torch.from_numpy(workload.gradients()[:, 0])

    def step(number: int) -> torch.Tensor:
        pooled = tables.lookup(ids[number])
        tables.push(gradients[number])
        return pooled[None]

    workload.check("Adagrad", step, "FBGEMM")
    # Only backward is timed, so each batch's graph is made once and kept.
    graphs = [tables.forward(batch) for batch in ids]

    def theirs(number: int) -> None:
        graphs[number % BATCHES].backward(gradients[number % BATCHES], retain_graph=True)

    ours = {optimizer: _checked_fused(workload, optimizer) for optimizer in ("Rprop", "Adagrad")}
    times = in_turns({**ours, "peer": theirs}, turns=5)
    for optimizer in ours:
        work = f"backward and update, {workload.name}, {optimizer}"
        yield Comparison(work, "FBGEMM fused Adagrad", times[optimizer], times["peer"], 3)


def _beside_dense_rprop(workload: Workload) -> Result:
    weight, ours = fused_update(workload, "Rprop")
    parameter = torch.tensor(weight, requires_grad=True)
    optimizer = torch.optim.Rprop([parameter], lr=LR)
    ids = torch.from_numpy(workload.ids()[:, 0])
    gradients = torch.from_numpy(workload.gradients()[:, 0])
    graphs = [torch.nn.functional.embedding_bag(bags, parameter, mode="sum") for bags in ids]

    def theirs(number: int) -> None:
        optimizer.zero_grad()
        graphs[number % BATCHES].backward(gradients[number % BATCHES], retain_graph=True)
        optimizer.step()

    # From the third step they differ on purpose: a dense gradient makes a row that a batch lacks
    # forget its last sign.
    for number in range(2):
        ours(number)
        theirs(number)
    assert np.array_equal(weight, parameter.detach().numpy())
    times = in_turns({"ours": ours, "peer": theirs}, turns=3)
    work = f"backward and update, {workload.name}, Rprop"
    return Comparison(work, "torch.optim.Rprop", times["ours"], times["peer"], 150)


def _pooling(workload: Workload) -> Iterator[Result]:
    """Through the public function with its checks. Both sides read the same memory."""
    weight = _stored(workload, workload.first_rows(0))
    ids, offsets = workload.ids().reshape(BATCHES, -1), workload.offsets[:-1]
    torch_weight, torch_offsets = torch.from_numpy(weight), torch.from_numpy(offsets)
    torch_ids = list(torch.from_numpy(ids))
    for mode, target in _POOLING_TARGETS.items():

        def ours(number: int, mode: str = mode) -> Array:
            return kernels.embedding_bag(weight, ids[number % BATCHES], offsets, mode=mode)

        def theirs(number: int, mode: str = mode) -> torch.Tensor:
            bags = torch_ids[number % BATCHES]
            return torch.nn.functional.embedding_bag(bags, torch_weight, torch_offsets, mode=mode)

        np.testing.assert_allclose(ours(0), theirs(0), atol=1e-5)
        times = in_turns({"ours": ours, "peer": theirs}, seconds=0.1)
        work = f"pooling, {workload.name}, {mode}"
        yield Comparison(work, "torch embedding_bag", times["ours"], times["peer"], target)
