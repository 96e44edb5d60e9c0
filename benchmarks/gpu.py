"""The CUDA kernels beside PyTorch's, and a shard on the GPU beside one on the CPU.

Times are the host's, from a call until the GPU has finished it, so Python and checks count.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import cupy
import numpy as np
import torch

import embank
import embank_kernels as kernels
from benchmarks import nearest, row_cache
from benchmarks.command import Part, main
from benchmarks.embank_steps import checked_step
from benchmarks.timing import Comparison, Figure, Result, Timing, in_turns
from benchmarks.workloads import BATCHES, LR, UNIFORM, WIDE, WORKLOADS, Workload
from embank_kernels import optim
from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOAT32
from embank_kernels.optim.optimizer import trace
from embank_kernels.types import Groups, Term
from embank_server.config import usable_cores

_LARGE = replace(UNIFORM, name="uniform with 65,536 bags", bags=65536)
_DENSE_ELEMENTS = 1 << 24
_QUEUED = 16
_STEPS = {**WORKLOADS, UNIFORM.name: UNIFORM}
_ON_THE_GPU = "the GPU shard"
# More threads are not faster for every workload, so the GPU shard meets both settings.
_CPU_SHARDS = {"a CPU shard": [], "a CPU shard with one thread": ["--threads=1"]}


def machine() -> Iterator[Result]:
    memory = open_device("cuda").total_memory()
    note = f"CuPy {cupy.__version__}, PyTorch {torch.__version__}, {usable_cores()} cores"
    yield Figure(torch.cuda.get_device_name(), memory / 2**30, "GiB", note=note)


def pooling() -> Iterator[Result]:
    for workload in (WIDE, UNIFORM, _LARGE):
        yield from _pooling(workload)


def rprop() -> Iterator[Result]:
    yield from _dense_rprop(_DENSE_ELEMENTS)
    yield from _dense_rprop(_DENSE_ELEMENTS + 1)


def _timed(calls: Mapping[str, Callable[[int], object]], queued: int = 1) -> dict[str, Timing]:
    """Milliseconds a call, waiting for the GPU after every `queued` calls."""
    wait = cupy.cuda.get_current_stream().synchronize  # PyTorch uses the default stream too.

    def waited_for(call: Callable[[int], object]) -> Callable[[int], None]:
        def batch(number: int) -> None:
            for place in range(number * queued, (number + 1) * queued):
                call(place)
            wait()

        return batch

    times = in_turns({name: waited_for(call) for name, call in calls.items()}, 5, 0.03)
    return {name: Timing([turn / queued for turn in time.turns]) for name, time in times.items()}


def _pooling(workload: Workload) -> Iterator[Result]:
    """Both sides read the same memory. embank checks the ids, for which it waits in every call."""
    weight = cupy.asarray(workload.first_rows(0))
    offsets = cupy.asarray(workload.offsets[:-1])
    ids = list(cupy.asarray(workload.ids().reshape(BATCHES, -1)))
    torch_weight, torch_offsets, *torch_ids = map(torch.from_dlpack, (weight, offsets, *ids))
    for mode, queued in (("sum", 1), ("mean", 1), ("max", 1), ("sum", _QUEUED)):

        def ours(number: int, mode: str = mode) -> Any:
            return kernels.embedding_bag(weight, ids[number % BATCHES], offsets, mode=mode)

        def theirs(number: int, mode: str = mode) -> torch.Tensor:
            bags = torch_ids[number % BATCHES]
            return torch.nn.functional.embedding_bag(bags, torch_weight, torch_offsets, mode=mode)

        np.testing.assert_allclose(ours(0).get(), theirs(0).cpu(), atol=1e-5)
        times = _timed({"ours": ours, "peer": theirs}, queued)
        work = f"pooling, {workload.name}, {mode}" + (", calls queued" if queued > 1 else "")
        yield Comparison(work, "torch embedding_bag", times["ours"], times["peer"], 1)

    device = open_device("cuda")
    bounds = cupy.asarray(workload.offsets)

    def unchecked(number: int) -> Any:
        return device.pool(weight, ids[number % BATCHES], bounds)

    np.testing.assert_allclose(unchecked(0).get(), theirs(0, "sum").cpu(), atol=1e-5)
    times = _timed({"ours": unchecked, "peer": lambda number: theirs(number, "sum")}, _QUEUED)
    work = f"pooling, {workload.name}, sum, the kernel without checks, calls queued"
    yield Comparison(work, "torch embedding_bag", times["ours"], times["peer"], 1)


def _dense_rprop(size: int) -> Iterator[Result]:
    torch.manual_seed(0)
    parameter, *gradients = torch.randn(4, size, device="cuda").unbind()
    parameter = parameter.clone()
    gradients = [gradient.clone() for gradient in gradients]
    weight = cupy.from_dlpack(parameter.clone())
    grads = list(map(cupy.from_dlpack, gradients))
    prev = cupy.zeros(size, FLOAT32)
    step_size = cupy.full(size, LR, FLOAT32)
    optimizer = torch.optim.Rprop([parameter], lr=LR, foreach=True)
    # Rprop reads four arrays and writes three. This copy moves as many bytes.
    source = torch.randn(7 * size // 2, device="cuda")
    target = torch.empty_like(source)

    def ours(number: int) -> None:
        kernels.rprop_(weight, grads[number % len(grads)], prev, step_size)

    def theirs(number: int) -> None:
        parameter.grad = gradients[number % len(gradients)]
        optimizer.step()

    for number in range(4):
        ours(number)
        theirs(number)
    np.testing.assert_allclose(weight.get(), parameter.cpu(), atol=1e-6)
    calls = {"ours": ours, "peer": theirs, "copy": lambda _: target.copy_(source)}
    for queued in (1, _QUEUED):
        times = _timed(calls, queued)
        work = f"dense Rprop, {size:,} elements" + (", calls queued" if queued > 1 else "")
        yield Comparison(work, "torch Rprop(foreach=True)", times["ours"], times["peer"], 5)
        copy = f"a copy at {2 * source.nbytes / times['copy'].median / 1e6:.0f} GB/s"
        yield Comparison(work, copy, times["ours"], times["copy"], 0.7)


def softmax(rows: int = 100_000, per_row: int = 20) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    shape = (rows, rows)
    # Adding 0, 1, 2, ... to sorted draws makes a row's columns distinct.
    columns = np.sort(rng.integers(0, rows - per_row, (rows, per_row))) + np.arange(per_row)
    indices = cupy.asarray(np.stack([np.repeat(np.arange(rows), per_row), columns.reshape(-1)]))
    arrays = cupy.asarray(rng.standard_normal((2, columns.size), np.float32))
    coo = [kernels.Coo(indices, array, shape) for array in arrays]
    indptr = cupy.arange(rows + 1) * per_row
    column_indices = indices[1]
    csr = [kernels.Csr(indptr, column_indices, array, shape) for array in arrays]
    torch_x, torch_dy = (
        torch.sparse_coo_tensor(
            *map(torch.from_dlpack, (indices, array)), shape, check_invariants=True
        ).coalesce()
        for array in arrays
    )
    torch_x.requires_grad_()
    for name, (x, dy), axis in (("CSR", csr, 1), ("COO", coo, 1), ("COO", coo, 0)):

        def ours(_: int, x: Any = x, dy: Any = dy, axis: int = axis) -> Any:
            return kernels.sparse_softmax_backward(kernels.sparse_softmax(x, axis), dy, axis).values

        def theirs(_: int, axis: int = axis) -> torch.Tensor:
            y = torch.sparse.softmax(torch_x, axis)
            return torch.autograd.grad(y, torch_x, torch_dy)[0]._values()

        np.testing.assert_allclose(ours(0).get(), theirs(0).cpu(), rtol=1e-4, atol=1e-6)
        times = _timed({"ours": ours, "peer": theirs})
        work = f"sparse softmax, {name}, axis {axis}, forward with backward"
        yield Comparison(work, "torch.sparse.softmax on COO", times["ours"], times["peer"])


def updates() -> Iterator[Result]:
    """A shard's kernels for a push, with the ids already grouped and on the GPU."""
    wide = WIDE.ids()[:, 0]
    uniform = UNIFORM.ids()[:, 0]
    batches = {"wide": wide, "uniform": uniform, "one id throughout": np.zeros_like(wide)}
    for name, time in _timed({name: _update(ids) for name, ids in batches.items()}).items():
        yield Figure(f"sparse Rprop update, {name}", time.median, "ms")


