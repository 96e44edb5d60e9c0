"""An Rprop step under TLS, with a data folder, and under `Sync`, each beside the same without.

Data folders go under $TMPDIR, which should be on the disk that is to be measured.
"""

import contextlib
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import trustme

import embank
from benchmarks import trainer_process
from benchmarks.command import Part, main
from benchmarks.embank_steps import (
    NO_SNAPSHOTS,
    Step,
    check_and_warm,
    checked_step,
    create_tables,
    features_step,
    local_shards,
)
from benchmarks.timing import Result, in_turns, repeat_for, take_turns, times_as_long
from benchmarks.trainer_process import Trainer
from benchmarks.workloads import BATCHES, WORKLOADS, AnyWorkload

_EVEN_WORKLOADS = ("wide", "many", "small", "crowd")


def tls(*names: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        ca, cert, key = (Path(folder, name) for name in ("ca", "cert", "key"))
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(ca)
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        flags = (f"--tls-cert={cert}", f"--tls-key={key}")
        for name in names:
            yield _beside_plain(WORKLOADS[name], "under TLS", *flags, tls=embank.TLS(ca))


def data_dir(*names: str) -> Iterator[Result]:
    """With the log alone. `disk` measures `--fsync` and snapshots."""
    for name in names:
        with tempfile.TemporaryDirectory(prefix="embank-") as folder:
            yield _beside_plain(
                WORKLOADS[name], "with --data-dir", NO_SNAPSHOTS, data_dir=Path(folder)
            )


def sync(*names: str) -> Iterator[Result]:
    """This process is rank 0, and is timed. Rank 1 takes as many steps, on other batches."""
    for name in names:
        with contextlib.ExitStack() as stack:
            turns = {
                "Sync": _two_trainers(stack, WORKLOADS[name], embank.Sync(2)),
                "Async": _two_trainers(stack, WORKLOADS[name], embank.Async()),
            }
            times = take_turns(turns, turns=5, seconds=0.2)
        work = f"step, {name}, two trainers, Sync against Async"
        yield times_as_long(work, times["Sync"], times["Async"])


def _beside_plain(workload: AnyWorkload, variant: str, *flags: str, **options: Any) -> Result:
    with local_shards() as plain, local_shards(1, *flags, **options) as changed:
        steps = {
            "plain": checked_step(plain.client, workload, "Rprop"),
            "changed": checked_step(changed.client, workload, "Rprop"),
        }
        times = in_turns(steps, seconds=0.15)
    return times_as_long(f"step, {workload.name}, {variant}", times["changed"], times["plain"])


def _two_trainers(
    stack: contextlib.ExitStack, workload: AnyWorkload, mode: "embank.Sync | embank.Async"
) -> Callable[[float], float]:
    cluster, client = stack.enter_context(local_shards(rank=0))
    step = features_step(client, workload, create_tables(client, workload, "Rprop", update=mode))
    other = stack.enter_context(
        trainer_process.started(cluster.addresses[0], workload.name, "--rank=1")
    )
    other.wait()

    def in_unison(number: int) -> Any:
        other.take_steps(number, 1)
        values = step(number)
        other.wait()
        return values

    # The mean of two equal gradients is the plain model's. Async pushes have no fixed order, so
    # there one trainer is checked alone.
    check_and_warm(workload, "Rprop", in_unison if isinstance(mode, embank.Sync) else step)
    usual_ms = _step_together(step, other, 4)
    return lambda seconds: _step_together(step, other, math.ceil(seconds * 1e3 / usual_ms))


def _step_together(step: Step, other: Trainer, count: int) -> float:
    """The median milliseconds of this process's steps."""
    other.take_steps(BATCHES // 2, count)
    times = [repeat_for(0, step, number)[0] for number in range(count)]
    other.wait()
    return statistics.median(times)


PARTS = {
    "tls": Part(tls, tuple(WORKLOADS)),
    "data_dir": Part(data_dir, _EVEN_WORKLOADS),
    "sync": Part(sync, _EVEN_WORKLOADS),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
