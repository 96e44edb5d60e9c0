"""A training step over loopback TCP, beside two PyTorch parameter servers and bare gRPC.

For tuning, `python -m benchmarks.steps wide --only Rprop floor` times a part, in seconds.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from unittest import mock

import numpy as np

import embank
from benchmarks import grpc_floor
from benchmarks.timing import Comparison, Result, Timing, in_turns
from benchmarks.workloads import BATCHES, LR, WORKLOADS, Workload
from embank_kernels.dtypes import Array
from embank_server.tables.update_stats import FIRST_UPDATES

OPTIMIZERS = ("Rprop", "Adagrad")
PEERS = {"tuned": "FBGEMM behind tuned torch RPC", "recipe": "PyTorch's recipe"}
THROUGH_GRPCIO = "grpcio"  # Rprop with direct streams off, as they are under TLS.
CONTENDERS = (*OPTIMIZERS, THROUGH_GRPCIO, *PEERS, "floor")
TARGETS = {
    "wide": {"tuned": 2, "recipe": 5},
    "many": {"tuned": 1.4, "recipe": 4},
    "small": {"tuned": 2, "recipe": 3},
}


def run() -> Iterator[Result]:
    for workload, times in measure([WORKLOADS[name] for name in TARGETS]):
        yield from _comparisons(workload, times)


def measure(
    workloads: Collection[Workload], contenders: Collection[str] = CONTENDERS, turns: int = 15
) -> Iterator[tuple[Workload, dict[str, Timing]]]:
    """Check each contender's results, then time them in turns."""
    with contextlib.ExitStack() as peers:
        if PEERS.keys() & contenders:
            from benchmarks import torch_peers  # Importing PyTorch takes seconds.

            peers.enter_context(torch_peers.servers())
        for workload in workloads:
            with contextlib.ExitStack() as stack:
                steps: dict[str, Callable[[int], object]] = {}
                for name in contenders:
                    if name in (*OPTIMIZERS, THROUGH_GRPCIO):
                        direct = name != THROUGH_GRPCIO
                        client = stack.enter_context(one_shard(direct))
                        optimizer = name if direct else "Rprop"
                        steps[name] = embank_step(client, workload, optimizer)
                        workload.check(optimizer, steps[name], f"embank's {name}")
                        for number in range(FIRST_UPDATES):  # Metrics sample all of these.
                            steps[name](number)
                    elif name in PEERS:
                        steps[name] = getattr(torch_peers, name)(workload)
                        workload.check("Adagrad", steps[name], PEERS[name])
                    else:
                        steps[name] = stack.enter_context(grpc_floor.floor(workload))
                times = in_turns(steps, turns)
            yield workload, times


@contextlib.contextmanager
def one_shard(direct: bool = True) -> Iterator[embank.Client]:
    """With one compute thread, metrics on and no data folder."""
    with embank.LocalCluster(1, options=["--threads", "1"]) as cluster:
        with mock.patch.dict(os.environ, EMBANK_DIRECT_STREAMS=str(int(direct))):
            client = embank.connect(cluster.addresses)
        with client:
            yield client


def embank_step(
    client: embank.Client, workload: Workload, optimizer: str
) -> Callable[[int], list[Array]]:
    """Create the workload's tables, and return its step."""
    rule, tables = getattr(embank.optim, optimizer)(lr=LR), []
    for number in range(workload.tables):
        name = f"{workload.name}/{optimizer}/{number}"
        table = client.create_table(name, rows=workload.rows, dim=workload.dim, optimizer=rule)
        table.write(np.arange(workload.rows), workload.first_rows(number))
        tables.append(table)
    ids, gradients = workload.ids(), workload.gradients()

    def step(number: int) -> list[Array]:
        batch = zip(tables, ids[number % BATCHES], strict=True)
        lookups = client.lookup(*(embank.Bags(table, bags, mode="sum") for table, bags in batch))
        pairs = zip(lookups, gradients[number % BATCHES], strict=True)
        client.push(*(lookup.gradient(gradient) for lookup, gradient in pairs))
        return [lookup.values for lookup in lookups]

    return step


def _comparisons(workload: Workload, times: dict[str, Timing]) -> Iterator[Result]:
    for peer in filter(times.__contains__, PEERS):
        for name in filter(times.__contains__, OPTIMIZERS):
            work, target = f"step, {workload.name}, {name}", TARGETS[workload.name][peer]
            yield Comparison(
                work, PEERS[peer], times[name], times[peer], target, times.get("floor")
            )
    if {THROUGH_GRPCIO, "tuned"} <= times.keys():
        work = f"step, {workload.name}, Rprop, without direct streams"
        yield Comparison(work, PEERS["tuned"], times[THROUGH_GRPCIO], times["tuned"])


def main() -> None:
    from benchmarks.__main__ import describe, set_peer_environment

    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=TARGETS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    set_peer_environment()
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    for workload, times in measure(workloads, arguments.only, arguments.turns):
        medians = ", ".join(f"{name} {timing.median:.3f}" for name, timing in times.items())
        print(f"== {workload.name}, in ms: {medians}", flush=True)
        for result in _comparisons(workload, times):
            print(describe(result), flush=True)


if __name__ == "__main__":
    main()
