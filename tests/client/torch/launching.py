"""Running a distributed job, with a process for each rank."""

import os
import subprocess
import sys

from tests.harness.needs import REPOSITORY


def run_ranks(trainer, cluster, folder):
    """Run the module `trainer` once for each of its `RANKS`. Every rank must succeed."""
    command = [sys.executable, "-m", trainer.__name__, ",".join(cluster.addresses), folder]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank)], env=environment, cwd=REPOSITORY)
        for rank in range(trainer.RANKS)
    ]
    try:
        statuses = [rank.wait() for rank in ranks]
        assert statuses == [0] * trainer.RANKS, f"the ranks ended with {statuses}"
    finally:
        for rank in ranks:
            rank.kill()
