"""Two parameter servers on `torch.distributed.rpc`, each a process, over TCP.

One is the recipe of PyTorch's documentation. The other is tuned by hand: FBGEMM behind two calls a
step, 32-bit ids sent once, lengths only where bags are uneven, and no distributed autograd.
"""

import contextlib
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.distributed import autograd, rpc

from benchmarks.fbgemm_peer import FusedTables, PaddedColumns
from benchmarks.peer_process import started
from benchmarks.workloads import BATCHES, EPS, LR, AnyWorkload, Workload

with warnings.catch_warnings(action="ignore"):
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer

Step = Callable[[int], torch.Tensor]  # Returns its lookup.

# Each process's RPC threads. Distributed autograd blocks in its handlers, and needs several.
_THREADS = {"trainer": 4, "tuned": 1, "recipe": 4}
_served: dict[str, FusedTables] = {}


@contextlib.contextmanager
def servers(prefix: Sequence[str] = (), interface: str = "lo") -> Iterator[None]:
    """`tuned` and `recipe` work inside this block. `prefix` goes before the servers' commands."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for name in ("tuned", "recipe"):
            stack.enter_context(started(__name__, name, folder, interface, prefix=prefix))
        _join("trainer", folder, interface)
        yield
        rpc.shutdown()


def serve(name: str, folder: str, interface: str) -> None:
    logging.captureWarnings(True)  # DistributedOptimizer forces one past the filters.
    logging.getLogger("py.warnings").setLevel(logging.ERROR)
    _join(name, folder, interface)
    rpc.shutdown()  # Serves until the trainer shuts down too.


def _join(name: str, folder: str, interface: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=interface, TP_SOCKET_IFNAME=interface)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module=r"torch\.distributed")  # Of its own deprecated calls.
    # Left to choose, TensorPipe would use shared memory, which does not reach another machine.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/store",
        num_worker_threads=_THREADS[name],
        _transports=["uv"],
        _channels=["basic"],
    )
    rank = list(_THREADS).index(name)
    rpc.init_rpc(name, rank=rank, world_size=len(_THREADS), rpc_backend_options=options)


def tuned(workload: AnyWorkload) -> Step:
    """Create the tables, check the first steps, and return the step."""
    rpc.rpc_sync("tuned", _create, (workload,), timeout=0)
    columns = PaddedColumns(workload)
    inputs = _inputs(workload)
    gradients = [columns.pad(batch.gradient) for batch in workload.batches()]

    def step(number: int) -> torch.Tensor:
        pooled = rpc.rpc_sync("tuned", _lookup, inputs[number % BATCHES])
        rpc.rpc_sync("tuned", _push, (gradients[number % BATCHES],))
        return pooled

    workload.check("Adagrad", lambda number: columns.unpad(step(number)), "the tuned peer")
    return step


def _create(workload: AnyWorkload) -> None:
    _served.clear()
    _served["tables"] = FusedTables(workload)


def _lookup(ids: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
    return _served["tables"].lookup(ids, lengths)


def _push(gradient: torch.Tensor) -> None:
    _served["tables"].push(gradient)


class _Bags(torch.nn.Module):
    """All tables in one module, with sparse gradients: the recipe's fastest form."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._shape = (workload.tables, workload.bags, workload.bag_size)
        self.tables = torch.nn.ModuleList(
            torch.nn.EmbeddingBag.from_pretrained(
                torch.tensor(workload.first_rows(table)), freeze=False, mode="sum", sparse=True
            )
            for table in range(workload.tables)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        pairs = zip(self.tables, ids.long().view(self._shape), strict=True)
        return torch.cat([table(bags) for table, bags in pairs], dim=1)


def recipe(workload: Workload) -> Step:
    """Create the tables, check the first steps, and return the step."""
    module = RemoteModule("recipe/cpu", _Bags, args=(workload,))
    optimizer = DistributedOptimizer(
        torch.optim.Adagrad, module.remote_parameters(), lr=LR, eps=EPS
    )
    inputs = _inputs(workload)
    gradients = [torch.tensor(batch.gradient) for batch in workload.batches()]

    def step(number: int) -> torch.Tensor:
        with autograd.context() as context:
            pooled = module.forward(*inputs[number % BATCHES])
            # Distributed autograd starts from a scalar. This one's gradient is the batch's.
            loss = torch.dot(pooled.view(-1), gradients[number % BATCHES].view(-1))
            autograd.backward(context, [loss])
            optimizer.step(context)
        return pooled.detach()

    workload.check("Adagrad", step, "PyTorch's recipe")
    return step


def _inputs(workload: AnyWorkload) -> list[tuple[torch.Tensor, ...]]:
    """Each batch's ids and, if its bags are uneven, their lengths in a byte each."""
    inputs = []
    for batch in workload.batches():
        # Each is a copy, because RPC sends the whole storage of a view.
        ids = torch.tensor(batch.ids, dtype=torch.int32)
        if workload.bag_size is None:
            inputs.append((ids, torch.tensor(batch.lengths.ravel(), dtype=torch.uint8)))
        else:
            inputs.append((ids,))
    return inputs
