"""Server processes for peers, with the memory settings that embank's own shards use."""

import contextlib
import importlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # PyTorch puts large tensors on huge pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",
}


@contextlib.contextmanager
def started(
    module: str, *arguments: str, prefix: Sequence[str] = ()
) -> Iterator["subprocess.Popen[str]"]:
    """Call `serve(*arguments)` of a module in a new process, which ends with this block.

    `prefix` goes before the command.
    """
    with subprocess.Popen(
        [*prefix, sys.executable, "-m", __name__, module, *arguments],
        cwd=Path(__file__).parent.parent,
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    importlib.import_module(sys.argv[1]).serve(*sys.argv[2:])
