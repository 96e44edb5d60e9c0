"""Running the `embank` command as a user does."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "embank.cli"]


def run(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@contextlib.contextmanager
def started(*arguments):
    """In a process group of its own, as a shell's job is, so that a test can send it Ctrl-C."""
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A test run that is itself a background job ignores Ctrl-C, and would pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


def wait_until_up(process, shards):
    """The addresses, and the shards' process ids."""
    line = process.stdout.readline()
    assert line.startswith("export EMBANK_ADDRESSES="), process.stderr.read()
    pids = []
    while len(pids) < shards:
        pids += map(int, re.findall(r", pid (\d+), http", process.stderr.readline()))
    return line.strip().partition("=")[2], pids


def assert_ended(pids):
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