def _update(ids: Any) -> Callable[[int], None]:
    device = open_device("cuda")
    rule = trace(optim.Rprop(lr=LR))
    operands = [cupy.full((WIDE.rows, WIDE.dim), first, FLOAT32) for first in (0, 0, LR)]
    update = device.compile_update(rule.program, [FLOAT32] * 4, WIDE.dim)
    scalars = rule.scalars(rule.hyperparameters)
    gradients = WIDE.gradients()[:, 0]
    pushes = []
    for bags, gradient in zip(ids, gradients, strict=True):
        term = Term(bags.reshape(-1), WIDE.offsets, gradient)
        groups = open_device("cpu").group(term.ids, term.offsets)
        pushes.append((Groups(*device.upload(groups)), Term(*device.upload(term))))

    def push(number: int) -> None:
        groups, term = pushes[number % BATCHES]
        update(operands, scalars, groups.ids, groups, term)

    push(0)
    summed = np.zeros((WIDE.rows, WIDE.dim), np.float32)
    np.add.at(summed, ids[0], gradients[0][:, None])
    assert np.array_equal(operands[1].get(), summed)  # After one step, `prev` is the gradient.
    return push


def steps(*workloads: str) -> Iterator[Result]:
    for name in workloads:
        with _clients() as clients:
            checked = {who: checked_step(client, _STEPS[name], "Rprop") for who, client in clients}
            times = in_turns(checked, turns=7, seconds=0.15)
        for peer in _CPU_SHARDS:
            yield Comparison(f"step, {name}, Rprop", peer, times[_ON_THE_GPU], times[peer], 1)


