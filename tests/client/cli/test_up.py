"""`embank up`: it serves until it is stopped or a shard dies."""

import os
import signal
import subprocess

import pytest

import embank
from tests.client.cli.processes import assert_ended, press_ctrl_c, run, started, wait_until_up


@pytest.mark.parametrize("stop", [press_ctrl_c, subprocess.Popen.terminate])
def test_up_serves_until_it_is_stopped(stop):
    with started("up", "--shards", 2) as process:
        addresses, pids = wait_until_up(process, 2)
        with embank.connect(addresses) as client:
            table = client.create_table("t", rows=10, dim=2, optimizer=None)
            assert len(table.info().rows_per_shard) == 2
        stop(process)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 0
    assert "Traceback" not in errors
    assert_ended(pids)


def test_up_stops_the_other_shards_and_fails_when_one_dies():
    with started("up", "--shards", 2) as process:
        _, pids = wait_until_up(process, 2)
        os.kill(pids[1], signal.SIGKILL)
        process.wait(60)
        last_line = process.stderr.read().splitlines()[-1]
    assert process.returncode == 1
    assert last_line.startswith("Unavailable: shard 1")
    assert_ended(pids)


def test_an_error_is_one_line_and_status_1():
    result = run("up", "--device", "[bold]tpu")
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert "'[bold]tpu'" in line
