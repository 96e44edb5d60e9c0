"""The kernels that a shard runs, without a network: backward with the update, and pooling.

Tables are in the memory that a shard gives them. `widths` runs the same on plain NumPy arrays.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import embank_kernels as kernels
from benchmarks import plain_model
from benchmarks.command import Part, main
from benchmarks.fbgemm_peer import FusedTables
from benchmarks.timing import Comparison, Result, in_turns
from benchmarks.workloads import BATCHES, LR, UNIFORM, WIDE, AnyWorkload
from embank_kernels import optim
from embank_kernels.backends import open_device
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched import grouping
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.cpu.batched.joining import terms_of
from embank_kernels.device import Device, Update
from embank_kernels.dtypes import BOOL, FLOAT32, INT64, Array
from embank_kernels.offsets import running_totals
from embank_kernels.optim.optimizer import trace
from embank_kernels.records import Field
from embank_kernels.types import RowFormat, Term, Terms

Allocate = Callable[[tuple[int, int], Any], Array]

DEVICE = open_device("cpu", threads=1)
_UPDATED = {workload.name: workload for workload in (WIDE, UNIFORM)}
_POOLING_TARGETS = {"sum": 1.1, "mean": 1.8, "max": 8}


class _Table:
    """What a shard's kernels need of a table with `rows`."""

    def __init__(
        self, operands: list[Array], scalars: Array, compiled: Update, device: Device
    ) -> None:
        self._operands = operands  # The record only points to them.
        self._record = np.zeros(Field.SCALARS + len(scalars), INT64)
        self._record[Field.OPERANDS :][: len(operands)] = list(map(address_of, operands))
        self._record[Field.SCALARS :] = scalars.view(INT64)
        self._update = device.updates([compiled], np.array([address_of(self._record)]))
        self._active = np.ones(1, BOOL)

    def push(self, terms: Terms) -> None:
        groups = grouping.group(terms.spans, with_entries=False)
        self._update(self._active, groups.ids, groups, terms)


def update(*names: str) -> Iterator[Result]:
    for name in names:
        yield from update_beside_fbgemm(_UPDATED[name], DEVICE.allocate, seconds=0.2)


def pooling(*modes: str) -> Iterator[Result]:
    weight = _filled(WIDE, WIDE.first_rows(0), DEVICE.allocate)
    for mode in modes:
        yield pooling_beside_torch(WIDE, weight, mode, _POOLING_TARGETS[mode])


def fused_update(
    workload: AnyWorkload,
    optimizer: str,
    device: Device = DEVICE,
    allocate: Allocate = DEVICE.allocate,
) -> tuple[Array, Callable[[int], None]]:
    """A table, and the grouping and update that a shard runs on it for a push."""
    rule = trace(getattr(optim, optimizer)(lr=LR))
    weight = _filled(workload, workload.first_rows(0), allocate)
    operands = [weight, *(_filled(workload, slot.first, allocate) for slot in rule.slots)]
    dim = weight.shape[1]
    compiled = device.compile_update(rule.program, [FLOAT32] * (len(operands) + 1), dim)
    table = _Table(operands, rule.scalars(rule.hyperparameters), compiled, device)
    formats = Formats([RowFormat(FLOAT32, dim)])
    gradients = [
        terms_of([Term(ids, running_totals(lengths[0]), gradient)], formats)
        for ids, lengths, gradient in workload.batches()
    ]
    return weight, lambda number: table.push(gradients[number % BATCHES])


def update_beside_fbgemm(
    workload: AnyWorkload, allocate: Allocate, seconds: float
) -> Iterator[Result]:
    ours = {name: _checked_update(workload, name, allocate) for name in ("Rprop", "Adagrad")}
    times = in_turns({**ours, "peer": _checked_fbgemm(workload)}, turns=5, seconds=seconds)
    for optimizer in ours:
        work = f"backward and update, {workload.name}, {optimizer}"
        yield Comparison(work, "FBGEMM fused Adagrad", times[optimizer], times["peer"], 3)


def pooling_beside_torch(
    workload: AnyWorkload, weight: Array, mode: str, target: float
) -> Comparison:
    """Through the public function with its checks. Both sides read the same memory."""
    batches = workload.batches()
    bags = [(batch.ids, running_totals(batch.lengths[0])[:-1]) for batch in batches]
    torch_weight = torch.from_numpy(weight)
    torch_bags = [tuple(map(torch.from_numpy, arrays)) for arrays in bags]

    def ours(number: int) -> Array:
        ids, offsets = bags[number % BATCHES]
        return kernels.embedding_bag(weight, ids, offsets, mode=mode)

    def theirs(number: int) -> torch.Tensor:
        ids, offsets = torch_bags[number % BATCHES]
        return torch.nn.functional.embedding_bag(ids, torch_weight, offsets, mode=mode)

    if workload.bag_size is None:
        assert mode == "sum"
        expected = plain_model.pool(weight, batches[0].ids, batches[0].lengths[0])
    else:
        expected = getattr(np, mode)(weight[batches[0].ids.reshape(workload.bags, -1)], axis=1)
    for side in (ours, theirs):
        np.testing.assert_allclose(side(0), expected, atol=1e-5)
    times = in_turns({"ours": ours, "peer": theirs}, seconds=0.06)
    work = f"pooling, {workload.name}, {mode}"
    return Comparison(work, "torch embedding_bag", times["ours"], times["peer"], target)


def _filled(workload: AnyWorkload, values: Array | float, allocate: Allocate) -> Array:
    (shape,) = workload.shapes
    rows = allocate((shape.rows, shape.dim), FLOAT32)
    rows[:] = values
    return rows


def _checked_update(
    workload: AnyWorkload, optimizer: str, allocate: Allocate
) -> Callable[[int], None]:
    weight, push = fused_update(workload, optimizer, allocate=allocate)

    def step(number: int) -> Array:
        ids, lengths, _ = workload.batches()[number]
        pooled = DEVICE.pool(weight, ids, running_totals(lengths[0]))
        push(number)
        return pooled

    workload.check(optimizer, step, f"embank's {optimizer}")
    return push


def _checked_fbgemm(workload: AnyWorkload) -> Callable[[int], None]:
    tables = FusedTables(workload)
    batches = workload.batches()
    bags = [(torch.from_numpy(ids), torch.from_numpy(lengths[0])) for ids, lengths, _ in batches]
    gradients = [torch.from_numpy(batch.gradient) for batch in batches]

    def step(number: int) -> torch.Tensor:
        pooled = tables.lookup(*bags[number])
        tables.push(gradients[number])
        return pooled

    workload.check("Adagrad", step, "FBGEMM")
    # Only backward is timed, so each batch's graph is made once and kept.
    graphs = [tables.forward(*batch) for batch in bags]

    def backward(number: int) -> None:
        graphs[number % BATCHES].backward(gradients[number % BATCHES], retain_graph=True)

    return backward


PARTS = {"update": Part(update, tuple(_UPDATED)), "pooling": Part(pooling, tuple(_POOLING_TARGETS))}

if __name__ == "__main__":
    main(PARTS, __doc__)
