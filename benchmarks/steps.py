"""A training step over loopback TCP, beside two PyTorch parameter servers and bare gRPC.

For tuning, `python -m benchmarks.steps crowd --only Rprop tuned` times a part, in seconds.
"""

import argparse
import contextlib
from collections.abc import Collection, Iterator

from benchmarks import grpc_floor
from benchmarks.command import parse, show
from benchmarks.embank_steps import (
    Step,
    bags_step,
    check_and_warm,
    checked_step,
    create_tables,
    embank_step,
    local_shards,
)
from benchmarks.timing import Comparison, Result, Timing, in_turns
from benchmarks.workloads import WORKLOADS, AnyWorkload

__all__ = ["embank_step", "run"]

OPTIMIZERS = ("Rprop", "Adagrad")  # Through `Features`.
BAGS = "Bags"  # Rprop through `client.lookup(*Bags)`.
PEERS = {"tuned": "FBGEMM behind tuned torch RPC", "recipe": "PyTorch's recipe"}
CONTENDERS = (*OPTIMIZERS, BAGS, *PEERS, "floor")
TARGETS = {
    "wide": {"tuned": 2.4, "recipe": 5},
    "many": {"tuned": 2.3, "recipe": 4},
    "small": {"tuned": 3.5, "recipe": 3},
    "crowd": {"tuned": 2.8},
    "mixed": {"tuned": 2},
}
BAGS_TARGETS = {"crowd": 1}  # Against the tuned peer.


def run() -> Iterator[Result]:
    for name, times in measure(TARGETS, None, turns=11):
        yield from _comparisons(name, times)


def measure(
    workloads: Collection[str], only: Collection[str] | None, turns: int
) -> Iterator[tuple[str, dict[str, Timing]]]:
    """Check each contender's results, then time them in turns."""
    with contextlib.ExitStack() as peers:
        if only is None or PEERS.keys() & only:
            from benchmarks import torch_peers  # Importing PyTorch takes seconds.

            peers.enter_context(torch_peers.servers())
        for workload in workloads:
            with contextlib.ExitStack() as stack:
                names = only or _with_targets(workload)
                steps = {name: _start(name, WORKLOADS[workload], stack) for name in names}
                times = in_turns(steps, turns, seconds=0.2)
            yield workload, times


def _with_targets(workload: str) -> list[str]:
    names = [*OPTIMIZERS, *TARGETS[workload], "floor"]
    if workload in BAGS_TARGETS:
        names.append(BAGS)
    return names


def _start(name: str, workload: AnyWorkload, stack: contextlib.ExitStack) -> Step:
    if name in PEERS:
        from benchmarks import torch_peers

        return getattr(torch_peers, name)(workload)
    if name == "floor":
        return stack.enter_context(grpc_floor.floor(workload))
    client = stack.enter_context(local_shards()).client
    if name in OPTIMIZERS:
        return checked_step(client, workload, name)
    step = bags_step(client, workload, create_tables(client, workload, "Rprop"))
    check_and_warm(workload, "Rprop", step)
    return step


def _comparisons(workload: str, times: dict[str, Timing]) -> Iterator[Result]:
    for peer in filter(times.__contains__, PEERS):
        for name in filter(times.__contains__, OPTIMIZERS):
            work = f"step, {workload}, {name}"
            target = TARGETS[workload].get(peer)
            yield Comparison(
                work, PEERS[peer], times[name], times[peer], target, times.get("floor")
            )
    if {BAGS, "tuned"} <= times.keys():
        work = f"step, {workload}, Rprop, client.lookup(*Bags)"
        target = BAGS_TARGETS.get(workload)
        yield Comparison(work, PEERS["tuned"], times[BAGS], times["tuned"], target)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=TARGETS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    arguments = parse(parser)
    if "mixed" in arguments.workloads and {BAGS, "recipe"} & set(arguments.only or ()):
        parser.error(f"mixed has uneven bags, but {BAGS} and recipe run only on even ones")
    for workload, times in measure(arguments.workloads, arguments.only, turns=5):
        medians = ", ".join(f"{name} {timing.median:.3f}" for name, timing in times.items())
        print(f"== {workload}, in ms: {medians}", flush=True)
        show(_comparisons(workload, times))


if __name__ == "__main__":
    main()