def top_k() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((nearest.ROWS, nearest.DIM), np.float32)
    with _clients() as clients:
        tables = {}
        for who, client in clients:
            tables[who] = client.create_table(
                "items", rows=nearest.ROWS, dim=nearest.DIM, optimizer=embank.optim.SGD()
            )
            tables[who].write(np.arange(nearest.ROWS), rows)
        for count in nearest.QUERY_COUNTS:
            queries = rng.standard_normal((count, nearest.DIM), np.float32)
            best = np.sort(rows @ queries[0])[::-1][: nearest.K]
            calls = {who: _asking(table, queries) for who, table in tables.items()}
            for call in calls.values():
                np.testing.assert_allclose(call(0)[1][0], best, rtol=1e-4)
            times = in_turns(calls, turns=5, seconds=0.1)
            work = f"top_k of {nearest.ROWS:,} x {nearest.DIM}, dot, queries: {count}"
            for peer in _CPU_SHARDS:
                yield Comparison(work, peer, times[_ON_THE_GPU], times[peer])


def host() -> Iterator[Result]:
    """A table in the host's memory that is ten times its cache, beside one in the GPU's."""
    yield from row_cache.beside_memory("host", "rows", "cuda")


def _asking(table: embank.Table, queries: Any) -> Callable[[int], Any]:
    return lambda _: table.top_k(queries, nearest.K, metric="dot")


@contextlib.contextmanager
def _clients() -> Iterator[list[tuple[str, embank.Client]]]:
    """A client of a new shard of each kind, with the kind's name."""
    with contextlib.ExitStack() as stack:
        clients = []
        for who, options in {_ON_THE_GPU: [], **_CPU_SHARDS}.items():
            device = "cuda" if who == _ON_THE_GPU else "cpu"
            cluster = stack.enter_context(embank.LocalCluster(1, device=device, options=options))
            clients.append((who, stack.enter_context(embank.connect(cluster.addresses))))
        yield clients


PARTS = {
    "machine": Part(machine),
    "pooling": Part(pooling),
    "rprop": Part(rprop),
    "softmax": Part(softmax),
    "updates": Part(updates),
    "steps": Part(steps, tuple(_STEPS)),
    "top_k": Part(top_k),
    "host": Part(host),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
