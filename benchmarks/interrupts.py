"""Ctrl-C at random moments: how soon a trainer ends, and whether one that catches it goes on."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import embank
from benchmarks.command import Part, main
from benchmarks.interrupted_trainer import IDS, counter, step
from benchmarks.timing import Figure, Result

_INTERRUPTS = 75  # For each of the four cases.
_CASES = ("plain-blocking", "plain-async", "tls-blocking", "tls-async")
_HUNG_SECONDS = 10.0


def uncaught(*cases: str) -> Iterator[Result]:
    """From before `connect` to well into training. Every fifth trainer waits for a `Sync` step."""
    rng = random.Random(0)
    for case in cases:
        with _shards(case) as (addresses, authority):
            command = [sys.executable, "-m", "benchmarks.interrupted_trainer"]
            with subprocess.Popen(
                [*command, ",".join(addresses), authority],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            ) as forker:
                ends = [
                    _interrupt(forker, case.endswith("async"), number % 5 == 4, rng.uniform(0, 0.2))
                    for number in range(_INTERRUPTS)
                ]
        seconds = [seconds for seconds, _ in ends]
        note = f"median {np.median(seconds):.2f} s"
        yield Figure(f"slowest exit of {len(ends)}, {case}", max(seconds), "s", 2, note=note)
        others = sum(status != -signal.SIGINT for _, status in ends)
        yield Figure(f"ended by anything but Ctrl-C, {case}", others, "trainers", 0)


def caught(*cases: str) -> Iterator[Result]:
    """Rows must agree on all shards, and count each push that returned and at most one more."""
    rng = random.Random(0)
    for case in cases:
        with (
            _shards(case) as (addresses, authority),
            embank.connect(addresses, tls=embank.TLS(authority) if authority else False) as client,
        ):
            table = counter(client, "t")
            count = wrong = 0
            for _ in range(4 * _INTERRUPTS):
                count += _steps_until_interrupted(
                    client, table, case.endswith("async"), rng.uniform(1e-4, 0.02)
                )
                try:
                    client.flush()
                except embank.Unavailable as error:
                    error.retry()
                counts = np.unique(-table.read(IDS)).tolist()
                wrong += counts not in ([count], [count + 1])
                count = counts[0]
        work = f"wrong counts after {4 * _INTERRUPTS} caught, {case}"
        yield Figure(work, wrong, "times", 0, note=f"{count:.0f} pushes")


@contextlib.contextmanager
def _shards(case: str) -> Iterator[tuple[list[str], str]]:
    """The addresses of two shards, and under TLS the file of their authority."""
    with tempfile.TemporaryDirectory() as folder:
        authority = ""
        flags = ["--threads=1"]
        if case.startswith("tls"):
            import trustme

            authority = str(Path(folder, "ca.pem"))
            own = Path(folder, "shard.pem")
            issuer = trustme.CA()
            issuer.cert_pem.write_to_path(authority)
            issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
            flags += [f"--tls-cert={own}", f"--tls-key={own}"]
        with embank.LocalCluster(2, options=flags) as cluster:
            yield list(cluster.addresses), authority


def _interrupt(
    forker: "subprocess.Popen[str]", background: bool, held: bool, delay: float
) -> tuple[float, int]:
    """The seconds that a new trainer took to end, and its exit status."""
    assert forker.stdin
    assert forker.stdout
    print(json.dumps({"background": background, "held": held}), file=forker.stdin, flush=True)
    trainer = int(forker.stdout.readline())
    killer = threading.Timer(_HUNG_SECONDS, os.kill, (trainer, signal.SIGKILL))
    killer.start()
    time.sleep(delay)
    start = time.perf_counter()
    os.kill(trainer, signal.SIGINT)
    status = int(forker.stdout.readline())
    killer.cancel()
    return time.perf_counter() - start, status


def _steps_until_interrupted(
    client: embank.Client, table: embank.Table, in_background: bool, delay: float
) -> int:
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    steps = 0
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            step(client, table, in_background)
            steps += 1
    except KeyboardInterrupt:
        return steps
    finally:
        signal.signal(signal.SIGALRM, usual)


PARTS = {"uncaught": Part(uncaught, _CASES), "caught": Part(caught, _CASES)}

if __name__ == "__main__":
    main(PARTS, __doc__)
