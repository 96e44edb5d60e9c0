"""A training step across a link with 1 ms of round trip, beside the tuned peer on the same link.

The trainer is in one network namespace, and the shards and the peer in another. The part `relay`
has the same link without its delay, which shows what relaying packets costs on this machine.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import embank
from benchmarks import delayed_link
from benchmarks.command import Part, main
from benchmarks.embank_steps import checked_step
from benchmarks.steps import OPTIMIZERS, PEERS, TARGETS
from benchmarks.timing import PACE, Comparison, Figure, Result, Skipped, in_turns
from benchmarks.workloads import WORKLOADS
from tests.harness.processes import TODAY, Shards

_DELAY = 0.0004  # Each way. Timers and waking the relay add about the rest.


def delayed(*workloads: str) -> Iterator[Result]:
    yield from _across(_DELAY, workloads)


def relay(*workloads: str) -> Iterator[Result]:
    yield from _across(0, workloads)


def _across(delay: float, workloads: Sequence[str]) -> Iterator[Result]:
    if os.geteuid() or not shutil.which("ip") or not os.path.exists("/dev/net/tun"):
        yield Skipped("steps across a network", "it needs root, iproute2 and /dev/net/tun")
        return
    with delayed_link.linked(delay) as link, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pickle")
        file.write_bytes(pickle.dumps((link, workloads, PACE)))
        code = "import sys, benchmarks.network as network; network.be_the_trainer(sys.argv[1])"
        command = [*link.as_trainer, sys.executable, "-c", code, str(file)]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
        yield from pickle.loads(file.read_bytes())


def be_the_trainer(path: str) -> None:
    """In the trainer's namespace. The results take the place of the arguments in the file."""
    link, workloads, pace = pickle.loads(Path(path).read_bytes())
    PACE.turns = pace.turns
    PACE.seconds = pace.seconds
    Path(path).write_bytes(pickle.dumps(list(_measure(link, workloads))))


def _measure(link: delayed_link.Link, workloads: Sequence[str]) -> Iterator[Result]:
    from benchmarks import torch_peers  # Importing PyTorch takes seconds.

    round_trip = delayed_link.round_trip()
    yield Figure("the link's round trip", round_trip, "ms")
    with torch_peers.servers(link.as_server, delayed_link.INTERFACE):
        for name in workloads:
            with contextlib.ExitStack() as stack:
                steps = {"tuned": torch_peers.tuned(WORKLOADS[name])}
                for optimizer in OPTIMIZERS:
                    client = stack.enter_context(_client_of_a_far_shard(link))
                    steps[optimizer] = checked_step(client, WORKLOADS[name], optimizer)
                times = in_turns(steps, turns=11, seconds=0.2)
            for optimizer in OPTIMIZERS:
                work = f"step, {name}, {optimizer}, {round_trip:.1f} ms of round trip"
                yield Comparison(work, PEERS["tuned"], times[optimizer], times["tuned"])


@contextlib.contextmanager
def _client_of_a_far_shard(link: delayed_link.Link) -> Iterator[embank.Client]:
    flags = [f"--listen={delayed_link.SERVER_HOST}:0", "--insecure", "--threads=1"]
    command = [*link.as_server, *TODAY]
    with Shards(1, flags, command) as shards, embank.connect(shards.addresses) as client:
        yield client


PARTS = {"delayed": Part(delayed, tuple(TARGETS)), "relay": Part(relay, tuple(TARGETS))}

if __name__ == "__main__":
    main(PARTS, __doc__)
