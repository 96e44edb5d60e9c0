"""A trainer in a process of its own, which takes Rprop steps on shared tables when told to.

The process may run an earlier release's client. It reads one order a line, and answers each with a
line: the milliseconds of its steps.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import embank
from benchmarks import embank_steps
from benchmarks.timing import repeat_for
from benchmarks.workloads import WORKLOADS

_REPOSITORY = Path(__file__).parent.parent


class Trainer:
    """The parent's end. Follow each order with `wait`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def take_steps(self, first: int, count: int) -> None:
        self._order({"first": first, "count": count})

    def train_for(self, first: int, start: float, seconds: float) -> None:
        """`start` is a time of `time.monotonic`, so that several trainers can begin together."""
        self._order({"first": first, "start": start, "seconds": seconds})

    def wait(self) -> list[float]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"a trainer ended with status {self._process.wait()}")
        return json.loads(line)

    def _order(self, order: dict[str, float]) -> None:
        print(json.dumps(order), file=self._process.stdin, flush=True)


@contextlib.contextmanager
def started(
    address: str,
    workload: str,
    *flags: str,
    python: Sequence[str] = (sys.executable,),
    env: Mapping[str, str] | None = None,
) -> Iterator[Trainer]:
    """`flags` are those of `main`. The first `wait` returns when the trainer is ready."""
    environment = {**os.environ, **(env or {})}
    paths = [environment.get("PYTHONPATH"), str(_REPOSITORY)]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with subprocess.Popen(
        [*python, "-m", __name__, address, workload, *flags],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield Trainer(process)
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--create", action="store_true", help="make the tables, and check steps")
    parser.add_argument("--bags", action="store_true", help="for a client without Features")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    get_tables = embank_steps.create_tables if arguments.create else embank_steps.open_tables
    make_step = embank_steps.bags_step if arguments.bags else embank_steps.features_step
    with embank.connect(arguments.address, rank=arguments.rank) as client:
        step = make_step(client, workload, get_tables(client, workload, "Rprop"))
        if arguments.create:
            embank_steps.check_and_warm(workload, "Rprop", step)
        print([], flush=True)
        for order in map(json.loads, sys.stdin):
            print(json.dumps(_obey(step, **order)), flush=True)


def _obey(
    step: embank_steps.Step, first: int, count: int = 0, start: float = 0, seconds: float = 0
) -> list[float]:
    if count:
        return [repeat_for(0, step, number)[0] for number in range(first, first + count)]
    time.sleep(max(start - time.monotonic(), 0))
    return repeat_for(start + seconds - time.monotonic(), step, first)


if __name__ == "__main__":
    main()
