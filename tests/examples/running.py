"""Running an example as a user does."""

import os
import subprocess
import sys

from tests.harness.needs import REPOSITORY


def run(example, *arguments):
    command = [sys.executable, REPOSITORY / "examples" / f"{example}.py", *map(str, arguments)]
    # The matrices are small, and BLAS threads would only spin on the shards' cores.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)
